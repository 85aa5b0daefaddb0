//! A file that holds only whole lines, whatever happened to the last write.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufReader, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, StatxFlags};

use crate::chain::Lines;
use crate::events::EventKind;
use crate::flush::{lost, missing_is_lost};
use crate::{Entry, Outcome, Unflushed, copy_hashed, field};

pub(crate) struct LineFile {
    path: PathBuf,
    /// `None` while it rests.
    file: Option<Arc<File>>,
    pub(crate) length: u64,
    /// Whether there are bytes past `length`, which the next append replaces.
    has_debris: bool,
}

impl LineFile {
    /// `accept` is shown each whole line, and the file's contents end before the first that it turns down.
    pub(crate) fn open(path: &Path, mut accept: impl FnMut(&[u8]) -> io::Result<bool>) -> io::Result<Self> {
        let file = open_or_create(path).map_err(|error| missing_is_lost(path, error))?;
        // A process that is being replaced may still be writing its last events.
        file.lock()?;
        let mut lines = Lines::new(BufReader::new(&file));
        let mut length = 0;
        while let Some(line) = lines.next()? {
            if !accept(line)? {
                break;
            }
            length = lines.whole_bytes;
        }
        let has_debris = file.metadata()?.len() > length;
        Ok(Self { path: path.to_owned(), file: Some(Arc::new(file)), length, has_debris })
    }

    /// For a file whose first `length` bytes have been read already.
    pub(crate) fn continue_at(path: &Path, length: u64) -> io::Result<Self> {
        Ok(Self {
            path: path.to_owned(),
            file: Some(Arc::new(open_or_create(path)?)),
            length,
            has_debris: true,
        })
    }

    pub(crate) fn truncate(&mut self, length: u64) -> io::Result<()> {
        self.length = length;
        self.has_debris = true;
        self.append(&[])
    }

    /// Copies what follows the accepted lines into `folder`, under its digest. Returns the event that says so.
    pub(crate) fn set_debris_aside(&self, folder: &Path) -> io::Result<Option<Entry>> {
        if !self.has_debris {
            return Ok(None);
        }
        let is_shared = folder.parent().is_some_and(crate::is_shared);
        // A broker's confinement leaves it no `chmod`. In a shared folder, the new one inherits the group.
        fs::DirBuilder::new().recursive(true).mode(if is_shared { 0o770 } else { 0o700 }).create(folder)?;
        let mut source = File::open(&self.path)?;
        source.seek(SeekFrom::Start(self.length))?;
        let partial = folder.join("partial");
        let mut copy = File::create(&partial)?;
        let (bytes, sha256) = copy_hashed(&mut source, &mut copy)?;
        copy.sync_data()?;
        fs::rename(partial, folder.join(&sha256))?;
        File::open(folder)?.sync_all()?;
        let entry = Entry::new(EventKind::TraceRepair, "")
            .reason("torn-line")
            .with(field::FAULT, "broker")
            .with(field::MESSAGE, "a crash left a damaged end, which was never signed and has been set aside")
            .with(field::BYTES, bytes)
            .with(field::SET_ASIDE, sha256);
        Ok(Some(Entry { outcome: Outcome::Error, ..entry }))
    }

    pub(crate) fn rest(&mut self) {
        self.file = None;
    }

    fn check(&self, links: u64, length: u64) -> io::Result<()> {
        if links == 0 {
            return Err(lost(&self.path, "it was removed"));
        }
        if length < self.length || (length > self.length && !self.has_debris) {
            return Err(lost(&self.path, "it was changed by something else"));
        }
        Ok(())
    }

    /// Fails unless its path still leads to the file that is being written.
    pub(crate) fn check_in_place(&self) -> io::Result<()> {
        let found = self.path.metadata().map_err(|error| missing_is_lost(&self.path, error))?;
        let held = self.file.as_ref().map(|file| file.metadata()).transpose()?;
        if held.is_some_and(|held| (held.dev(), held.ino()) != (found.dev(), found.ino())) {
            return Err(lost(&self.path, "it was replaced"));
        }
        self.check(found.nlink(), found.len())
    }

    pub(crate) fn unflushed(&self) -> Unflushed {
        Unflushed { path: self.path.clone(), file: self.file.clone() }
    }

    /// `lines` ends in a newline. Either all of them are written, or none.
    pub(crate) fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        let file = match &self.file {
            Some(file) => file,
            None => {
                let opened = OpenOptions::new().write(true).open(&self.path);
                self.file.insert(Arc::new(opened.map_err(|error| missing_is_lost(&self.path, error))?))
            }
        }
        .clone();
        // Since Linux 6.13, asking for a file's times makes its next write update them, at the cost of a journal entry.
        let found = rustix::fs::statx(&file, c"", AtFlags::EMPTY_PATH, StatxFlags::NLINK | StatxFlags::SIZE)?;
        self.check(found.stx_nlink.into(), found.stx_size)?;
        if self.has_debris {
            file.set_len(self.length)?;
        }
        let written = file.write_all_at(lines, self.length);
        self.has_debris = written.is_err() && file.set_len(self.length).is_err();
        written.map(|()| self.length += lines.len() as u64)
    }
}

fn open_or_create(path: &Path) -> io::Result<File> {
    let mode = crate::file_mode(path.parent().unwrap_or(path));
    OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(mode).open(path)
}
