//! Gathers all that `control` needs to start, before anything in a sandbox runs.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Result, bail};
use outgate_control::{BadInput, Database, Kind, Launch, State, check_sandbox_rules};
use outgate_link::SandboxRules;
use outgate_pkg_broker::{Listing, Pins};
use outgate_policy::{Profile, TlsListeners};
use outgate_trace::{Detail, SandboxId, field};

use super::reader::{ConfigReader, ListenerBinder};
use super::reloader::ConfigReloader;
use crate::config::{Contents, ListenerPlan, Scope};
use crate::lockfile_review;
use crate::options::SandboxOptions;
use crate::recording::RecordingPlan;
use crate::settings::{PolicyFile, Settings, read_lockfiles};

/// Builds the [`Launch`](outgate_control::Launch) of one instance.
pub struct LaunchBuilder<'a> {
    settings: &'a Settings,
    pub file: &'a PolicyFile,
    pub kind: Kind,
    pub id: SandboxId,
    options: &'a SandboxOptions,
    pub rules: SandboxRules,
    /// With the sandbox's own rules.
    pub profile: Arc<Profile>,
    pub contents: Contents,
    recording: RecordingPlan,
}

impl<'a> LaunchBuilder<'a> {
    pub fn new(
        settings: &'a Settings,
        file: &'a PolicyFile,
        state: &State,
        kind: Kind,
        id: SandboxId,
        options: &'a SandboxOptions,
    ) -> Result<Self> {
        let asked = options.pins.choice.profile.as_str();
        let lockfiles = &options.pins.lockfiles;
        let record = (kind == Kind::Up).then(|| Database::look_up(state, &id)).transpose()?.flatten();
        let name = record.as_ref().map_or(asked, |record| record.profile_to_resume(asked));
        check_tls_listeners(file, kind)?;
        let rules = options.task.with_profile(name);
        if name == asked {
            check_sandbox_rules(&rules, &file.policy)?;
        }
        let profile = rules.under(&file.policy).map_err(BadInput)?;
        let one = Some(name).filter(|_| kind != Kind::Appliance);
        let recording = RecordingPlan::new(settings, state, &id, &options.recording)?;
        let scope = Scope { one, is_replay: options.recording.replay.is_some() };
        let contents = Contents::read(settings, file, state, scope, lockfiles, &Listing::default(), None)?;
        Ok(Self { settings, file, kind, id, options, rules, profile, contents, recording })
    }

    pub fn pins(&self) -> Arc<Pins> {
        self.contents
            .package_configs
            .by_profile
            .get(&self.profile.name)
            .map(|package_config| package_config.pins.clone())
            .unwrap_or_default()
    }

    /// Gives the detail of the closing event, when that time comes.
    pub(crate) fn closing_digests(&self) -> impl FnOnce() -> Detail + Send + use<> {
        let policy = self.file.path.clone();
        let lockfiles = Vec::from_iter(self.contents.lockfiles.keys().cloned());
        move || {
            let lockfiles: BTreeMap<_, _> =
                lockfiles.iter().map(|path| (path.clone(), lockfile_review::digest(path))).collect();
            Detail::default()
                .with(field::LOCKFILES, lockfiles)
                .with(field::POLICY_SHA256, lockfile_review::digest(&policy))
        }
    }

    /// `api` is where operators reach it, which no sandbox may.
    pub(crate) fn launch(
        &self,
        state: &State,
        instance: &str,
        listeners: ListenerPlan,
        api: &[SocketAddr],
    ) -> Result<Launch> {
        let file = self.file;
        let is_offline = self.options.offline;
        let advertise = listeners.advertised(&file.policy, self.kind);
        Ok(Launch {
            kind: self.kind,
            state: state.clone(),
            instance: instance.to_owned(),
            config: self.contents.config(file, listeners, advertise, api)?,
            signing_key: file.policy.signing_key.as_ref().map(|path| file.folder().join(path)),
            is_offline,
            sandbox: self.id.clone(),
            rules: self.rules.clone(),
            first_profile: self.options.pins.choice.profile.clone(),
            labels: self.options.labels.iter().cloned().collect(),
            subject: self.id.to_string(),
            detail: Detail::default()
                .with(field::OFFLINE, is_offline || self.profile.packages.offline)
                .merged(self.recording.detail()),
            has_process_lookups: false,
        })
    }

    /// The sandbox's own lockfiles stay as they are now, through every switch and reload.
    pub(crate) fn reloader(
        &self,
        launch: Launch,
        sockets: Vec<OwnedFd>,
        binder: ListenerBinder,
    ) -> Result<Arc<ConfigReloader>> {
        let own = read_lockfiles(&self.options.pins.lockfiles, Some(self.file.folder()))?;
        if let Some((path, _)) =
            own.files.iter().find(|(path, bytes)| self.contents.lockfiles.get(*path) != Some(bytes))
        {
            bail!(BadInput(format!("{} changed while it was being read; try again", path.display())));
        }
        let reader = ConfigReader {
            settings: self.settings.clone(),
            state: launch.state.clone(),
            id: self.id.clone(),
            first: self.file.clone(),
            own,
            binder,
            kind: self.kind,
        };
        ConfigReloader::open(launch, self.file.policy.clone(), sockets, reader)
    }
}

/// Fails if a port with TLS would serve the one sandbox of `up --sandbox` to anyone who reaches it.
pub(super) fn check_tls_listeners(file: &PolicyFile, kind: Kind) -> Result<()> {
    if let Some(TlsListeners { addresses, .. }) =
        file.policy.tls_listeners.as_ref().filter(|_| kind == Kind::Up)
        && (file.policy.token_file.is_none() || addresses.packages.or(addresses.upload).is_some())
    {
        bail!(BadInput(
            "with --sandbox, whoever reaches a port of listen.tls would be that sandbox; start `up` without it and use \
             `sandbox open`, or keep only listen.tls.fetch and set listen.token_file"
                .to_owned()
        ));
    }
    Ok(())
}
