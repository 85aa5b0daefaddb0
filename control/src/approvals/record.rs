//! Questions and their answers in the control database. A grant keeps the ID of the question that it answers.

use std::time::SystemTime;

use anyhow::Result;
use outgate_brokers::link::{Answer, Grant, Question};
use outgate_policy::{Hold, HoldKind, Policy};
use outgate_trace::{Event, SandboxId, is_recorded_as, random_hex, redact, timestamp};
use rusqlite::{OptionalExtension, params};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::database::{now, time_of};
use crate::error::NotFound;
use crate::{Actor, Database, Detail};

/// The fetch broker, the package broker and the reviewer.
const ASKERS: usize = 3;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Approval {
    pub id: String,
    pub sandbox: SandboxId,
    pub status: ApprovalStatus,
    pub kind: HoldKind,
    pub target: String,
    pub credential: Option<String>,
    pub rule: Option<String>,
    pub step: Option<String>,
    /// What else the broker saw.
    pub facts: Detail,
    /// How many have waited for it.
    pub requests: u32,
    pub asked: String,
    /// Of the question while it is pending, and then of the answer.
    pub expires: String,
    /// `None` is any number.
    pub uses: Option<u32>,
    pub operator: Option<String>,
    pub note: Option<String>,
    pub decided: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ApprovalStatus {
    Pending,
    Approved,
    Denied,
    Revoked,
    /// These two are never stored. They are the first two, once their time has passed.
    Unanswered,
    Expired,
}

impl ApprovalStatus {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// What a grant allows, as its signed event has it.
pub(crate) struct GrantTerms {
    kind: String,
    target: String,
    credential: Option<String>,
    expires: String,
    uses: Option<u64>,
}

impl From<&Event> for GrantTerms {
    fn from(event: &Event) -> Self {
        Self {
            kind: event.reason.clone(),
            target: event.target.clone(),
            credential: event.text("credential").map(str::to_owned),
            expires: event.text("expires").unwrap_or_default().to_owned(),
            uses: event.number("uses"),
        }
    }
}

impl GrantTerms {
    pub(crate) fn are_those_of(&self, row: &Approval) -> bool {
        self.kind == row.kind.name()
            && is_recorded_as(&row.target, &self.target)
            && self.credential == row.credential.as_deref().map(|name| redact(name).into_owned())
            && self.expires == row.expires
            && self.uses == row.uses.map(u64::from)
    }
}

impl Approval {
    /// Whether it lets, or once let, a sandbox reach something.
    pub(crate) fn is_grant(&self) -> bool {
        matches!(self.status, ApprovalStatus::Approved | ApprovalStatus::Expired)
            && self.kind != HoldKind::Release
    }

    /// The facts for the signed evidence, which holds no query and no body.
    pub(crate) fn recorded_facts(&self) -> Detail {
        let mut facts = self.facts.clone();
        facts.retain(|key, _| !matches!(key.as_str(), "query" | "body"));
        facts
    }

    pub(crate) fn new(
        sandbox: &SandboxId,
        question: Question,
        step: Option<String>,
        until: SystemTime,
    ) -> Result<Self> {
        let Question { hold: Hold { kind, target, credential }, rule, facts, requests, .. } = question;
        Ok(Self {
            id: Self::new_id()?,
            sandbox: sandbox.clone(),
            status: ApprovalStatus::Pending,
            kind,
            target,
            credential,
            rule: Some(rule).filter(|rule| !rule.is_empty()),
            step,
            facts,
            requests,
            asked: now(),
            expires: timestamp(until),
            uses: None,
            operator: None,
            note: None,
            decided: None,
        })
    }

    pub(crate) fn new_id() -> Result<String> {
        Ok(format!("a-{}", random_hex(6)?))
    }

    pub(crate) fn actor(&self) -> Actor {
        Actor { operator: self.operator.clone().unwrap_or_default(), note: self.note.clone() }
    }

    pub(crate) fn is_current(&self) -> bool {
        self.expires > now()
    }

    /// As a broker holds it. `None` if it says nothing that one needs to know.
    pub(crate) fn grant(&self) -> Option<Grant> {
        let answer = match self.status {
            _ if self.kind == HoldKind::Release => return None,
            ApprovalStatus::Approved => Answer::Approved(self.uses),
            ApprovalStatus::Denied => Answer::Denied,
            ApprovalStatus::Revoked => Answer::Revoked,
            _ => return None,
        };
        let hold = Hold { kind: self.kind, target: self.target.clone(), credential: self.credential.clone() };
        Some(Grant { id: self.id.clone(), hold, answer, expires: time_of(&self.expires) })
    }

    fn from_row(row: &rusqlite::Row<'_>) -> Result<Self> {
        fn word<T: DeserializeOwned>(row: &rusqlite::Row<'_>, column: &str) -> Result<T> {
            Ok(serde_json::from_value(row.get::<_, String>(column)?.into())?)
        }
        let expires: String = row.get("expires")?;
        let status = match word(row, "status")? {
            ApprovalStatus::Pending if expires <= now() => ApprovalStatus::Unanswered,
            ApprovalStatus::Approved if expires <= now() => ApprovalStatus::Expired,
            status => status,
        };
        Ok(Self {
            id: row.get("id")?,
            sandbox: word(row, "sandbox")?,
            status,
            kind: word(row, "kind")?,
            target: row.get("target")?,
            credential: row.get("credential")?,
            rule: row.get("rule")?,
            step: row.get("step")?,
            facts: serde_json::from_str(&row.get::<_, String>("facts")?)?,
            requests: row.get("requests")?,
            asked: row.get("asked")?,
            expires,
            uses: row.get("uses")?,
            operator: row.get("operator")?,
            note: row.get("note")?,
            decided: row.get("decided")?,
        })
    }
}

impl Database {
    pub(crate) fn approval(&self, id: &str) -> Result<Approval> {
        let missing =
            || NotFound(format!("there is no approval {id}; `outgate approvals list` shows those there are"));
        Ok(self.select_approvals("id = ?", [id])?.pop().ok_or_else(missing)?)
    }

    /// The oldest first. Without `all`, only the open questions and the answers that still hold.
    pub fn approvals(&self, sandbox: Option<&SandboxId>, all: bool) -> Result<Vec<Approval>> {
        let since = if all { String::new() } else { now() };
        match sandbox {
            Some(id) => self.select_approvals("sandbox = ? AND expires > ?", [id.as_str(), &since]),
            None => self.select_approvals("expires > ?", [&since]),
        }
    }

    fn select_approvals(&self, condition: &str, values: impl rusqlite::Params) -> Result<Vec<Approval>> {
        let mut query =
            self.connection.prepare_cached(&format!("SELECT * FROM approvals WHERE {condition}"))?;
        let mut found = query.query_and_then(values, Approval::from_row)?.collect::<Result<Vec<_>>>()?;
        found.sort_by(|a, b| a.asked.cmp(&b.asked));
        Ok(found)
    }

    /// Stores a question. Returns it, unless it is a repeat or too many are waiting.
    pub(crate) fn file_question(
        &self,
        id: &SandboxId,
        question: Question,
        step: Option<String>,
        policy: &Policy,
    ) -> Result<Option<Approval>> {
        let hold = &question.hold;
        let is_release = |kind: HoldKind| kind == HoldKind::Release;
        if is_release(hold.kind) && self.has_approval(id, hold)? {
            return Ok(None);
        }
        let current = self.approvals(Some(id), false)?;
        let is_pending = |known: &&Approval| known.status == ApprovalStatus::Pending;
        // A repeat may have crossed the answer on its way.
        let same = current.iter().rfind(|known| {
            (known.kind, &known.target, &known.credential) == (hold.kind, &hold.target, &hold.credential)
                && (is_pending(known) || question.is_repeat)
        });
        if let Some(same) = same {
            let update = "UPDATE approvals SET requests = ? WHERE id = ?";
            self.connection
                .execute(update, params![same.requests.saturating_add(question.requests), same.id])?;
            return Ok(None);
        }
        // A broker keeps to the limit by itself, but forgets its questions when it is restarted.
        let waiting =
            current.iter().filter(is_pending).filter(|known| is_release(known.kind) == is_release(hold.kind));
        if waiting.count() >= policy.approvals.max_pending * if is_release(hold.kind) { 1 } else { ASKERS } {
            return Ok(None);
        }
        let approval = Approval::new(id, question, step, SystemTime::now() + policy.approvals.max_age)?;
        self.store_approval(&approval)?;
        Ok(Some(approval))
    }

    /// How many questions of the sandboxes that this instance serves are waiting.
    pub(crate) fn count_pending(&self, instance: &str) -> Result<u64> {
        let query = "SELECT count(*) FROM approvals CROSS JOIN sandboxes ON sandboxes.id = sandbox
                     WHERE expires > ? AND status = 'pending' AND instance = ?";
        Ok(self.connection.query_row(query, [&now(), instance], |row| row.get::<_, i64>(0))?.unsigned_abs())
    }

    pub(crate) fn forget_approval(&self, id: &str) -> Result<()> {
        Ok(self.connection.execute("DELETE FROM approvals WHERE id = ?", [id]).map(drop)?)
    }

    /// Whether it has ever been asked about.
    fn has_approval(&self, sandbox: &SandboxId, hold: &Hold) -> Result<bool> {
        let query = "SELECT 1 FROM approvals WHERE sandbox = ? AND kind = ? AND target = ?";
        let found =
            self.connection.query_row(query, [sandbox.as_str(), hold.kind.name(), &hold.target], |_| Ok(()));
        Ok(found.optional()?.is_some())
    }

    pub(crate) fn store_approval(&self, approval: &Approval) -> Result<()> {
        let Approval { id, sandbox, status, kind, target, credential, rule, step, facts, .. } = approval;
        let Approval { requests, asked, expires, uses, operator, note, decided, .. } = approval;
        let insert =
            "INSERT OR REPLACE INTO approvals VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        let (status, facts) = (status.name(), serde_json::to_string(facts)?);
        self.connection.prepare_cached(insert)?.execute(params![
            id,
            sandbox.as_str(),
            status,
            kind.name(),
            target,
            credential,
            rule,
            step,
            facts,
            requests,
            asked,
            expires,
            uses,
            operator,
            note,
            decided
        ])?;
        Ok(())
    }
}
