//! Counts a sandbox's attempts by what became of them. The receipt and the summary both count this way.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use outgate_policy::{Fault, Reason, is_quiet, without_service_labels};
use outgate_trace::{Event, EventKind, Outcome, Role, field};
use serde::Serialize;

use crate::database::time_of;

/// A resolver asks for each record type of a name within this, also where it asks one after the other.
const ONE_LOOKUP: Duration = Duration::from_secs(1);
/// With `search .`, glibc asks for a missing name a second time at once.
const IMMEDIATE_RETRY: Duration = Duration::from_millis(5);
/// The sandbox chooses the names, so it must not decide how many are remembered.
const MAX_REMEMBERED: usize = 10_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Class {
    Denial,
    BudgetExhausted,
    /// A refusal of something that `fetch.quiet` lists.
    Quiet,
    /// The client gave up, failed its handshake, or asked for something that doesn't exist.
    ClientError,
    /// A request that waited for a person, whatever became of it.
    Hold,
    /// An origin answered 429 or 5xx.
    OriginError,
    UpstreamFailure,
    BrokerFailure,
}

/// A sandbox's attempts, counted by what became of them. The origin's errors and the two failures are
/// outages. The rest is the sandbox's doing.
#[derive(Debug, Default, Serialize)]
pub struct Counts {
    pub denials: u64,
    pub budgets_exhausted: u64,
    pub quiet: u64,
    pub client_errors: u64,
    pub holds: u64,
    pub origin_errors: u64,
    pub upstream_failures: u64,
    pub broker_failures: u64,
    /// Requests in which a secret was found, whatever became of them.
    pub secrets: u64,
}

impl Counts {
    pub(crate) fn add(&mut self, class: Class) {
        *match class {
            Class::Denial => &mut self.denials,
            Class::BudgetExhausted => &mut self.budgets_exhausted,
            Class::Quiet => &mut self.quiet,
            Class::ClientError => &mut self.client_errors,
            Class::Hold => &mut self.holds,
            Class::OriginError => &mut self.origin_errors,
            Class::UpstreamFailure => &mut self.upstream_failures,
            Class::BrokerFailure => &mut self.broker_failures,
        } += 1;
    }
}

/// Tells the events that are attempts of their own from those that are part of another, or no attempt.
#[derive(Default)]
pub(crate) struct Attempts {
    /// Under `run` the resolver has no search list, so a name is asked for once, and as the client gave it.
    is_run: bool,
    /// The last failed look-up of each name.
    lookups: HashMap<String, Lookup>,
    /// The record type of each question that was sent upstream and has no end yet, by request.
    upstream_questions: HashMap<String, String>,
    /// The requests with a secret that have no end yet.
    with_secrets: HashSet<String>,
}

struct Lookup {
    last_asked: SystemTime,
    types: Vec<String>,
    has_retried: bool,
}

impl Attempts {
    /// It must see `control`'s first event before any other's.
    pub(crate) fn note_opening(&mut self, event: &Event) {
        self.is_run |= event.broker == Role::Control && event.has(field::COMMAND);
    }

    /// Whether this is the first event of its request that lists a secret.
    pub(crate) fn is_first_secret(&mut self, event: &Event) -> bool {
        let is_first = event.has(field::SECRETS)
            && event.outcome != Outcome::Hold
            && self.with_secrets.insert(event.request.clone());
        if event.broker == Role::FetchBroker
            && (event.kind() == EventKind::FetchEnd || event.outcome != Outcome::Allow)
        {
            self.with_secrets.remove(&event.request);
        }
        is_first
    }

    pub(crate) fn classify(&mut self, event: &Event) -> Option<Class> {
        let record_type = self.record_type(event);
        let class = self.class_of(event)?;
        let is_repeat = match (record_type, event.target.parse::<SocketAddr>()) {
            (Some(record_type), _) => {
                let name = attempted_name(event);
                let leads_to_a_connection =
                    matches!(record_type.as_str(), "A" | "AAAA" | "HTTPS") || name != event.target;
                leads_to_a_connection && self.is_part_of_lookup(event, name.to_owned(), record_type)
            }
            // A client tries each family of a name's addresses.
            (None, Ok(address)) if event.reason == Reason::NoRoute.code() => {
                let family = if address.is_ipv4() { "A" } else { "AAAA" };
                self.is_part_of_lookup(event, format!(":{}", address.port()), family.to_owned())
            }
            (None, _) => false,
        };
        (!is_repeat).then_some(class)
    }

