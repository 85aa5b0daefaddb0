//! The state that all of a broker's sandboxes share: the channel to `control`, and the flushing of their chains.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Weak};

use outgate_policy::{Reason, Refusal};
use outgate_trace::{Evidence, Flusher, Head, Role, SandboxId};
use parking_lot::{Mutex, RwLock};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::concurrency_limit::ConcurrencyLimit;
use crate::ledger::Counters;
use crate::link::{FromBroker, Report};
use crate::sandbox_state::SandboxState;

/// So that a message stays within what `control` reads from a broker.
const HEADS_AT_ONCE: usize = 200;
/// With more active sandboxes than this, each rests as soon as it is quiet.
const MANY_ACTIVE: usize = 1024;
const QUIET_TICKS: u8 = 5;

pub(crate) struct BrokerShared {
    pub(crate) role: Role,
    pub(crate) evidence: Evidence,
    pub(crate) runtime: Handle,
    outbox: Sender<FromBroker>,
    flusher: Flusher,
    /// Cancelled once clients may be served.
    pub(crate) started: CancellationToken,
    /// Whether a flush has taken so long that nothing new may begin until it ends.
    pub(crate) is_flush_overdue: AtomicBool,
    /// The sandboxes that have had an event since they last rested.
    pub(crate) active: Mutex<Vec<Weak<SandboxState>>>,
    /// The counts of those that have closed since the last report.
    pub(crate) leftovers: Mutex<Vec<Counters>>,
    /// What every sandbox is told from now on, while its open streams go on.
    pub(crate) bar: RwLock<Option<Refusal>>,
    /// Its chains have been let go, and none may be opened again.
    pub(crate) is_retired: AtomicBool,
    pub(crate) unrecorded_unknown_clients: AtomicU64,
    pub(crate) pipes: ConcurrencyLimit,
}

impl BrokerShared {
    pub(crate) fn new(role: Role, evidence: Evidence, outbox: Sender<FromBroker>) -> io::Result<Self> {
        Ok(Self {
            role,
            flusher: Flusher::new(&evidence.folder(role))?,
            evidence,
            runtime: Handle::current(),
            outbox,
            started: CancellationToken::new(),
            is_flush_overdue: false.into(),
            active: Mutex::default(),
            leftovers: Mutex::default(),
            bar: RwLock::default(),
            is_retired: false.into(),
            unrecorded_unknown_clients: 0.into(),
            pipes: ConcurrencyLimit::default(),
        })
    }

    /// A `control` that has gone is noticed by the link's reader.
    pub(crate) fn tell(&self, news: FromBroker) {
        _ = self.outbox.send(news);
    }

    /// Why no sandbox may begin anything new.
    pub(crate) fn refusal(&self) -> Option<Refusal> {
        if self.is_flush_overdue.load(Relaxed) {
            let fix = "check the disk that holds Outgate's state folder";
            return Some(Refusal::new(Reason::TraceFailed, "the disk is not taking the trace", fix));
        }
        self.bar.read().clone()
    }

    /// Puts what has grown of these chains on the disk, and tells `control` their heads.
    fn flush(&self, lives: &[Arc<SandboxState>]) {
        let (grown, files): (Vec<_>, Vec<_>) = lives
            .iter()
            .filter_map(|sandbox_state| {
                sandbox_state.unflushed().map(|(head, file)| ((sandbox_state, head), file))
            })
            .unzip();
        let mut heads = Vec::new();
        for ((sandbox_state, head), result) in grown.into_iter().zip(self.flusher.flush(&files)) {
            if sandbox_state.note_flush(&head, result) {
                heads.push((sandbox_state.id.clone(), head));
            }
        }
        self.report_heads(&heads);
        for sandbox_state in lives {
            sandbox_state.report_failures();
        }
    }

    /// Lets go of these chains, and flushes them. Returns where each ends, or why that is not known.
    pub(crate) fn close(&self, lives: &[Arc<SandboxState>]) -> Vec<Result<Head, String>> {
        let mut ends: Vec<_> = lives.iter().map(|sandbox_state| sandbox_state.close()).collect();
        let (positions, files): (Vec<_>, Vec<_>) = ends
            .iter_mut()
            .enumerate()
            .filter_map(|(position, end)| Some((position, end.as_mut().ok()?.1.take()?)))
            .unzip();
        for (position, result) in positions.into_iter().zip(self.flusher.flush(&files)) {
            if let Err(error) = result {
                ends[position] = Err(error.to_string());
            }
        }
        ends.into_iter().map(|end| end.map(|(head, _)| head)).collect()
    }

    /// Tells `control` that these chains are on the disk.
    pub(crate) fn report_heads(&self, heads: &[(SandboxId, Head)]) {
        for some in heads.chunks(HEADS_AT_ONCE) {
            self.tell(FromBroker::Flushed(some.to_vec()));
        }
    }

    /// Flushes what has grown, lets quiet sandboxes rest, and reports.
    pub(crate) fn tick(&self) {
        let lives: Vec<Arc<SandboxState>> =
            std::mem::take(&mut *self.active.lock()).iter().filter_map(Weak::upgrade).collect();
        self.flush(&lives);

        let (mut report, mut events) = (Report::default(), HashMap::new());
        let timeout = if lives.len() > MANY_ACTIVE { 1 } else { QUIET_TICKS };
        let leftovers = std::mem::take(&mut *self.leftovers.lock());
        for counters in lives.iter().map(|sandbox_state| sandbox_state.take_counters()).chain(leftovers) {
            counters.events.into_iter().for_each(|(key, count)| *events.entry(key).or_default() += count);
            (report.bytes_out, report.bytes_in) =
                (report.bytes_out + counters.bytes_out, report.bytes_in + counters.bytes_in);
        }
        for sandbox_state in &lives {
            report.connections += sandbox_state.connections.held() as u64;
            sandbox_state.repeat_questions();
            if !sandbox_state.rest_if_quiet(timeout) {
                self.active.lock().push(Arc::downgrade(sandbox_state));
            }
        }
        report.events = events
            .into_iter()
            .map(|((outcome, reason), count)| (outcome, reason.to_owned(), count))
            .collect();
        report.unrecorded_unknown_clients = self.unrecorded_unknown_clients.swap(0, Relaxed);
        report.trouble = self.check_descriptors().err().map(|refusal| refusal.message);
        self.tell(FromBroker::Report(report));
    }

    pub(crate) fn check_descriptors(&self) -> Result<(), Refusal> {
        let spare = std::fs::File::open(self.evidence.folder(self.role));
        spare.map(drop).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => crate::ledger::evidence_lost("the folder of the traces was removed"),
            _ => crate::dial::out_of_descriptors(),
        })
    }
}
