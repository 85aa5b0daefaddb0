//! Gives each broker its part of the policy in force, and applies reloads and profile switches.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use outgate_link::{Rules, SandboxRules, ToBroker};
use outgate_net::{HostNetworkConfig, Identity, Secrets};
use outgate_policy::{Host, PACKAGES_NAME, Policy, Profile, UPLOAD_NAME};
use outgate_trace::{Entry, EventKind, Role, SandboxId, field, shorten};
use outgate_workers::UploadPolicy;
use parking_lot::RwLock;

use super::Control;
use super::broker_process::{BrokerProcess, for_role};
use super::operator::{by_operator, value};
use crate::client::rpc::RpcClient;
use crate::credentials::{Rotation, credentials_of_all};
use crate::error::Incomplete;
use crate::{Actor, BadInput, ConfigSnapshot, Database, ProfileSwitch, check_sandbox_rules, task_rules};

/// What `control`'s other threads work under.
#[derive(Clone)]
pub(crate) struct ActiveRules {
    pub(crate) terms: UploadPolicy,
    pub(crate) host_network: HostNetworkConfig,
    pub(crate) secrets: Secrets,
}

#[derive(Clone)]
pub(crate) struct Current(Arc<RwLock<Arc<ActiveRules>>>);

impl ActiveRules {
    pub(super) fn of(config: &ConfigSnapshot, earlier: Option<&Rotation>) -> Result<(Self, Rotation)> {
        let terms = UploadPolicy::parse(config.policy.clone(), config.folder().to_owned())?;
        let credentials =
            credentials_of_all(Role::Control, &terms.policy, &config.profiles, config.is_replay);
        let rotation = Rotation::new(config, &terms.policy, &credentials, earlier)?;
        Ok((
            Self { terms, host_network: config.host_network.clone(), secrets: rotation.secrets().clone() },
            rotation,
        ))
    }
}

impl Current {
    pub(super) fn new(in_force: ActiveRules) -> Self {
        Self(Arc::new(RwLock::new(Arc::new(in_force))))
    }

    pub(crate) fn get(&self) -> Arc<ActiveRules> {
        self.0.read().clone()
    }

    pub(crate) fn policy(&self) -> Arc<Policy> {
        self.0.read().terms.policy.clone()
    }

    fn set(&self, in_force: ActiveRules) {
        *self.0.write() = Arc::new(in_force);
    }
}

fn profiles<'a>(config: &'a ConfigSnapshot, policy: &'a Policy) -> impl Iterator<Item = &'a Arc<Profile>> {
    config.profiles.iter().filter_map(|name| policy.profiles.get(name))
}

fn has_tls_port(config: &ConfigSnapshot, role: Role) -> bool {
    for_role(&config.sockets, role).iter().any(|socket| matches!(socket, outgate_fence::Socket::Tls(_)))
}

fn switch_entry(switch: &ProfileSwitch, from: &str) -> Entry {
    Entry::new(EventKind::SandboxSwitch, &switch.rules.profile)
        .with(field::FROM, from)
        .with_detail(task_rules::detail_of(&switch.rules.task))
        .with_detail(switch.detail.clone())
}

impl Control {
    pub(super) fn is_offline(&self, role: Role, config: &ConfigSnapshot, policy: &Policy) -> bool {
        let mut profiles = profiles(config, policy);
        match role {
            Role::FetchBroker => {
                config.is_replay
                    && config.fetch_listeners.host_ports.ever_forwarded.is_empty()
                    && !profiles.any(|profile| profile.has_live_rule())
            }
            Role::PkgBroker => {
                self.launch.is_offline || config.is_replay || profiles.all(|profile| profile.packages.offline)
            }
            // Inside the fence there is no route to a real address.
            Role::DnsResolver => self.launch.kind.is_inside() || !profiles.any(|profile| profile.resolves),
            Role::UploadBroker | Role::Control => true,
        }
    }

