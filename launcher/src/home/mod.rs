//! The home folders that `run` keeps for each project.
//!
//! A project's folder in the state has `home/`, the toolchain folders that lie `elsewhere/`, the
//! sandbox's own files for each repository in `git/`, and a scratch folder for each live run in `runs/`.

mod seeding;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use outgate_control::State;
use outgate_policy::HomeKind;
use outgate_trace::SandboxId;

pub(crate) use self::seeding::{OwnFolder, Seed};
use crate::folder::{Folder, key_of};

/// Holds the project's path.
pub const PROJECT_FILE: &str = "project";
pub const HOME: &str = "home";
pub const RUNS: &str = "runs";

/// One run's hold on its project's folder in the state.
pub(crate) struct Storage {
    project_folder: PathBuf,
    /// This run's own folder, which is removed at its end.
    pub scratch: PathBuf,
    /// Whoever holds a copy keeps the run from being taken for a dead one.
    pub lock: File,
    kind: HomeKind,
}

impl Storage {
    /// First finishes what killed runs of this project have left undone.
    pub(crate) fn open(state: &State, project: &Path, kind: HomeKind) -> Result<Self> {
        let open = || -> Result<Self> {
            let homes = state.create_homes()?.canonicalize()?;
            let project_folder = homes.join(key_of(project));
            let _turn = take_turn(&project_folder)?;
            Folder::create(&project_folder.join(RUNS))?;
            if !project_folder.join(PROJECT_FILE).exists() {
                fs::write(project_folder.join(PROJECT_FILE), project.as_os_str().as_encoded_bytes())?;
            }
            finish_dead_runs(state, &project_folder);
            let scratch = project_folder.join(RUNS).join(SandboxId::generate()?.as_str());
            Folder::create(&scratch)?;
            let lock = File::open(&scratch)?;
            lock.lock()?;
            Ok(Self { project_folder, scratch, lock, kind })
        };
        open().with_context(|| format!("the sandbox's home can't be set up in {}", state.root().display()))
    }

    /// Where the things go that a later run of this project gets again.
    pub(crate) fn kept(&self) -> PathBuf {
        match self.kind {
            HomeKind::Project => self.project_folder.clone(),
            HomeKind::Fresh => self.scratch.join("fresh"),
        }
    }

    /// For the work that is not given to the host, and must outlast even a fresh home.
    pub(crate) fn not_applied(&self) -> PathBuf {
        self.project_folder.join("not-applied")
    }

    pub(crate) fn home(&self, target: &Path) -> OwnFolder {
        OwnFolder { target: target.to_owned(), store: self.kept().join(HOME) }
    }

    pub(crate) fn elsewhere(&self, target: &Path) -> OwnFolder {
        OwnFolder { target: target.to_owned(), store: self.kept().join("elsewhere").join(key_of(target)) }
    }

    /// Puts `seeds` in the folder, and takes out those of earlier runs that no run needs now.
    pub(crate) fn seed(&self, folder: &OwnFolder, seeds: &[(PathBuf, Seed)]) -> Result<()> {
        let _turn = take_turn(&self.project_folder)?;
        folder.seed(seeds, is_only_run(&self.scratch)).with_context(|| {
            format!("{} can't be prepared; `outgate home clear` starts it afresh", folder.store.display())
        })
    }
}

/// Makes the project's folder if it is missing, and waits until no other process is changing it.
pub fn take_turn(project_folder: &Path) -> io::Result<File> {
    loop {
        Folder::create(project_folder)?;
        let turn = File::open(project_folder)?;
        turn.lock()?;
        // `home clear` may have removed it meanwhile.
        if std::os::unix::fs::MetadataExt::nlink(&turn.metadata()?) > 0 {
            return Ok(turn);
        }
    }
}

pub fn runs(project_folder: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(project_folder.join(RUNS)).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub fn is_alive(scratch: &Path) -> bool {
    File::open(scratch).is_ok_and(|lock| lock.try_lock_shared().is_err())
}

/// Whether no run of the same project is live, but for the one with this scratch folder.
pub(crate) fn is_only_run(scratch: &Path) -> bool {
    scratch.ancestors().nth(2).into_iter().flat_map(runs).all(|run| run == scratch || !is_alive(&run))
}

pub fn finish_dead_runs(state: &State, project_folder: &Path) {
    for scratch in runs(project_folder).filter(|scratch| !is_alive(scratch)) {
        if let Err(error) = crate::workspace::recover(state, &scratch) {
            crate::console::note(format_args!(
                "an earlier run's unfinished work is still in {}: {error:#}",
                scratch.display()
            ));
        }
    }
}
