//! The pause before a process is started again.

use std::time::{Duration, Instant};

const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A process that has served for this long is restarted after the first pause again.
const STABLE_AFTER: Duration = Duration::from_secs(10);

/// The growing pause between restarts of a process.
pub struct Backoff {
    first: Duration,
    next: Duration,
    serving_since: Option<Instant>,
}

impl Backoff {
    pub fn new(first: Duration) -> Self {
        Self { first, next: first, serving_since: None }
    }

    pub fn started(&mut self) {
        self.serving_since.get_or_insert_with(Instant::now);
    }

    /// It doubles for as long as the process keeps dying soon after it starts.
    pub fn next_pause(&mut self) -> Duration {
        if self.serving_since.take().is_some_and(|since| since.elapsed() >= STABLE_AFTER) {
            self.next = self.first;
        }
        let pause = self.next;
        self.next = (pause * 2).min(LONGEST_PAUSE);
        pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_life_shortens_the_pause() {
        let mut backoff = Backoff::new(Duration::from_millis(400));
        let pauses = [(); 5].map(|()| {
            backoff.started();
            backoff.next_pause().as_millis()
        });
        assert_eq!(pauses, [400, 800, 1600, 2000, 2000]);
        backoff.serving_since = Instant::now().checked_sub(STABLE_AFTER);
        assert_eq!(backoff.next_pause().as_millis(), 400);
    }
}