    pub(super) fn rules_for(&self, role: Role) -> Result<Rules> {
        let config = &self.launch.config;
        let is_offline = self.is_offline(role, config, &self.current.policy());
        Ok(Rules {
            policy: config.policy.clone(),
            sockets: for_role(&config.sockets, role).clone(),
            advertise: config.advertise.clone(),
            fetch_listeners: config.fetch_listeners.clone(),
            host_network: if is_offline { HostNetworkConfig::default() } else { config.host_network.clone() },
            secrets: self.secrets_of(role),
            identity: self.identity(role)?,
            tls_identity: config.tls_identity.clone().filter(|_| has_tls_port(config, role)),
            package_configs: (role == Role::PkgBroker).then(|| config.package_configs.clone()),
        })
    }

    fn secrets_of(&self, role: Role) -> Secrets {
        let policy = self.current.policy();
        self.rotation.secrets().only(
            credentials_of_all(role, &policy, &self.launch.config.profiles, self.launch.config.is_replay)
                .into_iter(),
        )
    }

    /// Only the fetch broker may sign. The other two get a leaf for their own names.
    fn identity(&self, role: Role) -> std::io::Result<Option<Identity>> {
        let config = &self.launch.config;
        let policy = self.current.policy();
        let profiles = profiles(config, &policy);
        let (own, mut others): (_, Vec<_>) = match role {
            Role::FetchBroker => return self.authority.intermediate("Outgate fetch broker").map(Some),
            Role::PkgBroker => {
                let registries = profiles.flat_map(|profile| &profile.packages.registries);
                (PACKAGES_NAME, registries.flat_map(|database| database.hosts()).cloned().collect())
            }
            Role::UploadBroker => {
                let kinds = profiles.flat_map(|profile| &profile.upload).flat_map(|uploads| &uploads.kinds);
                (
                    UPLOAD_NAME,
                    kinds.filter_map(|kind| Host::parse(&format!("{}.{UPLOAD_NAME}", kind.name))).collect(),
                )
            }
            Role::DnsResolver | Role::Control => return Ok(None),
        };
        others.extend(
            policy.tls_listeners.iter().filter(|_| has_tls_port(config, role)).map(|tls| tls.name.clone()),
        );
        others.sort();
        others.dedup();
        let addresses = for_role(&config.advertise, role).iter().map(|ip| Host::from(*ip));
        self.authority
            .leaf(&Vec::from_iter(Host::parse(own).into_iter().chain(addresses).chain(others)))
            .map(Some)
    }

    pub(super) fn renew_certificates(&self) -> Result<()> {
        for broker_process in &self.broker_processes {
            if let Some(identity) = self.identity(broker_process.role)? {
                broker_process.send(ToBroker::Renew(identity));
            }
        }
        Ok(())
    }

    pub(super) fn rotate(&mut self) {
        let changes = self.rotation.check();
        if !changes.is_empty() {
            for broker_process in self.broker_processes.iter() {
                broker_process.send(ToBroker::Rotate(self.secrets_of(broker_process.role)));
            }
            self.current.set(ActiveRules {
                secrets: self.rotation.secrets().clone(),
                ..ActiveRules::clone(&self.current.get())
            });
        }
        for change in changes {
            self.note_own(change);
        }
    }

    /// For one of many, whose every profile the brokers have.
    pub(super) fn switch_profile(
        &mut self,
        id: &SandboxId,
        switch: ProfileSwitch,
        by: &Actor,
        caller: RpcClient,
    ) -> Result<()> {
        self.check_not_ending()?;
        let policy = self.current.policy();
        let from = self.running(id)?.profile.name.clone();
        check_sandbox_rules(&switch.rules, &policy)?;
        let name = switch.rules.profile.clone();
        let profile = policy.profile(&name).map_err(BadInput)?;
        self.record_switch(id, &policy, profile, by_operator(switch_entry(&switch, &from), by))?;
        self.tell_all(ToBroker::Switch(id.clone(), switch.rules));
        self.store_rules(vec![id.clone()]);
        self.store_switch(id, name, caller);
        Ok(())
    }

