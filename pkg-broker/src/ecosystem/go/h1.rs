//! Go's `h1:` hash: the SHA-256 of a sorted list of files, each with its own SHA-256.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek};

use outgate_policy::Size;

use crate::Hash;
use crate::archive::{over, walk_zip};
use crate::hash::{Algorithm, Hasher};

/// Go's own limit.
const MAX_MODULE: Size = Size::mib(500);

pub(crate) fn go_mod_hash(sha256: &Hash) -> Hash {
    of_list(Algorithm::GoMod, [(b"go.mod".to_vec(), sha256.hex())].into())
}

pub(crate) fn go_module_hash(reader: impl Read + Seek) -> io::Result<Hash> {
    let mut files = BTreeMap::new();
    let mut left = MAX_MODULE.0 + 1;
    let hash_member = |name: &[u8], contents: &mut dyn Read| {
        let mut contents = contents.take(left);
        let hashes = Hasher::new([Algorithm::Sha256]).read(&mut contents)?;
        left = contents.limit();
        if left == 0 {
            return Err(over("the expanded size", MAX_MODULE));
        }
        if name.contains(&b'\n') {
            return Err(io::Error::other("a file's name has a line break"));
        }
        match files.insert(name.to_vec(), hashes.first().map(Hash::hex).unwrap_or_default()) {
            Some(_) => Err(io::Error::other("two entries have one name")),
            None => Ok(()),
        }
    };
    walk_zip(reader, |_| true, hash_member)?;
    Ok(of_list(Algorithm::GoModule, files))
}

fn of_list(algorithm: Algorithm, files: BTreeMap<Vec<u8>, String>) -> Hash {
    let list: Vec<u8> =
        files.iter().flat_map(|(name, sha256)| [sha256.as_bytes(), b"  ", name, b"\n"].concat()).collect();
    Hash { algorithm, ..Hash::sha256_of(&list) }
}
