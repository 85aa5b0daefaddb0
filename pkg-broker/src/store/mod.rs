//! The store that concurrent runs share. Every write is one atomic link, so reading needs no lock.
//!
//! `sha256/HEX` is a verified file. Each other folder is a [`Shelf`] of small JSON notes, named by a
//! key that covers the registry and its credential. A file is served only through a note in `refs`.

mod contents;
mod lock;
mod upkeep;

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
pub(crate) use contents::{Contents, SeekableRead};
use jiff::Timestamp;
use outgate_policy::Size;
use outgate_trace::{LogError, StagedFile};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use upkeep::{Purge, Purged, purge};

use crate::ecosystem::{adapter, go};
use crate::hash::{Algorithm, Expected, Hasher};
use crate::naming::FileId;
use crate::{Hash, archive};

const FILES: &str = "sha256";
/// A file of up to this size is served from memory, since opening it would cost more than sending it.
const MAX_HELD_BYTES: u64 = 16 << 10;

pub(crate) struct Store {
    pub(crate) folder: PathBuf,
    pub(crate) max_size: Size,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shelf {
    /// A [`Record`] for each file.
    Refs,
    /// What a registry said of one version.
    Releases,
    /// What it said of every version of a name.
    Catalogues,
    /// A file's attestations, or that it has none.
    Provenance,
}

impl Shelf {
    const ALL: [Self; 4] = [Self::Refs, Self::Releases, Self::Catalogues, Self::Provenance];

    fn name(self) -> &'static str {
        match self {
            Self::Refs => "refs",
            Self::Releases => "releases",
            Self::Catalogues => "catalogues",
            Self::Provenance => "provenance",
        }
    }
}

/// Where something about one package is filed.
pub(crate) struct Key {
    pub(crate) package: FileId,
    /// In hex.
    pub(crate) digest: String,
}

impl Key {
    /// Where a file's note moves to when another file takes its name.
    fn displaced(&self, hash: &Hash) -> Self {
        Self {
            package: self.package.clone(),
            digest: outgate_trace::sha256_hex(format!("{} {hash}", self.digest).as_bytes()),
        }
    }
}

/// Every note names its package, so that `pkg purge` can find it.
#[derive(Serialize, Deserialize)]
struct Note<P, T> {
    package: P,
    value: T,
}

/// What was learnt of a file when it was fetched.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) sha256: String,
    pub(crate) hashes: Vec<Hash>,
    /// The earliest time at which the registry is known to have had it.
    pub(crate) dated: Option<Timestamp>,
    /// What in it would run while it is installed.
    pub(crate) scripts: Vec<String>,
}

/// A file whose every byte matched what was expected. Only this module can make one.
pub(crate) struct Verified {
    contents: Contents,
    pub(crate) size: u64,
    pub(crate) seen: Seen,
}

/// Enough to know a verified file again without reading it.
#[derive(Clone)]
pub(crate) struct Seen {
    pub(crate) record: Arc<Record>,
    fingerprint: Fingerprint,
    /// A small file's bytes, once it has been opened again.
    small: OnceLock<Bytes>,
}

/// A file's inode, its size, and the time of its last change.
type Fingerprint = (u64, u64, i64, i64);

fn fingerprint(found: &fs::Metadata) -> Fingerprint {
    (found.ino(), found.len(), found.ctime(), found.ctime_nsec())
}

impl Seen {
    /// The most memory that it keeps for the file's bytes.
    pub(crate) fn held_bytes(&self) -> u64 {
        let (_, size, ..) = self.fingerprint;
        if size <= MAX_HELD_BYTES { size } else { 0 }
    }
}

impl Verified {
    fn new(file: File, record: Arc<Record>) -> io::Result<Self> {
        let found = file.metadata()?;
        let seen = Seen { record, fingerprint: fingerprint(&found), small: OnceLock::new() };
        Ok(Self { contents: Contents::File(Arc::new(file)), size: found.len(), seen })
    }

