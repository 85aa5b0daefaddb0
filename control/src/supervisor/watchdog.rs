//! Ends a `control` whose loop has hung. Its brokers then refuse everything, and it is started again.

use std::io;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

/// How long the loop may stand still. It waits for no flush, so only a write that hangs should come near this.
const MAX_STALLED_SECONDS: u32 = 30;

/// It watches until it is dropped.
pub(super) struct Watchdog {
    stalled_seconds: Arc<AtomicU32>,
}

impl Watchdog {
    pub(super) fn start() -> io::Result<Self> {
        let stalled_seconds = Arc::default();
        let watched = Arc::downgrade(&stalled_seconds);
        std::thread::Builder::new().spawn(move || watch(&watched))?;
        Ok(Self { stalled_seconds })
    }

    pub(super) fn note_progress(&self) {
        self.stalled_seconds.store(0, Relaxed);
    }
}

/// It counts its own sleeps, so that a pause of the whole machine is no hang.
fn watch(stalled_seconds: &Weak<AtomicU32>) {
    while let Some(stalled) = stalled_seconds.upgrade().map(|seconds| seconds.fetch_add(1, Relaxed)) {
        if stalled >= MAX_STALLED_SECONDS {
            tracing::error!("control has made no progress in {MAX_STALLED_SECONDS} seconds, and ends");
            std::process::exit(3);
        }
        std::thread::sleep(Duration::from_secs(1));
    }
}
