//! Rebuilds a sandbox's state from `control`'s own chain. A restart goes by this, and not by the database's rows.

use std::collections::{HashMap, HashSet};
use std::time::SystemTime;

use outgate_policy::HoldKind;
use outgate_trace::{Event, LOST_EVENT};

use super::granting::{APPROVE_EVENT, DENY_EVENT, REVOKE_EVENT};
use super::stopping::{STOP_EVENT, UNSTOP_EVENT};
use crate::approvals::GrantTerms;
use crate::artifacts::SCAN_EVENT;
use crate::database::time_of;
use crate::verification::has_signed_decisions;
use crate::{Actor, ApprovalStatus};

#[derive(Default)]
pub(super) struct History {
    pub(super) is_stopped: bool,
    /// Empty if it never was.
    pub(super) last_resumed: String,
    /// Whether the last event is the one that closes it for good.
    pub(super) is_closed: bool,
    pub(super) profile: Option<String>,
    pub(super) expires: Option<SystemTime>,
    pub(super) has_signed_decisions: bool,
    /// How many decisions it has at least, since each scan is one.
    pub(super) signed_scans: u64,
    /// What has been lost of its evidence.
    pub(super) loss: Option<String>,
    /// The grants that have been made and not revoked, by ID.
    pub(super) granted: HashMap<String, GrantTerms>,
    /// The denials and revocations, and whose they were.
    pub(super) withdrawn: HashMap<String, (ApprovalStatus, Actor)>,
    /// The grants whose last answer is in the trace.
    pub(super) settled: HashSet<String>,
}

impl History {
    pub(super) fn replay(&mut self, event: &Event) {
        self.is_closed = event.event == "sandbox.close";
        self.profile = Some(event.profile.clone());
        let grant = event.text("grant").unwrap_or_default().to_owned();
        match event.event.as_str() {
            "sandbox.open" => {
                self.expires = event.text("expires").map(time_of);
                self.has_signed_decisions = has_signed_decisions(event);
            }
            SCAN_EVENT => self.signed_scans += u64::from(self.has_signed_decisions),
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
                let status =
                    if event.event == DENY_EVENT { ApprovalStatus::Denied } else { ApprovalStatus::Revoked };
                let operator = event.text("operator").unwrap_or_default().to_owned();
                let by = Actor { operator, note: event.text("note").map(str::to_owned) };
                self.granted.remove(&grant);
                self.withdrawn.insert(grant.clone(), (status, by));
                self.settled.insert(grant);
            }
            _ => {}
        }
    }
}
