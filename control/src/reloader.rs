//! The launcher's side of a policy reload or a profile switch.
//!
//! Files are read here, where the operator's variables are, and `control` is only handed the result.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use outgate_policy::{Listen, Policy};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::error::{Failure, Incomplete, is_bad_input};
use crate::rpc::{self, ControlCommand, ControlRequest, LONG_TIMEOUT, RpcCall};
use crate::{Actor, BadInput, ConfigSnapshot, Instance, Kind, Launch, State};

const SOCKET: &str = "launcher";

/// Reads a policy and what it names.
pub trait Reader: Send + Sync + 'static {
    /// `profile` is the one sandbox's, and `None` on an appliance. Without `anew`, the policy's text
    /// stays that of `before`.
    fn read(&self, before: &ConfigSnapshot, profile: Option<&str>, anew: bool) -> Result<Reading>;
}

pub struct Reading {
    pub config: ConfigSnapshot,
    /// For the sockets that it adds.
    pub descriptors: Listen<Vec<OwnedFd>>,
    /// What the operator should know, though it is no reason to refuse.
    pub notes: Vec<String>,
}

pub struct ConfigReloader {
    pub(crate) state: State,
    pub(crate) instance: String,
    reader: Box<dyn Reader>,
    /// One change at a time.
    turn: Mutex<()>,
    pub(crate) held: Mutex<Held>,
}

/// What a restarted `control` is given.
pub(crate) struct Held {
    pub(crate) launch: Launch,
    pub(crate) policy: Arc<Policy>,
    /// Empty where each broker binds its own.
    pub(crate) sockets: Listen<Vec<OwnedFd>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Only if it was started with this file.
    Reload(PathBuf, Actor),
    Switch(String, Actor),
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

impl Request {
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
    Request::Reload(policy_file.to_owned(), by.clone()).rpc_call().to_each(state, &Instance::names(state))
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
        reader: impl Reader,
    ) -> Result<Arc<Self>> {
        let (state, instance) = (launch.state.clone(), launch.instance.clone());
        let listener = Instance::bind(&state, &instance, SOCKET)?;
        let held = Mutex::new(Held { sockets: launch.config.share_out(sockets), launch, policy });
        let reloader =
            Arc::new(Self { state, instance, reader: Box::new(reader), turn: Mutex::default(), held });
        let serving = Arc::downgrade(&reloader);
        rpc::listen(listener, move |request, _, operator| {
            let Some(reloader) = serving.upgrade() else { return false };
            operator.answer(operator.accept().and_then(|()| reloader.answer(request)).map_err(Failure::from));
            true
        })?;
        Ok(reloader)
    }

    /// The one in force, and the folder that its paths are relative to.
    pub(crate) fn policy(&self) -> (Arc<Policy>, PathBuf) {
        let held = self.held.lock();
        (held.policy.clone(), held.launch.config.folder().to_owned())
    }

    fn answer(&self, request: Request) -> Result<serde_json::Value> {
        let (own, kind) = {
            let launch = &self.held.lock().launch;
            (launch.config.policy_file.clone(), launch.kind)
        };
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
        Ok(match request {
            Request::Reload(path, by) if real(&path) == real(&own) => {
                serde_json::to_value(self.reload(&by)?)?
            }
            Request::Reload(..) => {
                let instance = self.instance.clone();
                serde_json::to_value(Reloaded {
                    instance,
                    policy_file: own,
                    policy: None,
                    notes: Vec::new(),
                })?
            }
            Request::Switch(..) if kind == Kind::Appliance => {
                bail!(BadInput("this is an appliance's own trace, and no sandbox".to_owned()))
            }
            Request::Switch(profile, by) => self.change(Some(profile), &by)?.into(),
        })
    }

    /// If the new policy is bad, the old one stays.
    pub fn reload(&self, by: &Actor) -> Result<Reloaded> {
        let notes = self.change(None, by).inspect_err(|error| {
            if is_bad_input(error) {
                _ = ControlRequest::new(ControlCommand::KeepPolicy(format!("{error:#}")), by)
                    .give::<()>(&self.state, &self.instance);
            }
        })?;
        let Held { launch, policy, .. } = &*self.held.lock();
        let (instance, policy_file) = (self.instance.clone(), launch.config.policy_file.clone());
        Ok(Reloaded { instance, policy_file, policy: Some(policy.digest.clone()), notes })
    }

    fn change(&self, switch_to: Option<String>, by: &Actor) -> Result<Vec<String>> {
        let (_alone, before) = (self.turn.lock(), self.held.lock().launch.clone());
        let profile = switch_to.as_ref().unwrap_or(&before.profile);
        let profile = Some(profile.as_str()).filter(|_| before.kind != Kind::Appliance);
        let Reading { mut config, descriptors: mut added, notes } =
            self.reader.read(&before.config, profile, switch_to.is_none())?;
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
        let order =
            ControlRequest::new(ControlCommand::Reload(Box::new(config.clone()), switch_to.clone()), by);
        let descriptors: Vec<_> = sockets.each().into_iter().flatten().map(AsFd::as_fd).collect();
        let done = RpcCall { descriptors: &descriptors, ..order.rpc_call() }
            .to_one::<()>(&self.state, &self.instance);
        // The next `control` gets it only if this one took it.
        if done.as_ref().err().is_none_or(|error| error.is::<Incomplete>()) {
            let profile = switch_to.unwrap_or(before.profile);
            *self.held.lock() = Held { launch: Launch { config, profile, ..before }, policy, sockets };
        }
        done.map(|()| notes)
    }
}
