//! Sums one sandbox's attempts by host, reason and package. Questions over a batch add these up.

use std::collections::BTreeMap;

use outgate_policy::{Host, is_tripwire};
use outgate_trace::{Artifact, Event, EventKind, Outcome, Role, field, reason};
use serde::{Deserialize, Serialize};

use super::counts::{Class, attempted_name};
use super::receipt::{delivers_a_package, host_of};

/// A sandbox chooses the keys, so it must not decide how long their lists get.
const MAX_KEYS: usize = 10_000;
/// The key of all that come after those.
const OTHERS: &str = "(others)";

/// How many attempts were allowed, were refused, and met an outage.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcomes {
    pub allowed: u64,
    pub refused: u64,
    /// An origin's 429 or 5xx, or a failure of the upstream or of a broker.
    pub failed: u64,
}

impl Outcomes {
    const ALLOWED: Self = Self { allowed: 1, refused: 0, failed: 0 };
    const REFUSED: Self = Self { allowed: 0, refused: 1, failed: 0 };
    const FAILED: Self = Self { allowed: 0, refused: 0, failed: 1 };

    pub fn add(&mut self, other: Self, times: u64) {
        self.allowed += other.allowed * times;
        self.refused += other.refused * times;
        self.failed += other.failed * times;
    }
}

/// One sandbox's figures as a whole.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Overall {
    #[serde(flatten)]
    pub outcomes: Outcomes,
    pub tripwires: u64,
    /// Those that were charged under metered rules.
    pub tokens: u64,
    pub bytes_out: u64,
}

pub(crate) type ByKey = BTreeMap<String, Outcomes>;

/// All that the index has of one sandbox.
#[derive(Default)]
pub(crate) struct Totals {
    pub(crate) overall: Overall,
    pub(crate) hosts: ByKey,
    pub(crate) reasons: ByKey,
    pub(crate) packages: ByKey,
    pub(crate) tripwires: ByKey,
}

impl Totals {
    pub(crate) fn lists(&self) -> [&ByKey; 4] {
        [&self.hosts, &self.reasons, &self.packages, &self.tripwires]
    }

    /// `class` is what became of the event, if it is an attempt that failed.
    pub(crate) fn add(&mut self, event: &Event, class: Option<Class>) {
        let (outcome, why) = match class {
            Some(Class::Denial | Class::BudgetExhausted) => (Outcomes::REFUSED, event.reason.as_str()),
            Some(Class::UpstreamFailure | Class::BrokerFailure) => (Outcomes::FAILED, event.reason.as_str()),
            Some(Class::OriginError) => (Outcomes::FAILED, "origin-error"),
            _ if is_allowed_attempt(event) => (Outcomes::ALLOWED, "allowed"),
            _ => return,
        };
        self.overall.outcomes.add(outcome, 1);
        count(&mut self.reasons, why, outcome);
        match event.broker {
            Role::FetchBroker | Role::DnsResolver => {
                let name = attempted_name(event);
                let host = host_of(name).or_else(|| Some(Host::parse(name)?.to_string()));
                count(&mut self.hosts, host.as_deref().unwrap_or("(none)"), outcome);
            }
            Role::PkgBroker if event.target.starts_with("pkg:") => {
                count(&mut self.packages, event.target.split('?').next().unwrap_or_default(), outcome);
            }
            _ => {}
        }
        if let Some(rule) = event.rule.as_ref().filter(|rule| is_tripwire(&event.reason, rule)) {
            self.overall.tripwires += 1;
            count(&mut self.tripwires, rule, outcome);
        }
    }
}

/// A request, a tunnel that was relayed unread, a package's file or an upload.
fn is_allowed_attempt(event: &Event) -> bool {
    match event.kind() {
        EventKind::FetchRequest => event.outcome == Outcome::Allow,
        // Only its end says whether a tunnel was inspected, and only a request's target is a URL.
        EventKind::FetchEnd => {
            event.reason != reason::INSPECTED && !event.target.contains("://") && event.has(field::ADDRESS)
        }
        _ => delivers_a_package(event) || Artifact::from_event(event).is_some(),
    }
}

fn count(list: &mut ByKey, key: &str, outcome: Outcomes) {
    let key = if list.len() < MAX_KEYS || list.contains_key(key) { key } else { OTHERS };
    match list.get_mut(key) {
        Some(known) => known.add(outcome, 1),
        None => _ = list.insert(key.to_owned(), outcome),
    }
}
