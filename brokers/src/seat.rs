//! One sandbox's entry in a broker's roster. Its access can be changed at once, even while its chain is being read.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use outgate_policy::Refusal;
use outgate_trace::{SandboxId, timestamp};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::ledger::{closed, evidence_lost};
use crate::life::{Life, Tenancy};
use crate::link::{Admission, Grant};
use crate::stakes::Ending;

/// A timer's clock stands still while the machine sleeps, so a long wait looks at the wall clock this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

pub(crate) struct Seat<S> {
    pub(crate) id: SandboxId,
    pub(crate) kind: Tenancy,
    /// Cancelled once nothing more is to be accepted for it.
    pub(crate) gone: CancellationToken,
    pub(crate) pins: Option<Arc<str>>,
    /// It is locked for as long as the chain is being read.
    pub(crate) service: Mutex<Option<Arc<S>>>,
    /// It is never locked while a file is in use.
    pub(crate) admission: Mutex<Admission>,
    /// Why it is refused for good.
    end: OnceLock<Refusal>,
    /// It is set once the chain has been read, under the lock of `admission`.
    life: OnceLock<Arc<Life>>,
}

impl<S: Send + Sync + 'static> Seat<S> {
    pub(crate) fn new(admission: Admission, kind: Tenancy, pins: Option<Arc<str>>) -> Arc<Self> {
        let expires = admission.expires;
        let end = admission.loss.as_deref().map(evidence_lost);
        let seat = Arc::new(Self {
            id: admission.id.clone(),
            kind,
            gone: CancellationToken::new(),
            pins,
            service: Mutex::default(),
            admission: Mutex::new(admission),
            end: end.map(OnceLock::from).unwrap_or_default(),
            life: OnceLock::new(),
        });
        match expires {
            Some(time) if time <= SystemTime::now() => drop(seat.refuse_for_good(closed())),
            Some(time) => {
                let kept = Arc::downgrade(&seat);
                tokio::spawn(seat.gone.clone().run_until_cancelled_owned(async move {
                    sleep_until(time).await;
                    kept.upgrade().map(|seat| seat.refuse_for_good(closed()));
                }));
            }
            None => {}
        }
        seat
    }

    /// `None` until its chain has been read.
    pub(crate) fn life(&self) -> Option<&Arc<Life>> {
        self.life.get()
    }

    /// Gives a life whose chain has just been read all that has been said of the sandbox so far.
    pub(crate) fn occupy(&self, life: &Arc<Life>) {
        let admission = self.admission.lock();
        if let Some(step) = &admission.step {
            life.mark(step.clone());
        }
        life.set_grants(admission.grants.clone());
        if admission.is_stopped {
            life.stop();
        }
        if let Some(refusal) = self.end.get() {
            life.withdraw(refusal.clone());
        }
        _ = self.life.set(life.clone());
    }

    /// Returns the life, for the caller to make the same change to it.
    fn change(&self, change: impl FnOnce(&mut Admission)) -> Option<&Arc<Life>> {
        let mut admission = self.admission.lock();
        change(&mut admission);
        self.life.get()
    }

    pub(crate) fn stop(&self) -> Ending {
        self.change(|admission| admission.is_stopped = true).map(|life| life.stop()).unwrap_or_default()
    }

    pub(crate) fn resume(&self) {
        let lift = |admission: &mut Admission| {
            admission.is_stopped = false;
            admission.last_resumed = timestamp(SystemTime::now());
        };
        if let Some(life) = self.change(lift) {
            life.resume();
        }
    }

    /// The first reason is the one that stays.
    pub(crate) fn refuse_for_good(&self, refusal: Refusal) -> Ending {
        let refusal = self.end.get_or_init(|| refusal);
        self.change(|_| {}).map(|life| life.withdraw(refusal.clone())).unwrap_or_default()
    }

    pub(crate) fn set_grants(&self, grants: Vec<Grant>) -> Ending {
        let life = self.change(|admission| admission.grants.clone_from(&grants));
        life.map(|life| life.set_grants(grants)).unwrap_or_default()
    }

    pub(crate) fn mark(&self, step: String) {
        if let Some(life) = self.change(|admission| admission.step = Some(step.clone())) {
            life.mark(step);
        }
    }
}

pub(crate) async fn sleep_until(time: SystemTime) {
    while let Ok(left) = time.duration_since(SystemTime::now()) {
        tokio::time::sleep(left.clamp(Duration::from_millis(1), LONGEST_SLEEP)).await;
    }
}
