//! Makes a repository that a sandbox created safe for the host's git. Nothing is deleted: what git
//! would run or follow is renamed, to end in `.from-sandbox`.

use std::fs;
use std::io;
use std::path::{Component, Path, PathBuf};

use super::Git;
use super::config::{Config, Setting};
use super::data::without_commands;
use super::locate::{Repository, named_by};
use crate::folder::{Folder, SET_ASIDE, changed_at, is_within};
use crate::run::host_view;
use crate::workspace::tree::{Entries, Walk, subfolders};

pub(crate) struct RepositorySanitiser<'a> {
    /// `None` if the host has no git to read settings with. They are then all set aside.
    pub git: Option<&'a Git>,
    pub writable: &'a [PathBuf],
    /// The folders in which a sandbox can have left anything, but that are not looked through.
    pub unchecked: &'a [PathBuf],
    /// The host's git folders that the sandbox had copies of.
    pub mirrored: &'a [PathBuf],
    /// The files that have been renamed, by their paths on the host.
    pub set_aside: Vec<PathBuf>,
}

impl RepositorySanitiser<'_> {
    /// For a tree that is `now_at` a private place, and is about to be copied to `destination` on the host.
    pub(crate) fn disarm_tree(&mut self, now_at: &Path, destination: &Path) -> io::Result<()> {
        let mut result = Ok(());
        let walk = Walk { reopen_since: Some(0), ..Walk::default() };
        let unread = walk.run(&[now_at.to_owned()], |folder, entries| {
            let on_host = destination.join(folder.strip_prefix(now_at).unwrap_or(folder));
            if let Err(error) = self.disarm(folder, &on_host, &entries, 0) {
                result = Err(error);
            }
            subfolders(folder, &entries)
        });
        result.and(if unread.is_empty() { Ok(()) } else { Err(io::Error::other("some of it can't be read")) })
    }

    /// Looks at one folder, which the host has or will have at `on_host`. Files from before `since` are left alone.
    pub(crate) fn disarm(
        &mut self,
        folder: &Path,
        on_host: &Path,
        entries: &Entries,
        since: i64,
    ) -> io::Result<()> {
        let is_new = |name: &Path| {
            fs::symlink_metadata(folder.join(name)).is_ok_and(|found| changed_at(&found) >= since)
        };
        let has_link =
            entries.get(".git").is_some_and(|entry| !entry.kind.is_dir()) && is_new(Path::new(".git"));
        let has_bad_link = has_link && !self.is_safe_link(folder, on_host);
        if !has_bad_link && !entries.is_git_folder() {
            return Ok(());
        }
        let open = Folder::open(folder)?;
        open.unlock(Path::new("."))?;
        let mut unsafe_entries = Vec::from_iter(has_bad_link.then(|| PathBuf::from(".git")));
        let mut replacements = Vec::new();
        if entries.is_git_folder() {
            // The files in a folder that was renamed keep their times.
            let has_new_hooks = is_new(Path::new("hooks"));
            for (path, found) in open
                .tree(Path::new(""), is_read_by_git)
                .into_iter()
                .filter(|(path, _)| is_new(path) || (path.starts_with("hooks") && has_new_hooks))
            {
                match self.judge(&open, on_host, &path, &found) {
                    Verdict::Safe => {}
                    Verdict::Unsafe => unsafe_entries.push(path),
                    Verdict::Replace(contents) => {
                        unsafe_entries.push(path.clone());
                        replacements.push((path, contents));
                    }
                }
            }
            copy_borrowed_objects(&open, self.mirrored)?;
        }
        for path in unsafe_entries {
            path.parent()
                .filter(|parent| !parent.as_os_str().is_empty())
                .map_or(Ok(()), |parent| open.unlock(parent))?;
            open.set_aside(&path)?;
            self.set_aside.push(on_host.join(path));
        }
        replacements.iter().try_for_each(|(path, contents)| open.write(path, contents))
    }

    fn judge(&self, folder: &Folder, on_host: &Path, path: &Path, found: &cap_std::fs::Metadata) -> Verdict {
        let name = path.to_string_lossy();
        let read = || folder.read(path).unwrap_or_default();
        // git appends to a log through a link, wherever that leads.
        let is_safe = match &*name {
            _ if found.is_symlink() => false,
            "config" => return self.judge_config(&read(), on_host),
            "config.worktree" => false,
            "commondir" => {
                let common =
                    on_host.parent().filter(|parent| parent.ends_with("worktrees")).and_then(Path::parent);
                read().trim_ascii_end() == b"../.."
                    && common.is_some_and(|common| common.join("HEAD").exists())
            }
            _ if path.parent() == Some(Path::new("hooks")) => found.is_dir() || name.ends_with(".sample"),
            _ if found.is_file() && (name.starts_with("rebase-") || name.starts_with("sequencer")) => {
                return without_commands(&name, &read()).map_or(Verdict::Safe, Verdict::Replace);
            }
            _ => true,
        };
        if is_safe { Verdict::Safe } else { Verdict::Unsafe }
    }

    fn judge_config(&self, text: &[u8], on_host: &Path) -> Verdict {
        let Some(config) = self.git.and_then(|git| git.parse_config(text).ok()).filter(|_| !text.is_empty())
        else {
            return Verdict::Unsafe;
        };
        let is_safe = |setting: &Setting| {
            setting.is_inert()
                || (setting.is("core.worktree")
                    && is_within(&resolved(&on_host.join(&setting.value)), self.writable))
        };
        match config.settings().all(|setting| is_safe(&setting)) {
            true => Verdict::Safe,
            false => Verdict::Replace(config.settings().filter(is_safe).collect::<Config>().render().into()),
        }
    }

    /// Whether a `.git` file or link leads to a git folder that is the host's own or is made safe.
    fn is_safe_link(&self, folder: &Path, on_host: &Path) -> bool {
        let dot_git = folder.join(".git");
        let named = fs::read_link(&dot_git).map(|text| folder.join(text)).ok().filter(|_| !dot_git.is_file());
        let Some(named) = named.or_else(|| named_by(&dot_git)) else { return false };
        let target =
            resolved(&named.strip_prefix(folder).map_or(named.clone(), |relative| on_host.join(relative)));
        let innermost = self
            .mirrored
            .iter()
            .filter_map(|mirrored| target.strip_prefix(mirrored).ok())
            .min_by_key(|rest| rest.as_os_str().len());
        match innermost {
            // The sandbox chooses the files in `refs` and `logs`, and could have laid a repository out there.
            Some(rest) => {
                rest.as_os_str().is_empty() || rest.starts_with("worktrees") || rest.starts_with("modules")
            }
            None if is_within(&target, self.unchecked) => false,
            None => {
                is_within(&target, self.writable)
                    || self.git.is_some_and(|git| Repository::of(on_host, git, self.writable).is_some())
            }
        }
    }
}

