//! Reloads the policy or switches the profile of a running instance.
//!
//! Files are read here, where the operator's variables are, and `control` is only handed the result.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use outgate_control::{
    Actor, BadInput, ConfigSnapshot, Incomplete, Launch, LauncherRequest, ProfileSwitch, Reloaded, State,
    apply_config, is_bad_input, record_failed_reload, serve_launcher_requests,
};
use outgate_policy::{Listen, Policy};
use outgate_trace::{LogError, field};
use parking_lot::Mutex;

use super::reader::{ConfigReader, LoadedConfig};
use crate::run::CommandCloser;
use outgate_control::Kind;

/// Holds an instance's configuration, and replaces it on an operator's command.
pub struct ConfigReloader {
    pub state: State,
    pub instance: String,
    reader: ConfigReader,
    /// One change at a time.
    turn: Mutex<()>,
    pub held: Mutex<RestartState>,
    pub(crate) command: Arc<CommandCloser>,
}

/// What a restarted `control` is given.
pub struct RestartState {
    pub launch: Launch,
    pub policy: Arc<Policy>,
    /// Empty where each broker binds its own.
    pub sockets: Listen<Vec<OwnedFd>>,
}

fn parse(config: &ConfigSnapshot) -> Result<Arc<Policy>> {
    Ok(Arc::new(Policy::parse(&config.policy).map_err(|error| BadInput(error.message))?))
}

impl ConfigReloader {
    /// `sockets` are in the order of [`Listen::each`].
    pub fn open(
        launch: Launch,
        policy: Arc<Policy>,
        sockets: Vec<OwnedFd>,
        reader: ConfigReader,
    ) -> Result<Arc<Self>> {
        let state = launch.state.clone();
        let instance = launch.instance.clone();

        let held = Mutex::new(RestartState { sockets: launch.config.share_out(sockets), launch, policy });
        let reloader =
            Arc::new(Self { state, instance, reader, turn: Mutex::default(), held, command: Arc::default() });
        serve_launcher_requests(
            &reloader.state,
            &reloader.instance,
            Arc::downgrade(&reloader),
            Self::answer,
        )?;
        Ok(reloader)
    }

    /// What a `control` that starts now is given.
    pub(crate) fn launch(&self) -> Launch {
        self.held.lock().launch.clone()
    }

    /// The one in force, and the folder that its paths are relative to.
    pub fn policy(&self) -> (Arc<Policy>, PathBuf) {
        let held = self.held.lock();
        (held.policy.clone(), held.launch.config.folder().to_owned())
    }

    fn answer(&self, request: LauncherRequest) -> Result<serde_json::Value> {
        let (own, kind) = {
            let launch = &self.held.lock().launch;
            (launch.config.policy_file.clone(), launch.kind)
        };
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
        Ok(match request {
            LauncherRequest::Reload(path, by) if real(&path) == real(&own) => {
                serde_json::to_value(self.reload(&by)?)?
            }
            LauncherRequest::Reload(..) => {
                let instance = self.instance.clone();
                serde_json::to_value(Reloaded {
                    instance,
                    policy_file: own,
                    policy: None,
                    notes: Vec::new(),
                })?
            }
            LauncherRequest::Switch(..) if kind == Kind::Appliance => {
                bail!(BadInput("this is an appliance's own trace, and no sandbox".to_owned()))
            }
            LauncherRequest::Switch(switch, by) => self.change(Some(switch), &by)?.into(),
            LauncherRequest::EndCommand(by) => {
                let has_command = self.held.lock().launch.detail.get(field::COMMAND).is_some();
                if has_command {
                    self.command.end(by);
                }
                has_command.into()
            }
        })
    }

    /// If the new policy is bad, the old one stays.
    pub fn reload(&self, by: &Actor) -> Result<Reloaded> {
        let notes = self.change(None, by).inspect_err(|error| {
            if is_bad_input(error) {
                record_failed_reload(&self.state, &self.instance, error, by)
                    .or_log("the failed reload is not in the trace");
            }
        })?;
        let RestartState { launch, policy, .. } = &*self.held.lock();
        let instance = self.instance.clone();
        let policy_file = launch.config.policy_file.clone();
        Ok(Reloaded { instance, policy_file, policy: Some(policy.digest.clone()), notes })
    }

    fn change(&self, switch_to: Option<ProfileSwitch>, by: &Actor) -> Result<Vec<String>> {
        let _alone = self.turn.lock();
        let before = self.held.lock().launch.clone();
        let rules = switch_to.as_ref().map_or(&before.rules, |switch| &switch.rules).clone();
        let of_one_sandbox = Some(&rules).filter(|_| before.kind != Kind::Appliance);
        let LoadedConfig { mut config, descriptors: mut added, notes } =
            self.reader.read(&before.config, of_one_sandbox, switch_to.is_none())?;
        // What was uploaded under an earlier profile may still be waiting for its release.
        config.secrets.fill_from(&before.config.secrets);
        let policy = parse(&config)?;

        let mut sockets = Listen::<Vec<OwnedFd>>::default();
        for ((all, held), added) in
            sockets.each_mut().into_iter().zip(self.held.lock().sockets.each()).zip(added.each_mut())
        {
            *all = held.iter().map(OwnedFd::try_clone).collect::<std::io::Result<_>>()?;
            all.append(added);
        }
        let descriptors: Vec<_> = sockets.each().into_iter().flatten().map(AsFd::as_fd).collect();
        let done = apply_config(&before, &config, switch_to.clone(), &descriptors, by);
        // The next `control` gets it only if this one took it.
        if done.as_ref().err().is_none_or(|error| error.is::<Incomplete>()) {
            *self.held.lock() = RestartState { launch: Launch { config, rules, ..before }, policy, sockets };
        }
        done.map(|()| notes)
    }
}
