//! `artifacts.max_disk`, which the upload brokers of every sandbox in a state folder share.
//!
//! `usage/total` is an upper bound on what the quarantine holds, raised under a lock before anything
//! is written. Nobody has to lower it on removing a file: it is counted afresh before it refuses an
//! upload. Files that have no name yet can't be counted, so each broker states those in a locked
//! file, which stops counting when that broker dies.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use outgate_brokers::storage_failed;
use outgate_fence::Capacity;
use outgate_policy::{Reason, Refusal, Size};
use outgate_trace::{LogError, Quarantine, ignore_missing, paths_in};
use parking_lot::Mutex;
use tokio::task::block_in_place;

const TOTAL_FILE: &str = "total";
/// A power loss or a reviewer's copy can leave the total too low, for no longer than this.
const MAX_COUNT_AGE: Duration = Duration::from_secs(600);
/// A sandbox that keeps trying a full quarantine must not keep everyone waiting for counts.
const PAUSE_WHEN_FULL: Duration = Duration::from_secs(1);

pub(crate) struct Disk {
    quarantine: Quarantine,
    limit: Size,
    own: Mutex<Own>,
}

#[derive(Default)]
struct Own {
    nameless: u64,
    /// It exists while `nameless` is above zero.
    statement: Option<(PathBuf, File)>,
    found_full: Option<Instant>,
}

/// Room for a file that is being written. Dropping it gives the room back.
pub(crate) struct Claim {
    disk: Arc<Disk>,
    bytes: u64,
}

impl Disk {
    pub(crate) fn new(quarantine: Quarantine, limit: Option<Size>) -> Arc<Self> {
        let limit = limit.unwrap_or(Size(Capacity::current().disk_share()));
        Arc::new(Self { quarantine, limit, own: Mutex::default() })
    }

    pub(crate) fn claim(self: &Arc<Self>, bytes: u64) -> Result<Claim, Refusal> {
        let mut claim = Claim { disk: self.clone(), bytes: 0 };
        claim.grow(bytes).map(|()| claim)
    }

    /// `change` gets the total, and the time of its last count in seconds.
    fn update<T>(&self, change: impl FnOnce(&mut Own, &mut [u64; 2]) -> io::Result<T>) -> io::Result<T> {
        block_in_place(|| {
            let mut own = self.own.lock();
            let folder = self.quarantine.usage();
            fs::create_dir_all(&folder)?;
            let file = open_or_create(&folder.join(TOTAL_FILE))?;
            file.lock()?;
            let mut numbers = read_numbers(&file);
            let result = change(&mut own, &mut numbers)?;
            write_numbers(&file, numbers)?;
            own.state(&folder).map(|()| result)
        })
    }

    fn take(&self, more: u64) -> io::Result<bool> {
        let mut has_taken = false;
        let updated = self.update(|own, [total, counted]| {
            let fits = |total: u64| total.saturating_add(more) <= self.limit.0;
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
            let is_pausing = own.found_full.is_some_and(|time| time.elapsed() < PAUSE_WHEN_FULL);
            if now.abs_diff(*counted) > MAX_COUNT_AGE.as_secs() || !(fits(*total) || is_pausing) {
                (*total, *counted) = (self.count(), now);
                own.found_full = (!fits(*total)).then(Instant::now);
            }
            has_taken = fits(*total);
            if has_taken {
                (*total, own.nameless) = (*total + more, own.nameless + more);
            }
            Ok(has_taken)
        });
        if updated.is_err() && has_taken {
            self.own.lock().nameless -= more;
        }
        updated
    }

    fn count(&self) -> u64 {
        let statements = paths_in(&self.quarantine.usage()).filter(|path| !path.ends_with(TOTAL_FILE));
        let stated = statements.filter_map(|path| {
            let file = File::open(&path).ok()?;
            if matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)) {
                return Some(read_numbers(&file)[0]);
            }
            ignore_missing(fs::remove_file(path)).or_log("a file of the quarantine was not removed");
            None
        });
        stated.fold(self.quarantine.stored_bytes(), u64::saturating_add)
    }

    /// If this fails, the total stays too high until its next count.
    fn let_go(&self, bytes: u64, freed: u64) {
        let mut left = bytes;
        if bytes > 0 {
            self.update(|own, [total, _]| {
                (own.nameless, *total) =
                    (own.nameless - std::mem::take(&mut left), total.saturating_sub(freed));
                Ok(())
            })
            .or_log("the quarantine's total was not updated");
        }
        if left > 0 {
            self.own.lock().nameless -= left;
        }
    }
}

impl Own {
    fn state(&mut self, folder: &Path) -> io::Result<()> {
        if self.nameless == 0 {
            return self.statement.take().map_or(Ok(()), |(path, _)| fs::remove_file(path));
        }
        if self.statement.is_none() {
            let path = folder.join(crate::random_name()?);
            let file = open_or_create(&path)?;
            file.lock()?;
            self.statement = Some((path, file));
        }
        self.statement.iter().try_for_each(|(_, file)| write_numbers(file, [self.nameless, 0]))
    }
}

impl Claim {
    pub(crate) fn grow(&mut self, more: u64) -> Result<(), Refusal> {
        if more > 0 && !self.disk.take(more).map_err(storage_failed)? {
            let fix = format!(
                "the operator can purge artifacts, or raise artifacts.max_disk from {}",
                self.disk.limit
            );
            let refusal = Refusal::new(Reason::QuarantineFull, "the quarantine has no room for this", fix);
            return Err(refusal.by("artifacts.max_disk"));
        }
        self.bytes += more;
        Ok(())
    }

    /// For a file that has its name, and so is counted with the others.
    pub(crate) fn settle(mut self) {
        self.disk.let_go(std::mem::take(&mut self.bytes), 0);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.disk.let_go(self.bytes, self.bytes);
    }
}

fn open_or_create(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

/// A new or damaged file reads as zeros, which brings on a count.
fn read_numbers(file: &File) -> [u64; 2] {
    let mut bytes = [[0; 8]; 2];
    file.read_exact_at(bytes.as_flattened_mut(), 0).map_or([0; 2], |()| bytes.map(u64::from_le_bytes))
}

fn write_numbers(file: &File, numbers: [u64; 2]) -> io::Result<()> {
    file.write_all_at(numbers.map(u64::to_le_bytes).as_flattened(), 0)
}
