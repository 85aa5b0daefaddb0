//! The table of the sandboxes that a broker serves, indexed by ID, address, token and claim.
//!
//! A sandbox's chain is read when it is first needed, so that a restart with thousands serves at once.

pub(crate) mod entry;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use outgate_link::{
    FetchListeners, Liveness, OpenOptions, PinsText, Rules, SandboxRules, SandboxSpec, Snapshot,
};
use outgate_net::{Dialler, Vault};
use outgate_policy::{Listen, Policy};
use outgate_trace::SandboxId;
use parking_lot::RwLock;

use self::entry::SandboxEntry;
use crate::sandbox::open_streams::Draining;
use crate::sandbox::state::{ActiveSandboxes, ClientScope, SandboxState, StateSource};
use crate::shared::BrokerShared;
use crate::{Certificates, Context, SandboxView, Service};

/// Every sandbox that a broker serves, and the policy in force for them.
pub(crate) struct SandboxTable<S: Service> {
    active: Arc<ActiveSandboxes>,
    pub(crate) shared: Arc<BrokerShared>,
    pub(crate) certificates: Arc<Certificates>,
    pub(crate) vault: Arc<Vault>,
    /// Of the one sandbox, or else of the unknown clients.
    pub(crate) own: Arc<SandboxEntry<S>>,
    folder: Option<PathBuf>,
    is_offline: bool,
    in_force: RwLock<Arc<ActiveRules<S>>>,
    index: RwLock<Index<S>>,
}

/// One policy, and all that was read with it.
struct ActiveRules<S: Service> {
    policy: Arc<Policy>,
    dialler: Dialler,
    advertise: Listen<Vec<IpAddr>>,
    fetch_listeners: FetchListeners,
    config: S::Config,
}

struct Index<S> {
    by_id: HashMap<SandboxId, Arc<SandboxEntry<S>>>,
    by_address: HashMap<IpAddr, Arc<SandboxEntry<S>>>,
    by_token: HashMap<String, Arc<SandboxEntry<S>>>,
    by_claim: HashMap<String, Arc<SandboxEntry<S>>>,
    /// Pins files, by digest.
    pins: HashMap<String, PinsText>,
}

impl<S: Service> ActiveRules<S> {
    fn read(rules: Rules, certificates: &Certificates, vault: &Arc<Vault>) -> io::Result<Arc<Self>> {
        let policy = Arc::new(Policy::parse(&rules.policy).map_err(|error| io::Error::other(error.message))?);
        let config = serde_json::from_str(
            rules.package_configs.as_ref().map_or("null", |package_configs| package_configs.get()),
        )?;
        certificates.replace(rules.identity);
        certificates.replace_operators(rules.tls_identity)?;
        vault.replace(rules.secrets);
        let dialler = Dialler::new(policy.clone(), rules.host_network, vault.clone());
        Ok(Arc::new(Self {
            policy,
            dialler,
            advertise: rules.advertise,
            fetch_listeners: rules.fetch_listeners,
            config,
        }))
    }
}

impl<S: Service> SandboxTable<S> {
    /// `vault` outlives a table, since it remembers the secrets that have been replaced.
    pub(crate) fn open(
        snapshot: Snapshot,
        shared: Arc<BrokerShared>,
        active: Arc<ActiveSandboxes>,
        vault: Arc<Vault>,
    ) -> io::Result<Arc<Self>> {
        let Snapshot { folder, is_offline, rules, own, others, pins, .. } = snapshot;
        let certificates = Arc::<Certificates>::default();
        let own = SandboxEntry::new(
            own,
            if others.is_some() { ClientScope::UnknownClients } else { ClientScope::Sole },
            None,
        );
        let index = Index {
            by_id: HashMap::from([(own.id.clone(), own.clone())]),
            by_address: HashMap::new(),
            by_token: HashMap::new(),
            by_claim: HashMap::new(),
            pins: pins.unpack(),
        };
        let in_force = RwLock::new(ActiveRules::read(rules, &certificates, &vault)?);
        let index = RwLock::new(index);
        let table = Self { active, shared, certificates, vault, own, folder, is_offline, in_force, index };
        // Its chain's lock is held to the end, so this also waits for the process that is being replaced.
        table.service(&table.own)?;
        for spec in others.into_iter().flatten() {
            drop(table.admit(spec));
        }
        Ok(Arc::new(table))
    }

