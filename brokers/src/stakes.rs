//! What each open stream rests on, so that it is cut when that goes.

use std::any::Any;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use outgate_policy::{Reason, Refusal};

use crate::Service;
use crate::caller::Caller;
use crate::life::Life;

/// A [`Service`] of any broker.
pub(crate) trait Served: Any + Send + Sync {
    fn rest(&self);
}

impl<S: Service> Served for S {
    fn rest(&self) {
        Service::rest(self);
    }
}

/// Is given the service under the new rules, and the address that was dialled.
pub(crate) type Recheck = Box<dyn Fn(&dyn Any, Option<IpAddr>) -> Result<(), Refusal> + Send + Sync>;

pub(crate) enum Basis {
    Rules(Recheck),
    Grant(String),
}

pub(crate) struct Staked {
    pub(crate) caller: Caller,
    pub(crate) address: OnceLock<IpAddr>,
    basis: Basis,
}

#[derive(Default)]
pub(crate) struct Stakes {
    /// The sandbox's service under the rules in force, and how many it has had before.
    pub(crate) latest: Option<(Weak<dyn Served>, u64)>,
    open: BTreeMap<u64, Arc<Staked>>,
    next_key: u64,
}

/// While this is held, its connection is cut if what it rests on goes.
pub struct Stake {
    life: Arc<Life>,
    key: u64,
    pub(crate) staked: Arc<Staked>,
}

/// Streams that have been cut, and may not yet have recorded their ends.
#[derive(Default)]
pub(crate) struct Ending(Vec<Weak<Staked>>);

impl Stakes {
    pub(crate) fn add(&mut self, life: &Arc<Life>, basis: Basis) -> Stake {
        let caller = Caller::current().unwrap_or_default();
        let staked = Arc::new(Staked { caller, address: OnceLock::new(), basis });
        self.next_key += 1;
        self.open.insert(self.next_key, staked.clone());
        Stake { life: life.clone(), key: self.next_key, staked }
    }

    pub(crate) fn all(&self) -> Ending {
        Ending(self.open.values().map(Arc::downgrade).collect())
    }

    pub(crate) fn recheck(&self, service: &dyn Any) -> Ending {
        self.cut_if(|staked| {
            let Basis::Rules(recheck) = &staked.basis else { return None };
            let refusal = recheck(service, staked.address.get().copied()).err()?;
            Some(match refusal.reason {
                Reason::RuleWithdrawn => refusal,
                _ => Refusal {
                    reason: Reason::RuleWithdrawn,
                    message: format!("the rules changed, and now {}", refusal.message),
                    ..refusal
                },
            })
        })
    }

    /// `why_gone` is asked about each grant that something rests on.
    pub(crate) fn recheck_grants(&self, why_gone: impl Fn(&str) -> Option<Refusal>) -> Ending {
        self.cut_if(|staked| if let Basis::Grant(id) = &staked.basis { why_gone(id) } else { None })
    }

    fn cut_if(&self, cause: impl Fn(&Staked) -> Option<Refusal>) -> Ending {
        let cut = |staked: &&Arc<Staked>| cause(staked).map(|cause| staked.caller.cut(cause)).is_some();
        Ending(self.open.values().filter(cut).map(Arc::downgrade).collect())
    }
}

impl Drop for Stake {
    fn drop(&mut self) {
        self.life.stakes.lock().open.remove(&self.key);
    }
}

impl Ending {
    pub(crate) fn add(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    /// Forgets those that have ended, and returns the rest.
    pub(crate) fn remaining(&mut self) -> Self {
        self.0.retain(|stream| stream.strong_count() > 0);
        Self(self.0.clone())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns whether they all did within `patience`.
    pub(crate) fn wait(mut self, patience: Duration) -> bool {
        let deadline = Instant::now() + patience;
        while let Some(last) = self.0.last() {
            match last.strong_count() {
                0 => drop(self.0.pop()),
                _ if Instant::now() > deadline => return false,
                _ => std::thread::sleep(Duration::from_millis(1)),
            }
        }
        true
    }
}

/// For a stream that the new rules would allow too, but not on the terms on which it began.
pub fn tightened() -> Refusal {
    let message = "the rules changed, and now put other limits or checks on this";
    Refusal::new(Reason::RuleWithdrawn, message, "send it again")
}
