//! A view of one sandbox under one profile of one policy. A request is judged wholly under one view.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use outgate_policy::{Limits, Policy, Profile, Reason, Refusal};
use outgate_trace::{Detail, Entry, LogError, SandboxId, When, field};
use tokio::io::AsyncReadExt;

use super::budget::{Budget, Charge};
use super::ledger::refused;
use super::open_streams::{Recheck, StreamGuard};
use super::permit::{PendingPermit, Permit};
use super::state::SandboxState;
use super::unknown_clients::UnknownClients;
use crate::refusals::unknown_client;
use crate::{BrokerSpec, Client, ConnectionContext, LimitGuard};

/// One sandbox under one profile of one policy. A broker records its decisions and gets its permits here.
pub struct SandboxView {
    pub id: SandboxId,
    pub profile: Arc<Profile>,
    pub policy: Arc<Policy>,
    pub(crate) state: Arc<SandboxState>,
    /// How many switches and reloads came before this.
    pub(crate) generation: u64,
    /// Whether this broker has a credential that no token guards.
    pub(crate) has_unguarded_credential: bool,
}

impl SandboxView {
    pub fn limits(&self) -> &Limits {
        &self.policy.limits
    }

    pub(crate) fn spec(&self) -> &'static BrokerSpec {
        self.state.shared.spec
    }

    /// Records something that is answered locally and has no later end.
    pub fn record(&self, context: &ConnectionContext, entry: Entry) -> Result<(), Refusal> {
        match self.state.refusal() {
            Some(refusal) => Err(self.refuse(context, entry, refusal)),
            None => self.state.record(context.attribute(entry)),
        }
    }

    /// Records the answer to a packet. Its listener writes the events of all that came together, and only then replies.
    pub fn record_packet(&self, context: &ConnectionContext, entry: Entry) -> Result<(), Refusal> {
        match self.state.refusal() {
            Some(refusal) => Err(self.refuse(context, entry, refusal)),
            None => self.state.ledger().record(&mut context.attribute(entry), When::Soon),
        }
    }

    /// Records what the broker did by itself, with no client waiting, and the refusal that made it do so.
    pub fn record_own(&self, entry: Entry, cause: Option<Refusal>) {
        let entry = match cause.or_else(|| self.state.refusal()) {
            Some(refusal) => refused(entry, &refusal),
            None => entry,
        };
        self.state.record(entry).or_log("could not record an event");
    }

    /// Records a refusal, and returns what to tell the sandbox: that one, or why it wasn't recorded.
    pub fn refuse(&self, context: &ConnectionContext, entry: Entry, refusal: Refusal) -> Refusal {
        let entry = context.attribute(entry);
        if let Some(unknown_clients) = &self.state.unknown_clients {
            return self.refuse_unknown_client(unknown_clients, context.peer().address, entry);
        }
        let failure = self.state.record(refused(entry, &refusal)).err();
        self.state.heed_tripwire(&refusal);
        failure.unwrap_or(refusal)
    }

    /// Whatever else is wrong with its request, an unknown client learns nothing of the policy.
    fn refuse_unknown_client(&self, unknown_clients: &UnknownClients, peer: IpAddr, entry: Entry) -> Refusal {
        let refusal = unknown_client(Some(peer));
        match unknown_clients.admit(peer) {
            Some(skipped) => {
                let entry = Entry { rule: None, ..entry }
                    .with(field::CLIENT, peer.to_string())
                    .with(field::SKIPPED, skipped);
                self.state.record(refused(entry, &refusal)).or_log("could not record an unknown client");
            }
            None => {
                self.state.shared.unrecorded_unknown_clients.fetch_add(1, Relaxed);
            }
        }
        refusal
    }

    /// Records a refusal that comes before any request could be read.
    pub fn refuse_connection(
        &self,
        context: &ConnectionContext,
        target: String,
        refusal: Refusal,
    ) -> Refusal {
        self.refuse(context, Entry::new(self.spec().connection_event, target), refusal)
    }

    /// Waits for a client's first byte without consuming it. `None` if none comes, which is recorded if
    /// the client just sat there.
    pub async fn first_byte(&self, client: &mut Client) -> Option<u8> {
        let mut start = Vec::with_capacity(2048);
        if tokio::time::timeout(self.limits().header_timeout, client.read_buf(&mut start)).await.is_err() {
            self.refuse_connection(client.context(), String::new(), self.too_slow());
        }
        let first = *start.first()?;
        client.put_back(start);
        Some(first)
    }

    /// Has the connection cut if a switch or a reload makes `recheck` fail. It is asked at once if there has been one
    /// since this view was made.
    pub fn stream_guard(
        &self,
        context: &ConnectionContext,
        recheck: Recheck,
    ) -> Result<StreamGuard, Refusal> {
        self.state.open_streams.add_under_rules(context, recheck, self.generation)
    }

    /// Records `decision`, having charged its first bytes to a budget. Only then does the permit
    /// exist, and nothing is looked up or dialled without one. Dropping it records the end event.
    pub fn permit(
        &self,
        context: &ConnectionContext,
        decision: Entry,
        charge: Option<Charge>,
        recheck: Recheck,
    ) -> Result<Permit, Refusal> {
        self.decide(context, decision, charge, recheck, When::Now)
    }

    /// The same with group commit: while the sandbox has other connections, their decisions share one write.
    pub fn permit_with_others(
        &self,
        context: &ConnectionContext,
        decision: Entry,
        charge: Option<Charge>,
        recheck: Recheck,
    ) -> Result<PendingPermit, Refusal> {
        let when = if self.state.connections.held() > 1 { When::Soon } else { When::Now };
        self.decide(context, decision, charge, recheck, when).map(|permit| PendingPermit::new(permit, when))
    }

    fn decide(
        &self,
        context: &ConnectionContext,
        decision: Entry,
        charge: Option<Charge>,
        recheck: Recheck,
        when: When,
    ) -> Result<Permit, Refusal> {
        let mut decision = context.attribute(decision);
        // The stream is added first, so that a withdrawal either is seen below or finds it.
        let recorded = self.stream_guard(context, recheck).and_then(|stream_guard| {
            if let Some(refusal) = self.state.refusal().or_else(|| context.cause()) {
                return Err(refusal);
            }
            self.check_user(context)?;
            match &charge {
                Some(charge) => self.state.ledger().open_stream(charge, &mut decision, when)?,
                None => self.state.ledger().record(&mut decision, when)?,
            }
            Ok(stream_guard)
        });
        match recorded {
            Ok(stream_guard) => {
                let end = Entry { kind: self.spec().end_event, detail: Detail::default(), ..decision };
                Ok(Permit::new(self.state.clone(), end, charge, stream_guard))
            }
            Err(refusal) => Err(self.refuse(context, decision, refusal)),
        }
    }

    /// Refuses a client that is another user of the machine, and could borrow a credential.
    pub fn check_user(&self, context: &ConnectionContext) -> Result<(), Refusal> {
        match context.peer().other_user {
            Some(user) if self.has_unguarded_credential => user.check(&self.policy),
            _ => Ok(()),
        }
    }

    /// Lets a request whose size is declared be refused before any of it is sent.
    pub fn check_budget(&self, budget: &Budget, bytes: u64) -> Result<(), Refusal> {
        self.state.ledger().check(budget, bytes)
    }

    /// A slot for one look-up, or one request over HTTP/2.
    pub fn stream_slot(&self, what: &str) -> Result<LimitGuard, Refusal> {
        self.state.streams.take(self.limits().max_connections as usize).ok_or_else(|| self.too_many(what))
    }

    pub(crate) fn connection_slot(&self) -> Result<LimitGuard, Refusal> {
        let slot = self.state.connections.take(self.limits().max_connections as usize);
        slot.ok_or_else(|| self.too_many("connections to"))
    }

    fn too_many(&self, what: &str) -> Refusal {
        let message = format!("the sandbox already has {} {what} this broker", self.limits().max_connections);
        Refusal::new(Reason::TooManyConnections, message, "close some, or raise limits.max_connections")
            .by("limits.max_connections")
    }

    pub(crate) fn health(&self) -> Result<(), Refusal> {
        let refusal = self.state.refusal().filter(|refusal| refusal.reason != Reason::UnknownClient);
        refusal.or_else(|| self.state.shared.refusal()).map_or(Ok(()), Err)?;
        self.state.ledger().last_failure.clone().map_or(Ok(()), Err)?;
        self.state.shared.check_descriptors()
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
        let mut ledger = self.state.ledger();
        ledger.catch_up()?;
        let file = ledger.writer()?.unflushed();
        drop(ledger);
        file.flush().map_err(|error| self.state.ledger().fail(error))
    }
}