    pub(crate) fn keep_pins(&self, digest: String, text: Option<PinsText>) {
        let pins = &mut self.index.write().pins;
        match text {
            Some(text) => pins.insert(digest, text),
            None => pins.remove(&digest),
        };
    }

    pub(crate) fn admit(&self, spec: SandboxSpec) -> Arc<SandboxEntry<S>> {
        let mut index = self.index.write();
        let known_by = spec.open_options.clone();
        let pins = known_by.pins.and_then(|digest| index.pins.get(&digest).cloned());
        let entry = SandboxEntry::new(spec, ClientScope::OneOfMany, pins);
        index.by_address.extend(known_by.addresses.into_iter().map(|address| (address, entry.clone())));
        index.by_token.extend(known_by.token_sha256.map(|digest| (digest, entry.clone())));
        if let Some(Liveness::Claim { token_sha256, .. }) = known_by.liveness {
            index.by_claim.insert(token_sha256, entry.clone());
        }
        index.by_id.insert(entry.id.clone(), entry.clone());
        entry
    }

    pub(crate) fn bind(&self, id: &SandboxId, address: IpAddr, secret: String) {
        let Some(entry) = self.find(id) else { return };
        entry.spec.lock().open_options.bind(address, secret);
        self.index.write().by_address.insert(address, entry);
    }

    pub(crate) fn advertised(&self) -> Listen<Vec<IpAddr>> {
        self.in_force.read().advertise.clone()
    }

