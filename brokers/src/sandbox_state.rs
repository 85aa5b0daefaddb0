//! The state of one sandbox that outlasts any profile or policy: its chain, its budgets, its open streams, and
//! whether it has access at all.

use std::io;
use std::sync::Arc;

use outgate_policy::{Policy, Reason, Refusal, is_stopping_tripwire};
use outgate_trace::{Entry, Event, Head, SandboxId, Stamp, Unflushed, When, Writer, is_loss};
use parking_lot::{Mutex, MutexGuard, RwLock};
use tokio_util::sync::CancellationToken;

use crate::approvals::Approvals;
use crate::broker_shared::BrokerShared;
use crate::concurrency_limit::ConcurrencyLimit;
use crate::connection_context::ConnectionContext;
use crate::ledger::{BudgetAccounts, Counters, Ledger, evidence_lost, stopped};
use crate::link::{FromBroker, SandboxSpec};
use crate::open_streams::{Draining, OpenStreams, Served};
use crate::unknown_clients::{UnknownClients, unknown_client};

/// The locks are taken in the order of the fields, if together.
pub(crate) struct SandboxState {
    pub(crate) id: SandboxId,
    pub(crate) broker_shared: Arc<BrokerShared>,
    pub(crate) approvals: Mutex<Approvals>,
    pub(crate) open_streams: Mutex<OpenStreams>,
    ledger: Mutex<Ledger>,
    access: RwLock<Access>,
    pub(crate) connections: ConcurrencyLimit,
    /// Work that has no connection of its own: requests over HTTP/2, and look-ups.
    pub(crate) streams: ConcurrencyLimit,
    pub(crate) pipes: ConcurrencyLimit,
    /// If it stands for every client that no sandbox has claimed.
    pub(crate) unknown_clients: Option<UnknownClients>,
    kind: Tenancy,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tenancy {
    Sole,
    UnknownClients,
    OneOfMany,
}

struct Access {
    withdrawal: Option<Refusal>,
    /// Each withdrawal cancels it and makes a new one, so a connection that was only ever refused is
    /// cut by the next withdrawal like any other.
    cut: CancellationToken,
}

impl Access {
    fn withdrawn(withdrawal: Option<Refusal>) -> Self {
        Self { withdrawal, cut: CancellationToken::new() }
    }
}

impl SandboxState {
    /// The caller then gives it the step, the grants and any withdrawal, which may change while the chain is read.
    pub(crate) fn open(
        broker_shared: &Arc<BrokerShared>,
        (sandbox_spec, kind): (&SandboxSpec, Tenancy),
        policy: &Arc<Policy>,
        mut replay: impl FnMut(&Event),
    ) -> io::Result<Arc<Self>> {
        let stamp = Stamp {
            role: broker_shared.role,
            sandbox: sandbox_spec.id.clone(),
            profile: sandbox_spec.profile.clone(),
            policy: policy.digest.clone(),
        };
        let (mut accounts, mut unheard) = (BudgetAccounts::default(), None);
        let mut approvals = Approvals::default();
        let opened = Writer::open(&broker_shared.evidence, stamp, &sandbox_spec.signed, |event| {
            accounts.replay(event);
            approvals.replay(event);
            // `control` may have died before it could act on a tripwire.
            let rule = event.rule.as_ref().filter(|rule| is_stopping_tripwire(&event.reason, rule));
            unheard = rule
                .filter(|_| !sandbox_spec.is_stopped && event.time > sandbox_spec.last_resumed)
                .cloned()
                .or(unheard.take());
            replay(event);
        });
        let mut writer = match opened {
            Err(error) if !is_loss(&error) => return Err(error),
            opened => opened.map_err(|loss| loss.to_string()),
        };
        if let (Ok(writer), Tenancy::OneOfMany) = (&mut writer, kind) {
            writer.rest();
        }
        let withdrawal = match kind {
            Tenancy::UnknownClients => Some(unknown_client(None)),
            _ => unheard.is_some().then(stopped),
        };
        unheard
            .into_iter()
            .for_each(|rule| broker_shared.tell(FromBroker::Tripped(sandbox_spec.id.clone(), rule)));
        let sandbox_state = Arc::new(Self {
            id: sandbox_spec.id.clone(),
            broker_shared: broker_shared.clone(),
            approvals: Mutex::new(approvals),
            open_streams: Mutex::default(),
            ledger: Mutex::new(Ledger::new(writer, accounts, sandbox_spec.signed.clone(), policy.clone())),
            access: RwLock::new(Access::withdrawn(withdrawal)),
            connections: ConcurrencyLimit::default(),
            streams: ConcurrencyLimit::default(),
            pipes: ConcurrencyLimit::default(),
            unknown_clients: (kind == Tenancy::UnknownClients).then(UnknownClients::default),
            kind,
        });
        // A crash can have left events that were never signed.
        if sandbox_state.unflushed().is_some() {
            drop(sandbox_state.ledger());
        }
        sandbox_state.report_failures();
        Ok(sandbox_state)
    }

