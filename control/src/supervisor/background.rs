//! Work that may block, done on other threads. The loop gets each result, and never waits for one.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use anyhow::Result;
use outgate_brokers::Crew;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::database::Database;
use super::{Control, Notice};
use crate::Registry;

/// The control database, and the one thread that uses it while sandboxes are served.
pub(super) struct DatabaseThread {
    database: Arc<Mutex<Database>>,
    thread: Crew,
    /// The jobs whose results the loop has yet to get.
    unfinished: usize,
    /// Whether the last job left changes unstored.
    is_behind: bool,
}

impl DatabaseThread {
    pub(super) fn new(registry: Registry) -> Self {
        let database = Arc::new(Mutex::new(Database::new(registry)));
        Self { database, thread: Crew::new(1), unfinished: 0, is_behind: false }
    }

    /// For use before any sandbox is served, or after the last has been.
    pub(super) fn blocking(&self) -> MappedMutexGuard<'_, Registry> {
        let mut database = self.database.lock();
        // What is left is done again by the next `control`, from the trace.
        _ = database.run(Database::catch_up);
        _ = database.registry.database.busy_timeout(Registry::LOCK_TIMEOUT);
        MutexGuard::map(database, |database| &mut database.registry)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.unfinished == 0
    }
}

/// Has the loop call `then`.
pub(super) fn on_loop(notices: &Sender<Notice>, then: impl FnOnce(&mut Control) + Send + 'static) {
    _ = notices.send(Notice::Continue(Continuation(Box::new(then))));
}

pub(crate) struct Continuation(pub(super) Box<dyn FnOnce(&mut Control) + Send>);

impl Control {
    /// Runs `job` on `threads`, and then `then` on the loop.
    pub(super) fn in_background<T: Send + 'static>(
        &self,
        threads: &Crew,
        job: impl FnOnce() -> T + Send + 'static,
        then: impl FnOnce(&mut Self, T) + Send + 'static,
    ) {
        let notices = self.notices.clone();
        threads.run(move || {
            let result = job();
            on_loop(&notices, move |control| then(control, result));
        });
    }

    /// Runs `job` after every earlier one, and then `then` on the loop.
    pub(super) fn with_database<T: Send + 'static>(
        &mut self,
        job: impl FnOnce(&Registry) -> T + Send + 'static,
        then: impl FnOnce(&mut Self, T) + Send + 'static,
    ) {
        self.on_database_thread(|database| job(&database.registry), then);
    }

    /// The same for a change that has taken effect already. If it can't be stored now, it is stored once it can be.
    pub(super) fn store(
        &mut self,
        change: impl Fn(&Registry) -> Result<()> + Send + 'static,
        then: impl FnOnce(&mut Self, Result<()>) + Send + 'static,
    ) {
        self.on_database_thread(|database| database.store(change), then);
    }

    pub(super) fn retry_stores(&mut self) {
        if self.database.is_behind && self.database.is_idle() {
            self.on_database_thread(Database::catch_up, |_, _| {});
        }
    }

    fn on_database_thread<T: Send + 'static>(
        &mut self,
        job: impl FnOnce(&mut Database) -> T + Send + 'static,
        then: impl FnOnce(&mut Self, T) + Send + 'static,
    ) {
        self.database.unfinished += 1;
        let database = self.database.database.clone();
        self.in_background(
            &self.database.thread,
            move || database.lock().run(|database| (job(database), database.is_behind())),
            move |control, (result, is_behind)| {
                control.database.unfinished -= 1;
                control.database.is_behind = is_behind;
                then(control, result);
            },
        );
    }
}
