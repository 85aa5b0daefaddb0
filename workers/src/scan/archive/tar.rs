//! A tar's members, one after the other.

use std::cell::Cell;
use std::io::{self, Read};

use crate::scan::walk::{Walk, Watched};

/// The tar crate reads a long name or a list of attributes whole.
const MAX_HEADER_BYTES: u64 = 4 << 20;
/// From here on a size doesn't fit the old header, which then says zero.
const LARGEST_OCTAL_SIZE: u64 = (1 << 33) - 1;

pub(in crate::scan) fn read_tar(walk: &mut Walk<'_>, source: &mut dyn Read) -> io::Result<()> {
    // Only bytes that aren't padding count, and `None` is for a member's contents.
    let header_bytes = Cell::new(Some(0));
    let mut archive = tar::Archive::new(Watched(source, |bytes: &[u8]| {
        let more =
            || if bytes.iter().all(|byte| *byte == 0) && bytes.len() <= 512 { 0 } else { bytes.len() as u64 };
        header_bytes.set(header_bytes.get().map(|so_far| so_far + more()));
        match header_bytes.get() {
            Some(MAX_HEADER_BYTES..) => Err(io::Error::other("a member's header is over 4 MiB")),
            _ => Ok(()),
        }
    }));
    // Some readers go on past the blocks of zeros that end an archive.
    archive.set_ignore_zeros(true);
    for entry in archive.entries()? {
        let mut entry = entry?;
        header_bytes.set(None);
        let kind = entry.header().entry_type();
        let name = entry.path_bytes().into_owned();
        let has_contents = !(kind.is_dir() || kind.is_symlink() || kind.is_hard_link() || kind.is_fifo());
        let disagreement = sizes_disagree(&mut entry, has_contents)?;
        if disagreement || (has_contents && !kind.is_pax_global_extensions()) {
            walk.member(&name, |walk| {
                if disagreement {
                    walk.gap("its header gives two sizes, so other programs may see other files");
                }
                // The holes of a sparse file are an expansion like any other.
                match kind.is_gnu_sparse() {
                    true => walk.file(&mut walk.budget.charge(&mut entry), None),
                    false => walk.file(&mut entry, None),
                }
            })??;
        }
        io::copy(&mut entry, &mut io::sink())?;
        header_bytes.set(Some(0));
    }
    Ok(())
}

fn sizes_disagree(entry: &mut tar::Entry<'_, impl Read>, has_contents: bool) -> io::Result<bool> {
    let in_header = entry.header().entry_size()?;
    let is_global = entry.header().entry_type().is_pax_global_extensions();
    if is_global && in_header > MAX_HEADER_BYTES {
        return Ok(true);
    }
    let mut disagree = !has_contents && in_header > 0;
    for attribute in entry.pax_extensions()?.into_iter().flatten() {
        // The tar crate can't read a value with a line break in it, and would miss a size after that.
        let Ok(attribute) = attribute else { return Ok(true) };
        if attribute.key_bytes() == b"size" {
            let stated = attribute.value().ok().and_then(|size| size.parse::<u64>().ok());
            let agrees = |stated| stated == in_header || (in_header == 0 && stated > LARGEST_OCTAL_SIZE);
            disagree |= is_global || !stated.is_some_and(agrees);
        }
    }
    Ok(disagree)
}
