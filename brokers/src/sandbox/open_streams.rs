//! Tracks open streams, so that each is closed when its rule or grant is withdrawn.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use outgate_policy::{Reason, Refusal};
use parking_lot::Mutex;

use crate::ConnectionContext;

/// Judges an open stream again under the rules in force. It is given the address that was dialled, if any.
pub struct Recheck(pub(crate) Box<dyn Fn(Option<IpAddr>) -> Result<(), Refusal> + Send + Sync>);

/// What allows a stream.
enum Basis {
    Rules(Recheck),
    /// The grant with this ID.
    Grant(String),
}

/// A request or a tunnel that is under way.
pub(crate) struct OpenStream {
    pub(crate) context: ConnectionContext,
    pub(crate) address: OnceLock<IpAddr>,
    basis: Basis,
}

impl OpenStream {
    fn recheck(&self) -> Result<(), Refusal> {
        match &self.basis {
            Basis::Rules(recheck) => recheck.0(self.address.get().copied()),
            Basis::Grant(_) => Ok(()),
        }
    }
}

/// The open streams of one sandbox.
#[derive(Clone, Default)]
pub(crate) struct OpenStreams(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    /// How many switches and reloads the sandbox has had.
    generation: u64,
    open: BTreeMap<u64, Arc<OpenStream>>,
    next_key: u64,
}

/// Keeps a stream among the open ones, so that its connection is cut if its rule or grant is withdrawn.
pub struct StreamGuard {
    streams: OpenStreams,
    key: u64,
    pub(crate) open_stream: Arc<OpenStream>,
}

/// Streams that have been cut, and may not yet have recorded their ends.
#[derive(Default)]
pub(crate) struct Draining(Vec<Weak<OpenStream>>);

impl OpenStreams {
    /// Adds a stream that was judged in `generation`. If the rules have changed since, it is judged again at once.
    pub(crate) fn add_under_rules(
        &self,
        context: &ConnectionContext,
        recheck: Recheck,
        generation: u64,
    ) -> Result<StreamGuard, Refusal> {
        let (guard, current_generation) = self.add(context, Basis::Rules(recheck));
        if current_generation != generation {
            guard.open_stream.recheck()?;
        }
        Ok(guard)
    }

    pub(crate) fn add_under_grant(&self, context: &ConnectionContext, id: &str) -> StreamGuard {
        self.add(context, Basis::Grant(id.to_owned())).0
    }

    /// Also returns the generation in force at that moment.
    fn add(&self, context: &ConnectionContext, basis: Basis) -> (StreamGuard, u64) {
        let open_stream = Arc::new(OpenStream { context: context.clone(), address: OnceLock::new(), basis });
        let mut table = self.0.lock();
        table.next_key += 1;
        let key = table.next_key;
        table.open.insert(key, open_stream.clone());
        (StreamGuard { streams: self.clone(), key, open_stream }, table.generation)
    }

    pub(crate) fn all(&self) -> Draining {
        Draining(self.0.lock().open.values().map(Arc::downgrade).collect())
    }

    /// Cuts the streams that the rules of the new `generation` don't allow.
    pub(crate) fn recheck_rules(&self, generation: u64) -> Draining {
        let mut table = self.0.lock();
        table.generation = generation;
        table.cut_if(|open_stream| {
            let refusal = open_stream.recheck().err()?;
            if refusal.reason == Reason::RuleWithdrawn {
                return Some(refusal);
            }
            let message = format!("the rules changed, and now {}", refusal.message);
            Some(Refusal { reason: Reason::RuleWithdrawn, message, ..refusal })
        })
    }

    /// Cuts the streams whose grants `why_gone` gives a refusal for.
    pub(crate) fn recheck_grants(&self, why_gone: impl Fn(&str) -> Option<Refusal>) -> Draining {
        self.0.lock().cut_if(|open_stream| match &open_stream.basis {
            Basis::Grant(id) => why_gone(id),
            Basis::Rules(_) => None,
        })
    }
}

impl Table {
    fn cut_if(&self, cause: impl Fn(&OpenStream) -> Option<Refusal>) -> Draining {
        let mut cut = Vec::new();
        for open_stream in self.open.values() {
            if let Some(cause) = cause(open_stream) {
                open_stream.context.cut(cause);
                cut.push(Arc::downgrade(open_stream));
            }
        }
        Draining(cut)
    }
}

impl Drop for StreamGuard {
    fn drop(&mut self) {
        self.streams.0.lock().open.remove(&self.key);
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
