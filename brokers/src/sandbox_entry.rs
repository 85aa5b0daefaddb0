//! One sandbox's entry in a broker's table. Its access can be changed at once, even while its chain is being read.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use outgate_policy::Refusal;
use outgate_trace::{SandboxId, timestamp};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::ledger::{closed, evidence_lost};
use crate::link::{Grant, SandboxSpec};
use crate::open_streams::Draining;
use crate::sandbox_state::{SandboxState, Tenancy};

/// A timer's clock stands still while the machine sleeps, so a long wait looks at the wall clock this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

pub(crate) struct SandboxEntry<S> {
    pub(crate) id: SandboxId,
    pub(crate) kind: Tenancy,
    /// Cancelled once nothing more is to be accepted for it.
    pub(crate) gone: CancellationToken,
    pub(crate) pins: Option<Arc<str>>,
    /// It is locked for as long as the chain is being read.
    pub(crate) service: Mutex<Option<Arc<S>>>,
    /// It is never locked while a file is in use.
    pub(crate) sandbox_spec: Mutex<SandboxSpec>,
    /// Why it is refused for good.
    end: OnceLock<Refusal>,
    /// It is set once the chain has been read, under the lock of `sandbox_spec`.
    sandbox_state: OnceLock<Arc<SandboxState>>,
}

impl<S: Send + Sync + 'static> SandboxEntry<S> {
    pub(crate) fn new(sandbox_spec: SandboxSpec, kind: Tenancy, pins: Option<Arc<str>>) -> Arc<Self> {
        let expires = sandbox_spec.expires;
        let end = sandbox_spec.loss.as_deref().map(evidence_lost);
        let sandbox_entry = Arc::new(Self {
            id: sandbox_spec.id.clone(),
            kind,
            gone: CancellationToken::new(),
            pins,
            service: Mutex::default(),
            sandbox_spec: Mutex::new(sandbox_spec),
            end: end.map(OnceLock::from).unwrap_or_default(),
            sandbox_state: OnceLock::new(),
        });
        match expires {
            Some(time) if time <= SystemTime::now() => drop(sandbox_entry.refuse_for_good(closed())),
            Some(time) => {
                let kept = Arc::downgrade(&sandbox_entry);
                tokio::spawn(sandbox_entry.gone.clone().run_until_cancelled_owned(async move {
                    sleep_until(time).await;
                    kept.upgrade().map(|sandbox_entry| sandbox_entry.refuse_for_good(closed()));
                }));
            }
            None => {}
        }
        sandbox_entry
    }

    /// `None` until its chain has been read.
    pub(crate) fn sandbox_state(&self) -> Option<&Arc<SandboxState>> {
        self.sandbox_state.get()
    }

    /// Gives a state whose chain has just been read all that has been said of the sandbox so far.
    pub(crate) fn occupy(&self, sandbox_state: &Arc<SandboxState>) {
        let sandbox_spec = self.sandbox_spec.lock();
        if let Some(step) = &sandbox_spec.step {
            sandbox_state.mark(step.clone());
        }
        sandbox_state.set_grants(sandbox_spec.grants.clone());
        if sandbox_spec.is_stopped {
            sandbox_state.stop();
        }
        if let Some(refusal) = self.end.get() {
            sandbox_state.withdraw(refusal.clone());
        }
        _ = self.sandbox_state.set(sandbox_state.clone());
    }

    /// Returns the sandbox's state, for the caller to make the same change to it.
    fn change(&self, change: impl FnOnce(&mut SandboxSpec)) -> Option<&Arc<SandboxState>> {
        let mut sandbox_spec = self.sandbox_spec.lock();
        change(&mut sandbox_spec);
        self.sandbox_state.get()
    }

    pub(crate) fn stop(&self) -> Draining {
        self.change(|sandbox_spec| sandbox_spec.is_stopped = true)
            .map(|sandbox_state| sandbox_state.stop())
            .unwrap_or_default()
    }

    pub(crate) fn resume(&self) {
        let lift = |sandbox_spec: &mut SandboxSpec| {
            sandbox_spec.is_stopped = false;
            sandbox_spec.last_resumed = timestamp(SystemTime::now());
        };
        if let Some(sandbox_state) = self.change(lift) {
            sandbox_state.resume();
        }
    }

    /// The first reason is the one that stays.
    pub(crate) fn refuse_for_good(&self, refusal: Refusal) -> Draining {
        let refusal = self.end.get_or_init(|| refusal);
        self.change(|_| {}).map(|sandbox_state| sandbox_state.withdraw(refusal.clone())).unwrap_or_default()
    }

    pub(crate) fn set_grants(&self, grants: Vec<Grant>) -> Draining {
        let sandbox_state = self.change(|sandbox_spec| sandbox_spec.grants.clone_from(&grants));
        sandbox_state.map(|sandbox_state| sandbox_state.set_grants(grants)).unwrap_or_default()
    }

    pub(crate) fn mark(&self, step: String) {
        if let Some(sandbox_state) = self.change(|sandbox_spec| sandbox_spec.step = Some(step.clone())) {
            sandbox_state.mark(step);
        }
    }
}

pub(crate) async fn sleep_until(time: SystemTime) {
    while let Ok(left) = time.duration_since(SystemTime::now()) {
        tokio::time::sleep(left.clamp(Duration::from_millis(1), LONGEST_SLEEP)).await;
    }
}
