//! What the workspace process does once the sandbox has ended.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::changes::{Comparison, shown};
use super::git::{Mirror, MirrorState, Phase, RepositorySanitiser, Substitute, is_object};
use super::process::{RunInfo, Session};
use super::tree::{Walk, subfolders};
use super::{Begin, Outcome};
use crate::folder::{Folder, SET_ASIDE, changed_at, key_of};
use crate::home::OwnFolder;
use crate::lockfile_review;

/// How long the host's git may hold a lock before the rest is left for the next run.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// How many names one note has, and how many notes there are.
const MAX_NAMES: usize = 8;
const MAX_NOTES: usize = 50;

impl Session {
    pub(super) fn end(&mut self, ended: i64, phase: Phase) -> Outcome {
        let mut outcome = Outcome::default();
        let Some(Begin { started, own_folders, is_policy_frozen }) = self.known.begin.clone() else {
            return outcome;
        };
        if !self.known.is_examined {
            let written = self.examine(started, is_policy_frozen, &mut outcome);
            let spec = &self.known.spec;
            let written = written.iter().map(|path| (path.as_path(), spec.relative(path)));
            match lockfile_review::end_run(&spec.state, &spec.sandbox, &spec.policy, ended, written) {
                Ok(paths) => outcome.awaiting_acceptance = paths,
                Err(error) => outcome
                    .failures
                    .push(format!("the changes to policies and lockfiles were not recorded: {error:#}")),
            }
            self.known.is_examined = outcome.failures.is_empty();
        }
        // Only now may the host's index name a new submodule, and only if every repository was made safe.
        self.finish_mirrors(
            started,
            if self.known.is_examined { phase } else { Phase::Running },
            &mut outcome,
        );
        if let Err(error) = self.distrust_committed_files() {
            outcome
                .failures
                .push(format!("the policies and lockfiles in its commits were not recorded: {error:#}"));
        }

        let spec = &self.known.spec;
        outcome.written_in_home = own_folders
            .iter()
            .flat_map(|folder| written_in(folder, started, spec.kept.starts_with(&spec.scratch)))
            .take(MAX_NOTES)
            .collect();
        outcome.git_notes.truncate(MAX_NOTES);
        outcome.failures.truncate(MAX_NOTES);
        outcome
    }

    /// A later checkout or merge would bring these into a working tree when no sandbox is running.
    fn distrust_committed_files(&self) -> anyhow::Result<()> {
        let spec = &self.known.spec;
        let Some(git) = spec.git.as_ref().filter(|_| self.mirrors.iter().any(Mirror::has_new_objects)) else {
            return Ok(());
        };
        for MirrorState { host, has_worktree, worktree, first_tips, .. } in
            self.mirrors.iter().map(|mirror| &mirror.state)
        {
            if *has_worktree {
                let worktree = worktree.as_ref().unwrap_or(host);
                let files = git.new_files(host, first_tips, lockfile_review::is_gated_by_name)?;
                let files = files.into_iter().map(|(path, contents)| (worktree.join(path), contents));
                lockfile_review::distrust(&spec.state, &spec.sandbox, &files.collect::<Vec<_>>())?;
            }
        }
        Ok(())
    }