    /// Whoever takes it may write, so the sandbox is then among those that the periodic tick visits.
    pub(crate) fn ledger(self: &Arc<Self>) -> MutexGuard<'_, Ledger> {
        let mut ledger = self.ledger.lock();
        if ledger.quiet_ticks.replace(0).is_none() {
            self.broker_shared.active.lock().push(Arc::downgrade(self));
        }
        ledger
    }

    /// Returns the event's request id.
    pub(crate) fn record(self: &Arc<Self>, entry: Entry) -> Result<String, Refusal> {
        let mut entry = ConnectionContext::attribute(entry);
        let mut ledger = self.ledger();
        let recorded = ledger.record(&mut entry, When::Now);
        if recorded.as_ref().is_err_and(|failure| failure.reason == Reason::TraceFailed) {
            ledger.unrecorded += 1;
        }
        recorded.map(|()| entry.request.unwrap_or_default())
    }

    /// An end can wait for the tasks that are ready to run, whose events then share one write with it.
    pub(crate) fn record_end_soon(
        self: &Arc<Self>,
        ledger: &mut Ledger,
        end: &mut Entry,
    ) -> Result<(), Refusal> {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else {
            return ledger.record_past_cap(end, When::Now);
        };
        ledger.record_past_cap(end, When::Soon)?;
        if !std::mem::replace(&mut ledger.is_catching_up, true) {
            let sandbox_state = self.clone();
            runtime.spawn(async move {
                tokio::task::yield_now().await;
                let mut ledger = sandbox_state.ledger.lock();
                ledger.is_catching_up = false;
                _ = ledger.catch_up();
            });
        }
        Ok(())
    }

    pub(crate) fn catch_up_to(&self, seq: u64) -> Result<(), Refusal> {
        let mut ledger = self.ledger.lock();
        if ledger.writer.as_ref().is_some_and(|writer| writer.head().seq >= seq) {
            Ok(())
        } else {
            ledger.catch_up()
        }
    }

    /// Writes the events of the packets that wait for their replies. If that fails, those are refused.
    pub(crate) fn catch_up_on_packets(&self) -> Result<(), Refusal> {
        let mut ledger = self.ledger.lock();
        ledger.catch_up().inspect_err(|failure| ledger.take_back_packets(failure))
    }

    /// The head that a flush of this file would put on the disk, if `control` doesn't know it yet.
    pub(crate) fn unflushed(&self) -> Option<(Head, Unflushed)> {
        let mut ledger = self.ledger.lock();
        if let Err(error) = ledger.writer.as_ref()?.check_in_place() {
            ledger.fail(error);
        }
        _ = ledger.catch_up();
        let writer = ledger.writer.as_ref().filter(|writer| *writer.head() != ledger.reported)?;
        Some((writer.head().clone(), writer.unflushed()))
    }

    /// Returns whether the chain is now known to be on the disk up to `head`.
    pub(crate) fn note_flush(&self, head: &Head, result: io::Result<()>) -> bool {
        let mut ledger = self.ledger.lock();
        // Only one of two flushes at once may hear of a failure.
        let is_flushed = result.map_err(|error| ledger.fail(error)).is_ok() && ledger.loss.is_none();
        if is_flushed && head.seq > ledger.reported.seq {
            ledger.reported = head.clone();
        }
        is_flushed
    }

    /// Tells `control` of the events that could not be written. If the chain is lost, it also cuts every stream.
    pub(crate) fn report_failures(&self) {
        let mut ledger = self.ledger.lock();
        let unrecorded = std::mem::take(&mut ledger.unrecorded);
        let loss = ledger.loss.clone().filter(|_| !std::mem::replace(&mut ledger.has_reported_loss, true));
        drop(ledger);
        if unrecorded > 0 {
            self.broker_shared.tell(FromBroker::Unrecorded(self.id.clone(), unrecorded));
        }
        if let Some(loss) = loss {
            self.withdraw(evidence_lost(&loss));
            self.broker_shared.tell(FromBroker::Lost(self.id.clone(), loss));
        }
    }

