//! Tells one install of a sandbox from the next. A client keeps connections open while it works, so an install has
//! ended once the sandbox has had none for a moment.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::fetcher::Slots;

/// How long a sandbox must have had no connection for its next one to begin another install.
const GAP: Duration = Duration::from_secs(2);

/// What is known of a sandbox's current install.
#[derive(Default)]
pub(crate) struct Installs {
    pub(super) state: Arc<Mutex<InstallState>>,
    /// Lets one request at a time ask for the install's approval.
    pub(super) asking: Slots<()>,
}

#[derive(Default)]
pub(super) struct InstallState {
    connections: usize,
    idle_since: Option<Instant>,
    /// The question that has been asked and has not been approved.
    pub(super) question: Option<String>,
    /// The packages that waited under that question.
    waited: HashSet<String>,
    /// Whether that question was asked for an earlier install.
    is_question_old: bool,
    /// Whether that question was denied, which holds for the rest of this install.
    pub(super) was_denied: bool,
    /// The ID of the grant that the install runs under.
    pub(super) grant: Option<String>,
    /// Whether the client has been told that listings leave out versions.
    pub(super) has_been_told: bool,
}

impl InstallState {
    /// Notes that the current install needs `package`. An earlier install's question is kept only for a client that
    /// tries again, which may ask for the same packages in another order.
    pub(super) fn needs(&mut self, package: &str) {
        const MAX_REMEMBERED: usize = 1024;
        if std::mem::take(&mut self.is_question_old) && !self.waited.contains(package) {
            self.question = None;
            self.waited.clear();
        }
        if self.grant.is_none() && self.waited.len() < MAX_REMEMBERED {
            self.waited.insert(package.to_owned());
        }
    }

    pub(super) fn approved(&mut self, grant: String) {
        self.question = None;
        self.waited.clear();
        self.grant = Some(grant);
    }
}

/// Counts a connection for as long as it is kept.
pub(super) struct OpenConnection(Arc<Mutex<InstallState>>);

impl Installs {
    pub(super) fn connection_opened(&self) -> OpenConnection {
        let mut state = self.state.lock();
        if state.idle_since.take().is_some_and(|since| since.elapsed() > GAP) {
            state.grant = None;
            if std::mem::take(&mut state.was_denied) {
                state.question = None;
            }
            state.is_question_old = true;
        }
        state.connections += 1;
        OpenConnection(self.state.clone())
    }
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.connections -= 1;
        if state.connections == 0 {
            state.idle_since = Some(Instant::now());
            state.has_been_told = false;
        }
    }
}
