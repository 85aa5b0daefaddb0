//! The store that concurrent runs share. Every write is one atomic link, so it needs no lock.
//!
//! - `sha256/HEX` is a verified file.
//! - `refs/KEY` holds that HEX for one file of one registry. Without it, the file isn't served.
//! - `releases/KEY` is what one registry said of one pinned version.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use outgate_brokers::StagedFile;
use outgate_policy::Registry;
use outgate_trace::sha256_hex;

use crate::Hash;
use crate::hash::Hasher;
use crate::pins::Pin;
use crate::protocol::Release;

pub(crate) struct Store(pub(crate) PathBuf);

/// A file whose every byte matched its pin. Only this module can make one.
pub(crate) struct Verified {
    file: File,
    pub(crate) size: u64,
    pub(crate) seen: Seen,
}

/// Enough to know a verified file again without reading it.
#[derive(Clone)]
pub(crate) struct Seen {
    pub(crate) sha256: String,
    fingerprint: (u64, u64, i64, i64),
}

impl Verified {
    fn new(file: File, sha256: String) -> io::Result<Self> {
        let found = file.metadata()?;
        let fingerprint = (found.ino(), found.len(), found.ctime(), found.ctime_nsec());
        Ok(Self { file, size: found.len(), seen: Seen { sha256, fingerprint } })
    }

    pub(crate) fn file(&self) -> &File {
        &self.file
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

pub(crate) fn file_key(registry: &Registry, pin: &Pin, file_name: &str) -> String {
    sha256_hex(format!("{}\n{}\n{file_name}", registry.url, pin.url()).as_bytes())
}

/// A pin with other hashes may need files that were published after this listing was kept.
fn release_key(registry: &Registry, pin: &Pin) -> String {
    file_key(registry, pin, &pin.hashes.iter().map(Hash::to_string).collect::<Vec<_>>().join(" "))
}

impl Store {
    pub(crate) fn open_again(&self, seen: &Seen) -> Option<Verified> {
        let file = File::open(self.0.join("sha256").join(&seen.sha256)).ok()?;
        Verified::new(file, seen.sha256.clone()).ok().filter(|now| now.seen.fingerprint == seen.fingerprint)
    }

    /// Reads the whole file. One that is missing, damaged or pinned differently is simply not there.
    pub(crate) fn open(&self, key: &str, pin: &Pin) -> Option<Verified> {
        let sha256 =
            Hash::from_hex("sha256", &fs::read_to_string(self.0.join("refs").join(key)).ok()?)?.hex();
        let candidate = Verified::new(File::open(self.0.join("sha256").join(&sha256)).ok()?, sha256).ok()?;
        let (mut reader, mut hasher) =
            (BufReader::with_capacity(256 << 10, &candidate.file), Hasher::new(&pin.hashes));
        while let block @ [_, ..] = reader.fill_buf().ok()? {
            let length = block.len();
            hasher.update(block);
            reader.consume(length);
        }
        pin.accepts(&hasher.finish()).then_some(candidate)
    }

    pub(crate) fn receive(&self, pin: &Pin) -> io::Result<Incoming> {
        let folder = self.0.join("sha256");
        fs::create_dir_all(&folder)?;
        Ok(Incoming { file: StagedFile::create(&folder)?, hasher: Hasher::new(&pin.hashes) })
    }

    /// The inner error holds the hashes of a file that didn't match, of which nothing is kept.
    ///
    /// Nothing is flushed to the disk: a file that a power loss damages fails its next check.
    pub(crate) fn commit(
        &self,
        incoming: Incoming,
        key: &str,
        pin: &Pin,
    ) -> io::Result<Result<Verified, Vec<Hash>>> {
        let computed = incoming.hasher.finish();
        let Some(sha256) = computed.first().filter(|_| pin.accepts(&computed)).map(Hash::hex) else {
            return Ok(Err(computed));
        };
        let file = incoming.file.commit(&sha256)?;
        StagedFile::put(&self.0.join("refs"), key, sha256.as_bytes())?;
        Verified::new(file, sha256).map(Ok)
    }

    pub(crate) fn release(&self, registry: &Registry, pin: &Pin) -> Option<Release> {
        serde_json::from_slice(&fs::read(self.0.join("releases").join(release_key(registry, pin))).ok()?).ok()
    }

    pub(crate) fn put_release(&self, registry: &Registry, pin: &Pin, release: &Release) -> io::Result<()> {
        StagedFile::put(&self.0.join("releases"), &release_key(registry, pin), &serde_json::to_vec(release)?)
    }
}
