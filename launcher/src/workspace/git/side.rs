//! One of the two git folders that are kept alike: the host's, or the sandbox's copy.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cap_std::fs::{Metadata, MetadataExt};
use outgate_trace::sha256_hex;

use super::data::scope_of;
use crate::folder::{Folder, Staged, file_clock, read_whole};

/// A file can be written twice within one tick of the clock, so a digest is reused only for an older one.
const SETTLED_AFTER_NANOSECONDS: i64 = 50_000_000;

/// What tells one version of a file from the next without reading it.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Stamp {
    inode: u64,
    size: u64,
    changed: i64,
}

impl Stamp {
    fn of(found: &Metadata) -> Self {
        Self {
            inode: found.ino(),
            size: found.len(),
            changed: found.ctime().saturating_mul(1_000_000_000) + found.ctime_nsec(),
        }
    }
}

/// A file as it was read at one moment.
#[derive(Clone)]
pub(super) struct Version {
    pub(super) contents: Vec<u8>,
    /// git trusts an index for the files that are older than the index, so a copy must keep this time.
    pub(super) modified: SystemTime,
}

impl Version {
    pub(super) fn digest(&self) -> String {
        sha256_hex(&self.contents)
    }
}

pub(super) struct Side {
    pub(super) path: PathBuf,
    pub(super) folder: Folder,
    settled: HashMap<String, (Stamp, String)>,
    /// The folders that the last scan went through.
    pub(super) scanned: Vec<PathBuf>,
}

impl Side {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        Ok(Self {
            path: path.to_owned(),
            folder: Folder::open(path)?,
            settled: HashMap::new(),
            scanned: Vec::new(),
        })
    }

    /// The digest of each file that is carried. A file that can't be read has an error in its place.
    pub(super) fn scan(&mut self) -> BTreeMap<String, io::Result<String>> {
        let is_carried = |path: &Path| path.to_str().and_then(scope_of).is_some();
        let mut entries = self.folder.tree(Path::new(""), is_carried);
        // git packs a ref before it removes its file, so the pack is looked at after the files.
        entries.retain(|(path, _)| path != Path::new("packed-refs"));
        entries.extend(self.folder.find("packed-refs").map(|found| ("packed-refs".into(), found)));

        self.scanned = vec![self.path.clone()];
        let mut digests = BTreeMap::new();
        for (path, found) in entries {
            let name = path.to_string_lossy().into_owned();
            if found.is_dir() {
                self.scanned.push(self.path.join(path));
            } else if found.is_file() {
                let digest = self.digest(&name, Stamp::of(&found));
                digests.insert(name, digest);
            }
        }
        digests
    }

    fn digest(&mut self, name: &str, stamp: Stamp) -> io::Result<String> {
        if let Some((_, digest)) = self.settled.get(name).filter(|(known, _)| *known == stamp) {
            return Ok(digest.clone());
        }
        let is_settled = stamp.changed < file_clock() - SETTLED_AFTER_NANOSECONDS;
        let digest = sha256_hex(&self.folder.read(name)?);
        if is_settled {
            self.settled.insert(name.to_owned(), (stamp, digest.clone()));
        }
        Ok(digest)
    }

    /// `None` if there is no such file.
    pub(super) fn read(&self, name: &str) -> io::Result<Option<Version>> {
        if !self.folder.find(name).is_some_and(|found| found.is_file()) {
            return Ok(None);
        }
        let file = self.folder.open_file(name)?;
        Ok(Some(Version { modified: file.metadata()?.modified()?, contents: read_whole(&file)? }))
    }

    pub(super) fn stage(&self, version: &Version) -> io::Result<Staged<'_>> {
        self.folder.stage(0o666, |file| {
            file.write_all(&version.contents).and_then(|()| file.set_modified(version.modified))
        })
    }

    /// Replaces a file, or with `None` removes it, under git's own lock and only if it has the `expected` digest.
    pub(super) fn swap(&self, name: &str, expected: Option<&str>, new: Option<Staged<'_>>) -> io::Result<()> {
        let stamp = || self.folder.find(name).filter(Metadata::is_file).map(|found| Stamp::of(&found));
        // The file is read before the lock is taken, since git fails at once if it finds an index locked.
        let seen = stamp();
        if self.read(name)?.map(|version| version.digest()).as_deref() != expected {
            return Err(io::Error::other("it is being changed"));
        }
        let lock = format!("{name}.lock");
        self.folder.create_file(&lock, 0o666).map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => {
                io::Error::other(format!("{} is in the way", self.path.join(&lock).display()))
            }
            _ => error,
        })?;
        let is_removal = new.is_none();
        let swapped = match new {
            _ if stamp() != seen => Err(io::Error::other("it is being changed")),
            Some(staged) => {
                // The folder of a branch that has gone may be where the new file belongs.
                _ = self.folder.dir().remove_dir(name);
                staged.commit(Path::new(name))
            }
            None => self.folder.dir().remove_file(name),
        };
        self.folder.dir().remove_file(&lock)?;
        if is_removal {
            self.remove_empty_parents(Path::new(name));
        }
        swapped
    }

    /// An empty `rebase-merge` still means a rebase to git. `refs` and the folders directly in it must stay.
    fn remove_empty_parents(&self, path: &Path) {
        let kept_depth = if path.starts_with("refs") { 2 } else { 0 };
        let mut parents = path.ancestors().skip(1).filter(|parent| parent.components().count() > kept_depth);
        _ = parents.try_for_each(|parent| self.folder.dir().remove_dir(parent));
    }
}
