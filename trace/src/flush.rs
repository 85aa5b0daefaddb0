//! Puts files on the disk, and tells a failure that can be tried again from one that can't.

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::Problem;

/// Each flush waits for the device, so past this many one flush of the whole file system is quicker.
const ONE_BY_ONE: usize = 16;

/// An error which says that a file of evidence no longer holds what was written to it.
pub(crate) fn lost(path: &Path, what: impl Display) -> io::Error {
    Problem::new(path, 0, what.to_string()).into()
}

/// Fails with a loss if a file of evidence is no longer there.
pub fn check_exists(path: &Path) -> io::Result<()> {
    path.metadata().map(drop).map_err(|error| missing_is_lost(path, error))
}

/// Whether the error says that evidence is lost, so that trying again can't help.
pub fn is_loss(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::InvalidData
}

/// A file that has lines which may not be on the disk yet.
pub struct Unflushed {
    pub(crate) path: PathBuf,
    /// The descriptor that wrote them, if it is still open. It is the one that is sure to hear of a failure.
    pub(crate) file: Option<Arc<File>>,
}

impl Unflushed {
    /// The kernel drops the pages that it couldn't write, and a second try succeeds without them. So a
    /// failure here is a loss.
    pub fn flush(&self) -> io::Result<()> {
        let flushed = match &self.file {
            Some(file) => file.sync_data(),
            None => File::open(&self.path).map_err(|error| missing_is_lost(&self.path, error))?.sync_data(),
        };
        flushed.map_err(|error| lost(&self.path, format_args!("it could not be flushed: {error}")))
    }
}

pub(crate) fn missing_is_lost(path: &Path, error: io::Error) -> io::Error {
    if error.kind() == io::ErrorKind::NotFound { lost(path, "it was removed") } else { error }
}

/// Flushes many files of one file system.
pub struct Flusher {
    /// It stays open, since `syncfs` reports only the failures since its descriptor was opened.
    folder: File,
}

impl Flusher {
    pub fn new(folder: &Path) -> io::Result<Self> {
        File::open(folder).map(|folder| Self { folder })
    }

    /// One result for each file, so that one's failure is not another's.
    pub fn flush(&self, files: &[Unflushed]) -> Vec<io::Result<()>> {
        let are_all_flushed = files.len() > ONE_BY_ONE && rustix::fs::syncfs(&self.folder).is_ok();
        files.iter().map(|file| if are_all_flushed { Ok(()) } else { file.flush() }).collect()
    }
}
