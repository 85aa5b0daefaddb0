//! The health and the counters that `control` reports. No sandbox chooses any name in them.

use std::collections::BTreeMap;

use outgate_link::{GrantStatus, Report};
use outgate_policy::HoldKind;
use outgate_trace::Role;
use serde::{Deserialize, Serialize};

use super::Control;
use super::broker_process::Phase;
use crate::Kind;
use crate::telemetry::Deliveries;

/// Well above the reason codes that there are, and a bound on what a broker that was taken over could add.
const MAX_REASONS: usize = 256;
/// How many rules have metrics of their own, in the order of their first use.
const MAX_RULES: usize = 1000;
const MAX_RULE_ID_BYTES: usize = 512;
/// How many sandboxes that have lost evidence are named.
const MAX_NAMED: usize = 10;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Status {
    /// Why it is not ready. Empty if it is.
    pub(crate) troubles: Vec<String>,
    pub(crate) policy: String,
    pub(crate) brokers: BTreeMap<Role, BrokerStatus>,
    pub(crate) broker_exits: BTreeMap<Role, u64>,
    /// By the fetch rule's ID.
    #[serde(default)]
    pub(crate) rules: BTreeMap<String, outgate_trace::RuleUsage>,
    pub(crate) open: u64,
    pub(crate) stopped: u64,
    pub(crate) closed: u64,
    pub(crate) pending_approvals: u64,
    pub(crate) broken_glass: u64,
    pub(crate) reloads: u64,
    pub(crate) failed_reloads: u64,
    pub(crate) collector: Deliveries,
    pub(crate) webhook: Deliveries,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct BrokerStatus {
    pub(crate) is_up: bool,
    pub(crate) connections: u64,
    /// By outcome, and then by reason.
    pub(crate) events: BTreeMap<String, BTreeMap<String, u64>>,
    pub(crate) bytes_out: u64,
    pub(crate) bytes_in: u64,
    pub(crate) unrecorded_unknown_clients: u64,
}

impl Status {
    pub(super) fn add(&mut self, role: Role, report: &mut Report) {
        let (broker, add) =
            (self.brokers.entry(role).or_default(), |sum: &mut u64, more| *sum = sum.saturating_add(more));
        for (outcome, reason, count) in report.events.drain(..) {
            let known = broker.events.entry(outcome.to_string()).or_default();
            let is_a_code =
                reason.len() <= 40 && reason.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-');
            if is_a_code && (known.len() < MAX_REASONS || known.contains_key(&reason)) {
                add(known.entry(reason).or_default(), count);
            }
        }
        add(&mut broker.bytes_out, report.bytes_out);
        add(&mut broker.bytes_in, report.bytes_in);
        add(&mut broker.unrecorded_unknown_clients, report.unrecorded_unknown_clients);
        for (rule, usage) in std::mem::take(&mut report.rules) {
            if rule.len() <= MAX_RULE_ID_BYTES
                && (self.rules.len() < MAX_RULES || self.rules.contains_key(&rule))
            {
                self.rules.entry(rule).or_default().absorb(usage);
            }
        }
    }
}

impl Control {
    pub(super) fn status(&self) -> Status {
        let mut status = Status { policy: self.current.policy().digest.clone(), ..self.counts.clone() };
        for broker_process in &self.broker_processes {
            let broker = status.brokers.entry(broker_process.role).or_default();
            (broker.is_up, broker.connections) =
                (broker_process.phase == Phase::Serving, broker_process.last_report.connections);
            let trouble = if broker.is_up || self.ending.is_some() {
                broker_process.last_report.trouble.as_deref()
            } else {
                Some("it is not running")
            };
            let is_overdue = broker_process.link.as_ref().is_some_and(|link| link.is_flush_overdue());
            let trouble = trouble.or(is_overdue.then_some("its trace has not been flushed for too long"));
            status.troubles.extend(trouble.map(|trouble| format!("{}: {trouble}", broker_process.role)));
        }
        status.troubles.extend(self.state_watch.loss.clone());
        let lost = self.sandboxes.values().filter(|managed| managed.history.loss.is_some()).take(MAX_NAMED);
        status.troubles.extend(lost.map(|managed| format!("evidence of {} is lost; close it", managed.id)));
        status.troubles.extend(self.check_not_ending().err().map(|error| error.to_string()));

        for managed in self
            .sandboxes
            .values()
            .filter(|managed| managed.lease.is_some() || self.launch.kind != Kind::Appliance)
        {
            let mut grants = self
                .kill_switch()
                .grants(&managed.id)
                .into_iter()
                .filter(|grant| matches!(grant.answer, GrantStatus::Approved(_)));
            status.open += 1;
            status.stopped += u64::from(self.kill_switch().is_stopped(&managed.id));
            status.broken_glass += u64::from(grants.any(|grant| grant.hold.kind == HoldKind::BreakGlass));
        }
        Status { collector: self.shipper.deliveries(), webhook: self.webhook.deliveries(), ..status }
    }
}
