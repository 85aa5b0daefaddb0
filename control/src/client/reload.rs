//! Asks a running instance's launcher to reload its policy or switch a profile. A command asks the launcher, which reads the files and then hands them to `control`.

use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Weak;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::rpc::{self, ControlCommand, ControlRequest, LONG_TIMEOUT, RpcCall};
use crate::error::Failure;
use crate::{Actor, ConfigSnapshot, Instance, Launch, ProfileSwitch, State};

const SOCKET: &str = "launcher";

/// What a command can ask of a launcher.
#[derive(Serialize, Deserialize)]
pub enum LauncherRequest {
    /// Only if it was started with this file.
    Reload(PathBuf, Actor),
    Switch(ProfileSwitch, Actor),
    /// Kills the command of a `run`. The answer is whether there is one.
    EndCommand(Actor),
}

/// What became of one instance.
#[derive(Debug, Serialize, Deserialize)]
pub struct Reloaded {
    pub instance: String,
    pub policy_file: PathBuf,
    /// The digest in force. `None` if the instance has another file, and was left alone.
    pub policy: Option<String>,
    pub notes: Vec<String>,
}

impl LauncherRequest {
    pub(crate) fn rpc_call(&self) -> RpcCall<'_, Self> {
        let to_reach = Duration::from_secs(15);
        RpcCall {
            socket: SOCKET,
            message: self,
            descriptors: &[],
            to_reach,
            timeout: LONG_TIMEOUT,
            is_final: false,
        }
    }
}

/// Every instance of the state folder answers for itself.
pub fn reload(state: &State, policy_file: &Path, by: &Actor) -> Vec<Result<Reloaded>> {
    LauncherRequest::Reload(policy_file.to_owned(), by.clone())
        .rpc_call()
        .to_each(state, &Instance::names(state))
}

/// Answers the requests for an instance's launcher on a thread of their own, for as long as that lives.
pub fn serve_launcher_requests<T: Send + Sync + 'static>(
    state: &State,
    instance: &str,
    launcher: Weak<T>,
    answer: fn(&T, LauncherRequest) -> Result<serde_json::Value>,
) -> Result<()> {
    let listener = Instance::bind(state, instance, SOCKET)?;
    rpc::listen(listener, move |request, _, caller| {
        let Some(launcher) = launcher.upgrade() else { return false };
        caller.answer(caller.accept().and_then(|()| answer(&launcher, request)).map_err(Failure::from));
        true
    })?;
    Ok(())
}

/// Has `control` put a configuration in force, perhaps with another profile for its one sandbox. `sockets` are all of
/// the brokers'.
pub fn apply_config(
    launch: &Launch,
    config: &ConfigSnapshot,
    switch_to: Option<ProfileSwitch>,
    sockets: &[BorrowedFd<'_>],
    by: &Actor,
) -> Result<()> {
    let request = ControlRequest::new(ControlCommand::Reload(Box::new(config.clone()), switch_to), by);
    RpcCall { descriptors: sockets, ..request.rpc_call() }.to_one(&launch.state, &launch.instance)
}

/// Has `control` record why a policy could not be reloaded.
pub fn record_failed_reload(state: &State, instance: &str, error: &anyhow::Error, by: &Actor) -> Result<()> {
    ControlRequest::new(ControlCommand::KeepPolicy(format!("{error:#}")), by).give(state, instance)
}