    /// A file from outside the store. `None` unless it matches.
    pub(crate) fn of_file(file: File, package: &FileId, expected: &Expected) -> io::Result<Option<Self>> {
        let hashes = with_go_hash(hasher(package, expected).read(&file)?, &file, expected);
        let name = hashes.iter().find(|hash| hash.algorithm == Algorithm::Sha256).map(Hash::hex);
        let Some(sha256) = name.filter(|_| expected.accepts(&hashes)) else { return Ok(None) };
        let scripts = archive::install_scripts(package, from_the_start(&file)?);
        Self::new(file, Arc::new(Record { sha256, hashes, dated: None, scripts })).map(Some)
    }

    pub(crate) fn contents(&self) -> &Contents {
        &self.contents
    }

    pub(crate) fn reader(&self) -> io::Result<Box<dyn SeekableRead + '_>> {
        self.contents.reader()
    }
}

/// A download, which has no name in the store until it has matched.
pub(crate) struct Incoming {
    file: StagedFile,
    hasher: Hasher,
}

impl Incoming {
    pub(crate) fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hasher.update(bytes);
        self.file.write(bytes)
    }
}

impl Store {
    pub(crate) fn holds(&self, sha256: &str) -> bool {
        self.path_of(sha256).exists()
    }

    fn path_of(&self, sha256: &str) -> PathBuf {
        self.folder.join(FILES).join(sha256)
    }

    /// `None` if the file has changed or gone since it was `seen`.
    pub(crate) fn open_again(&self, seen: &Seen, expected: &Expected) -> Option<Verified> {
        let path = self.path_of(&seen.record.sha256);
        let (contents, found) = match seen.small.get() {
            Some(bytes) => (Contents::Memory(bytes.clone()), fs::metadata(path).ok()?),
            None => {
                let file = Arc::new(File::open(path).ok()?);
                let mut contents = Contents::File(file.clone());
                if seen.held_bytes() > 0 {
                    contents = Contents::Memory(contents.read(0..seen.held_bytes()).ok()?);
                }
                // After the read, so that a change during it shows.
                (contents, file.metadata().ok()?)
            }
        };
        if fingerprint(&found) != seen.fingerprint || !expected.accepts(&seen.record.hashes) {
            return None;
        }
        if let Contents::Memory(bytes) = &contents {
            seen.small.get_or_init(|| bytes.clone());
        }
        Some(Verified { contents, size: found.len(), seen: seen.clone() })
    }

    /// Reads the whole file. One that is missing, damaged or pinned differently is simply not there.
    pub(crate) fn open(&self, key: &Key, expected: &Expected) -> Option<Verified> {
        let mut displaced = expected.hashes().iter().map(|hash| key.displaced(hash));
        self.open_noted(key, expected).or_else(|| displaced.find_map(|key| self.open_noted(&key, expected)))
    }

    fn open_noted(&self, key: &Key, expected: &Expected) -> Option<Verified> {
        let record: Record = self.get(Shelf::Refs, key)?;
        let named = Hash::from_hex("sha256", &record.sha256)?;
        let file = File::open(self.path_of(&named.hex())).ok()?;
        // The fingerprint is taken first, so that a change during the read shows next time.
        let mut found = Verified::new(file.try_clone().ok()?, Arc::new(record)).ok()?;
        let of_bytes = hasher(&key.package, expected).read(&file).ok()?;
        let hashes = with_go_hash(of_bytes, &file, expected);
        let is_sound = hashes.contains(&named) && expected.accepts(&hashes);
        Arc::make_mut(&mut found.seen.record).hashes = hashes;
        is_sound.then_some(found)
    }

    pub(crate) fn receive(&self, key: &Key, expected: &Expected) -> io::Result<Incoming> {
        let folder = self.folder.join(FILES);
        fs::create_dir_all(&folder)?;
        Ok(Incoming { file: StagedFile::create(&folder)?, hasher: hasher(&key.package, expected) })
    }

