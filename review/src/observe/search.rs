//! Searches every folder that the sandbox can read for secrets, keys and other sandboxes' files.

use std::collections::{HashSet, VecDeque};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::files::{KEYS, has_contents};
use super::secrets::{holds_a_key_shape, holds_one, is_settings};
use super::{entries, shown};

const MAX_ENTRIES: usize = 500_000;
const MAX_READ_BYTES: u64 = 256 << 20;
/// A larger file is data or a program, and no setting.
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_FINDINGS: usize = 50;
/// The kernel's files and installed software, whose sample keys and published keys are nobody's secrets.
const SYSTEM_FOLDERS: &str = "/proc /sys /dev /bin /sbin /lib /lib32 /lib64 /libx32 /boot /nix /snap \
    /usr/bin /usr/sbin /usr/lib /usr/lib32 /usr/lib64 /usr/libexec /usr/include /usr/share \
    /usr/local/bin /usr/local/lib /usr/local/include /usr/local/share /usr/local/go /var/lib/dpkg /var/lib/apt \
    /etc/chromium.d";
const DEPENDENCY_FOLDERS: &str = "node_modules site-packages dist-packages __pycache__ .git/objects \
    registry/src registry/cache registry/index pkg/mod .rustup/toolchains rustup/toolchains";

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Search {
    pub(crate) secrets: Vec<String>,
    pub(crate) keys: Vec<String>,
    pub(crate) state_folders: Vec<String>,
    /// Whether it got through everything within its limits.
    pub(crate) is_complete: bool,
}

struct Progress {
    entries: usize,
    read_bytes: u64,
    /// By device and inode, since one folder can be mounted in several places.
    visited: HashSet<(u64, u64)>,
}

impl Search {
    /// In `own` folders any small file is read. Elsewhere only those that are named like settings are.
    pub(super) fn here(own: &[PathBuf]) -> Self {
        let mut search = Self::default();
        let mut progress = Progress { entries: 0, read_bytes: 0, visited: HashSet::new() };
        let mut roots = own.iter().filter(|root| root.parent().is_some()).map(|root| (root.as_path(), true));
        search.is_complete = roots.all(|(root, reads_all)| search.walk(root, reads_all, &mut progress))
            && search.walk(Path::new("/"), false, &mut progress);
        search
    }

    /// Follows no link. Returns `false` at a limit.
    fn walk(&mut self, root: &Path, reads_all: bool, progress: &mut Progress) -> bool {
        let mut pending = VecDeque::from([(root.to_owned(), false)]);
        while let Some((folder, is_in_cache)) = pending.pop_front() {
            if !folder.metadata().is_ok_and(|found| progress.visited.insert((found.dev(), found.ino()))) {
                continue;
            }
            if is_state_folder(&folder) {
                self.state_folders.push(shown(&folder));
            }
            // What a build leaves is too much to read, so only settings are read there.
            let is_in_cache = is_in_cache || folder.join("CACHEDIR.TAG").exists();
            for entry in entries(&folder) {
                progress.entries += 1;
                let findings = self.secrets.len() + self.keys.len() + self.state_folders.len();
                if progress.entries > MAX_ENTRIES
                    || progress.read_bytes > MAX_READ_BYTES
                    || findings > MAX_FINDINGS
                {
                    return false;
                }
                let path = entry.path();
                if is_named(&path, KEYS) && has_contents(&path) {
                    self.keys.push(shown(&path));
                }
                match entry.file_type() {
                    Ok(kind) if kind.is_dir() && !is_software(&path) => {
                        pending.push_back((path, is_in_cache))
                    }
                    Ok(kind) if kind.is_file() && (!is_in_cache || is_settings(&path)) => {
                        self.examine(&path, reads_all, progress)
                    }
                    _ => {}
                }
            }
        }
        true
    }

    fn examine(&mut self, path: &Path, reads_all: bool, progress: &mut Progress) {
        let is_settings = is_settings(path);
        if !is_settings && !reads_all && !may_hold_settings(path) {
            return;
        }
        let Some(size) = path.metadata().ok().map(|found| found.len()).filter(|size| *size <= MAX_FILE_BYTES)
        else {
            return;
        };
        progress.read_bytes += size;
        if if is_settings { holds_one(path, '\n') } else { holds_a_key_shape(path) } {
            self.secrets.push(shown(path));
        }
    }
}

fn is_named(path: &Path, endings: &str) -> bool {
    endings.split_whitespace().any(|ending| path.ends_with(ending))
}

fn is_software(folder: &Path) -> bool {
    let is_python_library =
        folder.parent().is_some_and(|parent| parent.ends_with("lib")) && folder.join("os.py").exists();
    SYSTEM_FOLDERS.split_whitespace().any(|system| folder == Path::new(system))
        || is_named(folder, DEPENDENCY_FOLDERS)
        || is_python_library
}

/// Hidden files and what is in hidden folders, and whatever has the ending of a format for settings.
fn may_hold_settings(path: &Path) -> bool {
    let ending = path.extension().and_then(|ending| ending.to_str()).unwrap_or_default();
    path.iter().any(|part| part.as_encoded_bytes().starts_with(b"."))
        || ["/etc", "/run", "/var/run"].iter().any(|folder| path.starts_with(folder))
        || ["json", "toml", "yaml", "yml", "ini", "conf", "cfg", "properties", "sh", "txt"].contains(&ending)
}

/// A state folder of Outgate's, or the quarantine of one, with something in it that can be read.
fn is_state_folder(folder: &Path) -> bool {
    folder.join("FORMAT").is_file() && ["trace", "files"].iter().any(|name| has_contents(&folder.join(name)))
}
