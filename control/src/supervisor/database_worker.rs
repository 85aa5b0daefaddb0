//! Runs jobs on the control database for its one thread, and retries the changes that a lock held up.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::Database;

/// How long a job waits for another process's lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
/// The same once one has waited in vain, so that those behind it don't each wait as long.
const KNOWN_LOCK_TIMEOUT: Duration = Duration::from_millis(20);

type Change = Box<dyn Fn(&Database) -> Result<()> + Send>;

pub(super) struct DatabaseWorker {
    pub(super) database: Database,
    /// What is true already, and could not be stored yet. The oldest is first.
    unstored: VecDeque<Change>,
    is_locked: bool,
}

impl DatabaseWorker {
    pub(super) fn new(database: Database) -> Self {
        Self { database, unstored: VecDeque::new(), is_locked: false }
    }

    pub(super) fn run<T>(&mut self, job: impl FnOnce(&mut Self) -> T) -> T {
        self.is_locked = self.is_locked && self.database.together(|| Ok(())).is_err();
        self.database.set_lock_timeout(if self.is_locked { KNOWN_LOCK_TIMEOUT } else { LOCK_TIMEOUT });
        let start = Instant::now();
        let result = job(self);
        if start.elapsed() >= LOCK_TIMEOUT {
            self.is_locked = true;
            self.database.set_lock_timeout(KNOWN_LOCK_TIMEOUT);
        }
        result
    }

    /// Stores what has taken effect already. While the database is locked or its disk is full, that fails, and
    /// is tried again by [`Self::catch_up`]. So making the change twice must do no harm.
    pub(super) fn store(&mut self, change: impl Fn(&Database) -> Result<()> + Send + 'static) -> Result<()> {
        self.unstored.push_back(Box::new(change));
        self.catch_up()
    }

    /// The result is that of the last change that it tried.
    pub(super) fn catch_up(&mut self) -> Result<()> {
        let mut result = Ok(());
        while let Some(change) = self.unstored.front() {
            result = change(&self.database);
            if result.as_ref().is_err_and(Database::is_transient) {
                break;
            }
            self.unstored.pop_front();
        }
        result
    }

    pub(super) fn is_behind(&self) -> bool {
        !self.unstored.is_empty()
    }
}
