//! Bytes that are held in memory while they are few, and otherwise in a nameless file in the store.

use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use outgate_trace::StagedFile;

use crate::cache::Cached;

/// The most bytes that a spool keeps in memory.
pub(crate) const MAX_IN_MEMORY: usize = 256 << 10;
/// A spool's file counts as this part of its size in the cache, which bounds the disk too.
const FILE_WEIGHT_DIVISOR: u64 = 8;
/// The least that a file counts as, which bounds how many are open.
const MIN_FILE_WEIGHT: u64 = 96 << 10;

static NEXT_ID: AtomicU64 = AtomicU64::new(0);

/// Bytes that are written once, in order, and then read by any number of readers.
pub(crate) struct Spool {
    /// No other spool of this process has the same.
    pub(crate) id: u64,
    folder: PathBuf,
    file: Option<StagedFile>,
    size_of_file: u64,
    /// The bytes that follow those of the file.
    tail: Vec<u8>,
}

impl Spool {
    pub(crate) fn new(folder: &Path) -> Self {
        let id = NEXT_ID.fetch_add(1, Relaxed);
        Self { id, folder: folder.to_owned(), file: None, size_of_file: 0, tail: Vec::new() }
    }

    /// An empty spool in the same folder.
    pub(crate) fn another(&self) -> Self {
        Self::new(&self.folder)
    }

    pub(crate) fn size(&self) -> u64 {
        self.size_of_file + self.tail.len() as u64
    }

    /// Returns where the bytes now are.
    pub(crate) fn append(&mut self, bytes: &[u8]) -> io::Result<Range<u64>> {
        const BUFFER_BYTES: usize = 64 << 10;
        let start = self.size();
        let room = if self.file.is_some() { BUFFER_BYTES } else { MAX_IN_MEMORY };
        if self.tail.len() + bytes.len() <= room {
            self.tail.extend_from_slice(bytes);
            return Ok(start..self.size());
        }
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(StagedFile::create(&self.folder)?),
        };
        file.write(&std::mem::take(&mut self.tail))?;
        file.write(bytes)?;
        self.size_of_file = start + bytes.len() as u64;
        Ok(start..self.size_of_file)
    }

    pub(crate) fn read(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let in_file = range.start.min(self.size_of_file)..range.end.min(self.size_of_file);
        let mut bytes = vec![0; (in_file.end - in_file.start) as usize];
        if let Some(file) = &self.file {
            file.as_file().read_exact_at(&mut bytes, in_file.start)?;
        }
        let in_tail = |position: u64| position.saturating_sub(self.size_of_file) as usize;
        let rest = self.tail.get(in_tail(range.start)..in_tail(range.end));
        bytes.extend_from_slice(rest.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(bytes)
    }

    pub(crate) fn reader(&self) -> BufReader<impl Read + '_> {
        BufReader::with_capacity(64 << 10, Reader { spool: self, position: 0 })
    }
}

impl io::Write for Spool {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes).map(|_| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Cached for Spool {
    fn weight(&self) -> u64 {
        let of_file =
            self.file.as_ref().map(|_| (self.size_of_file / FILE_WEIGHT_DIVISOR).max(MIN_FILE_WEIGHT));
        self.tail.capacity() as u64 + of_file.unwrap_or_default()
    }
}

struct Reader<'a> {
    spool: &'a Spool,
    position: u64,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let end = self.spool.size().min(self.position + buffer.len() as u64);
        let bytes = self.spool.read(self.position..end)?;
        buffer[..bytes.len()].copy_from_slice(&bytes);
        self.position = end;
        Ok(bytes.len())
    }
}

/// A part of a spool.
#[derive(Clone)]
pub(crate) struct Part {
    pub(crate) spool: Arc<Spool>,
    pub(crate) range: Range<u64>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_reads_back_from_memory_from_the_file_and_across_both() {
        let folder = tempfile::tempdir().unwrap();
        let mut spool = Spool::new(folder.path());
        let mut whole = Vec::new();
        for (position, size) in [10, MAX_IN_MEMORY - 20, 30, 5, 200_000, 7].into_iter().enumerate() {
            let piece = vec![position as u8; size];
            let range = spool.append(&piece).unwrap();
            assert_eq!(spool.read(range).unwrap(), piece);
            whole.extend(piece);
        }
        let mut read = Vec::new();
        spool.reader().read_to_end(&mut read).unwrap();
        assert!(read == whole);
        assert!(spool.read(0..spool.size() + 1).is_err());
    }
}
