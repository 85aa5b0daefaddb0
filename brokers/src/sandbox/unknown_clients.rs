//! Limits how many refusals of unknown clients are recorded, since anyone on the network can be one.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const PERIOD: Duration = Duration::from_secs(60);
/// So that one address can't hide the others.
const MAX_FROM_EACH: u32 = 20;
const MAX_FROM_ALL: u32 = 600;

/// The counts of the unknown clients' refusals in the current period.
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
    /// Counts a refusal. If it is to be recorded, returns how many before it were not.
    pub(crate) fn admit(&self, peer: IpAddr) -> Option<u64> {
        self.0.lock().admit(Some(peer), Instant::now())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_from_many_addresses_is_bounded_and_counted() {
        let mut period = Period::default();
        let start = Instant::now();
        let from = |number: u32| Some(IpAddr::from(number.to_be_bytes()));
        let recorded = (0..5000).filter(|number| period.admit(from(*number), start).is_some()).count();
        assert_eq!((recorded, period.by_address.len()), (600, 600));
        assert_eq!(period.admit(from(0), start + PERIOD), Some(4400));
    }
}
