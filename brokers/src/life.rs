//! What a broker holds of one sandbox through every profile and policy: its chain, its budgets, its
//! open streams, and whether it has access at all.

use std::io;
use std::sync::Arc;

use outgate_policy::{Policy, Reason, Refusal, is_stopping_tripwire};
use outgate_trace::{Entry, Event, Head, SandboxId, Stamp, Unflushed, When, Writer, is_loss};
use parking_lot::{Mutex, MutexGuard, RwLock};
use tokio_util::sync::CancellationToken;

use crate::approvals::Approvals;
use crate::caller::Caller;
use crate::hub::Hub;
use crate::ledger::{Books, Ledger, Tally, evidence_lost, stopped};
use crate::link::{Admission, FromBroker};
use crate::places::Places;
use crate::stakes::{Ending, Served, Stakes};
use crate::strangers::{Strangers, unknown_client};

/// The locks are taken in the order of the fields, if together.
pub(crate) struct Life {
    pub(crate) id: SandboxId,
    pub(crate) hub: Arc<Hub>,
    pub(crate) approvals: Mutex<Approvals>,
    pub(crate) stakes: Mutex<Stakes>,
    ledger: Mutex<Ledger>,
    access: RwLock<Access>,
    pub(crate) connections: Places,
    /// Work that has no connection of its own: requests over HTTP/2, and look-ups.
    pub(crate) streams: Places,
    pub(crate) pipes: Places,
    /// If it stands for every client that no sandbox has claimed.
    pub(crate) strangers: Option<Strangers>,
    kind: Tenancy,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tenancy {
    Sole,
    Strangers,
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

impl Life {
    /// The caller then gives it the step, the grants and any withdrawal, which may change while the chain is read.
    pub(crate) fn open(
        hub: &Arc<Hub>,
        (admission, kind): (&Admission, Tenancy),
        policy: &Arc<Policy>,
        mut replay: impl FnMut(&Event),
    ) -> io::Result<Arc<Self>> {
        let stamp = Stamp {
            role: hub.role,
            sandbox: admission.id.clone(),
            profile: admission.profile.clone(),
            policy: policy.digest.clone(),
        };
        let (mut books, mut unheard) = (Books::default(), None);
        let mut approvals = Approvals::default();
        let opened = Writer::open(&hub.evidence, stamp, &admission.signed, |event| {
            books.replay(event);
            approvals.replay(event);
            // `control` may have died before it could act on a tripwire.
            let rule = event.rule.as_ref().filter(|rule| is_stopping_tripwire(&event.reason, rule));
            unheard = rule
                .filter(|_| !admission.is_stopped && event.time > admission.last_resumed)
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
            Tenancy::Strangers => Some(unknown_client(None)),
            _ => unheard.is_some().then(stopped),
        };
        unheard.into_iter().for_each(|rule| hub.tell(FromBroker::Tripped(admission.id.clone(), rule)));
        let life = Arc::new(Self {
            id: admission.id.clone(),
            hub: hub.clone(),
            approvals: Mutex::new(approvals),
            stakes: Mutex::default(),
            ledger: Mutex::new(Ledger::new(writer, books, admission.signed.clone(), policy.clone())),
            access: RwLock::new(Access::withdrawn(withdrawal)),
            connections: Places::default(),
            streams: Places::default(),
            pipes: Places::default(),
            strangers: (kind == Tenancy::Strangers).then(Strangers::default),
            kind,
        });
        // A crash can have left events that were never signed.
        if life.unflushed().is_some() {
            drop(life.ledger());
        }
        life.report_failures();
        Ok(life)
    }

    /// Whoever takes it may write, so the sandbox is then among those that the hub looks after.
    pub(crate) fn ledger(self: &Arc<Self>) -> MutexGuard<'_, Ledger> {
        let mut ledger = self.ledger.lock();
        if ledger.quiet_ticks.replace(0).is_none() {
            self.hub.active.lock().push(Arc::downgrade(self));
        }
        ledger
    }

    /// Returns the event's request id.
    pub(crate) fn record(self: &Arc<Self>, entry: Entry) -> Result<String, Refusal> {
        let mut entry = Caller::attribute(entry);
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
            let life = self.clone();
            runtime.spawn(async move {
                tokio::task::yield_now().await;
                let mut ledger = life.ledger.lock();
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
            self.hub.tell(FromBroker::Unrecorded(self.id.clone(), unrecorded));
        }
        if let Some(loss) = loss {
            self.withdraw(evidence_lost(&loss));
            self.hub.tell(FromBroker::Lost(self.id.clone(), loss));
        }
    }

    pub(crate) fn take_tally(&self) -> Tally {
        std::mem::take(&mut self.ledger.lock().tally)
    }

    /// Returns whether it has now been quiet for more than `patience` ticks.
    pub(crate) fn rest_if_quiet(&self, patience: u8) -> bool {
        let mut ledger = self.ledger.lock();
        let is_flushed = ledger
            .writer
            .as_ref()
            .is_none_or(|writer| *writer.head() == ledger.reported && !writer.is_behind());
        let is_busy = self.connections.held() + self.streams.held() > 0 || !is_flushed;
        let ticks = ledger.quiet_ticks.filter(|_| !is_busy).map_or(0, |ticks| ticks + 1);
        ledger.quiet_ticks = Some(ticks).filter(|ticks| *ticks <= patience);
        if ticks > patience && self.kind == Tenancy::OneOfMany {
            ledger.writer.iter_mut().for_each(Writer::rest);
            drop(ledger);
            self.latest().inspect(|service| service.rest());
        }
        ticks > patience
    }

    pub(crate) fn latest(&self) -> Option<Arc<dyn Served>> {
        self.stakes.lock().latest.as_ref()?.0.upgrade()
    }

    /// From here on, events carry the new profile and policy, and streams that they don't uphold are cut.
    pub(crate) fn put_in_force(&self, service: Arc<dyn Served>, view: &crate::Sandbox) -> Ending {
        self.ledger.lock().set_rules(&view.profile.name, &view.policy);
        let mut stakes = self.stakes.lock();
        stakes.latest = Some((Arc::downgrade(&service), view.generation));
        stakes.recheck(&*service)
    }

    pub(crate) fn withdrawal(&self) -> Option<Refusal> {
        self.access.read().withdrawal.clone()
    }

    /// Why nothing new may begin.
    pub(crate) fn refusal(&self) -> Option<Refusal> {
        self.withdrawal().or_else(|| self.hub.refusal())
    }

    /// It is cancelled by the next withdrawal.
    pub(crate) fn cut(&self) -> CancellationToken {
        self.access.read().cut.clone()
    }

    /// Cuts every open stream, and refuses whatever comes next with `refusal`.
    pub(crate) fn withdraw(&self, refusal: Refusal) -> Ending {
        let before = std::mem::replace(&mut *self.access.write(), Access::withdrawn(Some(refusal)));
        before.cut.cancel();
        self.stakes.lock().all()
    }

    /// If it has no access already, its connections since then are only being told so, and are left alone.
    pub(crate) fn stop(&self) -> Ending {
        match self.withdrawal() {
            Some(_) => self.stakes.lock().all(),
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
            self.hub.tell(FromBroker::Tripped(self.id.clone(), rule.to_owned()));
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
        self.hub.leftovers.lock().push(std::mem::take(&mut ledger.tally));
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
