//! Tracks whether a sandbox is stopped or closed, and cancels its connections when it is.

use outgate_policy::{Reason, Refusal};
use parking_lot::RwLock;
use tokio_util::sync::CancellationToken;

use crate::refusals::stopped;

/// One sandbox's access to the network. In a broker, only this says whether the sandbox is stopped.
pub(crate) struct Access(RwLock<Current>);

struct Current {
    withdrawal: Option<Refusal>,
    /// Each withdrawal cancels it and makes a new one, so a connection that was only ever refused is
    /// cut by the next withdrawal like any other.
    cancellation: CancellationToken,
}

impl Current {
    fn withdraw(&mut self, refusal: Refusal) {
        self.withdrawal = Some(refusal);
        std::mem::take(&mut self.cancellation).cancel();
    }
}

impl Access {
    pub(crate) fn new(withdrawal: Option<Refusal>) -> Self {
        Self(RwLock::new(Current { withdrawal, cancellation: CancellationToken::new() }))
    }

    /// Why the sandbox has no network, if it has none.
    pub(crate) fn withdrawal(&self) -> Option<Refusal> {
        self.0.read().withdrawal.clone()
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.0.read().withdrawal.as_ref().is_some_and(|refusal| refusal.reason == Reason::SandboxStopped)
    }

    /// A token for one connection, which the next withdrawal cancels.
    pub(crate) fn child_token(&self) -> CancellationToken {
        self.0.read().cancellation.child_token()
    }

    /// Cuts every connection, and refuses whatever comes next with `refusal`.
    pub(crate) fn withdraw(&self, refusal: Refusal) {
        self.0.write().withdraw(refusal);
    }

    /// Withdraws it until [`Access::resume`], and calls `before_cut` first.
    ///
    /// It does nothing if there is no access already. The connections since then are only being told so.
    pub(crate) fn stop(&self, before_cut: impl FnOnce()) {
        let mut current = self.0.write();
        if current.withdrawal.is_none() {
            before_cut();
            current.withdraw(stopped());
        }
    }

    /// Lifts a stop, and no other withdrawal.
    pub(crate) fn resume(&self) {
        self.0.write().withdrawal.take_if(|refusal| refusal.reason == Reason::SandboxStopped);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::refusals::closed;

    #[test]
    fn a_stop_cuts_the_connections_before_it_and_a_resume_lifts_it() {
        let access = Access::new(None);
        let before = access.child_token();
        access.stop(|| {});
        let after = access.child_token();
        access.stop(|| panic!("it was stopped twice"));
        assert!(access.is_stopped() && before.is_cancelled() && !after.is_cancelled());
        access.resume();
        assert!(access.withdrawal().is_none());
    }

    #[test]
    fn a_close_outlasts_any_stop_and_resume() {
        let access = Access::new(None);
        access.stop(|| {});
        let refused_connection = access.child_token();
        access.withdraw(closed());
        access.resume();
        access.stop(|| {});
        access.resume();
        assert!(refused_connection.is_cancelled());
        assert_eq!(access.withdrawal().unwrap().reason, Reason::SandboxClosed);
    }
}
