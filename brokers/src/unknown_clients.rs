//! Refuses the clients that belong to no open sandbox. Anyone on the network can be one, so only so many are
//! recorded.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use outgate_policy::{Reason, Refusal};
use outgate_trace::Entry;
use parking_lot::Mutex;

use crate::connection_context::ConnectionContext;
use crate::ledger::refused;
use crate::sandbox_state::SandboxState;

const PERIOD: Duration = Duration::from_secs(60);
/// So that one address can't hide the others.
const MAX_FROM_EACH: u32 = 20;
const MAX_FROM_ALL: u32 = 600;

#[derive(Default)]
pub(crate) struct UnknownClients(Mutex<Period>);

#[derive(Default)]
struct Period {
    began: Option<Instant>,
    by_address: HashMap<Option<IpAddr>, u32>,
    recorded: u32,
    /// Since the last one that was recorded.
    skipped: u64,
}

impl UnknownClients {
    /// Whatever else is wrong with it, an unknown client learns nothing of the policy.
    pub(crate) fn refuse(&self, sandbox_state: &Arc<SandboxState>, entry: Entry) -> Refusal {
        let peer = ConnectionContext::current().and_then(|caller| caller.peer());
        let refusal = unknown_client(peer);
        match self.0.lock().admit(peer, Instant::now()) {
            Some(skipped) => {
                let entry = Entry { rule: None, ..entry }.with("client", peer.map(|ip| ip.to_string()));
                _ = sandbox_state.record(refused(entry.with("skipped", skipped), &refusal));
            }
            None => _ = sandbox_state.broker_shared.unrecorded_unknown_clients.fetch_add(1, Relaxed),
        }
        refusal
    }
}

impl Period {
    /// If it is to be recorded: how many before it were not.
    fn admit(&mut self, peer: Option<IpAddr>, now: Instant) -> Option<u64> {
        if self.began.is_none_or(|began| now - began >= PERIOD) {
            *self = Self { began: Some(now), skipped: self.skipped, ..Self::default() };
        }
        if self.recorded == MAX_FROM_ALL || self.by_address.get(&peer) == Some(&MAX_FROM_EACH) {
            self.skipped += 1;
            return None;
        }
        self.recorded += 1;
        *self.by_address.entry(peer).or_default() += 1;
        Some(std::mem::take(&mut self.skipped))
    }
}

pub(crate) fn unknown_client(peer: Option<IpAddr>) -> Refusal {
    let address = peer.map_or("this client's address".to_owned(), |ip| format!("the address {ip}"));
    let fix = "an operator opens one with `outgate sandbox open`";
    Refusal::new(Reason::UnknownClient, format!("no open sandbox has {address}, or this client's token"), fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_from_many_addresses_is_bounded_and_counted() {
        let (mut period, start) = (Period::default(), Instant::now());
        let from = |number: u32| Some(IpAddr::from(number.to_be_bytes()));
        let recorded = (0..5000).filter(|number| period.admit(from(*number), start).is_some()).count();
        assert_eq!((recorded, period.by_address.len()), (600, 600));
        assert_eq!(period.admit(from(0), start + PERIOD), Some(4400));
    }
}
