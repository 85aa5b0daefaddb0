//! Work that may block, done on other threads. The loop gets each result, and never waits for one.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use outgate_brokers::Crew;
use parking_lot::{Mutex, MutexGuard};

use super::{Control, Notice};
use crate::Registry;

/// The control database, and the one thread that uses it while sandboxes are served.
pub(super) struct Database {
    registry: Arc<Mutex<Registry>>,
    thread: Crew,
    /// The jobs whose results the loop has yet to get.
    unfinished: usize,
}

impl Database {
    pub(super) fn new(registry: Registry) -> Self {
        Self { registry: Arc::new(Mutex::new(registry)), thread: Crew::new(1), unfinished: 0 }
    }

    /// For use before any sandbox is served, or after the last has been.
    pub(super) fn blocking(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock()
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
        self.database.unfinished += 1;
        let registry = self.database.registry.clone();
        self.in_background(
            &self.database.thread,
            move || job(&registry.lock()),
            move |control, result| {
                control.database.unfinished -= 1;
                then(control, result);
            },
        );
    }
}
