//! Notices that a sandbox has reached a limit for which the kernel keeps no counter.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::{Limits, TEMPORARY_FOLDERS};

/// The next look comes before a fast sandbox could use up what is left, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
const BYTES_PER_MICROSECOND: u64 = 8 << 10;
const MICROSECONDS_PER_PROCESS: u64 = 50;

pub(crate) struct Usage {
    limits: Limits,
    pub(crate) reached_processes: AtomicBool,
    pub(crate) filled_folders: AtomicBool,
}

impl Usage {
    pub(crate) fn new(limits: Limits) -> Self {
        Self { limits, reached_processes: false.into(), filled_folders: false.into() }
    }

    /// Never returns.
    pub(crate) fn watch(&self) {
        loop {
            let started = std::time::Instant::now();
            let pause = self.measure(0);
            // Counting many processes takes time, and must not take a core.
            std::thread::sleep(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE).max(started.elapsed() * 4));
        }
    }

    /// Returns how soon a limit could be reached. `just_ended` processes are counted as still there.
    pub(crate) fn measure(&self, just_ended: u64) -> Duration {
        let mut microseconds = u64::MAX;
        if !self.reached_processes.load(Relaxed) {
            let left = self.limits.processes.saturating_sub(count_threads() + just_ended);
            self.reached_processes.fetch_or(left == 0, Relaxed);
            microseconds = left * MICROSECONDS_PER_PROCESS;
        }
        if !self.filled_folders.load(Relaxed)
            && let Ok(space) = rustix::fs::statvfs(TEMPORARY_FOLDERS[3])
        {
            // A write fails a little before the last block is taken.
            let is_full = space.f_bavail <= space.f_blocks / 100 || space.f_favail == 0;
            self.filled_folders.fetch_or(is_full, Relaxed);
            microseconds = microseconds.min(space.f_bavail * space.f_frsize / BYTES_PER_MICROSECOND);
        }
        Duration::from_micros(microseconds)
    }
}

/// Of every process in the sandbox but the first. A `task` folder has two links, and one for each thread.
fn count_threads() -> u64 {
    let is_of_the_command = |entry: &fs::DirEntry| {
        entry.file_name().to_str().and_then(|name| name.parse::<u32>().ok()).is_some_and(|pid| pid != 1)
    };
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten().filter(is_of_the_command);
    processes
        .filter_map(|entry| Some(fs::metadata(entry.path().join("task")).ok()?.nlink().saturating_sub(2)))
        .sum()
}

/// How many threads the first process has.
pub(crate) fn own_threads() -> u64 {
    fs::metadata("/proc/self/task").map_or(1, |found| found.nlink().saturating_sub(2))
}
