//! Whether one running sandbox is stopped, and how far its trace has followed.
//!
//! In a running `control`, nothing else holds that fact. The brokers are told it, the trace records its changes, and
//! [a file](crate::stop_files) keeps it across a restart.

use outgate_trace::Entry;

/// One sandbox's stops and resumes. A stop takes effect before it is recorded, and a resume after.
pub(super) struct StopState {
    is_stopped: bool,
    /// Whether the trace's last word is a stop.
    is_stop_recorded: bool,
    /// The event of a stop that has yet to be put in the trace.
    unrecorded_stop: Option<Entry>,
    /// The ticket of the last stop. Tickets rise with each stop of any sandbox.
    last_stop: u64,
}

impl StopState {
    /// For a sandbox whose trace agrees with `is_stopped`.
    pub(super) fn new(is_stopped: bool) -> Self {
        Self { is_stopped, is_stop_recorded: is_stopped, unrecorded_stop: None, last_stop: 0 }
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    /// Of several stops in a row, the first is the one that is recorded.
    pub(super) fn stop(&mut self, ticket: u64, event: &Entry) {
        self.is_stopped = true;
        self.last_stop = ticket;
        self.unrecorded_stop.get_or_insert_with(|| event.clone());
    }

    /// The event that the caller must now record, unless the trace says already that the sandbox is stopped.
    pub(super) fn take_stop_to_record(&mut self) -> Option<Entry> {
        let event = self.unrecorded_stop.take()?;
        let was_recorded = std::mem::replace(&mut self.is_stop_recorded, true);
        (!was_recorded).then_some(event)
    }

    /// Whether a resume needs an event.
    pub(super) fn is_stop_recorded(&self) -> bool {
        self.is_stop_recorded
    }

    pub(super) fn was_stopped_after(&self, ticket: u64) -> bool {
        self.last_stop > ticket
    }

    /// Lifts the stops up to `ticket`, once the resume is on record. Returns `false` if a later one stays.
    pub(super) fn resume(&mut self, ticket: u64) -> bool {
        self.is_stop_recorded = false;
        self.is_stopped &= self.was_stopped_after(ticket);
        !self.is_stopped
    }
}

#[cfg(test)]
mod tests {
    use outgate_trace::EventKind;

    use super::*;

    fn event(target: &str) -> Entry {
        Entry::new(EventKind::SandboxStop, target)
    }

    #[test]
    fn only_the_first_of_several_stops_is_recorded() {
        let mut state = StopState::new(false);
        state.stop(1, &event("first"));
        state.stop(2, &event("second"));
        assert!(state.is_stopped() && !state.is_stop_recorded());
        assert_eq!(state.take_stop_to_record().unwrap().target, "first");
        state.stop(3, &event("third"));
        assert!(state.take_stop_to_record().is_none());
        assert!(state.resume(3));
        assert!(!state.is_stopped() && !state.is_stop_recorded());
    }

    #[test]
    fn a_stop_that_crosses_a_resume_stays_and_is_recorded_after_it() {
        let mut state = StopState::new(true);
        state.stop(8, &event("late"));
        assert!(!state.resume(7));
        assert!(state.is_stopped());
        assert_eq!(state.take_stop_to_record().unwrap().target, "late");
    }
}