    pub(super) fn is_wider(&mut self, id: &SandboxId, rules: &SandboxRules) -> Result<bool> {
        let policy = self.current.policy();
        check_sandbox_rules(rules, &policy)?;
        let in_force = self.running(id)?.rules();
        let under = |rules: &SandboxRules| rules.under(&policy).map_err(BadInput);
        Ok(*rules != in_force && under(rules)?.may_be_wider_than(&*under(&in_force)?))
    }

    /// A switch may widen what a sandbox can reach, so it is made only once it is on record.
    fn record_switch(
        &mut self,
        id: &SandboxId,
        policy: &Policy,
        profile: &Arc<Profile>,
        entry: Entry,
    ) -> Result<()> {
        let before = self.running(id)?.profile.clone();
        self.set_rules(id, policy, profile);
        let recorded = self.record(id, entry);
        if recorded.is_err() {
            self.set_rules(id, &self.current.policy(), &before);
        }
        recorded.context("the switch could not be recorded, and was not made")
    }

    fn set_rules(&mut self, id: &SandboxId, policy: &Policy, profile: &Arc<Profile>) {
        if let Some(managed) = self.sandboxes.get_mut(id) {
            managed.profile = profile.clone();
            managed.chain.set_rules(&profile.name, &policy.digest);
        }
    }

    /// For a sandbox that was being opened under the policy with this digest, which a reload may have replaced.
    pub(super) fn follow_reload(&mut self, id: &SandboxId, digest: &str) {
        let policy = self.current.policy();
        let profile = self.sandboxes.get(id).and_then(|managed| policy.profiles.get(&managed.profile.name));
        if let Some(profile) = profile.filter(|_| policy.digest != digest) {
            self.set_rules(id, &policy, profile);
            self.note(id, Entry::new(EventKind::PolicyReload, &policy.digest).with(field::FROM, digest));
            self.store_rules(vec![id.clone()]);
        }
    }

    /// Stores a switch that is in force already, and then answers.
    fn store_switch(&mut self, id: &SandboxId, profile: String, caller: RpcClient) {
        // A restart takes the profile from the trace, so a power cut must not take the switch from there.
        let chain = self.sandboxes.get(id).map(|managed| managed.chain.unflushed());
        let flushed = id.clone();
        self.with_database(
            move |_| chain.map_or(Ok(()), |chain| chain.flush()),
            move |control, result| {
                result.err().iter().for_each(|error| control.flush_failed(&flushed, error))
            },
        );
        let id = id.clone();
        self.store(
            move |database| database.set_profile(&id, &profile),
            |control, stored| {
                control.confirm_withdrawal(
                    value(stored.context(Incomplete::unstored("the switch holds"))),
                    caller,
                )
            },
        );
    }

    /// Stores the policy that these sandboxes' uploads now come under, and has their traces shipped if it says so.
    fn store_rules(&mut self, ids: Vec<SandboxId>) {
        let in_force = self.current.get();
        let has_uploads =
            |id: &&SandboxId| self.sandboxes.get(*id).is_some_and(|managed| managed.profile.upload.is_some());
        let uploaders: Vec<_> = ids.iter().filter(has_uploads).cloned().collect();
        let shipper = self.shipper.clone();
        let followed = ids.clone();
        let store = move |database: &Database| {
            database.together(|| {
                for id in followed.iter() {
                    shipper.follow(database, id, &BTreeMap::new());
                }
                uploaders.iter().try_for_each(|id| database.keep_upload_policy(id, &in_force.terms))
            })
        };
        self.store(store, move |control, stored| {
            if let Err(error) = stored {
                tracing::warn!("{}: {error}", Incomplete::unstored("the policy is in force"));
            }
            for managed in ids.iter().filter_map(|id| control.sandboxes.get(id)) {
                for (role, head) in managed.heads.heads() {
                    control.shipper.due(&managed.id, *role, head.seq);
                }
            }
        });
    }

