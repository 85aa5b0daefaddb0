//! The table of questions and their answers.

use std::time::SystemTime;

use anyhow::Result;
use outgate_link::Question;
use outgate_policy::{Hold, HoldKind, Policy};
use outgate_trace::SandboxId;
use rusqlite::{OptionalExtension, params};
use serde::de::DeserializeOwned;

use crate::Database;
use crate::approvals::{Approval, ApprovalStatus};
use crate::database::now;
use crate::error::NotFound;

/// The fetch broker, the package broker and the reviewer.
const ASKERS: usize = 3;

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
        let mut found = query.query_and_then(values, approval_from)?.collect::<Result<Vec<_>>>()?;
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
        let status = status.name();
        let facts = serde_json::to_string(facts)?;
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

fn approval_from(row: &rusqlite::Row<'_>) -> Result<Approval> {
    fn word<T: DeserializeOwned>(row: &rusqlite::Row<'_>, column: &str) -> Result<T> {
        Ok(serde_json::from_value(row.get::<_, String>(column)?.into())?)
    }
    let expires: String = row.get("expires")?;
    let status = match word(row, "status")? {
        ApprovalStatus::Pending if expires <= now() => ApprovalStatus::Unanswered,
        ApprovalStatus::Approved if expires <= now() => ApprovalStatus::Expired,
        status => status,
    };
    Ok(Approval {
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
