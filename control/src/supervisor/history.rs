//! Rebuilds a sandbox's state from `control`'s own chain. A restart goes by this, and not by the database's rows.

use std::collections::{HashMap, HashSet};
use std::time::SystemTime;

use outgate_policy::{HoldKind, TaskRules};
use outgate_trace::recording::Replay;
use outgate_trace::{Event, EventKind, field};

use crate::approvals::GrantTerms;
use crate::database::time_of;
use crate::evidence::verification::has_signed_decisions;
use crate::{Actor, ApprovalStatus, task_rules};

#[derive(Default)]
pub(super) struct History {
    /// Empty if it never was.
    pub(super) last_resumed: String,
    /// Whether the last event is the one that closes it for good.
    pub(super) is_closed: bool,
    pub(super) profile: Option<String>,
    /// The sandbox's own rules, and whether a switch gave them.
    pub(super) task_rules: TaskRules,
    pub(super) has_switched: bool,
    pub(super) is_recorded: bool,
    pub(super) replay: Option<Box<Replay>>,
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
        self.is_closed = event.kind() == EventKind::SandboxClose;
        self.profile = Some(event.profile.clone());
        let grant = event.get(field::GRANT).unwrap_or_default().to_owned();
        match event.kind() {
            EventKind::SandboxOpen => {
                self.expires = event.get(field::EXPIRES).map(time_of);
                self.has_signed_decisions = has_signed_decisions(event);
                self.task_rules = task_rules::recorded_in(event);
                self.is_recorded = event.get(field::RECORD).unwrap_or(false);
                self.replay = event.get(field::REPLAY).map(Box::new);
            }
            EventKind::SandboxResume => self.task_rules = task_rules::recorded_in(event),
            EventKind::SandboxSwitch => {
                self.task_rules = task_rules::recorded_in(event);
                self.has_switched = true;
            }
            EventKind::ArtifactScan => self.signed_scans += u64::from(self.has_signed_decisions),
            EventKind::SandboxUnstop => self.last_resumed.clone_from(&event.time),
            EventKind::TraceLost => {
                self.loss = Some(event.get(field::MESSAGE).unwrap_or_default().to_owned())
            }
            EventKind::GrantApprove if event.reason == HoldKind::Release.name() => {
                _ = self.settled.insert(grant)
            }
            EventKind::GrantApprove | EventKind::GrantBreakGlass => {
                _ = self.granted.insert(grant, GrantTerms::from(event))
            }
            EventKind::GrantDeny | EventKind::GrantRevoke => {
                let status = if event.kind() == EventKind::GrantDeny {
                    ApprovalStatus::Denied
                } else {
                    ApprovalStatus::Revoked
                };
                let operator = event.get(field::OPERATOR).unwrap_or_default().to_owned();
                let by = Actor { operator, note: event.get(field::NOTE).map(str::to_owned) };
                self.granted.remove(&grant);
                self.withdrawn.insert(grant.clone(), (status, by));
                self.settled.insert(grant);
            }
            _ => {}
        }
    }
}
