//! A zip's members, by its directory. Every one is read, even two of the same name.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::DeflateDecoder;
use outgate_policy::FileType;
use rawzip::{CompressionMethod, ReaderAt, ZipArchive, ZipFileHeaderRecord, ZipLocator};

use super::decompress;
use crate::scan::walk::{Seekable, Walk};

/// A member's name, attributes and comment at their longest.
const RECORD_BYTES: usize = rawzip::MAX_CENTRAL_DIRECTORY_RECORD_SIZE;
const MEMBER_MARK: &[u8] = b"PK\x03\x04";

/// `tail` is the end of a file that starts as something else. Most tools open it as a zip all the same.
pub(in crate::scan) fn ends_as_a_zip(tail: &[u8]) -> bool {
    memchr::memmem::find_iter(tail, b"PK\x05\x06\0\0\0\0").any(|start| match tail[start + 8..] {
        [low, high, total_low, total_high, ref rest @ ..] => {
            (low, high) == (total_low, total_high) && (low, high) != (0, 0) && rest.len() >= 10
        }
        _ => false,
    })
}

pub(in crate::scan) fn read_zip(walk: &mut Walk<'_>, (file, size): Seekable<'_>) -> io::Result<()> {
    let mut directory = vec![0; RECORD_BYTES];
    let mut scratch = vec![0; RECORD_BYTES];
    let located = ZipLocator::new().locate_in_reader(file, &mut directory, size);
    let archive = located.map_err(|(_, error)| io::Error::other(error))?;
    let mut records = archive.entries(&mut directory);
    let mut listed = Vec::new();
    while let Some(record) = records.next_entry().map_err(io::Error::other)? {
        let entry = archive.get_entry(record.wayfinder()).map_err(io::Error::other)?;
        listed.push((record.local_header_offset(), entry.compressed_data_range().1));
        // An empty folder is listed only if there is something wrong with it.
        if is_a_folder(&record) && read_member(walk, &archive, &record, &mut scratch).is_ok() {
            continue;
        }
        walk.member(record.file_path().as_ref(), |walk| {
            read_member(walk, &archive, &record, &mut scratch).unwrap_or_else(|why| walk.gap(why));
        })?;
    }
    listed.push((archive.directory_offset(), size));
    listed.sort_unstable();
    check_all_are_listed(file, &listed)
}

fn read_member(
    walk: &mut Walk<'_>,
    archive: &ZipArchive<&dyn ReaderAt>,
    record: &ZipFileHeaderRecord<'_>,
    scratch: &mut [u8],
) -> io::Result<()> {
    let entry = archive.get_entry(record.wayfinder()).map_err(io::Error::other)?;
    let local = entry.local_header(scratch).map_err(io::Error::other)?;
    if record.flags().is_encrypted() || local.flags().is_encrypted() {
        return Err(io::Error::other("it is encrypted"));
    }
    // A header may leave its sizes to a descriptor after the contents, or to a 64-bit field.
    let stated = Some(local.compressed_size_hint())
        .filter(|size| *size != u64::from(u32::MAX) && !(*size == 0 && local.flags().has_data_descriptor()));
    if local.compression_method() != record.compression_method()
        || stated.is_some_and(|size| size != record.compressed_size_hint())
    {
        return Err(io::Error::other("its header and the zip's directory disagree"));
    }
    walk.budget.check(record.uncompressed_size_hint())?;
    let mut whole = BufReader::new(entry.reader());
    let packed = &mut whole;
    let contents: Box<dyn Read> = match record.compression_method() {
        CompressionMethod::STORE => Box::new(packed),
        CompressionMethod::DEFLATE => Box::new(DeflateDecoder::new(packed)),
        CompressionMethod::BZIP2 => Box::new(decompress(FileType::Bzip2, packed)),
        CompressionMethod::XZ => Box::new(decompress(FileType::Xz, packed)),
        CompressionMethod::ZSTD => Box::new(decompress(FileType::Zstd, packed)),
        other => return Err(io::Error::other(format!("its compression, {other}, is not read"))),
    };
    let mut contents = walk.budget.charge(entry.verifying_reader(contents));
    if is_a_folder(record) {
        io::copy(&mut contents, &mut io::sink()).map(drop)
    } else {
        walk.file(&mut contents, None)
    }?;
    drop(contents);
    match whole.fill_buf()? {
        [] => Ok(()),
        _ => Err(io::Error::other("there is more after its compressed stream")),
    }
}

fn is_a_folder(record: &ZipFileHeaderRecord<'_>) -> bool {
    record.is_dir() && record.uncompressed_size_hint() == 0
}

/// A reader that goes from the front, as Java's does, also finds members that the directory leaves out.
fn check_all_are_listed(file: &dyn ReaderAt, listed: &[(u64, u64)]) -> io::Result<()> {
    /// What follows a member's contents, and then the next one's mark.
    const LOOKED_AT: u64 = 24 + MEMBER_MARK.len() as u64;
    let mut covered = 0;
    for (start, end) in listed {
        let mut between = vec![0; start.saturating_sub(covered).min(LOOKED_AT) as usize];
        file.read_exact_at(&mut between, covered)?;
        if memchr::memmem::find(&between, MEMBER_MARK).is_some() {
            return Err(io::Error::other("it has a member that its directory leaves out"));
        }
        covered = covered.max(*end);
    }
    Ok(())
}
