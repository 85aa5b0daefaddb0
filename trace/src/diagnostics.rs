//! Reports errors that their caller can't act on to the operator's log. That log is not part of the evidence.

use std::fmt::Display;
use std::io;
use std::panic::Location;

/// Logs the error of a `Result` that is otherwise discarded.
pub trait LogError<T> {
    /// At the level `debug`, for an error that is expected now and then and does no harm.
    fn or_log(self, what: &str) -> Option<T>;

    /// At the level `warn`, for an error that the operator should hear of.
    fn or_warn(self, what: &str) -> Option<T>;
}

impl<T, E: Display> LogError<T> for Result<T, E> {
    #[track_caller]
    fn or_log(self, what: &str) -> Option<T> {
        let at = Location::caller();
        self.inspect_err(|error| tracing::debug!(%at, "{what}: {error:#}")).ok()
    }

    #[track_caller]
    fn or_warn(self, what: &str) -> Option<T> {
        let at = Location::caller();
        self.inspect_err(|error| tracing::warn!(%at, "{what}: {error:#}")).ok()
    }
}

/// Takes the removal of a file that isn't there for a success.
pub fn ignore_missing(removed: io::Result<()>) -> io::Result<()> {
    removed.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