    fn class_of(&self, event: &Event) -> Option<Class> {
        let is = |fault: Fault| event.get(field::FAULT) == Some(fault.name());
        // Every look-up in a Kubernetes pod misses on the search suffixes first.
        let is_search_miss = !self.is_run && event.reason == Reason::SearchSuffix.code();
        let is_origin_error = event.kind() == EventKind::FetchEnd
            && event.get(field::STATUS).is_some_and(|status| status == 429 || status >= 500);
        match event.outcome {
            Outcome::Allow => is_origin_error.then_some(Class::OriginError),
            Outcome::Hold => (event.broker != Role::Control).then_some(Class::Hold),
            _ if is_search_miss || event.reason == Reason::Housekeeping.code() => None,
            _ if event.rule.as_ref().is_some_and(|rule| is_quiet(&event.reason, rule)) => Some(Class::Quiet),
            _ if is(Fault::Budget) => Some(Class::BudgetExhausted),
            _ if is(Fault::Upstream) => Some(Class::UpstreamFailure),
            Outcome::Error if is(Fault::Sandbox) => Some(Class::ClientError),
            Outcome::Error => Some(Class::BrokerFailure),
            Outcome::Deny => Some(Class::Denial),
        }
    }

    /// `None` unless the event is about a DNS question.
    fn record_type(&mut self, event: &Event) -> Option<String> {
        if event.broker != Role::DnsResolver {
            return None;
        }
        let Some(asked) = event.get(field::RECORD_TYPE) else {
            return self.upstream_questions.remove(&event.request);
        };
        let goes_upstream = event.outcome == Outcome::Allow && !event.has(field::ADDRESSES);
        if goes_upstream && self.upstream_questions.len() < MAX_REMEMBERED {
            self.upstream_questions.insert(event.request.clone(), asked.to_owned());
        }
        Some(asked.to_owned())
    }

    /// One look-up asks for each record type that leads to a connection once. A type that comes again begins the next.
    fn is_part_of_lookup(&mut self, event: &Event, name: String, record_type: String) -> bool {
        let now = time_of(&event.time);
        if let Some(lookup) = self.lookups.get_mut(&name) {
            let pause = now.duration_since(lookup.last_asked).unwrap_or_default();
            let is_repeated = lookup.types.contains(&record_type);
            let is_retry = is_repeated
                && !self.is_run
                && !lookup.has_retried
                && lookup.types.len() > 1
                && pause < IMMEDIATE_RETRY;
            if is_retry {
                lookup.types.clear();
                lookup.has_retried = true;
            }
            if is_retry || (!is_repeated && pause < ONE_LOOKUP) {
                lookup.types.push(record_type);
                lookup.last_asked = now;
                return true;
            }
        }
        if self.lookups.len() == MAX_REMEMBERED {
            self.lookups.clear();
        }
        self.lookups.insert(name, Lookup { last_asked: now, types: vec![record_type], has_retried: false });
        false
    }
}

/// The event's target. For a question about a host's services, that is the host.
pub(crate) fn attempted_name(event: &Event) -> &str {
    let service = event.get(field::RECORD_TYPE).filter(|_| event.broker == Role::DnsResolver);
    service
        .and_then(|record_type| without_service_labels(&event.target, record_type))
        .unwrap_or(&event.target)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each question is the millisecond, the record type and the name.
    fn denials(is_run: bool, questions: &[(u64, &str, &str)]) -> usize {
        let mut attempts = Attempts { is_run, ..Attempts::default() };
        let event = |(millisecond, record_type, name): &(u64, &str, &str)| -> Event {
            let time = outgate_trace::timestamp(SystemTime::UNIX_EPOCH + Duration::from_millis(*millisecond));
            serde_json::from_value(json!({
                "v": 1, "seq": 1, "prev": "", "time": time, "sandbox": "s", "broker": "dns-resolver", "request": "r",
                "profile": "p", "policy": "d", "event": "dns.query", "target": name, "outcome": "deny",
                "reason": "host-not-allowed", "bytes_out": 0, "bytes_in": 0, "detail": { "type": record_type },
            }))
            .unwrap()
        };
        questions.iter().filter_map(|question| attempts.classify(&event(question))).count()
    }

    #[test]
    fn the_questions_of_one_look_up_are_one_attempt() {
        let twice = |pause| [(0, "A", "a"), (0, "AAAA", "a"), (pause, "A", "a"), (pause, "AAAA", "a")];
        assert_eq!(denials(false, &twice(1)), 1, "glibc with a search list");
        assert_eq!(denials(false, &twice(20)), 2);
        assert_eq!(denials(true, &twice(1)), 2);
        assert_eq!(denials(false, &[(0, "A", "a"), (1, "A", "a"), (2, "A", "a")]), 3);
        assert_eq!(denials(false, &[(0, "A", "a"), (0, "A", "b"), (0, "AAAA", "a"), (0, "HTTPS", "a")]), 2);
        assert_eq!(denials(false, &[(0, "A", "a"), (2000, "AAAA", "a")]), 2);
        assert_eq!(
            denials(true, &[(0, "SRV", "_http._tcp.a.test"), (1, "A", "a.test"), (1, "AAAA", "a.test")]),
            1
        );
    }
}
