//! What `control`'s own chain says of a sandbox. A restart goes by this, and not by the database's rows.

use std::collections::{HashMap, HashSet};

use outgate_policy::HoldKind;
use outgate_trace::{Event, LOST_EVENT};

use super::granting::{APPROVE_EVENT, DENY_EVENT, REVOKE_EVENT};
use super::stopping::{STOP_EVENT, UNSTOP_EVENT};
use crate::Decider;
use crate::approvals::GrantTerms;

#[derive(Default)]
pub(super) struct History {
    pub(super) is_stopped: bool,
    /// Empty if it never was.
    pub(super) last_resumed: String,
    /// Whether the last event is the one that closes it for good.
    pub(super) is_closed: bool,
    pub(super) profile: Option<String>,
    /// What has been lost of its evidence.
    pub(super) loss: Option<String>,
    /// The grants that have been made and not revoked, by ID.
    pub(super) granted: HashMap<String, GrantTerms>,
    /// Who revoked each of the others.
    pub(super) revokers: HashMap<String, Decider>,
    /// The grants whose last answer is in the trace.
    pub(super) settled: HashSet<String>,
}

impl History {
    pub(super) fn replay(&mut self, event: &Event) {
        self.is_closed = event.event == "sandbox.close";
        self.profile = Some(event.profile.clone());
        let grant = event.text("grant").unwrap_or_default().to_owned();
        match event.event.as_str() {
            STOP_EVENT => self.is_stopped = true,
            UNSTOP_EVENT => {
                self.is_stopped = false;
                self.last_resumed.clone_from(&event.time);
            }
            LOST_EVENT => self.loss = Some(event.text("message").unwrap_or_default().to_owned()),
            APPROVE_EVENT if event.reason == HoldKind::Release.name() => _ = self.settled.insert(grant),
            APPROVE_EVENT | outgate_trace::GLASS_EVENT => {
                _ = self.granted.insert(grant, GrantTerms::from(event))
            }
            DENY_EVENT | REVOKE_EVENT => {
                if self.granted.remove(&grant).is_some() {
                    let operator = event.text("operator").unwrap_or_default().to_owned();
                    self.revokers.insert(
                        grant.clone(),
                        Decider { operator, note: event.text("note").map(str::to_owned) },
                    );
                }
                self.settled.insert(grant);
            }
            _ => {}
        }
    }
}
