//! Go's `h1:` hash: the SHA-256 of a sorted list of files, each with its own SHA-256.

use std::io::{self, Read, Seek, SeekFrom};

use outgate_policy::Size;

use super::{MAX_ENTRIES, over};
use crate::Hash;
use crate::hash::{Algorithm, Hasher};

/// Go's own limit.
const MAX_MODULE: Size = Size::mib(500);

pub(crate) fn go_mod_hash(sha256: &Hash) -> Hash {
    of_list(Algorithm::GoMod, vec![(b"go.mod".to_vec(), sha256.hex())])
}

pub(crate) fn go_module_hash(reader: impl Read + Seek) -> io::Result<Hash> {
    let mut zip = zip::ZipArchive::new(reader)?;
    let (count, comment) = (zip.len(), zip.comment().len());
    if count > MAX_ENTRIES {
        return Err(over("the number of entries", MAX_ENTRIES));
    }
    let (mut files, mut left) = (Vec::new(), MAX_MODULE.0 + 1);
    for position in 0..count {
        let entry = zip.by_index(position)?;
        let (name, mut contents) = (entry.name_raw().to_vec(), entry.take(left));
        let hashes = Hasher::new([Algorithm::Sha256]).read(&mut contents)?;
        left = contents.limit();
        if left == 0 {
            return Err(over("the expanded size", MAX_MODULE));
        }
        if name.contains(&b'\n') {
            return Err(io::Error::other("a file's name has a line break"));
        }
        files.extend(hashes.first().map(|hash| (name, hash.hex())));
    }
    check_count(zip.into_inner(), count, comment)?;
    Ok(of_list(Algorithm::GoModule, files))
}

/// The zip crate keeps one of two entries with the same name, and the other would ride along
/// unhashed. The last record of a zip says how many there really are.
fn check_count(mut reader: impl Read + Seek, count: usize, comment: usize) -> io::Result<()> {
    let mut record = [0; 22];
    reader.seek(SeekFrom::End(-((record.len() + comment) as i64)))?;
    reader.read_exact(&mut record)?;
    let stated = u16::from_le_bytes([record[10], record[11]]);
    match record.starts_with(b"PK\x05\x06") && usize::from(stated) == count.min(u16::MAX.into()) {
        true => Ok(()),
        false => Err(io::Error::other("two entries have one name")),
    }
}

fn of_list(algorithm: Algorithm, mut files: Vec<(Vec<u8>, String)>) -> Hash {
    files.sort();
    let list: Vec<u8> =
        files.iter().flat_map(|(name, sha256)| [sha256.as_bytes(), b"  ", name, b"\n"].concat()).collect();
    Hash { algorithm, ..Hash::sha256_of(&list) }
}
