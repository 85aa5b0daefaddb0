//! A sandbox's grants, their uses, and its open questions, as one broker knows them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use outgate_link::{Grant, GrantStatus, Question};
use outgate_policy::{Hold, Reason, Refusal};
use outgate_trace::{Event, EventKind, field};
use tokio::sync::Notify;

/// The operators' answers to one sandbox's questions, and the questions that have none yet.
#[derive(Default)]
pub(crate) struct Approvals {
    grants: Vec<Grant>,
    /// By the grant's ID.
    pub(super) used: HashMap<String, u32>,
    /// With when each was first asked.
    pub(super) open: HashMap<Hold, (Question, Instant)>,
    pub(super) answered: Arc<Notify>,
}

impl Approvals {
    pub(crate) fn replay(&mut self, event: &Event) {
        if let Some(id) = event.get(field::GRANT).filter(|_| event.kind() == EventKind::GrantUse) {
            *self.used.entry(id.to_owned()).or_default() += 1;
        }
    }

    /// Replaces the grants, and wakes the requests that wait. Returns when each new grant expires.
    pub(super) fn replace_grants(&mut self, grants: Vec<Grant>) -> Vec<SystemTime> {
        let mut expiries = Vec::new();
        for grant in grants.iter().filter(|grant| !self.grants.iter().any(|known| known.id == grant.id)) {
            self.open.remove(&grant.hold);
            expiries.push(grant.expires);
        }
        self.grants = grants;
        self.answered.notify_waiters();
        expiries
    }

    /// Why a grant no longer holds: it has expired or been revoked.
    pub(super) fn why_gone(&self, id: &str) -> Option<Refusal> {
        self.current().find(|grant| grant.id == id).map_or_else(|| Some(expired()), refusal_by)
    }

    pub(super) fn current(&self) -> impl Iterator<Item = &Grant> {
        self.grants.iter().filter(|grant| grant.expires > SystemTime::now())
    }

    /// The ID of a grant with a use left. `None` if nobody has answered.
    pub(super) fn answer(&self, hold: &Hold) -> Option<Result<String, Refusal>> {
        let about = || self.current().filter(|grant| grant.hold == *hold);
        let has_a_use = |grant: &&Grant| match grant.answer {
            GrantStatus::Approved(uses) => {
                uses.is_none_or(|uses| self.used.get(&grant.id).is_none_or(|n| *n < uses))
            }
            GrantStatus::Denied | GrantStatus::Revoked => false,
        };
        about()
            .find(has_a_use)
            .map(|grant| Ok(grant.id.clone()))
            .or_else(|| about().find_map(refusal_by).map(Err))
    }
}

pub(super) fn refusal_by(Grant { id, hold, answer, .. }: &Grant) -> Option<Refusal> {
    let (reason, what) = match answer {
        GrantStatus::Approved(_) => return None,
        GrantStatus::Denied => (Reason::ApprovalDenied, "denied"),
        GrantStatus::Revoked => (Reason::GrantRevoked, "revoked the grant for"),
    };
    let fix = format!("an operator can undo that with `outgate approvals approve {id}`");
    Some(Refusal::new(reason, format!("an operator has {what} {}", hold.target), fix).by(rule_of(id)))
}

pub(super) fn expired() -> Refusal {
    Refusal::new(Reason::GrantExpired, "the grant for this has expired", "ask again")
}

pub(super) fn rule_of(grant: &str) -> String {
    format!("grant {grant}")
}
