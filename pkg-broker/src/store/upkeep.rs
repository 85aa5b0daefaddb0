//! Removes things from the store: the least recently used when it is full, and those that are named.
//!
//! A broker that is serving a removed file still has it open, and the next one fetches it again.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use outgate_policy::Selector;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::{FILES, Note, Record, Shelf, Store};
use crate::Hash;
use crate::naming::FileId;

/// What a purge removes.
pub enum Purge {
    All,
    Matching { packages: Vec<Selector>, hashes: Vec<Hash> },
}

/// What a purge has removed from the store.
#[derive(Default)]
pub struct Purged {
    /// The package URL of each file, where a note still gave it, and its SHA-256 and size.
    pub files: Vec<(Option<String>, String, u64)>,
    /// Listings and attestations.
    pub notes: usize,
}

/// A running total of the store's bytes, held locked. It spares each write a walk of the store. It
/// can only be too high, and the walk that then follows corrects it.
struct Usage(File);

impl Usage {
    fn lock(store: &Path) -> io::Result<Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(store.join("usage"))?;
        file.lock().map(|()| Self(file))
    }

    fn get(&self) -> Option<u64> {
        let mut digits = [0; 20];
        self.0.read_exact_at(&mut digits, 0).ok()?;
        str::from_utf8(&digits).ok()?.parse().ok()
    }

    fn set(&self, bytes: u64) -> io::Result<()> {
        self.0.write_all_at(format!("{bytes:020}\n").as_bytes(), 0)
    }
}

struct Entry {
    path: PathBuf,
    name: String,
    size: u64,
    used: SystemTime,
}

impl Entry {
    fn note<T: DeserializeOwned>(&self) -> Option<Note<FileId, T>> {
        serde_json::from_slice(&fs::read(&self.path).ok()?).ok()
    }

    fn remove(&self) -> io::Result<()> {
        match fs::remove_file(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }
}

fn entries(store: &Path, folder: &str) -> Vec<Entry> {
    let entry = |entry: fs::DirEntry| {
        let found = entry.metadata().ok()?;
        let name = entry.file_name().into_string().ok()?;
        Some(Entry { path: entry.path(), name, size: found.len(), used: found.modified().ok()? })
    };
    fs::read_dir(store.join(folder)).into_iter().flatten().flatten().filter_map(entry).collect()
}

impl Store {
    /// Counts `coming` bytes in, having first evicted whatever they wouldn't fit beside.
    pub(super) fn make_room(&self, coming: u64) -> io::Result<()> {
        let usage = Usage::lock(&self.folder)?;
        let held = match usage.get().filter(|held| held.saturating_add(coming) <= self.max_size.0) {
            Some(held) => held,
            None => self.evict(coming)?,
        };
        usage.set(held + coming)
    }

    /// Returns what is left.
    fn evict(&self, coming: u64) -> io::Result<u64> {
        let mut all = entries(&self.folder, FILES);
        let notes: Vec<_> = Shelf::ALL.iter().map(|shelf| entries(&self.folder, shelf.name())).collect();
        let mut held: u64 = all.iter().chain(notes.iter().flatten()).map(|entry| entry.size).sum();
        if held.saturating_add(coming) <= self.max_size.0 {
            return Ok(held);
        }

        // A file was last used when the latest of its notes was.
        let mut last_used = HashMap::new();
        for entry in &notes[Shelf::Refs as usize] {
            if let Some(note) = entry.note::<Record>() {
                let used = last_used.entry(note.value.sha256).or_insert(entry.used);
                *used = entry.used.max(*used);
            }
        }
        for file in all.iter_mut() {
            file.used = last_used.get(&file.name).map_or(file.used, |used| file.used.max(*used));
        }
        all.extend(notes.into_iter().flatten());
        all.sort_by_key(|entry| entry.used);
        // A tenth is cleared, so that a full store isn't walked at every write.
        let goal = (self.max_size.0 - self.max_size.0 / 10).saturating_sub(coming);
        for entry in all {
            if held <= goal {
                break;
            }
            entry.remove()?;
            held -= entry.size;
        }
        Ok(held)
    }
}

impl Purge {
    fn takes_package(&self, package: &FileId) -> bool {
        let Self::Matching { packages, .. } = self else { return true };
        // A whole listing has no version, and describes the one that is to go.
        packages.iter().any(|selector| match package.version.as_str() {
            "" => selector.names(package.ecosystem, &package.name),
            _ => selector.covers(package.subject()),
        })
    }

    fn takes_hash(&self, hash: &Hash) -> bool {
        match self {
            Self::All => true,
            Self::Matching { hashes, .. } => hashes.contains(hash),
        }
    }
}

pub fn purge(store: &Path, what: &Purge) -> io::Result<Purged> {
    let usage = Usage::lock(store)?;
    let mut purged = Purged::default();
    let refs: Vec<_> =
        entries(store, Shelf::Refs.name()).into_iter().map(|entry| (entry.note::<Record>(), entry)).collect();
    let is_taken = |note: &&Note<FileId, Record>| {
        what.takes_package(&note.package) || note.value.hashes.iter().any(|hash| what.takes_hash(hash))
    };
    let taken: HashMap<_, _> = refs
        .iter()
        .flat_map(|(note, _)| note)
        .filter(is_taken)
        .map(|note| (&note.value.sha256, note.package.url()))
        .collect();

    let mut removed = HashSet::new();
    for file in entries(store, FILES) {
        let package = taken.get(&file.name).cloned();
        if package.is_some()
            || Hash::from_hex("sha256", &file.name).is_some_and(|hash| what.takes_hash(&hash))
        {
            file.remove()?;
            removed.insert(file.name.clone());
            purged.files.push((package, file.name, file.size));
        }
    }
    let takes_all = matches!(what, Purge::All);
    for (note, entry) in &refs {
        if note.as_ref().map_or(takes_all, |note| is_taken(&note) || removed.contains(&note.value.sha256)) {
            entry.remove()?;
        }
    }
    for shelf in Shelf::ALL.into_iter().filter(|shelf| *shelf != Shelf::Refs) {
        for entry in entries(store, shelf.name()) {
            if takes_all || entry.note::<IgnoredAny>().is_some_and(|note| what.takes_package(&note.package)) {
                entry.remove()?;
                purged.notes += 1;
            }
        }
    }
    purged.files.sort();
    // The next write counts again.
    usage.0.set_len(0).map(|()| purged)
}
