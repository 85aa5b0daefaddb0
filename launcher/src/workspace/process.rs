//! The workspace process: it prepares, follows the run, and ends it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use outgate_control::State;
use outgate_fence::Channel;
use outgate_trace::{LogError, ignore_missing};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify;
use serde::{Deserialize, Serialize};

use super::changes::Listing;
use super::git::{self, Mirror, MirrorState, Phase, Protection, Substitute};
use super::tree::{Walk, is_generated, subfolders};
use super::{Begin, Prepared, Spec};
use crate::folder::{Folder, is_within, precise_clock, remove_tree};
use crate::{CommandResult, lockfile_review};

/// In the scratch folder: all that another process needs in order to finish the run.
const SAVED_FILE: &str = "workspace.json";
/// How often the git folders are compared if no change is announced, and while something is left undone.
const QUIET_INTERVAL: Duration = Duration::from_secs(2);
const BUSY_INTERVAL: Duration = Duration::from_millis(50);

/// What is known of a run from its start.
#[derive(Serialize, Deserialize)]
pub(super) struct RunInfo {
    pub(super) spec: Spec,
    /// `None` until the command is about to start.
    pub(super) begin: Option<Begin>,
    /// Whether the folders have been searched for changes, so that only git's files are left to carry over.
    pub(super) is_examined: bool,
    pub(super) substitutes: Vec<Substitute>,
    pub(super) placeholders: Vec<PathBuf>,
    /// The folders that looked like git folders, and those that had a `.git`.
    pub(super) git_folders: BTreeSet<PathBuf>,
    pub(super) worktrees: BTreeSet<PathBuf>,
}

pub(super) struct Session {
    pub(super) known: RunInfo,
    pub(super) mirrors: Vec<Mirror>,
    /// `None` after a crash.
    pub(super) listing: Option<Listing>,
}

/// The whole life of the process.
pub fn serve() -> Result<CommandResult> {
    let channel = Channel::inherited("workspace")?;
    // A service manager signals every process at once, and the launcher's end is what ends this one.
    for signal in [signal_hook::consts::SIGTERM, signal_hook::consts::SIGHUP, signal_hook::consts::SIGINT] {
        signal_hook::flag::register(signal, Arc::new(AtomicBool::new(false)))?;
    }
    let (spec, _lock): (Spec, _) = channel.receive()?;
    // While this is open, no other file can get its inode's number, by which the gate knows it.
    let _policy = File::open(&spec.policy);
    let scratch = spec.scratch.clone();

    let (mut session, prepared) = match Session::prepare(spec) {
        Ok(prepared) => prepared,
        Err(error) => {
            answer::<()>(&channel, Err(error));
            return Ok(remove_tree(&scratch).map(|()| CommandResult::Yes)?);
        }
    };
    answer(&channel, Ok(prepared));
    let mut is_done = true;
    if let Ok((begin, mut descriptors)) = channel.receive() {
        session.known.begin = Some(begin);
        answer(&channel, session.save());
        session.follow(&descriptors.pop().context("the launcher sent no end notice")?);
        let outcome = session.end(precise_clock(), Phase::Ended);
        is_done = outcome.failures.is_empty();
        answer(&channel, Ok(outcome));
    }
    if is_done { session.clean_up() } else { session.save() }.map(|()| CommandResult::Yes)
}

/// A launcher that has gone hears nothing, and the work is done all the same.
fn answer<T: Serialize>(channel: &Channel, result: Result<T>) {
    channel.send(&result.map_err(|error| format!("{error:#}")), &[]).or_log("the launcher was not reached");
}

/// Finishes a run whose processes were all killed, or that could not give the host its work at the time.
pub(crate) fn recover(state: &State, scratch: &Path) -> Result<()> {
    let Ok(text) = fs::read(scratch.join(SAVED_FILE)) else { return Ok(remove_tree(scratch)?) };
    let (mut known, states): (RunInfo, Vec<MirrorState>) = serde_json::from_slice(&text)?;
    known.spec.state = state.clone();
    let mirrors =
        states.into_iter().filter(|state| state.host.exists()).map(Mirror::open).collect::<Result<_, _>>()?;
    let mut session = Session { known, mirrors, listing: None };
    let outcome = session.end(precise_clock(), Phase::Recovering);
    if !outcome.failures.is_empty() {
        session.save()?;
        anyhow::bail!(outcome.failures.join("; "));
    }
    crate::console::note(format_args!("finished what sandbox {} left undone", session.known.spec.sandbox));
    for note in outcome.git_notes {
        crate::console::aside(format_args!("  git      {note}"));
    }
    session.clean_up()
}