    /// The variables for the clients of a sandbox whose names are steered.
    pub(crate) fn variables_of(&self, id: &SandboxId) -> Option<BTreeMap<String, String>> {
        let name = self.find(id)?.spec.lock().rules.profile.clone();
        let profile = self.in_force.read().policy.profiles.get(&name)?.clone();
        Some(profile.steered_variables().into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
    }

    pub(crate) fn with_claim(&self, sha256: &str) -> Option<(SandboxId, OpenOptions)> {
        let entry = self.index.read().by_claim.get(sha256).cloned()?;
        Some((entry.id.clone(), entry.spec.lock().open_options.clone()))
    }

    /// From here on its address and token are an unknown client's.
    pub(crate) fn remove(&self, id: &SandboxId) -> Option<Arc<SandboxEntry<S>>> {
        let entry = self.find(id).filter(|entry| entry.tenancy == ClientScope::OneOfMany)?;
        let known_by = entry.spec.lock().open_options.clone();
        let mut index = self.index.write();
        for address in known_by.addresses.iter() {
            index.by_address.remove(address);
        }
        for digest in known_by.token_sha256.iter() {
            index.by_token.remove(digest);
        }
        if let Some(Liveness::Claim { token_sha256, .. }) = &known_by.liveness {
            index.by_claim.remove(token_sha256);
        }
        entry.gone.cancel();
        index.by_id.remove(id)
    }

    pub(crate) fn find(&self, id: &SandboxId) -> Option<Arc<SandboxEntry<S>>> {
        self.index.read().by_id.get(id).cloned()
    }

    pub(crate) fn serves_many(&self) -> bool {
        self.own.tenancy == ClientScope::UnknownClients
    }

    /// The entry at this address, or else the broker's own.
    pub(crate) fn at(&self, address: IpAddr) -> Arc<SandboxEntry<S>> {
        self.index.read().by_address.get(&address).unwrap_or(&self.own).clone()
    }

    pub(crate) fn with_token(&self, sha256: &str) -> Option<Arc<SandboxEntry<S>>> {
        self.index.read().by_token.get(sha256).cloned()
    }

    /// The broker's own entry comes last, so that its lock is the last to go.
    pub(crate) fn entries(&self) -> Vec<Arc<SandboxEntry<S>>> {
        let index = self.index.read();
        let others = index.by_id.values().filter(|entry| entry.tenancy == ClientScope::OneOfMany);
        others.chain([&self.own]).cloned().collect()
    }

    /// Reads the entry's chain, if that has not been done.
    pub(crate) fn service(&self, entry: &SandboxEntry<S>) -> io::Result<Arc<S>> {
        if let Some(service) = entry.service.try_lock().and_then(|service| service.clone()) {
            return Ok(service);
        }
        tokio::task::block_in_place(|| match &mut *entry.service.lock() {
            Some(service) => Ok(service.clone()),
            None if self.shared.is_retired.load(Relaxed) => Err(io::Error::other("it has been closed")),
            absent => Ok(absent.insert(self.open_service(entry)?).clone()),
        })
    }

    fn open_service(&self, entry: &SandboxEntry<S>) -> io::Result<Arc<S>> {
        let in_force = self.in_force.read().clone();
        let spec = entry.current_spec();
        let source = StateSource {
            shared: &self.shared,
            active: &self.active,
            spec: &spec,
            tenancy: entry.tenancy,
            access: &entry.access,
            policy: &in_force.policy,
        };
        let mut history = S::History::default();
        let state = SandboxState::open(source, |event| S::replay(&mut history, event))?;
        let context = self.context(&in_force, entry, &spec, &state, 0)?;
        let service = Arc::new(S::open(context, &in_force.config, history)?);
        entry.current.set(&service);
        entry.set_state(&state);
        Ok(service)
    }

    /// Each sandbox goes from the old rules to the new in one step.
    pub(crate) fn reload(
        &self,
        rules: Rules,
        switched: Option<(SandboxId, SandboxRules)>,
    ) -> io::Result<Draining> {
        *self.in_force.write() = ActiveRules::read(rules, &self.certificates, &self.vault)?;
        let mut cut = Draining::default();
        for entry in self.entries() {
            let rules = switched.as_ref().filter(|(id, _)| *id == entry.id).map(|(_, rules)| rules.clone());
            cut.add(self.renew(&entry, rules)?);
        }
        Ok(cut)
    }

    /// Gives the sandbox a service under the policy in force and perhaps another profile. Cuts the streams that it
    /// doesn't allow.
    pub(crate) fn renew(&self, entry: &SandboxEntry<S>, rules: Option<SandboxRules>) -> io::Result<Draining> {
        let mut service = entry.service.lock();
        let in_force = self.in_force.read().clone();
        if let Some(rules) = rules {
            entry.spec.lock().rules = rules;
        }
        let Some(service) = &mut *service else { return Ok(Draining::default()) };
        let spec = entry.current_spec();
        let state = service.sandbox().state.clone();
        let generation = service.sandbox().generation + 1;
        let context = self.context(&in_force, entry, &spec, &state, generation)?;
        let renewed = Arc::new(service.renew(context, &in_force.config)?);
        state.set_rules(&spec.rules.profile, &in_force.policy);
        entry.current.set(&renewed);
        let cut = state.open_streams.recheck_rules(generation);
        *service = renewed;
        Ok(cut)
    }

    fn context(
        &self,
        in_force: &ActiveRules<S>,
        entry: &SandboxEntry<S>,
        spec: &SandboxSpec,
        state: &Arc<SandboxState>,
        generation: u64,
    ) -> io::Result<Context<S>> {
        let policy = in_force.policy.clone();
        let own = &spec.open_options;
        let profile = spec.rules.under(&policy).map_err(io::Error::other)?;
        let steering =
            if let Some(Liveness::Attach(steering)) = &own.liveness { Some(steering) } else { None };
        let mut fetch_listeners =
            steering.map_or(&in_force.fetch_listeners, |own| &own.fetch_listeners).clone();
        // A client has room for only one password.
        fetch_listeners.token_sha256.take_if(|_| own.token_sha256.is_some());
        let has_credential =
            policy.upstream.parent.as_ref().is_some_and(|parent| parent.credential.is_some())
                || S::SPEC.sends_credential.is_some_and(|sends_credential| sends_credential(&profile));
        let has_token = S::SPEC.is_proxy() && fetch_listeners.token_sha256.is_some();
        Ok(Context {
            current: entry.current.clone(),
            sandbox: Arc::new(SandboxView {
                id: entry.id.clone(),
                profile,
                policy,
                state: state.clone(),
                generation,
                has_unguarded_credential: has_credential && !has_token,
            }),
            dialler: in_force.dialler.clone(),
            certificates: self.certificates.clone(),
            vault: self.vault.clone(),
            advertise: steering.map_or(&in_force.advertise, |own| &own.advertise).clone(),
            fetch_listeners,
            folder: self.folder.clone(),
            own_pins: own.pins.clone().zip(entry.pins.clone()),
            may_dial: !self.is_offline,
            is_attached: steering.is_some(),
            wants_offline: own.is_offline,
        })
    }
}