    /// Finds what changed, and makes the new repositories safe. Returns the files that were written.
    fn examine(&mut self, started: i64, is_policy_frozen: bool, outcome: &mut Outcome) -> Vec<PathBuf> {
        let RunInfo { spec, substitutes, git_folders, worktrees, placeholders, .. } = &self.known;
        let mirrored: Vec<_> = self.mirrors.iter().map(|mirror| mirror.state.host.clone()).collect();
        let mut disarmer = RepositorySanitiser {
            git: spec.git.as_ref(),
            writable: &spec.writable,
            unchecked: &spec.hidden,
            mirrored: &mirrored,
            set_aside: Vec::new(),
        };
        let mut fail = |path: &Path, what: &str, error: &dyn std::fmt::Display| {
            outcome.failures.push(format!("{} {what}: {error}", shown(path, &spec.project)));
        };
        let mut notes = Vec::new();
        for mirror in self.mirrors.iter().filter(|mirror| mirror.is_whole()) {
            if let Err(error) = mirror.adopt_new_folders(&mut disarmer) {
                fail(&mirror.state.host, "lacks a new worktree or submodule", &error);
            }
        }
        for substitute in substitutes.iter().filter(|substitute| substitute.copy.exists()) {
            match self.settle(substitute, &mut disarmer) {
                Ok(note) => notes.extend(note),
                Err(error) => fail(&substitute.host, "was not written", &error),
            }
        }

        let frozen = is_policy_frozen.then_some(spec.policy.as_path());
        let mut comparison = Comparison::new(&spec.project, started, frozen, self.listing.take());
        let roots = spec.roots();
        let mut written: Vec<_> = roots
            .iter()
            .filter(|root| root.is_file())
            .filter_map(|file| comparison.compare_file(file))
            .collect();
        let skipped = [&spec.hidden[..], &mirrored].concat();
        let walk = Walk { skipped: &skipped, reopen_since: Some(started), written_since: Some(started) };
        let unread = walk.run(&roots, |folder, entries| {
            let is_in_git = spec.relative(folder).iter().any(|part| part == ".git");
            let is_new_worktree = entries.get(".git").is_some() && !worktrees.contains(folder);
            let is_new_bare = entries.is_git_folder() && !git_folders.contains(folder) && !is_in_git;
            if is_new_worktree {
                comparison.add_repository(&folder.join(".git"));
            } else if is_new_bare {
                comparison.add_repository(folder);
            }
            // A repository that was moved here keeps its files' times.
            let is_known = if entries.is_git_folder() {
                git_folders.contains(folder)
            } else {
                worktrees.contains(folder)
            };
            if let Err(error) = disarmer.disarm(folder, folder, &entries, if is_known { started } else { 0 })
            {
                fail(
                    folder,
                    "may make the host's git run the sandbox's code, and could not be made safe",
                    &error,
                );
            }
            if !is_in_git {
                written.extend(comparison.compare(folder, &entries));
            }
            subfolders(folder, &entries)
        });
        notes.extend(unread.iter().map(|folder| {
            format!("{} could not be searched for repositories", shown(folder, &spec.project))
        }));
        outcome.files = comparison.finish();
        let unmade: Vec<_> = placeholders.iter().map(|path| shown(path, &spec.project)).collect();
        outcome.files.added.retain(|path| !unmade.contains(path));

        if !disarmer.set_aside.is_empty() {
            let names = listed(disarmer.set_aside.iter().map(|path| shown(path, &spec.project)));
            notes.push(format!(
                "renamed to end in {SET_ASIDE}, so that the host's git doesn't act on them: {names}"
            ));
        }
        outcome.git_notes = notes;
        written
    }

    /// Gives the host a submodule that was checked out, or keeps changed hooks apart. Returns what to say of that.
    fn settle(
        &self,
        Substitute { host, copy, is_submodule }: &Substitute,
        disarmer: &mut RepositorySanitiser<'_>,
    ) -> io::Result<Option<String>> {
        let spec = &self.known.spec;
        let started = self.known.begin.as_ref().map_or(0, |begin| begin.started);
        if *is_submodule {
            disarmer.disarm_tree(copy, host)?;
        }
        let own = Folder::open(copy)?;
        let is_written = |path: &Path| {
            fs::symlink_metadata(copy.join(path)).is_ok_and(|found| changed_at(&found) >= started)
        };
        let mut written: Vec<_> =
            own.tree(Path::new(""), |_| true).into_iter().filter(|(path, _)| is_written(path)).collect();
        if *is_submodule && !written.is_empty() {
            fs::create_dir_all(host)?;
            own.copy_tree(Path::new(""), &Folder::open(host)?)?;
        }
        if *is_submodule {
            return crate::folder::remove_tree(copy).map(|()| None);
        }
        written
            .retain(|(path, found)| !found.is_dir() && own.read(path).ok() != fs::read(host.join(path)).ok());
        let mut removed =
            Folder::open(host).map(|theirs| theirs.tree(Path::new(""), |_| true)).unwrap_or_default();
        removed.retain(|(path, _)| {
            own.find(path).is_none()
                && fs::symlink_metadata(host.join(path)).is_ok_and(|found| changed_at(&found) < started)
        });
        if written.is_empty() && removed.is_empty() {
            return Ok(None);
        }
        let place = spec.not_applied.join(spec.sandbox.as_str()).join(copy.file_name().unwrap_or_default());
        own.copy_tree(Path::new(""), &Folder::create(&place)?)?;
        let names =
            listed(written.iter().chain(&removed).map(|(path, _)| shown(&host.join(path), &spec.project)));
        Ok(Some(format!(
            "the host's git runs {names}, so the sandbox's version is kept apart, in {}",
            place.display()
        )))
    }

