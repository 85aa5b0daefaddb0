//! Runs work that may block on other threads, and hands its result back to the loop. The loop gets each result, and never waits for one.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use anyhow::Result;
use outgate_net::ThreadPool;
use outgate_trace::LogError;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::database_worker::DatabaseWorker;
use super::{Control, LoopEvent};
use crate::Database;

/// The control database, and the one thread that uses it while sandboxes are served.
pub(super) struct DatabaseThread {
    worker: Arc<Mutex<DatabaseWorker>>,
    thread: ThreadPool,
    /// The jobs whose results the loop has yet to get.
    unfinished: usize,
    /// Whether the last job left changes unstored.
    is_behind: bool,
}

impl DatabaseThread {
    pub(super) fn new(database: Database) -> Self {
        let worker = Arc::new(Mutex::new(DatabaseWorker::new(database)));
        Self { worker, thread: ThreadPool::new(1), unfinished: 0, is_behind: false }
    }

    /// For use before any sandbox is served, or after the last has been.
    pub(super) fn blocking(&self) -> MappedMutexGuard<'_, Database> {
        let mut worker = self.worker.lock();
        // What is left is done again by the next `control`, from the trace.
        worker.run(DatabaseWorker::catch_up).or_log("some changes are not in control.db");
        worker.database.set_lock_timeout(Database::LOCK_TIMEOUT);
        MutexGuard::map(worker, |worker| &mut worker.database)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.unfinished == 0
    }
}

/// Has the loop call `then`.
pub(super) fn on_loop(loop_events: &Sender<LoopEvent>, then: impl FnOnce(&mut Control) + Send + 'static) {
    _ = loop_events.send(LoopEvent::Continue(Continuation(Box::new(then))));
}

pub(crate) struct Continuation(pub(super) Box<dyn FnOnce(&mut Control) + Send>);

impl Control {
    /// Runs `job` on `threads`, and then `then` on the loop.
    pub(super) fn in_background<T: Send + 'static>(
        &self,
        threads: &ThreadPool,
        job: impl FnOnce() -> T + Send + 'static,
        then: impl FnOnce(&mut Self, T) + Send + 'static,
    ) {
        let loop_events = self.loop_events.clone();
        threads.run(move || {
            let result = job();
            on_loop(&loop_events, move |control| then(control, result));
        });
    }

    /// Runs `job` after every earlier one, and then `then` on the loop.
    pub(super) fn with_database<T: Send + 'static>(
        &mut self,
        job: impl FnOnce(&Database) -> T + Send + 'static,
        then: impl FnOnce(&mut Self, T) + Send + 'static,
    ) {
        self.on_database_thread(|worker| job(&worker.database), then);
    }

    /// The same for a change that has taken effect already. If it can't be stored now, it is stored once it can be.
    pub(super) fn store(
        &mut self,
        change: impl Fn(&Database) -> Result<()> + Send + 'static,
        then: impl FnOnce(&mut Self, Result<()>) + Send + 'static,
    ) {
        self.on_database_thread(|worker| worker.store(change), then);
    }

    pub(super) fn retry_stores(&mut self) {
        if self.database.is_behind && self.database.is_idle() {
            self.on_database_thread(DatabaseWorker::catch_up, |_, _| {});
        }
    }

    fn on_database_thread<T: Send + 'static>(
        &mut self,
        job: impl FnOnce(&mut DatabaseWorker) -> T + Send + 'static,
        then: impl FnOnce(&mut Self, T) + Send + 'static,
    ) {
        self.database.unfinished += 1;
        let worker = self.database.worker.clone();
        self.in_background(
            &self.database.thread,
            move || worker.lock().run(|worker| (job(worker), worker.is_behind())),
            move |control, (result, is_behind)| {
                control.database.unfinished -= 1;
                control.database.is_behind = is_behind;
                then(control, result);
            },
        );
    }
}
