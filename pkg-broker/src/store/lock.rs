//! Lets one process at a time fetch a thing, among all that share the store.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::{Key, Store};
use outgate_trace::{LogError, ignore_missing};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// A broker that has been suspended keeps its locks, and must not stall the others for good.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

pub(crate) struct Turn {
    path: PathBuf,
    _locked: File,
}

impl Store {
    /// `None` if the lock can't be had, which costs only a second fetch.
    pub(crate) async fn take_turn(&self, key: &Key) -> Option<Turn> {
        let folder = self.folder.join("locks");
        let started = Instant::now();
        let mut pause = FIRST_PAUSE;
        fs::create_dir_all(&folder).ok()?;
        while started.elapsed() < LONGEST_WAIT {
            if let Some(turn) = Turn::try_take(folder.join(&key.digest)).ok()? {
                return Some(turn);
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
        None
    }
}

impl Turn {
    fn try_take(path: PathBuf) -> io::Result<Option<Self>> {
        let file = File::create(&path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked?,
        }
        // The last holder may have removed the file between our opening and locking it.
        let inode = file.metadata()?.ino();
        let is_current = fs::metadata(&path).is_ok_and(|named| named.ino() == inode);
        Ok(is_current.then(|| Self { path, _locked: file }))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // One that is left behind is used again.
        ignore_missing(fs::remove_file(&self.path)).or_log("a lock of the store was not removed");
    }
}
