//! The process that looks after a run's writable folders, and the launcher's link to it.
//!
//! It keeps the sandbox's git folders and the host's alike while the command runs. At the end it finds
//! what changed, makes new repositories safe and tells the gate. It is a process of its own so that it
//! does all that even if the launcher is killed.

mod changes;
mod ending;
mod git;
mod process;
mod tree;

use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::process::Child;

use anyhow::{Result, anyhow};
use outgate_control::State;
use outgate_fence::{Channel, Mount};
use outgate_trace::{LogError, SandboxId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) use self::changes::FileChanges;
pub use self::ending::listed;
pub use self::git::{Config, Git, Repository};
pub(crate) use self::process::recover;
pub use self::process::serve;
pub(crate) use self::tree::{is_generated, state_folders_in};
use crate::home::OwnFolder;

/// The argument with which the launcher starts that process.
pub const COMMAND: &str = "run-workspace";

/// What the process is to look after. Every path is real.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Spec {
    pub state: State,
    pub sandbox: SandboxId,
    pub project: PathBuf,
    /// The project and the `--write` paths.
    pub writable: Vec<PathBuf>,
    pub readable: Vec<PathBuf>,
    pub hidden: Vec<PathBuf>,
    pub policy: PathBuf,
    /// The run's own folder, the one that its project keeps, and the one for work that the host isn't given.
    pub scratch: PathBuf,
    pub kept: PathBuf,
    pub not_applied: PathBuf,
    pub git: Option<Git>,
}

/// What the sandbox's file system must have for git's sake, and what the first walk found.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Prepared {
    pub mounts: Vec<Mount>,
    pub frozen: Vec<PathBuf>,
    pub other_state_folders: Vec<PathBuf>,
    /// The files that a later command could take for a policy or a lockfile.
    pub gated_files: Vec<PathBuf>,
    pub notes: Vec<String>,
}

/// Sent just before the command starts, with a descriptor that becomes readable at the sandbox's end.
#[derive(Clone, Serialize, Deserialize)]
struct Begin {
    started: i64,
    /// The home folder first.
    own_folders: Vec<OwnFolder>,
    #[serde(default)]
    is_policy_frozen: bool,
}

/// What became of the writable folders.
#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    pub files: FileChanges,
    /// What of the sandbox's doing the host's git was not given.
    pub git_notes: Vec<String>,
    /// The entries of the sandbox's home, and of its toolchain folders, in which it wrote.
    pub written_in_home: Vec<String>,
    /// The policies and lockfiles that now wait to be accepted.
    pub awaiting_acceptance: Vec<PathBuf>,
    /// Why some of the sandbox's work is not on the host, or some folder could not be made safe.
    pub failures: Vec<String>,
}

/// The launcher's link to the process. Dropping it waits for that to finish and clean up.
pub(crate) struct Workspace {
    channel: Channel,
    child: Child,
}

impl Workspace {
    /// Returns at once. The process holds `lock` for as long as it needs the scratch folder.
    pub(crate) fn start(spec: &Spec, lock: &impl AsFd) -> Result<Self> {
        let (channel, child) = Channel::spawn(&[COMMAND])?;
        channel.send(spec, &[lock.as_fd()])?;
        Ok(Self { channel, child })
    }

    pub(crate) fn prepared(&self) -> Result<Prepared> {
        self.receive()
    }

    pub(crate) fn begin(
        &self,
        started: i64,
        own_folders: Vec<OwnFolder>,
        is_policy_frozen: bool,
        end_notice: BorrowedFd<'_>,
    ) -> Result<()> {
        self.channel.send(&Begin { started, own_folders, is_policy_frozen }, &[end_notice])?;
        self.receive()
    }

    /// Call it once the sandbox has ended.
    pub(crate) fn outcome(&self) -> Result<Outcome> {
        self.receive()
    }

    fn receive<T: DeserializeOwned>(&self) -> Result<T> {
        let died = |_| {
            anyhow!(
                "the process that looks after the project's files died; the next run here finishes its work"
            )
        };
        let (answer, _): (Result<T, String>, _) = self.channel.receive().map_err(died)?;
        answer.map_err(anyhow::Error::msg)
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        // A process that has gone already needs neither.
        _ = self.channel.stream().shutdown(std::net::Shutdown::Both);
        self.child.wait().or_log("the workspace process was not waited for");
    }
}
