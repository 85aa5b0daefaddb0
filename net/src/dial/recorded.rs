//! The proof that the dialler asks for before it sends a packet.

use std::sync::Arc;

/// Proof that the decision to send is in the trace, or that the traffic is an operator's own.
pub struct Recorded(pub(super) Option<Arc<dyn AbortCondition>>);

/// Says whether a sandbox's connection was cut, so that what it has not yet sent must be discarded.
pub trait AbortCondition: Send + Sync {
    fn must_abort(&self) -> bool;
}

impl Recorded {
    /// For an operator's own command, which acts for no sandbox and so has no trace.
    pub fn not_for_a_sandbox() -> &'static Self {
        static OPERATORS: Recorded = Recorded(None);
        &OPERATORS
    }

    /// For a decision that has been recorded. Clippy allows this call only where a permit is made.
    pub fn for_permit(condition: Arc<dyn AbortCondition>) -> Self {
        Self(Some(condition))
    }
}