    /// The inner error holds the hashes of a file that didn't match, of which nothing is kept.
    ///
    /// Nothing is flushed to the disk: a file that a power loss damages fails its next check.
    pub(crate) fn commit(
        &self,
        incoming: Incoming,
        key: &Key,
        expected: &Expected,
        dated: Option<Timestamp>,
    ) -> io::Result<Result<Verified, Vec<Hash>>> {
        let hashes = with_go_hash(incoming.hasher.finish(), incoming.file.as_file(), expected);
        let name = hashes.iter().find(|hash| hash.algorithm == Algorithm::Sha256).map(Hash::hex);
        let Some(sha256) = name.filter(|_| expected.accepts(&hashes)) else { return Ok(Err(hashes)) };
        let scripts = archive::install_scripts(&key.package, from_the_start(incoming.file.as_file())?);
        self.make_room(incoming.file.as_file().metadata()?.len())?;
        let file = incoming.file.commit(&sha256)?;
        if let Some(old) = self.get::<Record>(Shelf::Refs, key).filter(|old| old.sha256 != sha256) {
            old.hashes.iter().try_for_each(|hash| self.put(Shelf::Refs, &key.displaced(hash), &old))?;
        }
        let record = Record { sha256, hashes, dated, scripts };
        self.put(Shelf::Refs, key, &record)?;
        Verified::new(file, Arc::new(record)).map(Ok)
    }

    /// The size of a note in bytes, or 0 if there is none.
    pub(crate) fn size_of(&self, shelf: Shelf, key: &Key) -> u64 {
        fs::metadata(self.folder.join(shelf.name()).join(&key.digest)).map_or(0, |found| found.len())
    }

    /// Also marks the note as just used, which is what eviction goes by.
    pub(crate) fn get<T: DeserializeOwned>(&self, shelf: Shelf, key: &Key) -> Option<T> {
        let path = self.folder.join(shelf.name()).join(&key.digest);
        let mut file =
            File::options().read(true).write(true).open(&path).or_else(|_| File::open(&path)).ok()?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok()?;
        // This sets the time of change, with a call that the broker's seccomp filter already allows.
        file.set_len(bytes.len() as u64).or_log("a stored note was not marked as used");
        serde_json::from_slice::<Note<FileId, T>>(&bytes).ok().map(|note| note.value)
    }

    pub(crate) fn put<T: Serialize>(&self, shelf: Shelf, key: &Key, value: &T) -> io::Result<()> {
        let note = serde_json::to_vec(&Note { package: &key.package, value })?;
        self.make_room(note.len() as u64)?;
        StagedFile::put(&self.folder.join(shelf.name()), &key.digest, &note)
    }
}

/// A hasher for what the file must match, and for the hash that its ecosystem's tools and attestations go by.
fn hasher(package: &FileId, expected: &Expected) -> Hasher {
    let mut algorithms = expected.algorithms();
    algorithms.extend([adapter(package.ecosystem).pin_algorithm(&package.file)]);
    Hasher::new(algorithms)
}

/// A zip that can't be read has no such hash, and so matches no pin.
fn with_go_hash(mut hashes: Vec<Hash>, file: &File, expected: &Expected) -> Vec<Hash> {
    let algorithms = expected.algorithms();
    if algorithms.contains(&Algorithm::GoMod) {
        let sha256 = hashes.iter().find(|hash| hash.algorithm == Algorithm::Sha256);
        hashes.extend(sha256.map(go::go_mod_hash));
    }
    if algorithms.contains(&Algorithm::GoModule) {
        hashes.extend(from_the_start(file).and_then(go::go_module_hash));
    }
    hashes
}

fn from_the_start(mut file: &File) -> io::Result<BufReader<&File>> {
    file.rewind().map(|()| BufReader::with_capacity(64 << 10, file))
}
