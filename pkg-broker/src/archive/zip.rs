//! Reads the members of a zip archive, in the order of its directory.

use std::io::{self, Read, Seek};

use flate2::read::DeflateDecoder;
use rawzip::{CompressionMethod, MAX_CENTRAL_DIRECTORY_RECORD_SIZE, ZipArchive};

use super::{MAX_ENTRIES, over};

/// Calls `visit` with the name and the contents of each member whose name `is_wanted`.
///
/// Reading a member to its end checks its size and CRC.
pub(crate) fn walk_zip(
    reader: impl Read + Seek,
    is_wanted: impl Fn(&[u8]) -> bool,
    mut visit: impl FnMut(&[u8], &mut dyn Read) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; MAX_CENTRAL_DIRECTORY_RECORD_SIZE];
    let archive = ZipArchive::from_seekable(reader, &mut buffer).map_err(io::Error::other)?;
    let mut records = archive.entries(&mut buffer);
    for _ in 0..=MAX_ENTRIES {
        let Some(record) = records.next_entry().map_err(io::Error::other)? else { return Ok(()) };
        let path = record.file_path();
        let name = path.as_ref();
        if !is_wanted(name) {
            continue;
        }
        let member = archive.get_entry(record.wayfinder()).map_err(io::Error::other)?;
        let contents: Box<dyn Read> = match record.compression_method() {
            CompressionMethod::STORE => Box::new(member.reader()),
            CompressionMethod::DEFLATE => Box::new(DeflateDecoder::new(member.reader())),
            other => return Err(io::Error::other(format!("a member's compression, {other}, is not read"))),
        };
        visit(name, &mut member.verifying_reader(contents))?;
    }
    Err(over("the number of entries", MAX_ENTRIES))
}
