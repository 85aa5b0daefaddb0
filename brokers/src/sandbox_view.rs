//! A view of one sandbox under one profile of one policy. A request is judged wholly under one view.

use std::any::Any;
use std::net::IpAddr;
use std::sync::Arc;

use outgate_policy::{Limits, Policy, Profile, Reason, Refusal};
use outgate_trace::{Entry, Role, SandboxId, When};

use crate::concurrency_limit::LimitGuard;
use crate::connection_context::ConnectionContext;
use crate::ledger::{closed, refused};
use crate::open_streams::{Basis, Recheck};
use crate::sandbox_state::SandboxState;
use crate::{Budget, PendingPermit, Permit, Service, StreamGuard};

pub struct SandboxView {
    pub id: SandboxId,
    pub profile: Arc<Profile>,
    pub policy: Arc<Policy>,
    pub(crate) sandbox_state: Arc<SandboxState>,
    /// How many switches and reloads came before this.
    pub(crate) generation: u64,
    /// Whether this broker has a credential that no token guards.
    pub(crate) has_unguarded_credential: bool,
}

impl SandboxView {
    pub fn limits(&self) -> &Limits {
        &self.policy.limits
    }

    pub(crate) fn role(&self) -> Role {
        self.sandbox_state.broker_shared.role
    }

    /// Records something that is answered locally and has no later end.
    pub fn record(&self, entry: Entry) -> Result<(), Refusal> {
        match self.sandbox_state.refusal() {
            Some(refusal) => Err(self.refuse(entry, refusal)),
            None => self.sandbox_state.record(entry).map(drop),
        }
    }

    /// The same for a packet. Its listener writes the events of all that came together, and only then replies.
    pub fn record_packet(&self, entry: Entry) -> Result<(), Refusal> {
        match self.sandbox_state.refusal() {
            Some(refusal) => Err(self.refuse(entry, refusal)),
            None => self.sandbox_state.ledger().record(&mut ConnectionContext::attribute(entry), When::Soon),
        }
    }

    /// Records a refusal, and returns what to tell the sandbox: that one, or why it wasn't recorded.
    pub fn refuse(&self, entry: Entry, refusal: Refusal) -> Refusal {
        if let Some(unknown_clients) = &self.sandbox_state.unknown_clients {
            return unknown_clients.refuse(&self.sandbox_state, entry);
        }
        let failure = self.sandbox_state.record(refused(entry, &refusal)).err();
        self.sandbox_state.heed_tripwire(&refusal);
        failure.unwrap_or(refusal)
    }

    /// For a refusal that comes before any request could be read.
    pub fn refuse_connection(&self, target: String, refusal: Refusal) -> Refusal {
        let event = match self.role() {
            Role::DnsResolver => "dns.connection",
            Role::PkgBroker => "pkg.connection",
            Role::UploadBroker => "upload.connection",
            Role::FetchBroker | Role::Control => "fetch.connection",
        };
        self.refuse(Entry::new(event, target), refusal)
    }

    /// `recheck` is asked after each switch or reload, and at once if there has been one since this
    /// request was judged. It gets the service as it is then, and the address that was dialled.
    pub fn stream_guard<S: Service>(
        &self,
        recheck: impl Fn(&S, Option<IpAddr>) -> Result<(), Refusal> + Send + Sync + 'static,
    ) -> Result<StreamGuard, Refusal> {
        let recheck: Recheck = Box::new(move |service: &dyn Any, address| {
            recheck(service.downcast_ref().ok_or_else(closed)?, address)
        });
        let mut open_streams = self.sandbox_state.open_streams.lock();
        let newer = open_streams.latest.as_ref().filter(|(_, generation)| *generation != self.generation);
        let newer = newer.map(|(service, _)| service.upgrade().ok_or_else(closed)).transpose()?;
        let checked = newer.as_ref().map_or(Ok(()), |service| recheck(&**service, None));
        let stream_guard = checked.map(|()| open_streams.add(&self.sandbox_state, Basis::Rules(recheck)));
        drop(open_streams);
        stream_guard
    }

