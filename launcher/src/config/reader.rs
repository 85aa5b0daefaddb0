//! Reads the policy, or another of its profiles, for an instance that is running.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use outgate_control::{BadInput, ConfigSnapshot, Database, State};
use outgate_fence::{Namespace, Socket};
use outgate_link::SandboxRules;
use outgate_pkg_broker::Listing;
use outgate_policy::{DestinationKind, Listen, Policy, SecretSource};
use outgate_trace::{SandboxId, field, sha256_hex};

use crate::config::{Contents, ListenerPlan, Scope};
use crate::network::Network;
use crate::settings::{PolicyFile, Settings};

/// Reads the configuration again for a running instance.
pub struct ConfigReader {
    pub settings: Settings,
    pub state: State,
    pub id: SandboxId,
    /// As it was at the start.
    pub first: PolicyFile,
    pub own: Listing,
    pub binder: ListenerBinder,
    pub kind: outgate_control::Kind,
}

/// How another port can be opened.
pub enum ListenerBinder {
    Fenced(Arc<Namespace>, Network),
    Attached(Arc<Namespace>, Network),
    OnTheHost,
    /// Each broker bound its own, and can bind no more.
    Fixed,
}

/// A configuration that has just been read.
pub(super) struct LoadedConfig {
    pub config: ConfigSnapshot,
    /// For the sockets that it adds.
    pub descriptors: Listen<Vec<OwnedFd>>,
    /// What the operator should know, though it is no reason to refuse.
    pub notes: Vec<String>,
}

impl ConfigReader {
    /// `rules` are the one sandbox's, and `None` on an appliance. Without `anew`, the policy's text stays that of `before`.
    pub(super) fn read(
        &self,
        before: &ConfigSnapshot,
        rules: Option<&SandboxRules>,
        anew: bool,
    ) -> Result<LoadedConfig> {
        let profile = rules.map(|rules| rules.profile.as_str());
        let in_force = Arc::new(Policy::parse(&before.policy).map_err(|error| BadInput(error.message))?);
        let file = match anew {
            true => self.settings.read_policy()?,
            false => PolicyFile {
                policy: in_force.clone(),
                text: before.policy.clone(),
                bytes: Vec::new(),
                is_kept: true,
                path: before.policy_file.clone(),
            },
        };
        self.check_fits(&file)?;
        if let Some(name) = profile.filter(|name| anew && !file.policy.profiles.contains_key(*name)) {
            bail!(BadInput(format!(
                "{} has the profile {name:?}, which the new policy lacks; switch it first",
                self.id
            )));
        }
        let contents = Contents::read(
            &self.settings,
            &file,
            &self.state,
            Scope { one: profile, is_replay: before.is_replay },
            &[],
            &self.own,
            Some((&in_force, &before.secrets)),
        )?;
        let is_fenced = matches!(self.binder, ListenerBinder::Fenced(..));
        if anew && is_fenced {
            crate::lockfile_review::check_reach(&self.settings, &self.state, &file)?;
        }
        let wanted = match (&self.binder, rules) {
            (ListenerBinder::Fenced(_, network) | ListenerBinder::Attached(_, network), Some(rules)) => {
                let mut listeners = network.listeners([&*rules.under(&file.policy).map_err(BadInput)?]);
                network.withdraw_ports(&mut listeners.fetch.host_ports, &file.policy.run);
                listeners
            }
            _ => ListenerPlan::of_listen(&file, &contents.profiles)?,
        };

        // A sandbox can take a port first, and must not be able to keep a tighter policy out that way.
        let mut sockets = before.sockets.clone();
        let mut descriptors = Listen::<Vec<_>>::default();
        let mut notes = Vec::new();
        for ((known, added), wanted) in
            sockets.each_mut().into_iter().zip(descriptors.each_mut()).zip(wanted.sockets.each())
        {
            let is_new = |socket: &Socket| {
                socket.address().is_some_and(|address| address.port() != 0) && !known.contains(socket)
            };
            let new: Vec<_> = wanted.iter().copied().filter(is_new).collect();
            for (socket, bound) in new.iter().zip(self.binder.bind(&new)?) {
                match bound {
                    Ok(descriptor) => {
                        known.push(*socket);
                        added.push(descriptor);
                    }
                    Err(error) => notes.push(format!("{error}; that port is reached only by proxy")),
                }
            }
        }
        if anew && is_fenced && file.policy.run != self.first.policy.run {
            notes.push(
                "of the changes to [run], only the removal of a port takes effect before the next run"
                    .to_owned(),
            );
        }
        let listeners = ListenerPlan { sockets, fetch: wanted.fetch };
        let others: Vec<_> = before
            .host_network
            .own
            .listeners
            .iter()
            .copied()
            .filter(|own| !before.sockets.all().any(|socket| socket.address() == Some(*own)))
            .collect();
        let mut config = contents.config(&file, listeners, before.advertise.clone(), &others)?;
        if let Some(digest) = before.detail.get(field::POLICY_SHA256).filter(|_| !anew) {
            config.detail.set(field::POLICY_SHA256, digest);
        }
        let database = Database::open(&self.state)?;
        for (path, bytes) in &contents.lockfiles {
            // Writing would wait for a locked database.
            if database.is_watched(self.id.as_str(), path)? {
                continue;
            }
            // On a full disk, a tighter policy still goes in.
            let watched = database.watch(&self.id, path, &sha256_hex(bytes), Some(bytes));
            notes.extend(
                watched
                    .err()
                    .map(|error| format!("a change to {} would go unnoticed: {error}", path.display())),
            );
        }
        Ok(LoadedConfig { config, descriptors, notes })
    }

