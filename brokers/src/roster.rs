//! The sandboxes that a broker serves, and which of them a client is.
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

use crate::hub::Hub;
use crate::life::{Life, Tenancy};
use crate::link::{Admission, FetchDoors, Particulars, Rules, Snapshot, Tether};
use crate::seat::Seat;
use crate::stakes::Ending;
use crate::{Certificates, Context, Dialler, Sandbox, Service, Vault};

pub(crate) struct Roster<S: Service> {
    pub(crate) hub: Arc<Hub>,
    pub(crate) certificates: Arc<Certificates>,
    pub(crate) vault: Arc<Vault>,
    /// Of the one sandbox, or else of the unknown clients.
    pub(crate) own: Arc<Seat<S>>,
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
    fetch_doors: FetchDoors,
    stock: S::Stock,
}

struct Index<S> {
    by_id: HashMap<SandboxId, Arc<Seat<S>>>,
    by_address: HashMap<IpAddr, Arc<Seat<S>>>,
    by_token: HashMap<String, Arc<Seat<S>>>,
    by_claim: HashMap<String, Arc<Seat<S>>>,
    /// Pins files, by digest.
    pins: HashMap<String, Arc<str>>,
}

impl<S: Service> InForce<S> {
    fn read(rules: Rules, certificates: &Certificates, vault: &Arc<Vault>) -> io::Result<Arc<Self>> {
        let policy = Arc::new(Policy::parse(&rules.policy).map_err(|error| io::Error::other(error.message))?);
        let stock = serde_json::from_str(rules.briefs.as_ref().map_or("null", |briefs| briefs.get()))?;
        certificates.replace(rules.identity);
        vault.replace(rules.secrets);
        let dialler = Dialler::new(policy.clone(), rules.outside, vault.clone());
        Ok(Arc::new(Self {
            policy,
            dialler,
            advertise: rules.advertise,
            fetch_doors: rules.fetch_doors,
            stock,
        }))
    }
}

impl<S: Service> Roster<S> {
    /// `vault` outlives a roster, since it remembers the secrets that have been replaced.
    pub(crate) fn open(snapshot: Snapshot, hub: Arc<Hub>, vault: Arc<Vault>) -> io::Result<Arc<Self>> {
        let Snapshot { folder, is_offline, rules, own, others, pins, .. } = snapshot;
        let certificates = Arc::<Certificates>::default();
        let own = Seat::new(own, if others.is_some() { Tenancy::Strangers } else { Tenancy::Sole }, None);
        let index = Index {
            by_id: HashMap::from([(own.id.clone(), own.clone())]),
            by_address: HashMap::new(),
            by_token: HashMap::new(),
            by_claim: HashMap::new(),
            pins: pins.into_iter().map(|(digest, text)| (digest, text.into())).collect(),
        };
        let in_force = RwLock::new(InForce::read(rules, &certificates, &vault)?);
        let index = RwLock::new(index);
        let roster = Self { hub, certificates, vault, own, folder, is_offline, in_force, index };
        // Its chain's lock is held to the end, so this also waits for the process that is being replaced.
        roster.service(&roster.own)?;
        others.into_iter().flatten().for_each(|admission| drop(roster.admit(admission)));
        Ok(Arc::new(roster))
    }

    pub(crate) fn keep_pins(&self, digest: String, text: Option<String>) {
        let pins = &mut self.index.write().pins;
        match text {
            Some(text) => pins.insert(digest, text.into()),
            None => pins.remove(&digest),
        };
    }

    pub(crate) fn admit(&self, admission: Admission) -> Arc<Seat<S>> {
        let (mut index, known_by) = (self.index.write(), admission.particulars.clone());
        let pins = known_by.pins.and_then(|digest| index.pins.get(&digest).cloned());
        let seat = Seat::new(admission, Tenancy::OneOfMany, pins);
        index.by_address.extend(known_by.addresses.into_iter().map(|address| (address, seat.clone())));
        index.by_token.extend(known_by.token_sha256.map(|digest| (digest, seat.clone())));
        if let Some(Tether::Claim { token_sha256, .. }) = known_by.tether {
            index.by_claim.insert(token_sha256, seat.clone());
        }
        index.by_id.insert(seat.id.clone(), seat.clone());
        seat
    }

    pub(crate) fn bind(&self, id: &SandboxId, address: IpAddr, secret: String) {
        let Some(seat) = self.find(id) else { return };
        seat.admission.lock().particulars.bind(address, secret);
        self.index.write().by_address.insert(address, seat);
    }

    pub(crate) fn advertised(&self) -> Listen<Vec<IpAddr>> {
        self.in_force.read().advertise.clone()
    }

