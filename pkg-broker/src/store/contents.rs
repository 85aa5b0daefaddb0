//! The bytes of a verified file, on the disk or in memory.

use std::fs::File;
use std::io::{self, BufRead, Cursor, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;

/// Where a verified file's bytes are read from.
#[derive(Clone)]
pub(crate) enum Contents {
    File(Arc<File>),
    Memory(Bytes),
}

/// A reader that an archive can be opened with.
pub(crate) trait SeekableRead: BufRead + Seek + Send {}

impl<T: BufRead + Seek + Send> SeekableRead for T {}

impl Contents {
    /// `range` lies within the file.
    pub(crate) fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        match self {
            Self::Memory(bytes) => Ok(bytes.slice(range.start as usize..range.end as usize)),
            Self::File(file) => {
                let mut block = vec![0; (range.end - range.start) as usize];
                file.read_exact_at(&mut block, range.start).map(|()| block.into())
            }
        }
    }

    /// A reader from the start.
    pub(super) fn reader(&self) -> io::Result<Box<dyn SeekableRead + '_>> {
        Ok(match self {
            Self::Memory(bytes) => Box::new(Cursor::new(&bytes[..])),
            Self::File(file) => Box::new(super::from_the_start(file)?),
        })
    }
}