impl Session {
    fn prepare(mut spec: Spec) -> Result<(Self, Prepared)> {
        let mut prepared = Prepared::default();
        let mut listing = Listing::new();
        let mut worktrees = Vec::new();
        let mut git_folders = Vec::new();
        Walk { skipped: &spec.hidden, ..Walk::default() }.run(&spec.roots(), |folder, entries| {
            if entries.is_state_folder() {
                prepared.other_state_folders.push(folder.to_owned());
                return Vec::new();
            }
            if entries.get(".git").is_some() {
                worktrees.push(folder.to_owned());
            }
            if entries.is_git_folder() {
                git_folders.push(folder.to_owned());
            }
            if folder.ends_with(".git") {
                return Vec::new();
            }
            let files = entries
                .0
                .iter()
                .filter(|entry| !entry.kind.is_dir() && lockfile_review::may_be_gated(&entry.name));
            let files = files.map(|entry| folder.join(&entry.name));
            prepared
                .gated_files
                .extend(files.filter(|path| lockfile_review::is_gated_by_name(spec.relative(path))));
            let below = subfolders(folder, &entries);
            listing.insert(folder.to_owned(), entries);
            below
        });
        spec.hidden.extend(prepared.other_state_folders.iter().cloned());
        worktrees.sort_by_key(|worktree| {
            (*worktree != spec.project, is_generated(&spec.relative(worktree).join(".git")))
        });

        let Protection { mirrors, substitutes, placeholders, mounts, frozen, notes } =
            Protection::plan(&spec, &worktrees, &git_folders)?;
        let known = RunInfo {
            spec,
            begin: None,
            is_examined: false,
            substitutes,
            placeholders,
            git_folders: git_folders.into_iter().collect(),
            worktrees: worktrees.into_iter().collect(),
        };
        Ok((Self { known, mirrors, listing: Some(listing) }, Prepared { mounts, frozen, notes, ..prepared }))
    }

    fn save(&self) -> Result<()> {
        let states: Vec<_> = self.mirrors.iter().map(|mirror| &mirror.state).collect();
        let text = serde_json::to_vec(&(&self.known, states))?;
        Ok(Folder::open(&self.known.spec.scratch)?.write(SAVED_FILE, &text)?)
    }

    /// Returns whether anything was written.
    pub(super) fn synchronise(&mut self, phase: Phase) -> bool {
        let Spec { git, sandbox, .. } = &self.known.spec;
        git.as_ref().is_some_and(|git| git::synchronise(&mut self.mirrors, git, sandbox.as_str(), phase))
    }

    /// Carries git's changes over as they happen, until the sandbox has ended.
    fn follow(&mut self, end_notice: &OwnedFd) {
        // Where the user has no inotify instance left, the folders are compared more often.
        let flags = inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK;
        let changes = (!self.mirrors.is_empty()).then(|| inotify::init(flags).ok()).flatten();
        let mut watched = BTreeSet::new();
        loop {
            let started = Instant::now();
            if self.synchronise(Phase::Running) {
                // If this fails, a recovery only has more to compare.
                self.save().or_log("the workspace's state was not saved");
            }
            let took = started.elapsed();
            let mut is_covered = self.mirrors.iter().all(|mirror| mirror.failure.is_none());
            let folders: BTreeSet<_> = self.mirrors.iter().flat_map(Mirror::watched_folders).collect();
            for folder in &folders {
                use inotify::WatchFlags as Flags;
                let events = Flags::CREATE
                    | Flags::DELETE
                    | Flags::MOVE
                    | Flags::CLOSE_WRITE
                    | Flags::ONLYDIR
                    | Flags::DONT_FOLLOW;
                let added = changes.as_ref().map(|changes| inotify::add_watch(changes, folder, events));
                is_covered &= matches!(added, Some(Ok(_) | Err(rustix::io::Errno::NOENT)));
            }
            // A folder that is new may have changed before it was watched.
            is_covered &= folders == watched;
            watched = folders;

            let interval =
                if is_covered { QUIET_INTERVAL.max(took * 50) } else { BUSY_INTERVAL.max(took * 5) };
            let mut waiting = vec![PollFd::new(end_notice, PollFlags::IN)];
            waiting.extend(changes.iter().map(|changes| PollFd::new(changes, PollFlags::IN)));
            _ = poll(&mut waiting, Timespec::try_from(interval).ok().as_ref());
            if !waiting[0].revents().is_empty() {
                return;
            }
            // One command of git's changes several files. The pause also leaves a busy sandbox half a core.
            std::thread::sleep(took.min(QUIET_INTERVAL));
            if let Some(changes) = &changes {
                let mut buffer = [MaybeUninit::uninit(); 16 << 10];
                _ = (0..64).try_for_each(|_| rustix::io::read(changes, &mut buffer).map(drop));
            }
        }
    }

    pub(super) fn remove_placeholders(&self) {
        for path in &self.known.placeholders {
            // One that has been filled stays.
            _ = match fs::symlink_metadata(path) {
                Ok(found) if found.is_file() && found.len() == 0 => fs::remove_file(path),
                _ => fs::remove_dir(path),
            };
        }
    }

    fn clean_up(&self) -> Result<()> {
        // Another run of the project has its own mounts on them.
        if crate::home::is_only_run(&self.known.spec.scratch) {
            self.remove_placeholders();
        }
        ignore_missing(fs::remove_file(self.known.spec.scratch.join(SAVED_FILE)))
            .or_log("the workspace's saved state was not removed");
        Ok(remove_tree(&self.known.spec.scratch)?)
    }
}

impl Spec {
    /// The writable paths that are not within another.
    pub(super) fn roots(&self) -> Vec<PathBuf> {
        let mut roots: Vec<PathBuf> = Vec::new();
        for path in BTreeSet::from_iter(&self.writable) {
            if !is_within(path, &roots) {
                roots.push(path.clone());
            }
        }
        roots
    }

    /// A path relative to the writable folder that it is in.
    pub(super) fn relative<'a>(&self, path: &'a Path) -> &'a Path {
        self.writable.iter().find_map(|root| path.strip_prefix(root).ok()).unwrap_or(path)
    }
}