    /// The variables for the clients of a sandbox whose names are steered.
    pub(crate) fn variables_of(&self, id: &SandboxId) -> Option<BTreeMap<String, String>> {
        let name = self.find(id)?.admission.lock().profile.clone();
        let profile = self.in_force.read().policy.profiles.get(&name)?.clone();
        Some(profile.steered_variables().into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
    }

    pub(crate) fn with_claim(&self, sha256: &str) -> Option<(SandboxId, Particulars)> {
        let seat = self.index.read().by_claim.get(sha256).cloned()?;
        Some((seat.id.clone(), seat.admission.lock().particulars.clone()))
    }

    /// From here on its address and token are a stranger's.
    pub(crate) fn remove(&self, id: &SandboxId) -> Option<Arc<Seat<S>>> {
        let seat = self.find(id).filter(|seat| seat.kind == Tenancy::OneOfMany)?;
        let known_by = seat.admission.lock().particulars.clone();
        let mut index = self.index.write();
        known_by.addresses.iter().for_each(|address| drop(index.by_address.remove(address)));
        known_by.token_sha256.iter().for_each(|digest| drop(index.by_token.remove(digest)));
        if let Some(Tether::Claim { token_sha256, .. }) = &known_by.tether {
            index.by_claim.remove(token_sha256);
        }
        seat.gone.cancel();
        index.by_id.remove(id)
    }

    pub(crate) fn find(&self, id: &SandboxId) -> Option<Arc<Seat<S>>> {
        self.index.read().by_id.get(id).cloned()
    }

    pub(crate) fn serves_many(&self) -> bool {
        self.own.kind == Tenancy::Strangers
    }

    /// The own seat, if no other has this address.
    pub(crate) fn at(&self, address: IpAddr) -> Arc<Seat<S>> {
        self.index.read().by_address.get(&address).unwrap_or(&self.own).clone()
    }

    pub(crate) fn with_token(&self, sha256: &str) -> Option<Arc<Seat<S>>> {
        self.index.read().by_token.get(sha256).cloned()
    }

    /// The own seat comes last, so that its lock is the last to go.
    pub(crate) fn seats(&self) -> Vec<Arc<Seat<S>>> {
        let index = self.index.read();
        let others = index.by_id.values().filter(|seat| seat.kind == Tenancy::OneOfMany);
        others.chain([&self.own]).cloned().collect()
    }

    /// Reads the seat's chain, if that has not been done.
    pub(crate) fn service(&self, seat: &Seat<S>) -> io::Result<Arc<S>> {
        if let Some(service) = seat.service.try_lock().and_then(|service| service.clone()) {
            return Ok(service);
        }
        tokio::task::block_in_place(|| match &mut *seat.service.lock() {
            Some(service) => Ok(service.clone()),
            None if self.hub.is_retired.load(Relaxed) => Err(io::Error::other("it has been closed")),
            absent => Ok(absent.insert(self.wake(seat)?).clone()),
        })
    }

    fn wake(&self, seat: &Seat<S>) -> io::Result<Arc<S>> {
        let in_force = self.in_force.read().clone();
        let admission = seat.admission.lock().clone();
        let mut history = S::History::default();
        let replay = |event: &_| S::replay(&mut history, event);
        let life = Life::open(&self.hub, (&admission, seat.kind), &in_force.policy, replay)?;
        let context = self.context(&in_force, (seat, &admission), &life, 0)?;
        let service = Arc::new(S::open(context, &in_force.stock, history)?);
        life.put_in_force(service.clone(), service.sandbox());
        seat.occupy(&life);
        Ok(service)
    }

    /// Each sandbox goes from the old rules to the new in one step.
    pub(crate) fn reload(&self, rules: Rules, switched: Option<(SandboxId, String)>) -> io::Result<Ending> {
        *self.in_force.write() = InForce::read(rules, &self.certificates, &self.vault)?;
        let mut ending = Ending::default();
        for seat in self.seats() {
            let profile = switched.as_ref().filter(|(id, _)| *id == seat.id).map(|(_, name)| name.clone());
            ending.add(self.renew(&seat, profile)?);
        }
        Ok(ending)
    }

    pub(crate) fn renew(&self, seat: &Seat<S>, profile: Option<String>) -> io::Result<Ending> {
        let mut service = seat.service.lock();
        let in_force = self.in_force.read().clone();
        if let Some(profile) = profile {
            seat.admission.lock().profile = profile;
        }
        let Some(service) = &mut *service else { return Ok(Ending::default()) };
        let admission = seat.admission.lock().clone();
        let life = service.sandbox().life.clone();
        let context = self.context(&in_force, (seat, &admission), &life, service.sandbox().generation + 1)?;
        let renewed = Arc::new(service.renew(context, &in_force.stock)?);
        let ending = life.put_in_force(renewed.clone(), renewed.sandbox());
        *service = renewed;
        Ok(ending)
    }

    fn context(
        &self,
        in_force: &InForce<S>,
        (seat, admission): (&Seat<S>, &Admission),
        life: &Arc<Life>,
        generation: u64,
    ) -> io::Result<Context> {
        let (policy, own) = (in_force.policy.clone(), &admission.particulars);
        let profile = policy.profile(&admission.profile).map_err(io::Error::other)?.clone();
        let steering = if let Some(Tether::Attach(steering)) = &own.tether { Some(steering) } else { None };
        let mut fetch_doors = steering.map_or(&in_force.fetch_doors, |own| &own.fetch_doors).clone();
        // A client has room for only one password.
        fetch_doors.token_sha256.take_if(|_| own.token_sha256.is_some());
        let has_credential =
            policy.upstream.parent.as_ref().is_some_and(|parent| parent.credential.is_some())
                || match S::ROLE {
                    Role::FetchBroker => profile.fetch_credentials().next().is_some(),
                    _ => profile.registry_credentials().next().is_some(),
                };
        let has_token = S::ROLE == Role::FetchBroker && fetch_doors.token_sha256.is_some();
        Ok(Context {
            sandbox: Arc::new(Sandbox {
                id: seat.id.clone(),
                profile,
                policy,
                life: life.clone(),
                generation,
                has_unguarded_credential: has_credential && !has_token,
            }),
            dialler: in_force.dialler.for_sandbox(life.clone()),
            certificates: self.certificates.clone(),
            vault: self.vault.clone(),
            advertise: steering.map_or(&in_force.advertise, |own| &own.advertise).clone(),
            fetch_doors,
            folder: self.folder.clone(),
            own_pins: own.pins.clone().zip(seat.pins.clone()),
            // An attached sandbox has no route to a real address, so it is steered.
            may_dial: !(self.is_offline || (steering.is_some() && S::ROLE == Role::DnsResolver)),
            wants_offline: own.is_offline,
        })
    }
}
