//! Reads inside package files, within bounds. Nothing is ever unpacked to the disk.

mod scripts;
#[cfg(test)]
mod tests;
mod zip;

use std::cell::Cell;
use std::io::{self, BufRead, Read, Seek};

use outgate_policy::Size;

pub(crate) use self::zip::walk_zip;
pub(crate) use scripts::{PackageReader, Scripts, install_scripts};

const MAX_EXPANDED: Size = Size::mib(4096);
const MAX_ENTRIES: usize = 500_000;
/// For a file that is read into memory, and for an entry's name and attributes.
const MAX_MANIFEST: Size = Size::mib(8);
const MAX_XZ_MEMORY_KIB: u32 = 256 << 10;

/// By the end of `name`. Anything else is taken as it is.
pub(crate) fn decompressed<'a>(name: &str, packed: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    Ok(match name.rsplit('.').next().unwrap_or_default() {
        "gz" | "tgz" => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
        "bz2" => Box::new(bzip2::bufread::MultiBzDecoder::new(packed)),
        "xz" => Box::new(lzma_rust2::XzReader::new_mem_limit(packed, true, MAX_XZ_MEMORY_KIB)),
        "zst" => Box::new(ruzstd::decoding::StreamingDecoder::new(packed).map_err(io::Error::other)?),
        _ => Box::new(packed),
    })
}

/// Fails past its allowance, where `Take` would look like the archive's end.
struct Rationed<'a, R> {
    reader: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.reader.read(buffer)?;
        let left = self
            .allowance
            .get()
            .checked_sub(length as u64)
            .ok_or_else(|| over("an entry's header", MAX_MANIFEST))?;
        self.allowance.set(left);
        Ok(length)
    }
}

/// Calls `visit` with each entry's path, as its segments, and its contents.
pub(crate) fn walk_tar(
    reader: impl Read,
    mut visit: impl FnMut(&[&str], &mut dyn Read) -> io::Result<()>,
) -> io::Result<()> {
    // The tar crate reads a long name whole, so each header gets only so much.
    let allowance = Cell::new(MAX_MANIFEST.0);
    let mut expanded = 0u64;
    let mut archive = tar::Archive::new(Rationed { reader, allowance: &allowance });
    // npm's reader goes on past a single block of zeros.
    archive.set_ignore_zeros(true);
    for (position, entry) in archive.entries()?.enumerate() {
        let mut entry = entry?;
        expanded = expanded
            .saturating_add(entry.size())
            .saturating_add(MAX_MANIFEST.0.saturating_sub(allowance.get()));
        if position == MAX_ENTRIES {
            return Err(over("the number of entries", MAX_ENTRIES));
        }
        if expanded > MAX_EXPANDED.0 {
            return Err(over("the expanded size", MAX_EXPANDED));
        }
        allowance.set(entry.size() + MAX_MANIFEST.0);
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        visit(&segments(&path), &mut entry)?;
        io::copy(&mut entry, &mut io::sink())?;
    }
    Ok(())
}

/// A leading `.` stays, since it counts where a client strips the first folder.
fn segments(path: &str) -> Vec<&str> {
    let named = path
        .split('/')
        .enumerate()
        .filter(|(position, segment)| *position == 0 || !matches!(*segment, "" | "."));
    named.map(|(_, segment)| segment).collect()
}

pub(crate) fn manifest(reader: impl Read) -> io::Result<String> {
    let mut bytes = Vec::new();
    if reader.take(MAX_MANIFEST.0 + 1).read_to_end(&mut bytes)? as u64 > MAX_MANIFEST.0 {
        return Err(over("a manifest", MAX_MANIFEST));
    }
    Ok(outgate_policy::decode_text(&bytes))
}

/// The text of the first entry whose path is wanted, in a zip or, by `file_name`, a tar.
pub(crate) fn text_of(
    file_name: &str,
    reader: impl BufRead + Seek,
    is_wanted: impl Fn(&[&str]) -> bool,
) -> io::Result<Option<String>> {
    let mut found = None;
    let mut keep_first = |contents: &mut dyn Read| {
        if found.is_none() {
            found = Some(manifest(contents)?);
        }
        Ok(())
    };
    if file_name.ends_with(".whl") || file_name.ends_with(".zip") {
        let has_wanted_name = |name: &[u8]| is_wanted(&segments(&String::from_utf8_lossy(name)));
        walk_zip(reader, has_wanted_name, |_, contents| keep_first(contents))?;
    } else {
        let visit = |path: &[&str], contents: &mut dyn Read| {
            if is_wanted(path) { keep_first(contents) } else { Ok(()) }
        };
        walk_tar(decompressed(file_name, reader)?, visit)?;
    }
    Ok(found)
}

pub(crate) fn over(what: &str, limit: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("{what} is over {limit}"))
}
