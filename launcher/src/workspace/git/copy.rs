//! Makes the sandbox's copy of a git folder, and at the end deals with what was never carried out of it.

use std::io;
use std::path::{Path, PathBuf};

use outgate_fence::{Mount, Source};
use outgate_trace::LogError;

use super::data::scope_of;
use super::disarm::RepositorySanitiser;
use super::mirror::{MARK_FILE, Mirror, MirrorState};
use super::program::Found;
use crate::folder::{Folder, changed_at, is_within};
use crate::run::host_view;

/// Files that the sandbox gets as the host has them, and whose changes stay with the sandbox.
const GIVEN: [&str; 4] = ["commondir", "gitdir", "description", "info/attributes"];
/// Entries that are mirrored or mounted, or that git makes anew.
const NOT_KEPT: [&str; 11] = [
    MARK_FILE,
    "objects",
    "lfs",
    "reftable",
    "modules",
    "config",
    "config.worktree",
    "commondir",
    "gitdir",
    "gc.pid",
    "info/refs",
];
/// In the folder that is kept between runs.
const KEPT_FILES: &str = "files";

impl Mirror {
    /// Also returns the mounts that put the copy in the host's folder's place.
    pub(crate) fn create(state: MirrorState, settings: &[Found]) -> io::Result<(Self, Vec<Mount>)> {
        Folder::create(&state.copy)?;
        let mut mirror = Self::open(state)?;
        let MirrorState { host, copy, .. } = &mirror.state;
        let mut mounts = vec![Mount { target: host.clone(), source: Source::Writable(copy.clone()) }];
        let has_objects = !host.join("commondir").exists();
        if has_objects {
            mounts.extend(mirror.borrow_objects()?);
        }
        // Its tables are named by chance and listed in one file, so two copies of them could not be merged.
        if host.join("reftable").is_dir() {
            mounts.push(Mount::writable(&host.join("reftable")));
        }
        mirror.fill()?;
        if has_objects {
            mirror.give_settings(settings)?;
        }
        mirror.give_worktree_settings(settings)?;
        mirror.give_files()?;
        Ok((mirror, mounts))
    }

    /// git and git-lfs read the host's objects where they are, as "alternates", and can't change them.
    fn borrow_objects(&self) -> io::Result<Vec<Mount>> {
        let stores = ["objects", "lfs/objects"].map(|name| self.state.host.join(name));
        for folder in ["objects/pack", "refs", "hooks"] {
            self.copy.folder.dir().create_dir_all(folder)?;
        }
        let alternates = format!("{}\n", host_view(&stores[0]).display());
        self.copy.folder.write("objects/info/alternates", alternates.as_bytes())?;
        let mount = |store: &PathBuf| {
            Some(Mount { target: host_view(store), source: Source::ReadOnly(store.canonicalize().ok()?) })
        };
        Ok(stores.iter().filter_map(mount).collect())
    }

    fn give_files(&mut self) -> io::Result<()> {
        let hooks = self
            .host
            .folder
            .tree(Path::new("hooks"), |path| path.extension().is_none_or(|extension| extension != "sample"));
        let mut paths: Vec<PathBuf> =
            hooks.into_iter().map(|(path, _)| path).chain(GIVEN.map(PathBuf::from)).collect();
        // With these, git refuses to check out a branch that another working tree has.
        for (worktree, _) in self.host.folder.entries(Path::new("worktrees")) {
            paths.extend(["HEAD", "gitdir", "commondir"].map(|name| worktree.join(name)));
            self.state.inner_folders.insert(worktree);
        }
        for path in paths.iter().filter(|path| self.host.folder.find(path).is_some()) {
            self.host.folder.copy_entry(path, &self.copy.folder)?;
        }
        if let Ok(text) = self.host.folder.dir().read_link_contents("hooks") {
            self.copy.folder.remove("hooks")?;
            self.copy.folder.dir().symlink_contents(text, "hooks")?;
        }
        if let Ok(kept) = Folder::open(&self.state.kept.join(KEPT_FILES)) {
            for (path, _) in kept.tree(Path::new(""), |_| true) {
                // One that no longer fits, as below a folder that has become a link, is left out.
                kept.copy_entry(&path, &self.copy.folder).or_log("a kept git file was not copied");
            }
        }
        Ok(())
    }

