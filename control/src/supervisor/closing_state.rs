//! How far the closing of one sandbox has got, and what it still waits for.

use std::time::{Duration, Instant, SystemTime};

use outgate_trace::{Detail, Role};

use crate::client::rpc::RpcClient;

/// How long an operator's `close` waits for a broker that is down.
const BROKER_TIMEOUT: Duration = Duration::from_secs(15);

/// A sandbox that has been cut off and not yet sealed. It waits first for the brokers, and then for its scans.
pub(super) struct Closing {
    /// The detail of the trace's last event.
    pub(super) detail: Detail,
    /// The brokers that have yet to say where their chains end.
    pub(super) waiting: Vec<Role>,
    /// When to stop waiting for scans. It is set once every broker has answered.
    pub(super) timeout_ends: Option<SystemTime>,
    /// The operators who wait for the receipt.
    pub(super) callers: Vec<RpcClient>,
    began: Instant,
}

impl Closing {
    pub(super) fn new(detail: Detail, waiting: Vec<Role>, timeout_ends: Option<SystemTime>) -> Self {
        Self { detail, waiting, timeout_ends, callers: Vec::new(), began: Instant::now() }
    }

    /// Notes that a broker's chain has ended. Returns whether that was the last one, which starts the wait for scans.
    pub(super) fn broker_finished(&mut self, role: Role, scan_deadline: SystemTime) -> bool {
        if !self.waiting.contains(&role) {
            return false;
        }
        self.waiting.retain(|waiting| *waiting != role);
        if self.waiting.is_empty() {
            self.timeout_ends = Some(scan_deadline);
        }
        self.waiting.is_empty()
    }

    /// Whether the trace can be sealed now.
    pub(super) fn can_seal(&self, are_scans_done: bool, now: SystemTime) -> bool {
        self.timeout_ends.is_some_and(|deadline| are_scans_done || deadline <= now)
    }

    /// Whether this broker has kept the operators waiting for too long.
    pub(super) fn is_stalled_on(&self, role: Role, now: Instant) -> bool {
        self.waiting.contains(&role) && now.duration_since(self.began) > BROKER_TIMEOUT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const DEADLINE: SystemTime = SystemTime::UNIX_EPOCH;

    fn waiting_for_two() -> Closing {
        Closing::new(Detail::default(), vec![Role::PkgBroker, Role::FetchBroker], None)
    }

    #[test]
    fn nothing_is_sealed_while_a_broker_may_still_write() {
        let mut closing = waiting_for_two();
        assert!(!closing.broker_finished(Role::PkgBroker, DEADLINE));
        assert!(!closing.broker_finished(Role::PkgBroker, DEADLINE));
        assert!(!closing.can_seal(true, DEADLINE + SECOND));
        assert!(closing.broker_finished(Role::FetchBroker, DEADLINE));
        assert!(closing.can_seal(true, DEADLINE - SECOND));
    }

    #[test]
    fn scans_are_waited_for_until_a_deadline_that_a_repeated_answer_does_not_move() {
        let mut closing = waiting_for_two();
        closing.broker_finished(Role::PkgBroker, DEADLINE - SECOND * 9);
        closing.broker_finished(Role::FetchBroker, DEADLINE);
        assert!(!closing.broker_finished(Role::FetchBroker, DEADLINE + SECOND * 9));
        assert!(!closing.can_seal(false, DEADLINE - SECOND));
        assert!(closing.can_seal(false, DEADLINE));
    }

    #[test]
    fn only_a_broker_that_has_not_answered_can_stall_a_close() {
        let mut closing = waiting_for_two();
        closing.broker_finished(Role::PkgBroker, DEADLINE);
        let limit = closing.began + BROKER_TIMEOUT;
        assert!(!closing.is_stalled_on(Role::FetchBroker, limit));
        assert!(closing.is_stalled_on(Role::FetchBroker, limit + SECOND));
        assert!(!closing.is_stalled_on(Role::PkgBroker, limit + SECOND));
    }
}
