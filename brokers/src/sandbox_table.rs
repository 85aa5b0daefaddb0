//! The table of the sandboxes that a broker serves, indexed by ID, address, token and claim.
//!
//! A sandbox's chain is read when it is first needed, so that a restart with thousands serves at once.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use outgate_policy::{Listen, Policy};
use outgate_trace::{Role, SandboxId};
use parking_lot::RwLock;

use crate::broker_shared::BrokerShared;
use crate::link::{FetchListeners, Liveness, OpenOptions, Rules, SandboxSpec, Snapshot};
use crate::open_streams::Draining;
use crate::sandbox_entry::SandboxEntry;
use crate::sandbox_state::{SandboxState, Tenancy};
use crate::{Certificates, Context, Dialler, SandboxView, Service, Vault};

pub(crate) struct SandboxTable<S: Service> {
    pub(crate) broker_shared: Arc<BrokerShared>,
    pub(crate) certificates: Arc<Certificates>,
    pub(crate) vault: Arc<Vault>,
    /// Of the one sandbox, or else of the unknown clients.
    pub(crate) own: Arc<SandboxEntry<S>>,
    folder: Option<PathBuf>,
    is_offline: bool,
    in_force: RwLock<Arc<InForce<S>>>,
    index: RwLock<Index<S>>,
}

/// One policy, and all that was read with it.
struct InForce<S: Service> {
    policy: Arc<Policy>,
    dialler: Dialler,
    advertise: Listen<Vec<IpAddr>>,
    fetch_listeners: FetchListeners,
    stock: S::Stock,
}

struct Index<S> {
    by_id: HashMap<SandboxId, Arc<SandboxEntry<S>>>,
    by_address: HashMap<IpAddr, Arc<SandboxEntry<S>>>,
    by_token: HashMap<String, Arc<SandboxEntry<S>>>,
    by_claim: HashMap<String, Arc<SandboxEntry<S>>>,
    /// Pins files, by digest.
    pins: HashMap<String, Arc<str>>,
}

impl<S: Service> InForce<S> {
    fn read(rules: Rules, certificates: &Certificates, vault: &Arc<Vault>) -> io::Result<Arc<Self>> {
        let policy = Arc::new(Policy::parse(&rules.policy).map_err(|error| io::Error::other(error.message))?);
        let stock = serde_json::from_str(
            rules.package_configs.as_ref().map_or("null", |package_configs| package_configs.get()),
        )?;
        certificates.replace(rules.identity);
        vault.replace(rules.secrets);
        let dialler = Dialler::new(policy.clone(), rules.outside, vault.clone());
        Ok(Arc::new(Self {
            policy,
            dialler,
            advertise: rules.advertise,
            fetch_listeners: rules.fetch_listeners,
            stock,
        }))
    }
}

impl<S: Service> SandboxTable<S> {
    /// `vault` outlives a table, since it remembers the secrets that have been replaced.
    pub(crate) fn open(
        snapshot: Snapshot,
        broker_shared: Arc<BrokerShared>,
        vault: Arc<Vault>,
    ) -> io::Result<Arc<Self>> {
        let Snapshot { folder, is_offline, rules, own, others, pins, .. } = snapshot;
        let certificates = Arc::<Certificates>::default();
        let own = SandboxEntry::new(
            own,
            if others.is_some() { Tenancy::UnknownClients } else { Tenancy::Sole },
            None,
        );
        let index = Index {
            by_id: HashMap::from([(own.id.clone(), own.clone())]),
            by_address: HashMap::new(),
            by_token: HashMap::new(),
            by_claim: HashMap::new(),
            pins: pins.into_iter().map(|(digest, text)| (digest, text.into())).collect(),
        };
        let in_force = RwLock::new(InForce::read(rules, &certificates, &vault)?);
        let index = RwLock::new(index);
        let sandbox_table =
            Self { broker_shared, certificates, vault, own, folder, is_offline, in_force, index };
        // Its chain's lock is held to the end, so this also waits for the process that is being replaced.
        sandbox_table.service(&sandbox_table.own)?;
        others.into_iter().flatten().for_each(|sandbox_spec| drop(sandbox_table.admit(sandbox_spec)));
        Ok(Arc::new(sandbox_table))
    }

    pub(crate) fn keep_pins(&self, digest: String, text: Option<String>) {
        let pins = &mut self.index.write().pins;
        match text {
            Some(text) => pins.insert(digest, text.into()),
            None => pins.remove(&digest),
        };
    }

