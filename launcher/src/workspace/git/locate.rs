//! Finds the git folder of a working tree.
//!
//! A sandbox can write a `.git` file that names any folder. So a folder outside its reach is believed
//! only if it names the working tree in return, as that of a linked worktree or a submodule does.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Git;
use crate::folder::is_within;

/// Where one working tree's git data is. Every path is real.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Repository {
    pub worktree: PathBuf,
    /// Has `HEAD` and the index.
    pub folder: PathBuf,
    /// Has the objects, the refs and the configuration. For a linked worktree it is another folder.
    pub common: PathBuf,
}

impl Repository {
    /// `None` if `worktree` has no `.git`, or one that isn't to be believed. A folder in `writable` needs no proof.
    pub fn of(worktree: &Path, git: &Git, writable: &[PathBuf]) -> Option<Self> {
        let dot_git = worktree.join(".git");
        let folder =
            named_by(&dot_git)?.canonicalize().ok().filter(|folder| folder.join("HEAD").is_file())?;
        let common = match read_path(&folder.join("commondir"), "") {
            Some(common) => common
                .canonicalize()
                .ok()
                .filter(|common| Some(&*common.join("worktrees")) == folder.parent())?,
            None => folder.clone(),
        };
        let leads_here = |path: Option<PathBuf>, own: &Path| {
            path.is_some_and(|path| path.canonicalize().is_ok_and(|real| real == own))
        };
        let names_worktree = || {
            let settings = git.settings(Some(&folder)).unwrap_or_default();
            let named = settings.into_iter().rfind(|found| found.setting.is("core.worktree"));
            leads_here(named.map(|found| folder.join(found.setting.value)), worktree)
        };
        let is_believed = folder == dot_git && common == folder
            || is_within(&common, writable)
            || (!is_within(&folder, writable)
                && (leads_here(read_path(&folder.join("gitdir"), ""), &dot_git) || names_worktree()));
        (is_believed && common.join("objects").is_dir()).then(|| Self {
            worktree: worktree.to_owned(),
            folder,
            common,
        })
    }
}

/// The folder that a `.git` entry stands for: itself, or the one that its text names.
pub(crate) fn named_by(dot_git: &Path) -> Option<PathBuf> {
    if dot_git.is_dir() { Some(dot_git.to_owned()) } else { read_path(dot_git, "gitdir: ") }
}

/// A path in one of git's one-line files, which is relative to that file's folder.
pub(crate) fn read_path(file: &Path, prefix: &str) -> Option<PathBuf> {
    const LONGEST: u64 = 1 << 20;
    file.metadata().ok().filter(|found| found.is_file() && found.len() <= LONGEST)?;
    let text = std::fs::read_to_string(file).ok()?;
    Some(file.parent()?.join(text.strip_prefix(prefix)?.trim_end_matches(['\n', '\r'])))
}
