//! Finds what in a .deb would run while it is installed or built.

use std::io::{self, BufRead, Read};

use crate::archive::{Scripts, decompressed, walk_tar};

/// A .deb is an `ar` archive, with its scripts in a tar near the start.
pub(super) fn find(mut reader: impl BufRead, found: &mut Scripts) -> io::Result<()> {
    const MOST_MEMBERS: usize = 8;
    let malformed = || io::Error::other("it is not a .deb");
    let mut magic = [0; 8];
    let mut header = [0; 60];
    reader.read_exact(&mut magic)?;
    for _ in (0..MOST_MEMBERS).filter(|_| magic == *b"!<arch>\n") {
        reader.read_exact(&mut header)?;
        let field = |range| {
            str::from_utf8(header.get(range).unwrap_or_default())
                .unwrap_or_default()
                .trim_end_matches([' ', '/'])
        };
        let name = field(0..16);
        let size: u64 = field(48..58).parse().map_err(|_| malformed())?;
        if name.starts_with("control.tar") {
            return walk_tar(decompressed(name, reader.take(size))?, |path, _| {
                found.extend(
                    ["config", "preinst", "postinst"].into_iter().find(|script| path.last() == Some(script)),
                );
                Ok(())
            });
        }
        io::copy(&mut reader.by_ref().take(size + size % 2), &mut io::sink())?;
    }
    Err(malformed())
}
