//! Handles the errors of a loop that accepts connections.

use std::io;
use std::time::{Duration, Instant};

/// The process is most likely out of descriptors. Connections wait in the backlog until some are closed.
const RETRY_PAUSE: Duration = Duration::from_millis(50);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// The failures of one listener. It warns of them once a minute at most.
#[derive(Default)]
pub struct AcceptFailures {
    last_warning: Option<Instant>,
}

impl AcceptFailures {
    /// Passes on what was accepted. After an error, it logs that and pauses.
    pub async fn check<T>(&mut self, accepted: io::Result<T>) -> Option<T> {
        let error = match accepted {
            Ok(connection) => return Some(connection),
            Err(error) => error,
        };
        // A client that left before it was accepted is nothing to warn of.
        let is_clients = matches!(
            error.kind(),
            io::ErrorKind::ConnectionAborted | io::ErrorKind::ConnectionReset | io::ErrorKind::NotConnected
        );
        if is_clients || self.last_warning.is_some_and(|time| time.elapsed() < WARNING_INTERVAL) {
            tracing::debug!("could not accept a connection: {error}");
        } else {
            self.last_warning = Some(Instant::now());
            tracing::warn!("could not accept a connection, and will keep trying: {error}");
        }
        tokio::time::sleep(RETRY_PAUSE).await;
        None
    }
}
