//! Notices that a protected file has lost its protection.
//!
//! In a writable folder, a file is hidden or frozen by a mount, and the kernel takes that mount away
//! when the host renames another file over its name.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

/// A file that the host renames away takes its mount along, and that raises no event.
const RECHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };

pub(crate) struct Guard {
    table: File,
    /// Each path, and the mount that it leads to.
    mounts: Vec<(PathBuf, u64)>,
}

impl Guard {
    /// Call it once every mount is in place.
    pub(crate) fn over(paths: Vec<PathBuf>) -> io::Result<Self> {
        let mounts =
            paths.into_iter().filter_map(|path| mount_on(&path).map(|mount| (path, mount))).collect();
        Ok(Self { table: File::open("/proc/self/mountinfo")?, mounts })
    }

    /// Blocks until a path has lost its mount, and returns that path.
    pub(crate) fn wait(self) -> io::Result<PathBuf> {
        loop {
            if let Some((path, _)) = self.mounts.iter().find(|(path, mount)| mount_on(path) != Some(*mount)) {
                return Ok(path.clone());
            }
            rustix::io::retry_on_intr(|| {
                poll(&mut [PollFd::new(&self.table, PollFlags::PRI)], Some(&RECHECK))
            })?;
        }
    }
}

fn mount_on(path: &Path) -> Option<u64> {
    statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID).ok().map(|found| found.stx_mnt_id)
}