    fn check_fits(&self, file: &PolicyFile) -> Result<()> {
        super::launch_builder::check_tls_listeners(file, self.kind)?;
        let old = &self.first.policy;
        let new = &file.policy;
        let api = |policy: &Policy| (policy.api.socket.clone(), Vec::from_iter(policy.api.addresses()));
        let tls = |policy: &Policy| policy.tls_listeners.as_ref().map(|tls| tls.addresses.clone());
        let is_fenced = matches!(self.binder, ListenerBinder::Fenced(..));
        let is_inside = is_fenced || matches!(self.binder, ListenerBinder::Attached(..));
        let fixed = [
            ("trace.signing_key", old.signing_key == new.signing_key),
            (
                "the addresses in [listen]",
                is_inside
                    || (old.listen == new.listen && old.advertise == new.advertise && tls(old) == tls(new)),
            ),
            ("the addresses in [api]", is_inside || api(old) == api(new)),
        ];
        if let Some((what, _)) = fixed.iter().find(|(_, is_same)| !is_same) {
            bail!(BadInput(format!("{what} can't change while Outgate runs; put that back, or restart it")));
        }
        match guarded(new).difference(&guarded(old)).next().filter(|_| is_fenced) {
            Some(path) => bail!(BadInput(format!(
                "the fence was built without protecting {}; leave it out, or start a new run",
                path.display()
            ))),
            None => Ok(()),
        }
    }
}

/// The files that `run` hides from its command, or keeps it from changing.
fn guarded(policy: &Policy) -> BTreeSet<&Path> {
    let files = policy.credentials.iter().filter_map(|credential| match &credential.source {
        SecretSource::File(path) => Some(path),
        _ => None,
    });
    let folders = policy.artifacts.release_destinations.iter().filter_map(|release_destination| {
        match &release_destination.place {
            DestinationKind::Folder(path) => Some(path),
            DestinationKind::Bucket(_) => None,
        }
    });
    let packages = policy.profiles.values().map(|profile| &profile.packages);
    let rules = packages.flat_map(|packages| packages.advisories.iter().chain(&packages.trusted_root));
    let of_commands =
        policy.credentials.iter().flat_map(|credential| credential.command_paths()).map(Path::new);
    files
        .chain(folders)
        .chain(rules)
        .chain(&policy.upstream.ca_files)
        .chain(&policy.gitleaks.paths)
        .map(PathBuf::as_path)
        .chain(of_commands)
        .collect()
}

impl ListenerBinder {
    fn bind(&self, sockets: &[Socket]) -> io::Result<Vec<io::Result<OwnedFd>>> {
        let fixed = |socket: &Socket| {
            Err(io::Error::other(format!(
                "listening on {} takes a restart",
                socket.address().map(|address| address.to_string()).unwrap_or_default()
            )))
        };
        match self {
            Self::Fenced(namespace, _) | Self::Attached(namespace, _) => namespace.bind(sockets),
            Self::OnTheHost => Ok(sockets.iter().map(|socket| socket.bind()).collect()),
            Self::Fixed => Ok(sockets.iter().map(fixed).collect()),
        }
    }
}