    pub(crate) fn take_counters(&self) -> Counters {
        std::mem::take(&mut self.ledger.lock().counters)
    }

    /// Returns whether it has now been quiet for more than `timeout` ticks.
    pub(crate) fn rest_if_quiet(&self, timeout: u8) -> bool {
        let mut ledger = self.ledger.lock();
        let is_flushed = ledger
            .writer
            .as_ref()
            .is_none_or(|writer| *writer.head() == ledger.reported && !writer.is_behind());
        let is_busy = self.connections.held() + self.streams.held() > 0 || !is_flushed;
        let ticks = ledger.quiet_ticks.filter(|_| !is_busy).map_or(0, |ticks| ticks + 1);
        ledger.quiet_ticks = Some(ticks).filter(|ticks| *ticks <= timeout);
        if ticks > timeout && self.kind == Tenancy::OneOfMany {
            ledger.writer.iter_mut().for_each(Writer::rest);
            drop(ledger);
            self.latest().inspect(|service| service.rest());
        }
        ticks > timeout
    }

    pub(crate) fn latest(&self) -> Option<Arc<dyn Served>> {
        self.open_streams.lock().latest.as_ref()?.0.upgrade()
    }

    /// From here on, events carry the new profile and policy, and streams that they don't uphold are cut.
    pub(crate) fn put_in_force(&self, service: Arc<dyn Served>, view: &crate::SandboxView) -> Draining {
        self.ledger.lock().set_rules(&view.profile.name, &view.policy);
        let mut open_streams = self.open_streams.lock();
        open_streams.latest = Some((Arc::downgrade(&service), view.generation));
        open_streams.recheck(&*service)
    }

    pub(crate) fn withdrawal(&self) -> Option<Refusal> {
        self.access.read().withdrawal.clone()
    }

    /// Why nothing new may begin.
    pub(crate) fn refusal(&self) -> Option<Refusal> {
        self.withdrawal().or_else(|| self.broker_shared.refusal())
    }

    /// It is cancelled by the next withdrawal.
    pub(crate) fn cut(&self) -> CancellationToken {
        self.access.read().cut.clone()
    }

    /// Cuts every open stream, and refuses whatever comes next with `refusal`.
    pub(crate) fn withdraw(&self, refusal: Refusal) -> Draining {
        let before = std::mem::replace(&mut *self.access.write(), Access::withdrawn(Some(refusal)));
        before.cut.cancel();
        self.open_streams.lock().all()
    }

    /// If it has no access already, its connections since then are only being told so, and are left alone.
    pub(crate) fn stop(&self) -> Draining {
        match self.withdrawal() {
            Some(_) => self.open_streams.lock().all(),
            None => self.withdraw(stopped()),
        }
    }

    /// Nothing more goes through here from now on, and `control` then stops the other brokers.
    pub(crate) fn heed_tripwire(&self, refusal: &Refusal) {
        let Some(rule) =
            refusal.rule.as_deref().filter(|rule| is_stopping_tripwire(refusal.reason.code(), rule))
        else {
            return;
        };
        let mut access = self.access.write();
        if access.withdrawal.is_none() {
            self.broker_shared.tell(FromBroker::Tripped(self.id.clone(), rule.to_owned()));
            std::mem::replace(&mut *access, Access::withdrawn(Some(stopped()))).cut.cancel();
        }
    }

    /// It lifts a stop, and no other withdrawal.
    pub(crate) fn resume(&self) {
        self.access.write().withdrawal.take_if(|refusal| refusal.reason == Reason::SandboxStopped);
    }

    pub(crate) fn mark(&self, step: String) {
        self.ledger.lock().writer.as_mut().map(|writer| writer.set_step(Some(step)));
    }

    /// Lets go of the chain. Returns its end, with the file if that has yet to be flushed.
    pub(crate) fn close(&self) -> Result<(Head, Option<Unflushed>), String> {
        self.unflushed();
        let mut ledger = self.ledger.lock();
        self.broker_shared.leftovers.lock().push(std::mem::take(&mut ledger.counters));
        _ = ledger.catch_up();
        let end = match (ledger.writer.take(), &ledger.loss) {
            (_, Some(loss)) => Err(loss.clone()),
            (None, None) => Ok((ledger.reported.clone(), None)),
            (Some(writer), None) => {
                ledger.unrecorded += writer.last_seq() - writer.head().seq;
                Ok((writer.head().clone(), (*writer.head() != ledger.reported).then(|| writer.unflushed())))
            }
        };
        drop(ledger);
        self.report_failures();
        end
    }
}
