//! Tells `control` that this broker is alive, for as long as its threads make progress.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::{io, thread};

use outgate_link::{FromBroker, HEARTBEAT_INTERVAL};
use outgate_net::ThreadPool;

use crate::shared::BrokerShared;

/// For how many heartbeats a thread may be stuck on one piece of work. A busy one gets through far sooner.
const MAX_STALLED_BEATS: u32 = 30;

/// How many heartbeats ago each kind of thread last finished something.
#[derive(Default)]
struct Progress {
    runtime: AtomicU32,
    worker: AtomicU32,
    flusher: AtomicU32,
}

/// Runs the heartbeat and the flushing of the chains, until it is dropped.
pub(crate) struct Heartbeat {
    _running: [Sender<()>; 2],
}

impl Heartbeat {
    /// `worker` is the thread that carries out `control`'s slower requests.
    pub(crate) fn start(
        shared: &Arc<BrokerShared>,
        worker: &ThreadPool,
        flush: impl Fn() + Send + 'static,
    ) -> io::Result<Self> {
        let progress = Arc::<Progress>::default();
        let flushing = every_interval({
            let shared = shared.clone();
            let progress = progress.clone();
            move || {
                flush();
                progress.flusher.store(0, Relaxed);
                shared.is_flush_overdue.store(false, Relaxed);
            }
        })?;
        let shared = shared.clone();
        let worker = worker.clone();
        let beating = every_interval(move || beat(&shared, &worker, &progress))?;
        Ok(Self { _running: [flushing, beating] })
    }
}

fn beat(shared: &BrokerShared, worker: &ThreadPool, progress: &Arc<Progress>) {
    let is_stalled = |beats: &AtomicU32| beats.fetch_add(1, Relaxed) >= MAX_STALLED_BEATS;
    // A new process would wait for the same disk, so this one stays and refuses.
    let is_flush_overdue = is_stalled(&progress.flusher);
    shared.is_flush_overdue.store(is_flush_overdue, Relaxed);
    if is_stalled(&progress.runtime) | is_stalled(&progress.worker) {
        shared.tell(FromBroker::Failed(format!("it has made no progress in {MAX_STALLED_BEATS} seconds")));
    } else {
        shared.tell(FromBroker::Alive { is_flush_overdue });
    }
    let answered = progress.clone();
    shared.runtime.spawn(async move { answered.runtime.store(0, Relaxed) });
    if worker.is_idle() {
        progress.worker.store(0, Relaxed);
    } else {
        let answered = progress.clone();
        worker.run(move || answered.worker.store(0, Relaxed));
    }
}

/// Calls `work` on a thread of its own, until the sender is dropped. The interval is also the most that a
/// power loss can take from the trace.
fn every_interval(work: impl Fn() + Send + 'static) -> io::Result<Sender<()>> {
    let (running, ended) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        while ended.recv_timeout(HEARTBEAT_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            work();
        }
    })?;
    Ok(running)
}
