//! When to ask a registry again: after a growing pause, or when it has said that it is ready.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use hyper::HeaderMap;
use hyper::header::RETRY_AFTER;
use jiff::Timestamp;
use outgate_policy::Destination;
use parking_lot::Mutex;

use crate::protocol::mail_date;

/// Waited before each further attempt.
pub(super) const BACK_OFF: [Duration; 3] =
    [Duration::from_millis(100), Duration::from_millis(400), Duration::from_millis(1600)];
/// A client is told of a longer `Retry-After` at once, and not kept waiting.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const LONGEST_REST: Duration = Duration::from_secs(3600);

/// A `Retry-After` holds for every request to that host, not only the one that got it.
#[derive(Default)]
pub(super) struct Pacing(Mutex<HashMap<Destination, Instant>>);

impl Pacing {
    pub(super) fn heed(&self, destination: &Destination, headers: &HeaderMap) {
        let asked = headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()).and_then(|text| {
            let until_then = || Timestamp::now().duration_until(mail_date(text)?).try_into().ok();
            text.trim().parse().ok().map(Duration::from_secs).or_else(until_then)
        });
        if let Some(until) = asked.map(|rest| Instant::now() + rest.min(LONGEST_REST)) {
            let mut all = self.0.lock();
            let known = all.entry(destination.clone()).or_insert(until);
            *known = until.max(*known);
        }
    }

    /// The error is the time left, if that is too long to wait.
    pub(super) async fn wait(&self, destination: &Destination) -> Result<(), Duration> {
        let until = self.0.lock().get(destination).copied();
        match until.and_then(|until| until.checked_duration_since(Instant::now())) {
            Some(left) if left > LONGEST_WAIT => return Err(left),
            Some(left) => tokio::time::sleep(left).await,
            None => {}
        }
        Ok(())
    }
}
