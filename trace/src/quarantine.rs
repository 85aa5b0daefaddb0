//! The folders in which uploads wait for review.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::SandboxId;

/// The paths in the quarantine. Each sandbox has folders of its own, so that nothing hints at what another has stored.
#[derive(Debug, Clone)]
pub struct Quarantine(PathBuf);

impl Quarantine {
    const FILES: &str = "files";
    const PARTS: &str = "parts";
    const REDACTED: &str = "redacted";

    pub fn new(root: PathBuf) -> Self {
        Self(root)
    }

    /// Whole uploads, each named by its SHA-256.
    pub fn files(&self, sandbox: &SandboxId) -> PathBuf {
        self.0.join(Self::FILES).join(sandbox.as_str())
    }

    pub fn parts(&self, sandbox: &SandboxId) -> PathBuf {
        self.0.join(Self::PARTS).join(sandbox.as_str())
    }

    /// A reviewer's copies, named like the uploads.
    pub fn redacted(&self, sandbox: &SandboxId) -> PathBuf {
        self.0.join(Self::REDACTED).join(sandbox.as_str())
    }

    pub fn sandboxes_with_parts(&self) -> Vec<SandboxId> {
        let parse = |path: PathBuf| path.file_name()?.to_str()?.parse().ok();
        paths_in(&self.0.join(Self::PARTS)).filter_map(parse).collect()
    }

    /// Held while a file and its record change together, so that a purge or a failed upload can't
    /// remove an equal file that has just been stored.
    pub fn lock(&self, sandbox: &SandboxId) -> io::Result<File> {
        let folder = self.files(sandbox);
        create_folder_durably(&folder)?;
        let folder = File::open(folder)?;
        folder.lock().map(|()| folder)
    }

    pub fn usage(&self) -> PathBuf {
        self.0.join("usage")
    }

    /// Of every sandbox's files that have a name.
    pub fn stored_bytes(&self) -> u64 {
        let folders = [Self::FILES, Self::PARTS, Self::REDACTED].map(|name| self.0.join(name));
        let files = folders.iter().flat_map(|folder| paths_in(folder)).flat_map(|folder| paths_in(&folder));
        files.filter_map(|path| fs::symlink_metadata(path).ok()).map(|found| found.len()).sum()
    }
}

/// The paths of what is in a folder. One that can't be read has nothing.
pub fn paths_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// A file is only as safe from a power loss as the folders that lead to it.
pub fn create_folder_durably(folder: &Path) -> io::Result<()> {
    // A confined broker can't open the folders above its own, so only those that gain an entry are synced.
    let missing = folder.ancestors().take_while(|path| !path.is_dir()).count();
    if missing > 0 {
        fs::create_dir_all(folder)?;
    }
    folder.ancestors().skip(1).take(missing).try_for_each(|parent| File::open(parent)?.sync_all())
}
