//! Tracks open streams, so that each is closed when its rule or grant is withdrawn.

use std::any::Any;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use outgate_policy::{Reason, Refusal};

use crate::Service;
use crate::connection_context::ConnectionContext;
use crate::sandbox_state::SandboxState;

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

pub(crate) struct OpenStream {
    pub(crate) caller: ConnectionContext,
    pub(crate) address: OnceLock<IpAddr>,
    basis: Basis,
}

#[derive(Default)]
pub(crate) struct OpenStreams {
    /// The sandbox's service under the rules in force, and how many it has had before.
    pub(crate) latest: Option<(Weak<dyn Served>, u64)>,
    open: BTreeMap<u64, Arc<OpenStream>>,
    next_key: u64,
}

/// While this is held, its connection is cut if what it rests on goes.
pub struct StreamGuard {
    sandbox_state: Arc<SandboxState>,
    key: u64,
    pub(crate) open_stream: Arc<OpenStream>,
}

/// Streams that have been cut, and may not yet have recorded their ends.
#[derive(Default)]
pub(crate) struct Draining(Vec<Weak<OpenStream>>);

impl OpenStreams {
    pub(crate) fn add(&mut self, sandbox_state: &Arc<SandboxState>, basis: Basis) -> StreamGuard {
        let caller = ConnectionContext::current().unwrap_or_default();
        let open_stream = Arc::new(OpenStream { caller, address: OnceLock::new(), basis });
        self.next_key += 1;
        self.open.insert(self.next_key, open_stream.clone());
        StreamGuard { sandbox_state: sandbox_state.clone(), key: self.next_key, open_stream }
    }

    pub(crate) fn all(&self) -> Draining {
        Draining(self.open.values().map(Arc::downgrade).collect())
    }

    pub(crate) fn recheck(&self, service: &dyn Any) -> Draining {
        self.cut_if(|open_stream| {
            let Basis::Rules(recheck) = &open_stream.basis else { return None };
            let refusal = recheck(service, open_stream.address.get().copied()).err()?;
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
    pub(crate) fn recheck_grants(&self, why_gone: impl Fn(&str) -> Option<Refusal>) -> Draining {
        self.cut_if(|open_stream| if let Basis::Grant(id) = &open_stream.basis { why_gone(id) } else { None })
    }

    fn cut_if(&self, cause: impl Fn(&OpenStream) -> Option<Refusal>) -> Draining {
        let cut = |open_stream: &&Arc<OpenStream>| {
            cause(open_stream).map(|cause| open_stream.caller.cut(cause)).is_some()
        };
        Draining(self.open.values().filter(cut).map(Arc::downgrade).collect())
    }
}

impl Drop for StreamGuard {
    fn drop(&mut self) {
        self.sandbox_state.open_streams.lock().open.remove(&self.key);
    }
}

impl Draining {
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

    /// Returns whether they all did within `timeout`.
    pub(crate) fn wait(mut self, timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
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
