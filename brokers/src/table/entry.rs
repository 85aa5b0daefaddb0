//! One sandbox's entry in a broker's table. Its access can be changed at once, even while its chain is being read.

use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use outgate_link::{Grant, PinsText, SandboxSpec};
use outgate_policy::Refusal;
use outgate_trace::{SandboxId, timestamp};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::CurrentService;
use crate::access::Access;
use crate::refusals::{closed, evidence_lost, stopped, unknown_client};
use crate::sandbox::open_streams::Draining;
use crate::sandbox::state::{ClientScope, SandboxState, sleep_until};

/// One sandbox in a broker's table.
pub(crate) struct SandboxEntry<S> {
    pub(crate) id: SandboxId,
    pub(crate) tenancy: ClientScope,
    pub(crate) access: Arc<Access>,
    /// Cancelled once nothing more is to be accepted for it.
    pub(crate) gone: CancellationToken,
    pub(crate) pins: Option<PinsText>,
    /// It is locked for as long as the chain is being read.
    pub(crate) service: Mutex<Option<Arc<S>>>,
    pub(crate) current: CurrentService<S>,
    /// It is never locked while a file is in use. Whether the sandbox is stopped is in `access`.
    pub(crate) spec: Mutex<SandboxSpec>,
    /// Why it is refused for good.
    end: OnceLock<Refusal>,
    /// It is set once the chain has been read, under the lock of `spec`.
    state: OnceLock<Arc<SandboxState>>,
}

impl<S: Send + Sync + 'static> SandboxEntry<S> {
    pub(crate) fn new(spec: SandboxSpec, tenancy: ClientScope, pins: Option<PinsText>) -> Arc<Self> {
        let expires = spec.expires;
        let end = spec.loss.as_deref().map(evidence_lost);
        let withdrawal = match tenancy {
            ClientScope::UnknownClients => Some(unknown_client(None)),
            ClientScope::Sole | ClientScope::OneOfMany => spec.is_stopped.then(stopped),
        };
        let entry = Arc::new(Self {
            id: spec.id.clone(),
            tenancy,
            access: Arc::new(Access::new(end.clone().or(withdrawal))),
            gone: CancellationToken::new(),
            pins,
            service: Mutex::default(),
            current: CurrentService::default(),
            spec: Mutex::new(spec),
            end: end.map(OnceLock::from).unwrap_or_default(),
            state: OnceLock::new(),
        });
        match expires {
            Some(time) if time <= SystemTime::now() => drop(entry.refuse_for_good(closed())),
            Some(time) => {
                let kept = Arc::downgrade(&entry);
                tokio::spawn(entry.gone.clone().run_until_cancelled_owned(async move {
                    sleep_until(time).await;
                    if let Some(entry) = kept.upgrade() {
                        entry.refuse_for_good(closed());
                    }
                }));
            }
            None => {}
        }
        entry
    }

    /// A copy of its spec as it stands.
    pub(crate) fn current_spec(&self) -> SandboxSpec {
        let spec = self.spec.lock();
        SandboxSpec { is_stopped: self.access.is_stopped(), ..spec.clone() }
    }

    /// `None` until its chain has been read.
    pub(crate) fn state(&self) -> Option<&Arc<SandboxState>> {
        self.state.get()
    }

    /// Takes the state whose chain has just been read, and gives it the latest step and grants.
    pub(crate) fn set_state(&self, state: &Arc<SandboxState>) {
        let spec = self.spec.lock();
        if let Some(step) = &spec.step {
            state.mark(step.clone());
        }
        state.set_grants(spec.grants.clone());
        self.state.get_or_init(|| state.clone());
    }

    /// Changes the spec. Returns the sandbox's state, for the caller to make the same change to it.
    fn change(&self, change: impl FnOnce(&mut SandboxSpec)) -> Option<&Arc<SandboxState>> {
        let mut spec = self.spec.lock();
        change(&mut spec);
        self.state.get()
    }

    fn open_streams(&self) -> Draining {
        self.state().map(|state| state.open_streams.all()).unwrap_or_default()
    }

    pub(crate) fn stop(&self) -> Draining {
        self.access.stop(|| {});
        self.open_streams()
    }

    pub(crate) fn resume(&self) {
        let mut spec = self.spec.lock();
        spec.last_resumed = timestamp(SystemTime::now());
        self.access.resume();
    }

    /// Cuts every open stream, and refuses whatever comes next with `refusal`.
    pub(crate) fn withdraw(&self, refusal: Refusal) -> Draining {
        self.access.withdraw(refusal);
        self.open_streams()
    }

    /// The same for a cause that never passes. The first one is the one that stays.
    pub(crate) fn refuse_for_good(&self, refusal: Refusal) -> Draining {
        self.withdraw(self.end.get_or_init(|| refusal).clone())
    }

    pub(crate) fn set_grants(&self, grants: Vec<Grant>) -> Draining {
        let state = self.change(|spec| spec.grants.clone_from(&grants));
        state.map(|state| state.set_grants(grants)).unwrap_or_default()
    }

    pub(crate) fn mark(&self, step: String) {
        if let Some(state) = self.change(|spec| spec.step = Some(step.clone())) {
            state.mark(step);
        }
    }
}