    /// All is checked before anything changes.
    pub(super) fn reload(
        &mut self,
        (config, sockets): (ConfigSnapshot, Vec<OwnedFd>),
        switch_to: Option<ProfileSwitch>,
        by: &Actor,
        caller: RpcClient,
    ) -> Result<()> {
        self.check_not_ending()?;
        let (in_force, rotation) = ActiveRules::of(&config, Some(&self.rotation))?;
        let policy = in_force.terms.policy.clone();
        let own = self.launch.sandbox.clone();
        let profile_of = |id: &SandboxId, name: &String| {
            let name = switch_to.as_ref().map_or(name, |switch| &switch.rules.profile);
            policy.profiles.get(name).ok_or_else(|| {
                BadInput(format!(
                    "{id} has the profile {name:?}, which the new policy lacks; switch or close it first"
                ))
            })
        };
        switch_to.iter().try_for_each(|switch| check_sandbox_rules(&switch.rules, &policy))?;
        let mut moves = Vec::new();
        for managed in self.sandboxes.values() {
            moves.push((managed.id.clone(), profile_of(&managed.id, &managed.profile.name)?));
        }
        for (id, reservation) in &self.reserved {
            profile_of(id, &reservation.profile)?;
        }
        // A broker's confinement is made for whether it may connect, and can't be changed.
        let is_unfit = |broker_process: &BrokerProcess| {
            broker_process.is_present()
                && broker_process.is_offline != self.is_offline(broker_process.role, &config, &policy)
        };
        let unfit: Vec<_> = self.broker_processes.iter().map(is_unfit).collect();
        if let Some(broker_process) = self
            .broker_processes
            .iter()
            .find(|broker_process| is_unfit(broker_process) && !broker_process.is_supervised())
        {
            bail!(BadInput(format!(
                "this changes whether {} may connect at all; restart control and that broker",
                broker_process.role
            )));
        }
        let entry = match &switch_to {
            Some(switch) => switch_entry(switch, &self.launch.rules.profile),
            None => Entry::new(EventKind::PolicyReload, &policy.digest)
                .with(field::FROM, self.current.policy().digest.as_str()),
        };
        let mut entry = by_operator(entry, by);
        entry.detail.merge(config.detail.clone());
        for (id, profile) in &moves {
            if let Some(switch) = &switch_to {
                self.record_switch(id, &policy, profile, entry.clone())?;
                self.launch.rules.clone_from(&switch.rules);
            } else {
                // A tighter policy goes in whatever can be written.
                self.set_rules(id, &policy, profile);
                self.note(id, entry.clone());
            }
        }
        self.counts.reloads += u64::from(switch_to.is_none());
        let mut shares = config.share_out(sockets);
        self.launch.config = config;
        self.rotation = rotation;
        self.current.set(in_force);

        for ((role, share), is_unfit) in Role::BROKERS.into_iter().zip(shares.each_mut()).zip(unfit) {
            let rules = self.rules_for(role);
            let broker_process = self.broker_process(role)?;
            broker_process.keep_sockets(std::mem::take(share));
            match rules {
                Ok(rules) if !is_unfit => broker_process
                    .reload(rules, switch_to.as_ref().map(|switch| (own.clone(), switch.rules.clone()))),
                _ => broker_process.dismiss(),
            }
        }
        self.store_rules(moves.into_iter().map(|(id, _)| id).collect());
        match switch_to {
            Some(switch) => self.store_switch(&own, switch.rules.profile, caller),
            // The next reload waits for this answer, so it must not wait for the database.
            None => self.confirm_withdrawal(Ok(serde_json::Value::Null), caller),
        }
        Ok(())
    }

    pub(super) fn keep_policy(&mut self, why: String, by: &Actor) {
        self.counts.failed_reloads += 1;
        let entry = Entry::new(EventKind::PolicyReload, &self.current.policy().digest).reason("policy-kept");
        self.note_own(by_operator(entry, by).with(field::MESSAGE, shorten(why)));
    }
}
