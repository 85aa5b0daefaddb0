//! Limits how many connections or requests are open at once. A reload can change the limit.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Default)]
pub(crate) struct ConcurrencyLimit(Arc<AtomicUsize>);

/// One unit of a concurrency limit, which is given back when this is dropped.
pub struct LimitGuard(Arc<AtomicUsize>);

impl ConcurrencyLimit {
    pub(crate) fn take(&self, limit: usize) -> Option<LimitGuard> {
        let taken = self.0.fetch_update(Relaxed, Relaxed, |held| (held < limit).then_some(held + 1));
        taken.ok().map(|_| LimitGuard(self.0.clone()))
    }

    pub(crate) fn held(&self) -> usize {
        self.0.load(Relaxed)
    }
}

impl Drop for LimitGuard {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