    /// Records `decision`, having charged its first bytes to a budget. Only then does the permit
    /// exist, and nothing is looked up or dialled without one. Dropping it records the `end` event.
    pub fn permit<S: Service>(
        &self,
        events: (Entry, &'static str),
        charge: Option<(Budget, u64)>,
        recheck: impl Fn(&S, Option<IpAddr>) -> Result<(), Refusal> + Send + Sync + 'static,
    ) -> Result<Permit, Refusal> {
        self.decide(events, charge, recheck, When::Now)
    }

    /// The same, but while the sandbox has other connections, their decisions share one write.
    pub fn permit_with_others<S: Service>(
        &self,
        events: (Entry, &'static str),
        charge: Option<(Budget, u64)>,
        recheck: impl Fn(&S, Option<IpAddr>) -> Result<(), Refusal> + Send + Sync + 'static,
    ) -> Result<PendingPermit, Refusal> {
        let when = if self.sandbox_state.connections.held() > 1 { When::Soon } else { When::Now };
        self.decide(events, charge, recheck, when).map(|permit| PendingPermit::new(permit, when))
    }

    fn decide<S: Service>(
        &self,
        (decision, end): (Entry, &'static str),
        charge: Option<(Budget, u64)>,
        recheck: impl Fn(&S, Option<IpAddr>) -> Result<(), Refusal> + Send + Sync + 'static,
        when: When,
    ) -> Result<Permit, Refusal> {
        let mut decision = ConnectionContext::attribute(decision);
        // Staked first, so that a withdrawal either is seen below or finds it.
        let recorded = self.stream_guard(recheck).and_then(|stream_guard| {
            self.sandbox_state
                .refusal()
                .or_else(|| stream_guard.open_stream.caller.cause())
                .map_or(Ok(()), Err)?;
            self.check_user()?;
            let mut ledger = self.sandbox_state.ledger();
            let recorded = match &charge {
                Some((budget, bytes)) => ledger.open_stream(budget, *bytes, &mut decision, when),
                None => ledger.record(&mut decision, when),
            };
            drop(ledger);
            recorded.map(|()| stream_guard)
        });
        match recorded {
            Ok(stream_guard) => {
                let end = Entry { event: end, detail: Default::default(), ..decision };
                Ok(Permit::new(self.sandbox_state.clone(), end, charge, stream_guard))
            }
            Err(refusal) => Err(self.refuse(decision, refusal)),
        }
    }

    /// Refuses a client that is another user of the machine, and could borrow a credential.
    pub fn check_user(&self) -> Result<(), Refusal> {
        let user = self
            .has_unguarded_credential
            .then(ConnectionContext::current)
            .flatten()
            .and_then(|caller| caller.other_user());
        user.map_or(Ok(()), |user| user.check(&self.policy))
    }

    /// Lets a request whose size is declared be refused before any of it is sent.
    pub fn check_budget(&self, budget: &Budget, bytes: u64) -> Result<(), Refusal> {
        self.sandbox_state.ledger().check(budget, bytes)
    }

    /// A place for one look-up, or one request over HTTP/2.
    pub fn stream_slot(&self, what: &str) -> Result<LimitGuard, Refusal> {
        self.sandbox_state
            .streams
            .take(self.limits().max_connections as usize)
            .ok_or_else(|| self.too_many(what))
    }

    pub(crate) fn connection_slot(&self) -> Result<LimitGuard, Refusal> {
        let place = self.sandbox_state.connections.take(self.limits().max_connections as usize);
        place.ok_or_else(|| self.too_many("connections to"))
    }

    fn too_many(&self, what: &str) -> Refusal {
        let message = format!("the sandbox already has {} {what} this broker", self.limits().max_connections);
        Refusal::new(Reason::TooManyConnections, message, "close some, or raise limits.max_connections")
            .by("limits.max_connections")
    }

    pub(crate) fn health(&self) -> Result<(), Refusal> {
        let refusal = self.sandbox_state.refusal().filter(|refusal| refusal.reason != Reason::UnknownClient);
        refusal.or_else(|| self.sandbox_state.broker_shared.refusal()).map_or(Ok(()), Err)?;
        self.sandbox_state.ledger().last_failure.clone().map_or(Ok(()), Err)?;
        self.sandbox_state.broker_shared.check_descriptors()
    }

    pub fn too_slow(&self) -> Refusal {
        let message =
            format!("the client took over {:?} to send a request's head", self.limits().header_timeout);
        Refusal::new(Reason::TooSlow, message, "send it at once, or raise limits.header_timeout")
            .by("limits.header_timeout")
    }

    pub fn idle(&self) -> Refusal {
        let message = format!("no byte moved either way for {:?}", self.limits().idle_timeout);
        Refusal::new(Reason::TooSlow, message, "reconnect, or raise limits.idle_timeout")
            .by("limits.idle_timeout")
    }

    /// Puts the chain on the disk.
    pub fn flush(&self) -> Result<(), Refusal> {
        let mut ledger = self.sandbox_state.ledger();
        ledger.catch_up()?;
        let file = ledger.writer()?.unflushed();
        drop(ledger);
        file.flush().map_err(|error| self.sandbox_state.ledger().fail(error))
    }
}
