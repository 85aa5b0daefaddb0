//! The state that all of a broker's sandboxes share, such as the channel to `control`.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::Sender;

use outgate_link::FromBroker;
use outgate_net::out_of_descriptors;
use outgate_policy::{Reason, Refusal};
use outgate_trace::{Evidence, LogError};
use parking_lot::RwLock;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::BrokerSpec;
use crate::concurrency_limit::ConcurrencyLimit;
use crate::refusals::evidence_lost;

/// What every sandbox's state in one broker has a reference to.
pub(crate) struct BrokerShared {
    pub(crate) spec: &'static BrokerSpec,
    pub(crate) evidence: Evidence,
    pub(crate) runtime: Handle,
    outbox: Sender<FromBroker>,

    /// Cancelled once clients may be served.
    pub(crate) started: CancellationToken,
    /// Whether a flush has taken so long that nothing new may begin until it ends.
    pub(crate) is_flush_overdue: AtomicBool,
    /// What every sandbox is told from now on, while its open streams go on.
    pub(crate) refusal_for_all: RwLock<Option<Refusal>>,
    /// Its chains have been let go, and none may be opened again.
    pub(crate) is_retired: AtomicBool,
    pub(crate) unrecorded_unknown_clients: AtomicU64,
    pub(crate) pipes: ConcurrencyLimit,
}

impl BrokerShared {
    pub(crate) fn new(spec: &'static BrokerSpec, evidence: Evidence, outbox: Sender<FromBroker>) -> Self {
        Self {
            spec,
            evidence,
            runtime: Handle::current(),
            outbox,
            started: CancellationToken::new(),
            is_flush_overdue: false.into(),

            refusal_for_all: RwLock::default(),
            is_retired: false.into(),
            unrecorded_unknown_clients: 0.into(),
            pipes: ConcurrencyLimit::default(),
        }
    }

    /// A `control` that has gone is noticed by the link's reader.
    pub(crate) fn tell(&self, message: FromBroker) {
        self.outbox.send(message).or_log("a message for control was dropped");
    }

    /// Why no sandbox may begin anything new.
    pub(crate) fn refusal(&self) -> Option<Refusal> {
        if self.is_flush_overdue.load(Relaxed) {
            let fix = "check the disk that holds Outgate's state folder";
            return Some(Refusal::new(Reason::TraceFailed, "the disk is not taking the trace", fix));
        }
        self.refusal_for_all.read().clone()
    }

    pub(crate) fn check_descriptors(&self) -> Result<(), Refusal> {
        let spare = std::fs::File::open(self.evidence.folder(self.spec.role));
        spare.map(drop).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => evidence_lost("the folder of the traces was removed"),
            _ => out_of_descriptors(),
        })
    }
}
