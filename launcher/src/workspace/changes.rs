//! Which files a run changed, and which of those a tool on the host would run by itself.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::tree::{Entries, is_generated};
use crate::folder::changed_at;

/// The sandbox chooses the files, so it must not decide how large a receipt gets.
const MAX_LISTED: usize = 1000;
const MAX_PATH_BYTES: usize = 512;

/// Files that a shell, an editor, an agent, a package manager or a hook manager acts on without being asked.
const RUN_BY_NAME: &str = "
    .envrc .env .autoenv.zsh mise.toml .mise.toml mise.local.toml .exrc .nvimrc .nvim.lua .lazy.lua .vimrc
    .dir-locals.el .devcontainer.json .mcp.json .cursorrules .aider.conf.yml opencode.json AGENTS.md CLAUDE.md
    CLAUDE.local.md GEMINI.md .pre-commit-config.yaml lefthook.yml .lefthook.yml lefthook-local.yml .gitmodules
    .lfsconfig .gitlab-ci.yml .npmrc .yarnrc .yarnrc.yml .pnpmfile.cjs rust-toolchain rust-toolchain.toml build.rs";
/// Folders of such files.
const RUN_BY_FOLDER: &str = "
    .vscode .idea .zed .helix .devcontainer .claude .codex .cursor .gemini .windsurf .opencode .husky .githooks
    .cargo .github";

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Added,
    Modified,
    Removed,
}

/// What a run did to the files in its writable folders. Paths in the project are relative to it.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct FileChanges {
    pub added: Vec<String>,
    pub modified: Vec<String>,
    pub removed: Vec<String>,
    /// How many changes the three lists leave out.
    pub unlisted: u64,
    /// The added and modified files that a tool on the host would run by itself, and new repositories.
    pub run_by_host: Vec<String>,
    /// How many more of those there are.
    pub run_by_host_unlisted: u64,
}

/// The entries of each folder before the run.
pub(crate) type Listing = HashMap<PathBuf, Entries>;

/// Compares the folders with their listing, as a walk comes to each.
pub(crate) struct Comparison<'a> {
    project: &'a Path,
    started: i64,
    /// A file that the sandbox has read-only, so that only the host can have written it in place.
    frozen: Option<&'a Path>,
    /// `None` after a crash, when only the files' times are left to go by.
    before: Option<Listing>,
    changes: FileChanges,
    /// These are listed only if there is room at the end.
    generated: Vec<(Kind, String)>,
}

impl<'a> Comparison<'a> {
    pub(crate) fn new(
        project: &'a Path,
        started: i64,
        frozen: Option<&'a Path>,
        before: Option<Listing>,
    ) -> Self {
        Self { project, started, frozen, before, changes: FileChanges::default(), generated: Vec::new() }
    }

    /// Returns the files that were added or modified.
    pub(crate) fn compare(&mut self, folder: &Path, now: &Entries) -> Vec<PathBuf> {
        let has_listing = self.before.is_some();
        let before =
            self.before.as_mut().and_then(|listing| listing.remove(folder)).unwrap_or(Entries(Vec::new()));
        let mut written = Vec::new();
        for entry in now.0.iter().filter(|entry| !entry.kind.is_dir()) {
            let path = || folder.join(&entry.name);
            // A file in a folder that was renamed keeps its time, but is another inode than was there.
            let kind = match before.get(&entry.name).filter(|old| !old.kind.is_dir()) {
                None if has_listing => Kind::Added,
                Some(old) if old.inode != entry.inode => Kind::Modified,
                Some(_) if entry.is_written && self.frozen == Some(&path()) => continue,
                _ if entry.is_written => Kind::Modified,
                _ => continue,
            };
            self.add(kind, &path());
            written.push(path());
        }
        for old in before.0.iter().filter(|old| !old.kind.is_dir()) {
            if now.get(&old.name).is_none_or(|entry| entry.kind.is_dir()) {
                self.add(Kind::Removed, &folder.join(&old.name));
            }
        }
        written
    }

    /// For a writable path that is a file, and so in no folder that is walked.
    pub(crate) fn compare_file(&mut self, path: &Path) -> Option<PathBuf> {
        let is_written = fs::symlink_metadata(path).is_ok_and(|found| changed_at(&found) >= self.started);
        is_written.then(|| {
            self.add(Kind::Modified, path);
            path.to_owned()
        })
    }

    pub(crate) fn add_repository(&mut self, path: &Path) {
        self.add_run_by_host(shown(path, self.project));
    }

    fn add(&mut self, kind: Kind, path: &Path) {
        let relative = path.strip_prefix(self.project).unwrap_or(path);
        if is_generated(relative) {
            match self.generated.len() < MAX_LISTED {
                true => self.generated.push((kind, shown(path, self.project))),
                false => self.changes.unlisted += 1,
            }
            return;
        }
        if kind != Kind::Removed && is_run_by_host(relative) {
            self.add_run_by_host(shown(path, self.project));
        }
        self.changes.list(kind, shown(path, self.project));
    }

    fn add_run_by_host(&mut self, path: String) {
        match self.changes.run_by_host.len() < MAX_LISTED {
            true => self.changes.run_by_host.push(path),
            false => self.changes.run_by_host_unlisted += 1,
        }
    }

    /// The files of the folders that the walk never came to have been removed.
    pub(crate) fn finish(mut self) -> FileChanges {
        let mut gone: Vec<_> = self.before.take().into_iter().flatten().collect();
        gone.sort_by(|a, b| a.0.cmp(&b.0));
        for (folder, entries) in gone {
            for old in entries.0.iter().filter(|old| !old.kind.is_dir()) {
                self.add(Kind::Removed, &folder.join(&old.name));
            }
        }
        for (kind, path) in self.generated {
            self.changes.list(kind, path);
        }
        self.changes
    }
}

impl FileChanges {
    pub fn total(&self) -> u64 {
        (self.added.len() + self.modified.len() + self.removed.len()) as u64 + self.unlisted
    }

    fn list(&mut self, kind: Kind, path: String) {
        match kind {
            _ if self.total() - self.unlisted >= MAX_LISTED as u64 => self.unlisted += 1,
            Kind::Added => self.added.push(path),
            Kind::Modified => self.modified.push(path),
            Kind::Removed => self.removed.push(path),
        }
    }
}

/// A path as it is reported: relative to the project if it is in there, and not too long.
pub(crate) fn shown(path: &Path, project: &Path) -> String {
    let text = path.strip_prefix(project).unwrap_or(path).to_string_lossy();
    match text.len().checked_sub(MAX_PATH_BYTES) {
        Some(excess @ 1..) => format!("…{}", &text[text.ceil_char_boundary(excess)..]),
        _ if text.is_empty() => ".".to_owned(),
        _ => text.into_owned(),
    }
}

/// A link that has the name of such a folder counts too.
fn is_run_by_host(path: &Path) -> bool {
    let is_among = |part: &std::ffi::OsStr, names: &str| names.split_whitespace().any(|name| part == name);
    // Agents keep whole checkouts in their settings' folder.
    let mut own_parts = path.iter().rev().take_while(|part| *part != "worktrees");
    path.file_name().is_some_and(|name| is_among(name, RUN_BY_NAME))
        || path.extension().is_some_and(|extension| extension == "code-workspace")
        || own_parts.any(|part| is_among(part, RUN_BY_FOLDER))
}
