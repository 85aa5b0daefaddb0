//! The disk and the memory that this process has, from which default caps are derived.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;

/// States the size of a volume that the file system doesn't show, as a Kubernetes quantity such as `50Gi`.
pub(crate) const VOLUME_SIZE_VARIABLE: &str = "OUTGATE_VOLUME_SIZE";
/// The default cap of the package store, and of the quarantine, on a large disk.
const LARGEST_DISK_SHARE: u64 = 50 << 30;

static MEASURED: OnceLock<Capacity> = OnceLock::new();

/// The memory and the disk that Outgate may use, in bytes. One that has no limit, or is not known, is
/// `u64::MAX`.
#[derive(Debug, Clone, Copy)]
pub struct Capacity {
    /// Of the volume that holds the folder which this process fills.
    pub volume: u64,
    /// The limit of this process's container.
    pub memory: u64,
}

impl Capacity {
    /// Measures them, while this process can still read the kernel's files.
    pub(crate) fn measure(folder: Option<&Path>) -> Self {
        *MEASURED.get_or_init(|| {
            let stated = std::env::var(VOLUME_SIZE_VARIABLE).ok().and_then(|text| parse_quantity(&text));
            let disk = folder.and_then(|folder| rustix::fs::statvfs(folder).ok());
            let found = disk.map(|disk| disk.f_blocks.saturating_mul(disk.f_frsize)).filter(|size| *size > 0);
            // A container sees its own control group at the root, in either version.
            let limits = ["memory.max", "memory/memory.limit_in_bytes"].into_iter().filter_map(|name| {
                fs::read_to_string(Path::new("/sys/fs/cgroup").join(name)).ok()?.trim().parse().ok()
            });
            Self {
                volume: stated.into_iter().chain(found).min().unwrap_or(u64::MAX),
                memory: limits.min().unwrap_or(u64::MAX),
            }
        })
    }

    /// As they were when this process was [confined](crate::confine).
    pub fn current() -> Self {
        MEASURED.get().copied().unwrap_or(Self { volume: u64::MAX, memory: u64::MAX })
    }

    /// The default cap of the package store, and of the quarantine. They leave a fifth of the volume to the traces.
    pub fn disk_share(self) -> u64 {
        (self.volume / 5 * 2).min(LARGEST_DISK_SHARE)
    }
}

/// A limit on a process's memory: at most `bytes`, and at most one of `parts` of its container's.
#[derive(Debug, Clone, Copy)]
pub struct MemoryLimit {
    pub bytes: u64,
    pub parts: u64,
}

impl MemoryLimit {
    pub fn within(self, capacity: Capacity) -> u64 {
        self.bytes.min(capacity.memory / self.parts)
    }
}

fn parse_quantity(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000f64), |prefix| (prefix, 1024.0));
    let power = ["", "K", "M", "G", "T", "P"].iter().position(|known| known.eq_ignore_ascii_case(prefix))?;
    Some((number.parse::<f64>().ok()? * base.powi(power as i32)) as u64).filter(|bytes| *bytes > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_read_as_kubernetes_writes_them() {
        let sizes = ["50Gi", "1.5Ti", "500M", "4096", "", "big", "-1Gi"].map(parse_quantity);
        assert_eq!(sizes, [Some(50 << 30), Some(3 << 39), Some(500_000_000), Some(4096), None, None, None]);
    }
}