    pub(crate) fn admit(&self, sandbox_spec: SandboxSpec) -> Arc<SandboxEntry<S>> {
        let (mut index, known_by) = (self.index.write(), sandbox_spec.open_options.clone());
        let pins = known_by.pins.and_then(|digest| index.pins.get(&digest).cloned());
        let sandbox_entry = SandboxEntry::new(sandbox_spec, Tenancy::OneOfMany, pins);
        index
            .by_address
            .extend(known_by.addresses.into_iter().map(|address| (address, sandbox_entry.clone())));
        index.by_token.extend(known_by.token_sha256.map(|digest| (digest, sandbox_entry.clone())));
        if let Some(Liveness::Claim { token_sha256, .. }) = known_by.liveness {
            index.by_claim.insert(token_sha256, sandbox_entry.clone());
        }
        index.by_id.insert(sandbox_entry.id.clone(), sandbox_entry.clone());
        sandbox_entry
    }

    pub(crate) fn bind(&self, id: &SandboxId, address: IpAddr, secret: String) {
        let Some(sandbox_entry) = self.find(id) else { return };
        sandbox_entry.sandbox_spec.lock().open_options.bind(address, secret);
        self.index.write().by_address.insert(address, sandbox_entry);
    }

    pub(crate) fn advertised(&self) -> Listen<Vec<IpAddr>> {
        self.in_force.read().advertise.clone()
    }

