//! An approval: a question and its answer. A grant keeps the ID of the question that it answers.

use std::time::SystemTime;

use anyhow::Result;
use outgate_link::{Grant, GrantStatus, Question};
use outgate_policy::{Hold, HoldKind};
use outgate_trace::{Event, SandboxId, field, is_recorded_as, random_hex, redact, timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Actor;
use crate::database::{now, time_of};

/// A question to an operator, with its answer if it has one.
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
    pub facts: Map<String, Value>,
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

/// How far an approval has got.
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
            credential: event.get(field::CREDENTIAL).map(str::to_owned),
            expires: event.get(field::EXPIRES).unwrap_or_default().to_owned(),
            uses: event.get(field::USES),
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
    pub(crate) fn recorded_facts(&self) -> Map<String, Value> {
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
            ApprovalStatus::Approved => GrantStatus::Approved(self.uses),
            ApprovalStatus::Denied => GrantStatus::Denied,
            ApprovalStatus::Revoked => GrantStatus::Revoked,
            _ => return None,
        };
        let hold = Hold { kind: self.kind, target: self.target.clone(), credential: self.credential.clone() };
        Some(Grant { id: self.id.clone(), hold, answer, expires: time_of(&self.expires) })
    }
}