    fn finish_mirrors(&mut self, started: i64, phase: Phase, outcome: &mut Outcome) {
        let deadline = Instant::now() + if phase == Phase::Ended { LOCK_TIMEOUT } else { Duration::ZERO };
        self.synchronise(phase);
        while self.mirrors.iter().any(|mirror| mirror.failure.is_some()) && Instant::now() < deadline {
            std::thread::sleep(RETRY_PAUSE);
            self.synchronise(phase);
        }
        for mirror in &self.mirrors {
            let folder = shown(&mirror.state.host, &self.known.spec.project);
            outcome.git_notes.extend(mirror.notes.iter().cloned());
            outcome.failures.extend(
                mirror.failure.iter().map(|why| format!("{folder} lacks some of the sandbox's work: {why}")),
            );
            let notes = match mirror.is_whole() {
                true => self.keep_the_rest(mirror, &folder, started),
                false => self.keep_replacement(mirror, &folder).map(|note| vec![note]),
            };
            match notes {
                Ok(notes) => outcome.git_notes.extend(notes),
                Err(error) => outcome
                    .failures
                    .push(format!("the sandbox's hooks and settings in {folder} were not saved: {error}")),
            }
        }
    }

    /// Saves what the host's git is not given. Returns what to say of that, and of the refs that have gone.
    fn keep_the_rest(&self, mirror: &Mirror, folder: &str, started: i64) -> io::Result<Vec<String>> {
        let spec = &self.known.spec;
        let Some(git) = &spec.git else { return Ok(Vec::new()) };
        let mut own = mirror.keep_own_files(started)?;
        own.extend(mirror.state.settings.withheld.iter().cloned());
        let mut discarded = mirror.take_worktree_settings(git)?;
        own.retain(|key| key != "extensions.worktreeconfig");
        if spec.kept.starts_with(&spec.scratch) {
            discarded.append(&mut own);
        }
        let mut removed = Vec::new();
        if mirror.has_removed_refs
            && let Ok(tips) = git.tips(&mirror.state.host)
        {
            let gone = mirror.state.first_tips.iter().filter(|(name, _)| !tips.contains_key(*name));
            removed.extend(gone.map(|(name, object)| format!("{name} (was {object:.12})")));
        }
        let notes = [
            (format!("only sandboxes get these changes to {folder}"), own),
            (format!("these changes to {folder} were discarded"), discarded),
            (format!("these refs of {folder} were deleted"), removed),
        ];
        let stated = notes.into_iter().filter(|(_, names)| !names.is_empty());
        Ok(stated.map(|(what, names)| format!("{what}: {}", listed(names.into_iter()))).collect())
    }

    /// Keeps apart a repository that the sandbox made in the place of the host's. Returns what to say of that.
    fn keep_replacement(&self, mirror: &Mirror, folder: &str) -> io::Result<String> {
        let spec = &self.known.spec;
        let note = format!("the sandbox broke or deleted its {folder}; the host's is as it was before that");
        if !mirror.is_repository() {
            return Ok(note);
        }
        let place = spec.not_applied.join(spec.sandbox.as_str()).join(key_of(&mirror.state.host));
        let copy = Folder::open(&mirror.state.copy)?;
        let kept = Folder::create(&place)?;
        // Only data, so that the host's git can read it safely.
        for name in ["objects", "refs"] {
            kept.dir().create_dir_all(name)?;
        }
        for (path, found) in copy.tree(Path::new(""), |_| true) {
            let is_data = |name: &str| {
                is_object(name) || name.starts_with("refs/") || ["HEAD", "packed-refs"].contains(&name)
            };
            if found.is_file() && path.to_str().is_some_and(is_data) {
                copy.copy_entry(&path, &kept)?;
            }
        }
        Ok(format!("{note}, and the repository that it made there is kept apart, in {}", place.display()))
    }
}

/// The first few names, and how many more there are.
pub fn listed(names: impl Iterator<Item = String>) -> String {
    let names: Vec<_> = names.collect();
    let first: Vec<_> = names.iter().take(MAX_NAMES).map(|name| format!("{name:.200}")).collect();
    match names.len().saturating_sub(MAX_NAMES) {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

/// The top entries of one of the sandbox's own folders that hold a change, by the sandbox's paths for them.
fn written_in(OwnFolder { target, store }: &OwnFolder, started: i64, is_fresh: bool) -> Vec<String> {
    let is_written =
        |path: &Path| fs::symlink_metadata(path).is_ok_and(|found| changed_at(&found) >= started);
    let mut names = Vec::new();
    for entry in fs::read_dir(store).into_iter().flatten().flatten() {
        let mut has_change = is_written(&entry.path());
        // In a kept home, tools are expected to fill the hidden entries. The others may be misplaced results.
        let is_searched = is_fresh || !entry.file_name().as_encoded_bytes().starts_with(b".");
        if is_searched && !has_change && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            Walk::default().run(&[entry.path()], |folder, entries| {
                has_change =
                    has_change || entries.0.iter().any(|entry| is_written(&folder.join(&entry.name)));
                if has_change { Vec::new() } else { subfolders(folder, &entries) }
            });
        }
        if has_change && is_searched {
            names.push(target.join(entry.file_name()).to_string_lossy().into_owned());
        }
    }
    names.sort();
    names
}