enum Verdict {
    Safe,
    Unsafe,
    /// It is unsafe, and these are its safe parts.
    Replace(Vec<u8>),
}

fn is_read_by_git(path: &Path) -> bool {
    let is_named = |top: &std::ffi::OsStr| {
        ["config", "config.worktree", "commondir", "hooks", "objects", "modules", "worktrees"]
            .iter()
            .any(|name| top == *name)
            || top.to_str().and_then(super::data::scope_of).is_some()
    };
    let is_set_aside = path.file_name().is_some_and(|name| name.to_string_lossy().contains(SET_ASIDE));
    path.iter().next().is_some_and(is_named) && !is_set_aside
}

/// A clone of the project borrows objects at a path that only the sandbox had, so it is given its own copies.
fn copy_borrowed_objects(clone: &Folder, mirrored: &[PathBuf]) -> io::Result<()> {
    const FILE: &str = "objects/info/alternates";
    let Ok(text) = clone.read(FILE) else { return Ok(()) };
    let text = String::from_utf8_lossy(&text);
    let mut kept = String::new();
    for line in text.lines() {
        let Some(lender) =
            mirrored.iter().find(|folder| host_view(&folder.join("objects")) == Path::new(line))
        else {
            kept += &format!("{line}\n");
            continue;
        };
        let lender = Folder::open(lender)?;
        for (path, _) in lender.tree(Path::new("objects"), |_| true) {
            if path.to_str().is_some_and(super::data::is_object) && clone.find(&path).is_none() {
                lender.copy_entry(&path, clone)?;
            }
        }
        kept += &String::from_utf8_lossy(&lender.read(FILE).unwrap_or_default());
    }
    match kept.as_str() {
        same if same == text => Ok(()),
        "" => clone.remove(FILE),
        _ => clone.write(FILE, kept.as_bytes()),
    }
}

/// The real path of a file that may not exist yet.
pub(super) fn resolved(path: &Path) -> PathBuf {
    let mut real = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => drop(real.pop()),
            part => real.push(part),
        }
        real = real.canonicalize().unwrap_or(real);
    }
    real
}
