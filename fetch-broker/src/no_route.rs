//! Records the connections that tried to go round the brokers. The kernel has refused them already.

use std::collections::HashMap;

use outgate_brokers::{ConnectionContext, Rejection};
use outgate_policy::{Reason, Refusal};
use outgate_trace::{Entry, EventKind, field};

use crate::FetchBroker;

/// A port scan must not fill the trace, and one client's retries must not hide another's attempt.
const MAX_EVENTS: u32 = 1000;
const MAX_EVENTS_FOR_A_TARGET: u32 = 10;

/// How many attempts have been recorded.
#[derive(Default)]
pub(crate) struct Attempts {
    by_target: HashMap<Rejection, u32>,
    total: u32,
}

impl FetchBroker {
    pub(crate) fn record_no_route(&self, context: &ConnectionContext, rejection: Rejection) {
        let is_last = {
            let mut attempts = self.no_route.lock();
            if attempts.total == MAX_EVENTS {
                return;
            }
            let count = attempts.by_target.entry(rejection).or_default();
            if *count == MAX_EVENTS_FOR_A_TARGET {
                return;
            }
            *count += 1;
            attempts.total += 1;
            attempts.total == MAX_EVENTS
        };
        let Rejection { protocol, destination } = rejection;
        let mut entry =
            Entry::new(EventKind::FetchConnection, destination.to_string()).with(field::PROTOCOL, protocol);
        let mut refusal = self.explain_no_route(rejection);
        if is_last {
            entry.set(field::LAST_RECORDED, true);
            refusal.message += &format!("; after these {MAX_EVENTS} attempts, no more are recorded");
        }
        self.sandbox.refuse(context, entry, refusal);
    }

    fn explain_no_route(&self, Rejection { protocol, destination }: Rejection) -> Refusal {
        let listeners = &self.dialler.own_addresses().listeners;
        let is_at_a_broker = listeners.iter().any(|listener| listener.ip() == destination.ip());
        let port = destination.port();
        let fix = match protocol {
            "tcp" if is_at_a_broker => {
                format!("if an allowed host was wanted on this port, add {port} to its rule's ports")
            }
            "tcp" => {
                "connect by a name that a rule allows; for a server on the host's loopback, use --forward"
                    .to_owned()
            }
            _ if port == 53 => "ask the resolver in /etc/resolv.conf".to_owned(),
            _ => "only TCP leaves the sandbox; have the client use that".to_owned(),
        };
        Refusal::new(Reason::NoRoute, format!("nothing leads to {destination} over {protocol}"), fix)
    }
}