    /// The variables for the clients of a sandbox whose names are steered.
    pub(crate) fn variables_of(&self, id: &SandboxId) -> Option<BTreeMap<String, String>> {
        let name = self.find(id)?.sandbox_spec.lock().profile.clone();
        let profile = self.in_force.read().policy.profiles.get(&name)?.clone();
        Some(profile.steered_variables().into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
    }

    pub(crate) fn with_claim(&self, sha256: &str) -> Option<(SandboxId, OpenOptions)> {
        let sandbox_entry = self.index.read().by_claim.get(sha256).cloned()?;
        Some((sandbox_entry.id.clone(), sandbox_entry.sandbox_spec.lock().open_options.clone()))
    }

    /// From here on its address and token are an unknown client's.
    pub(crate) fn remove(&self, id: &SandboxId) -> Option<Arc<SandboxEntry<S>>> {
        let sandbox_entry = self.find(id).filter(|sandbox_entry| sandbox_entry.kind == Tenancy::OneOfMany)?;
        let known_by = sandbox_entry.sandbox_spec.lock().open_options.clone();
        let mut index = self.index.write();
        known_by.addresses.iter().for_each(|address| drop(index.by_address.remove(address)));
        known_by.token_sha256.iter().for_each(|digest| drop(index.by_token.remove(digest)));
        if let Some(Liveness::Claim { token_sha256, .. }) = &known_by.liveness {
            index.by_claim.remove(token_sha256);
        }
        sandbox_entry.gone.cancel();
        index.by_id.remove(id)
    }

    pub(crate) fn find(&self, id: &SandboxId) -> Option<Arc<SandboxEntry<S>>> {
        self.index.read().by_id.get(id).cloned()
    }

    pub(crate) fn serves_many(&self) -> bool {
        self.own.kind == Tenancy::UnknownClients
    }

    /// The entry at this address, or else the broker's own.
    pub(crate) fn at(&self, address: IpAddr) -> Arc<SandboxEntry<S>> {
        self.index.read().by_address.get(&address).unwrap_or(&self.own).clone()
    }

    pub(crate) fn with_token(&self, sha256: &str) -> Option<Arc<SandboxEntry<S>>> {
        self.index.read().by_token.get(sha256).cloned()
    }

    /// The broker's own entry comes last, so that its lock is the last to go.
    pub(crate) fn sandbox_entries(&self) -> Vec<Arc<SandboxEntry<S>>> {
        let index = self.index.read();
        let others = index.by_id.values().filter(|sandbox_entry| sandbox_entry.kind == Tenancy::OneOfMany);
        others.chain([&self.own]).cloned().collect()
    }

    /// Reads the entry's chain, if that has not been done.
    pub(crate) fn service(&self, sandbox_entry: &SandboxEntry<S>) -> io::Result<Arc<S>> {
        if let Some(service) = sandbox_entry.service.try_lock().and_then(|service| service.clone()) {
            return Ok(service);
        }
        tokio::task::block_in_place(|| match &mut *sandbox_entry.service.lock() {
            Some(service) => Ok(service.clone()),
            None if self.broker_shared.is_retired.load(Relaxed) => {
                Err(io::Error::other("it has been closed"))
            }
            absent => Ok(absent.insert(self.wake(sandbox_entry)?).clone()),
        })
    }

    fn wake(&self, sandbox_entry: &SandboxEntry<S>) -> io::Result<Arc<S>> {
        let in_force = self.in_force.read().clone();
        let sandbox_spec = sandbox_entry.sandbox_spec.lock().clone();
        let mut history = S::History::default();
        let replay = |event: &_| S::replay(&mut history, event);
        let sandbox_state = SandboxState::open(
            &self.broker_shared,
            (&sandbox_spec, sandbox_entry.kind),
            &in_force.policy,
            replay,
        )?;
        let context = self.context(&in_force, (sandbox_entry, &sandbox_spec), &sandbox_state, 0)?;
        let service = Arc::new(S::open(context, &in_force.stock, history)?);
        sandbox_state.put_in_force(service.clone(), service.sandbox());
        sandbox_entry.occupy(&sandbox_state);
        Ok(service)
    }

    /// Each sandbox goes from the old rules to the new in one step.
    pub(crate) fn reload(&self, rules: Rules, switched: Option<(SandboxId, String)>) -> io::Result<Draining> {
        *self.in_force.write() = InForce::read(rules, &self.certificates, &self.vault)?;
        let mut ending = Draining::default();
        for sandbox_entry in self.sandbox_entries() {
            let profile =
                switched.as_ref().filter(|(id, _)| *id == sandbox_entry.id).map(|(_, name)| name.clone());
            ending.add(self.renew(&sandbox_entry, profile)?);
        }
        Ok(ending)
    }

    pub(crate) fn renew(
        &self,
        sandbox_entry: &SandboxEntry<S>,
        profile: Option<String>,
    ) -> io::Result<Draining> {
        let mut service = sandbox_entry.service.lock();
        let in_force = self.in_force.read().clone();
        if let Some(profile) = profile {
            sandbox_entry.sandbox_spec.lock().profile = profile;
        }
        let Some(service) = &mut *service else { return Ok(Draining::default()) };
        let sandbox_spec = sandbox_entry.sandbox_spec.lock().clone();
        let sandbox_state = service.sandbox().sandbox_state.clone();
        let context = self.context(
            &in_force,
            (sandbox_entry, &sandbox_spec),
            &sandbox_state,
            service.sandbox().generation + 1,
        )?;
        let renewed = Arc::new(service.renew(context, &in_force.stock)?);
        let ending = sandbox_state.put_in_force(renewed.clone(), renewed.sandbox());
        *service = renewed;
        Ok(ending)
    }

    fn context(
        &self,
        in_force: &InForce<S>,
        (sandbox_entry, sandbox_spec): (&SandboxEntry<S>, &SandboxSpec),
        sandbox_state: &Arc<SandboxState>,
        generation: u64,
    ) -> io::Result<Context> {
        let (policy, own) = (in_force.policy.clone(), &sandbox_spec.open_options);
        let profile = policy.profile(&sandbox_spec.profile).map_err(io::Error::other)?.clone();
        let steering =
            if let Some(Liveness::Attach(steering)) = &own.liveness { Some(steering) } else { None };
        let mut fetch_listeners =
            steering.map_or(&in_force.fetch_listeners, |own| &own.fetch_listeners).clone();
        // A client has room for only one password.
        fetch_listeners.token_sha256.take_if(|_| own.token_sha256.is_some());
        let has_credential =
            policy.upstream.parent.as_ref().is_some_and(|parent| parent.credential.is_some())
                || match S::ROLE {
                    Role::FetchBroker => profile.fetch_credentials().next().is_some(),
                    _ => profile.registry_credentials().next().is_some(),
                };
        let has_token = S::ROLE == Role::FetchBroker && fetch_listeners.token_sha256.is_some();
        Ok(Context {
            sandbox: Arc::new(SandboxView {
                id: sandbox_entry.id.clone(),
                profile,
                policy,
                sandbox_state: sandbox_state.clone(),
                generation,
                has_unguarded_credential: has_credential && !has_token,
            }),
            dialler: in_force.dialler.for_sandbox(sandbox_state.clone()),
            certificates: self.certificates.clone(),
            vault: self.vault.clone(),
            advertise: steering.map_or(&in_force.advertise, |own| &own.advertise).clone(),
            fetch_listeners,
            folder: self.folder.clone(),
            own_pins: own.pins.clone().zip(sandbox_entry.pins.clone()),
            // An attached sandbox has no route to a real address, so it is steered.
            may_dial: !(self.is_offline || (steering.is_some() && S::ROLE == Role::DnsResolver)),
            wants_offline: own.is_offline,
        })
    }
}
