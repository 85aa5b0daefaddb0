//! Walks the folders that a sandbox can write, before and after its run.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs::{self, FileType};
use std::io;
use std::os::unix::fs::{DirEntryExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, OnceLock};

use outgate_trace::LogError;

use crate::folder::changed_at;

/// How many folders are read before their entries are visited.
const FOLDERS_AT_ONCE: usize = 2048;
/// The fewest folders that are worth a thread's start.
const FOLDERS_FOR_A_THREAD: usize = 32;

static MAX_THREADS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, |cores| cores.get().min(8)));

/// Folders of installed packages and build output. Their files are listed last, and none is taken for a policy.
const GENERATED: [&str; 9] = [
    "node_modules",
    "site-packages",
    "target",
    ".venv",
    ".tox",
    "__pycache__",
    ".git",
    ".pnpm-store",
    ".pytest_cache",
];

/// One entry of a folder, as the folder itself describes it.
pub(crate) struct Entry {
    pub name: OsString,
    pub inode: u64,
    pub kind: FileType,
    /// Whether it is no folder, and has changed since [`Walk::written_since`].
    pub is_written: bool,
}

/// A folder's entries, sorted by name.
pub(crate) struct Entries(pub Vec<Entry>);

impl Entries {
    fn read(folder: &Path, written_since: Option<i64>) -> io::Result<Self> {
        let describe = |entry: fs::DirEntry| {
            let kind = entry.file_type().ok()?;
            let has_changed = |since| entry.metadata().is_ok_and(|found| changed_at(&found) >= since);
            let is_written = !kind.is_dir() && written_since.is_some_and(has_changed);
            Some(Entry { kind, inode: entry.ino(), name: entry.file_name(), is_written })
        };
        let mut entries: Vec<_> = fs::read_dir(folder)?.flatten().filter_map(describe).collect();
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(Self(entries))
    }

    pub(crate) fn get(&self, name: impl AsRef<std::ffi::OsStr>) -> Option<&Entry> {
        self.0.get(self.0.binary_search_by(|entry| entry.name.as_os_str().cmp(name.as_ref())).ok()?)
    }

    fn has(&self, names: &[&str]) -> bool {
        names.iter().all(|name| self.get(name).is_some())
    }

    /// Whether git could take the folder for a repository's own, whatever its name.
    pub(crate) fn is_git_folder(&self) -> bool {
        self.has(&["HEAD", "objects", "refs"]) || self.has(&["HEAD", "commondir"])
    }

    pub(crate) fn is_state_folder(&self) -> bool {
        self.has(&["FORMAT", "keys", "trace", "heads"])
    }
}

/// A walk over whole trees that follows no link.
#[derive(Default)]
pub(crate) struct Walk<'a> {
    /// Folders that are not entered.
    pub skipped: &'a [PathBuf],
    /// A folder that was closed to its owner since this time is opened again, so that it hides nothing.
    pub reopen_since: Option<i64>,
    /// With a time, each file is looked at, to set [`Entry::is_written`].
    pub written_since: Option<i64>,
}

impl Walk<'_> {
    /// Goes breadth first. `visit` gets each folder with its entries, and returns the subfolders to enter.
    /// Returns the folders that could not be read, other than for want of permission.
    pub(crate) fn run(
        &self,
        roots: &[PathBuf],
        mut visit: impl FnMut(&Path, Entries) -> Vec<PathBuf>,
    ) -> Vec<PathBuf> {
        let mut unread = Vec::new();
        let mut pending: VecDeque<_> = roots.iter().filter(|root| root.is_dir()).cloned().collect();
        while !pending.is_empty() {
            let next = pending.drain(..pending.len().min(FOLDERS_AT_ONCE));
            let folders = Vec::from_iter(next.filter(|folder| !self.skipped.contains(folder)));
            for (folder, entries) in folders.iter().zip(self.read_all(&folders)) {
                match entries.map_err(|error| error.kind()) {
                    Ok(entries) => pending.extend(visit(folder, entries)),
                    Err(io::ErrorKind::PermissionDenied | io::ErrorKind::NotFound) => {}
                    Err(_) => unread.push(folder.clone()),
                }
            }
        }
        unread
    }

    /// Reads the folders on several cores, and returns their entries in the same order.
    fn read_all(&self, folders: &[PathBuf]) -> Vec<io::Result<Entries>> {
        let results = Vec::from_iter(folders.iter().map(|_| OnceLock::new()));
        let next = AtomicUsize::new(0);
        let work = || loop {
            let position = next.fetch_add(1, Relaxed);
            let Some(folder) = folders.get(position) else { return };
            self.reopen(folder);
            results[position].get_or_init(|| Entries::read(folder, self.written_since));
        };
        std::thread::scope(|scope| {
            for _ in 1..(*MAX_THREADS).min(folders.len() / FOLDERS_FOR_A_THREAD) {
                std::thread::Builder::new().spawn_scoped(scope, work).or_log("a thread could not be started");
            }
            work();
        });
        results.into_iter().filter_map(OnceLock::into_inner).collect()
    }

    fn reopen(&self, folder: &Path) {
        let Some(since) = self.reopen_since else { return };
        if let Ok(found) = fs::symlink_metadata(folder)
            && found.is_dir()
            && found.mode() & 0o500 != 0o500
            && changed_at(&found) >= since
        {
            // If this fails the folder is another user's, and the sandbox could not have closed it.
            fs::set_permissions(folder, fs::Permissions::from_mode(found.mode() | 0o500))
                .or_log("a folder was not made readable");
        }
    }
}

/// The paths of the folders among `entries`.
pub(crate) fn subfolders(folder: &Path, entries: &Entries) -> Vec<PathBuf> {
    entries.0.iter().filter(|entry| entry.kind.is_dir()).map(|entry| folder.join(&entry.name)).collect()
}

/// Whether a path, relative to the project, is in a folder that tools fill.
pub(crate) fn is_generated(path: &Path) -> bool {
    path.parent().is_some_and(|folder| folder.iter().any(|part| GENERATED.iter().any(|name| part == *name)))
}

/// The other state folders near the top of a `--read` path, which may be too large to look at whole.
pub(crate) fn state_folders_in(root: &Path) -> Vec<PathBuf> {
    const MAX_ENTRIES: usize = 50_000;
    let mut found = Vec::new();
    let mut pending = VecDeque::from([root.to_owned()]);
    let mut seen = 0;
    while let Some(folder) = pending.pop_front().filter(|_| seen < MAX_ENTRIES) {
        let Ok(entries) = Entries::read(&folder, None) else { continue };
        seen += entries.0.len();
        if entries.is_state_folder() {
            found.push(folder)
        } else {
            pending.extend(subfolders(&folder, &entries))
        }
    }
    found
}
