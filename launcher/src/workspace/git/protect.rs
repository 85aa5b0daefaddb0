//! Decides, before a run, how each thing that the host's git would run is kept out of the sandbox's reach.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use outgate_fence::{Mount, Source};
use serde::{Deserialize, Serialize};

use super::Git;
use super::disarm::resolved;
use super::locate::{Repository, read_path};
use super::mirror::{Mirror, MirrorState};
use super::program::Found;
use crate::folder::{Folder, is_within, key_of};
use crate::workspace::Spec;

/// Each copy costs time at the start. The git folders past this many are read-only.
const MAX_MIRRORS: usize = 256;

/// A folder of the working tree in whose place the sandbox gets a private copy.
#[derive(Serialize, Deserialize)]
pub(crate) struct Substitute {
    pub host: PathBuf,
    pub copy: PathBuf,
    /// A submodule that isn't checked out goes to the host at the end. A folder of hooks never does.
    pub is_submodule: bool,
}

#[derive(Default)]
pub(crate) struct Protection {
    pub mirrors: Vec<Mirror>,
    pub substitutes: Vec<Substitute>,
    /// Empty files and folders that were made only to be mounted on.
    pub placeholders: Vec<PathBuf>,
    pub mounts: Vec<Mount>,
    pub frozen: Vec<PathBuf>,
    pub notes: Vec<String>,
}

impl Protection {
    /// `worktrees` are the folders that have a `.git`, the project first. `git_folders` are all that look like one.
    pub(crate) fn plan(spec: &Spec, worktrees: &[PathBuf], git_folders: &[PathBuf]) -> Result<Self> {
        let mut protection = Self::default();
        // For each git folder to copy: whether the sandbox may change its `HEAD` and index, and its working tree.
        let mut wanted: BTreeMap<PathBuf, (bool, Option<PathBuf>)> = BTreeMap::new();
        for worktree in worktrees {
            let dot_git = worktree.join(".git");
            let has_room = wanted.len() < MAX_MIRRORS;
            let found = spec
                .git
                .as_ref()
                .filter(|_| has_room)
                .and_then(|git| Repository::of(worktree, git, &spec.writable));
            match &found {
                Some(Repository { folder, common, .. }) if !is_within(common, &spec.hidden) => {
                    wanted.entry(common.clone()).or_default();
                    for module in modules_of(folder) {
                        wanted.entry(module).or_default().0 = true;
                    }
                    wanted.insert(folder.clone(), (true, Some(worktree.clone())));
                }
                _ if *worktree == spec.project && spec.git.is_some() && !dot_git.is_dir() => {
                    protection.notes.push(format!(
                        "git won't work inside, since {} names a folder that doesn't name it in return; \
                     run `git worktree repair`, or give that folder with --write",
                        dot_git.display()
                    ))
                }
                _ => {}
            }
            if found.is_none_or(|found| found.folder != dot_git) {
                protection.frozen.push(dot_git);
            }
        }
        let mirrored: Vec<_> = wanted.keys().cloned().collect();
        for folder in git_folders.iter().filter(|folder| !is_within(folder, &mirrored)) {
            protection.frozen.extend(["config", "hooks"].map(|name| folder.join(name)));
        }
        let Some(git) = &spec.git else { return Ok(protection) };
        for (folder, (has_worktree, worktree)) in wanted {
            let failed =
                || format!("the repository in {} can't be prepared for the sandbox", folder.display());
            protection
                .mirror(spec, git, &folder, has_worktree, worktree.as_deref(), &mirrored)
                .with_context(failed)?;
        }
        Ok(protection)
    }