    /// Saves the sandbox's own hooks, settings and other files for the project's next run.
    /// Returns the names of those that this run wrote.
    pub(crate) fn keep_own_files(&self, started: i64) -> io::Result<Vec<String>> {
        self.keep_settings()?;
        let is_own = |path: &Path| {
            let name = path.to_string_lossy();
            // A worktree in the sandbox's home is one that the host doesn't have.
            let is_the_hosts_worktree = path.parent() == Some(Path::new("worktrees"))
                && (self.host.folder.find(path).is_some() || self.state.inner_folders.contains(path));
            (name == "info" || scope_of(&name).is_none())
                && !is_the_hosts_worktree
                && !NOT_KEPT.contains(&&*name)
                && !name.ends_with(".lock")
        };
        let store = self.state.kept.join(KEPT_FILES);
        let mut written = Vec::new();
        for (path, _) in
            self.copy.folder.tree(Path::new(""), is_own).into_iter().filter(|(_, found)| !found.is_dir())
        {
            let is_written = std::fs::symlink_metadata(self.state.copy.join(&path))
                .is_ok_and(|found| changed_at(&found) >= started);
            let is_the_hosts = || {
                self.host
                    .folder
                    .read(&path)
                    .is_ok_and(|theirs| self.copy.folder.read(&path).is_ok_and(|own| own == theirs))
            };
            if is_written && !is_the_hosts() {
                self.copy.folder.copy_entry(&path, &Folder::create(&store)?)?;
                let named = PathBuf::from_iter(path.iter().take(2));
                written.push(named.to_string_lossy().into_owned());
            }
        }
        if let Ok(kept) = Folder::open(&store) {
            for (path, _) in kept.tree(Path::new(""), |_| true) {
                let is_older = std::fs::symlink_metadata(store.join(&path))
                    .is_ok_and(|found| changed_at(&found) < started);
                if is_older && self.copy.folder.find(&path).is_none() {
                    kept.remove(&path)?;
                }
            }
        }
        written.sort();
        written.dedup();
        Ok(written)
    }

    /// Whether `folder` is the git folder of a worktree that is in no folder of the host's.
    fn is_only_inside(&self, folder: &Path, disarmer: &RepositorySanitiser<'_>) -> bool {
        let Ok(text) = self.copy.folder.read(folder.join("gitdir")) else { return false };
        let worktree = self.state.host.join(folder).join(String::from_utf8_lossy(&text).trim_end());
        !is_within(&super::disarm::resolved(&worktree), disarmer.writable)
    }

    /// Gives the host the git folders of the worktrees and submodules that the sandbox added, made safe.
    pub(crate) fn adopt_new_folders(&self, disarmer: &mut RepositorySanitiser<'_>) -> io::Result<()> {
        let mut pending = vec![PathBuf::from("worktrees"), "modules".into()];
        while let Some(folder) = pending.pop() {
            if self.state.inner_folders.contains(&folder)
                || !self.copy.folder.find(&folder).is_some_and(|found| found.is_dir())
            {
                continue;
            }
            let is_git_folder =
                folder.components().count() > 1 && self.copy.folder.find(folder.join("HEAD")).is_some();
            if !is_git_folder {
                pending.extend(self.copy.folder.entries(&folder).into_iter().map(|(path, _)| path));
            } else if self.host.folder.find(&folder).is_none() && !self.is_only_inside(&folder, disarmer) {
                disarmer.disarm_tree(&self.state.copy.join(&folder), &self.state.host.join(&folder))?;
                // git takes the folder for a repository once it has `HEAD`, so that goes last.
                let mut files = self.copy.folder.tree(&folder, |_| true);
                files.sort_by_key(|(path, _)| path.ends_with("HEAD"));
                for (path, _) in files.iter().filter(|(_, found)| !found.is_symlink()) {
                    self.copy.folder.copy_entry(path, &self.host.folder)?;
                }
            }
        }
        Ok(())
    }
}
