//! Handles SIGINT and SIGTERM in a broker that was started by itself.
//!
//! `control` may have been told to end at the same moment, and can seal the trace only while the brokers answer.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

const TIMEOUT: Duration = Duration::from_secs(15);
/// Also the time that its last message to `control` has to go out.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct ShutdownSignal {
    signals: Signals,
    is_starting: Arc<AtomicBool>,
}

impl ShutdownSignal {
    /// In a container it is process 1, which a signal doesn't end without a handler.
    pub(crate) fn prepare() -> io::Result<Self> {
        let is_starting = Arc::new(AtomicBool::new(true));
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register_conditional_shutdown(signal, 0, is_starting.clone())?;
        }
        Ok(Self { signals: Signals::new([SIGINT, SIGTERM])?, is_starting })
    }

    /// Only after confinement, which a thread must inherit. Set what it returns while there is no `control`.
    pub(crate) fn watch(mut self) -> io::Result<Arc<AtomicBool>> {
        let is_alone = Arc::<AtomicBool>::default();
        let may_go = is_alone.clone();
        self.is_starting.store(false, Relaxed);
        std::thread::Builder::new().spawn(move || {
            self.signals.forever().next();
            let asked = Instant::now();
            while !may_go.load(Relaxed) && asked.elapsed() < TIMEOUT {
                std::thread::sleep(LOOK_INTERVAL);
            }
            std::thread::sleep(LOOK_INTERVAL);
            signal_hook::low_level::exit(0)
        })?;
        Ok(is_alone)
    }
}