    fn mirror(
        &mut self,
        spec: &Spec,
        git: &Git,
        folder: &Path,
        has_worktree: bool,
        worktree: Option<&Path>,
        mirrored: &[PathBuf],
    ) -> Result<()> {
        let settings = git.settings(Some(folder))?;
        let copy = spec.scratch.join("git").join(self.mirrors.len().to_string());
        let mut state = MirrorState::new(
            folder.to_owned(),
            copy,
            spec.kept.join("git").join(key_of(folder)),
            has_worktree,
        );
        state
            .inner_folders
            .extend(mirrored.iter().filter_map(|inner| inner.strip_prefix(folder).ok()).map(Path::to_owned));

        state.first_tips = git.tips(folder)?;
        state.worktree = worktree.map(Path::to_owned);

        let is_exposed = |path: &Path| {
            let real = resolved(path);
            let is_redirectable = outgate_fence::links_on_the_way(path)
                .iter()
                .any(|link| is_within(link, &spec.writable) && !is_within(link, mirrored));
            (is_within(&real, &spec.writable)
                && !is_within(&real, mirrored)
                && !spec.writable.contains(&real))
                || is_redirectable
        };
        for file in files_run_by_git(&settings, folder, worktree, git.home())
            .into_iter()
            .filter(|file| is_exposed(file))
        {
            if fs::symlink_metadata(&file).is_err() && file.parent().is_some_and(Path::is_dir) {
                fs::write(&file, "")?;
                self.placeholders.push(file.clone());
            }
            self.frozen.push(file);
        }
        if let Some(hooks) =
            hooks_folder(&settings, folder, worktree, git.home()).filter(|hooks| is_exposed(hooks))
        {
            self.frozen.push(hooks.clone());
            self.substitute(spec, &resolved(&hooks), false)?;
        }
        if let Some(worktree) = worktree {
            // The policy is read-only, so git would fail halfway through removing it.
            let policy = spec.policy.strip_prefix(worktree).ok().and_then(Path::to_str);
            let is_plain = |path: &&str| !path.contains(['*', '?', '[', '\\', '\n']);
            state.exclusion = policy
                .filter(|path| is_plain(path) && git.is_untracked(folder, worktree, path))
                .map(|path| format!("/{path}\n"));
            let index = fs::read(folder.join("index")).unwrap_or_default();
            for path in git.submodules(folder, "index", &index)? {
                let place = worktree.join(&path);
                if fs::symlink_metadata(place.join(".git")).is_err()
                    && resolved(&place) == place
                    && !place.is_file()
                {
                    self.substitute(spec, &place, true)?;
                }
                state.submodules.insert(path);
            }
        }
        if let Some(store) = read_path(&folder.join("objects/info/alternates"), "")
            .filter(|store| !is_within(store, &spec.readable) && !is_within(store, &spec.writable))
        {
            self.notes.push(format!(
                "the repository borrows objects from {}; for git to work inside, add that with --read",
                store.display()
            ));
        }
        let (mirror, mounts) = Mirror::create(state, &settings)?;
        self.mirrors.push(mirror);
        self.mounts.extend(mounts);
        Ok(())
    }

    fn substitute(&mut self, spec: &Spec, host: &Path, is_submodule: bool) -> Result<()> {
        let is_known = self.substitutes.iter().any(|known| host.starts_with(&known.host));
        if is_known || !is_within(host, &spec.writable) || spec.project.starts_with(host) || host.is_file() {
            return Ok(());
        }
        let missing: Vec<_> =
            host.ancestors().take_while(|folder| !folder.exists()).map(Path::to_owned).collect();
        fs::create_dir_all(host)?;
        self.placeholders.extend(missing);
        let copy = spec.scratch.join("substitutes").join(self.substitutes.len().to_string());
        Folder::open(host)?.copy_tree(Path::new(""), &Folder::create(&copy)?)?;
        self.mounts.push(Mount { target: host.to_owned(), source: Source::Writable(copy.clone()) });
        self.substitutes.push(Substitute { host: host.to_owned(), copy, is_submodule });
        Ok(())
    }
}

/// The git folders of a repository's submodules, and of theirs, whether or not they are checked out.
fn modules_of(folder: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    let mut pending = vec![folder.join("modules")];
    while let Some(parent) = pending.pop() {
        let entries = fs::read_dir(parent).into_iter().flatten().flatten();
        for path in entries
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .map(|entry| entry.path())
        {
            if path.join("HEAD").is_file() {
                pending.push(path.join("modules"));
                found.push(path);
            } else {
                pending.push(path);
            }
        }
    }
    found
}

fn expanded(path: &str, base: &Path, home: Option<&Path>) -> PathBuf {
    match (path.strip_prefix("~/"), home) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => base.join(path),
    }
}

/// The files that git reads settings from, the scripts that those name, and what its hooks are links to.
fn files_run_by_git(
    settings: &[Found],
    folder: &Path,
    worktree: Option<&Path>,
    home: Option<&Path>,
) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for Found { file, setting, .. } in settings {
        files.push(file.clone());
        if setting.is("include.path includeif.*.path") {
            files.push(expanded(&setting.value, file.parent().unwrap_or(folder), home));
        } else if setting.is_command() {
            let words = setting.value.split([' ', '"', '\'', '!']).filter(|word| !word.is_empty());
            files.extend(
                words
                    .map(|word| expanded(word, worktree.unwrap_or(folder), home))
                    .filter(|path| path.is_file()),
            );
        }
    }
    let hooks =
        hooks_folder(settings, folder, worktree, home).into_iter().flat_map(fs::read_dir).flatten().flatten();
    files.extend(
        hooks
            .map(|entry| entry.path())
            .filter(|hook| hook.is_symlink())
            .map(|hook| resolved(&hook))
            .filter(|path| path.is_file()),
    );
    files.sort();
    files.dedup();
    files
}

fn hooks_folder(
    settings: &[Found],
    folder: &Path,
    worktree: Option<&Path>,
    home: Option<&Path>,
) -> Option<PathBuf> {
    let Some(found) = settings.iter().rfind(|found| found.setting.is("core.hookspath")) else {
        return Some(folder.join("hooks"));
    };
    let hooks = expanded(&found.setting.value, worktree?, home);
    // Each of husky's hooks in `.husky/_` runs the script of the same name in `.husky`.
    Some(if hooks.ends_with("_") { hooks.parent()?.to_owned() } else { hooks })
}
