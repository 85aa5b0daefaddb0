//! The state of one sandbox that outlasts any profile or policy: its chain, its budgets, its grants and its open
//! streams.

use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use outgate_link::{FromBroker, Grant, SandboxSpec};
use outgate_policy::{Policy, Reason, Refusal, is_stopping_tripwire};
use outgate_trace::recording::RECORDING_ROLES;
use outgate_trace::{
    Entry, Event, Head, LogError, Outcome, SandboxId, Stamp, Unflushed, When, Writer, is_loss,
};
use parking_lot::{Mutex, MutexGuard};

use super::budget::BudgetAccounts;
use super::grants::Approvals;
use super::ledger::{Counters, Ledger, RecentRefusals};
use super::open_streams::{Draining, OpenStreams};
use super::unknown_clients::UnknownClients;
use crate::access::Access;
use crate::concurrency_limit::ConcurrencyLimit;
use crate::recording::{Player, Recorder};
use crate::refusals::evidence_lost;
use crate::shared::BrokerShared;

/// A timer's clock stands still while the machine sleeps, so a long wait looks at the wall clock this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// One sandbox's state in a broker, once its chain has been read.
///
/// The locks are taken in the order of the fields, if together.
pub(crate) struct SandboxState {
    pub(crate) id: SandboxId,
    pub(crate) tenancy: ClientScope,
    pub(crate) shared: Arc<BrokerShared>,
    pub(crate) approvals: Mutex<Approvals>,
    pub(crate) open_streams: OpenStreams,
    ledger: Mutex<Ledger>,
    active: Arc<ActiveSandboxes>,
    pub(crate) access: Arc<Access>,
    pub(crate) connections: ConcurrencyLimit,
    /// Work that has no connection of its own: requests over HTTP/2, and look-ups.
    pub(crate) streams: ConcurrencyLimit,
    pub(crate) pipes: ConcurrencyLimit,
    /// If it stands for every client that no sandbox has claimed.
    pub(crate) unknown_clients: Option<UnknownClients>,
    pub(crate) recorder: Option<Arc<Recorder>>,
    pub(crate) is_replaying: bool,
    /// `None` too in a broker that keeps no recording.
    pub(crate) player: Option<Player>,
}

/// What a sandbox's state is opened from.
pub(crate) struct StateSource<'a> {
    pub(crate) shared: &'a Arc<BrokerShared>,
    pub(crate) active: &'a Arc<ActiveSandboxes>,
    pub(crate) spec: &'a SandboxSpec,
    pub(crate) tenancy: ClientScope,
    pub(crate) access: &'a Arc<Access>,
    pub(crate) policy: &'a Arc<Policy>,
}

/// The sandboxes that have had an event since they last went quiet. The periodic flush visits only these.
#[derive(Default)]
pub(crate) struct ActiveSandboxes(Mutex<Vec<Weak<SandboxState>>>);

impl ActiveSandboxes {
    pub(crate) fn add(&self, state: &Arc<SandboxState>) {
        self.0.lock().push(Arc::downgrade(state));
    }

    pub(crate) fn take(&self) -> Vec<Arc<SandboxState>> {
        let taken = std::mem::take(&mut *self.0.lock());
        taken.iter().filter_map(Weak::upgrade).collect()
    }
}

/// Which of a broker's clients a sandbox stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ClientScope {
    /// All of them, as under `run`.
    Sole,
    /// Those of an appliance that belong to no open sandbox.
    UnknownClients,
    /// Those of an appliance that have its address or its token.
    OneOfMany,
}

impl SandboxState {
    /// Reads the sandbox's chain, and shows each event to `replay`.
    ///
    /// The caller then gives it the step and the grants, which may change meanwhile.
    pub(crate) fn open(source: StateSource<'_>, mut replay: impl FnMut(&Event)) -> io::Result<Arc<Self>> {
        let StateSource { shared, active, spec, tenancy, access, policy } = source;
        let stamp = Stamp {
            role: shared.spec.role,
            sandbox: spec.id.clone(),
            profile: spec.rules.profile.clone(),
            policy: policy.digest.clone(),
        };
        let mut accounts = BudgetAccounts::default();
        let mut refusals = RecentRefusals::default();
        let mut approvals = Approvals::default();
        let mut unheeded_tripwire = None;
        let role = shared.spec.role;
        let is_recorded = spec.is_recorded && RECORDING_ROLES.contains(&role);
        let recorder =
            is_recorded.then(|| Recorder::open(shared.evidence.recording(role, &spec.id))).transpose()?;
        let mut player = spec.replay.as_ref().and_then(|replay| {
            let (_, index) = replay.indexes.iter().find(|(known, _)| *known == role)?;
            Some(Player::new(shared.evidence.replayed_files(role, replay), index.clone()))
        });
        let opened = Writer::open(&shared.evidence, stamp, &spec.signed, |event| {
            accounts.replay(event);
            approvals.replay(event);
            recorder.iter().for_each(|recorder| recorder.count(event));
            player.iter_mut().for_each(|player| player.count(event));
            if event.outcome != Outcome::Allow {
                refusals.add(event.clone());
            }
            // `control` may have died before it could act on a tripwire.
            if let Some(rule) = &event.rule
                && is_stopping_tripwire(&event.reason, rule)
                && !spec.is_stopped
                && event.time > spec.last_resumed
            {
                unheeded_tripwire = Some(rule.clone());
            }
            replay(event);
        });
        let mut writer = match opened {
            Err(error) if !is_loss(&error) => return Err(error),
            opened => opened.map_err(|loss| loss.to_string()),
        };
        if let (Ok(writer), ClientScope::OneOfMany) = (&mut writer, tenancy) {
            writer.rest();
        }
        if let Some(rule) = unheeded_tripwire {
            access.stop(|| {});
            shared.tell(FromBroker::Tripped(spec.id.clone(), rule));
        }
        let state = Arc::new(Self {
            id: spec.id.clone(),
            tenancy,
            shared: shared.clone(),
            approvals: Mutex::new(approvals),
            open_streams: OpenStreams::default(),
            ledger: Mutex::new(Ledger::new(writer, accounts, refusals, spec.signed.clone(), policy.clone())),
            active: active.clone(),
            access: access.clone(),
            connections: ConcurrencyLimit::default(),
            streams: ConcurrencyLimit::default(),
            pipes: ConcurrencyLimit::default(),
            unknown_clients: (tenancy == ClientScope::UnknownClients).then(UnknownClients::default),
            recorder: recorder.map(Arc::new),
            is_replaying: spec.replay.is_some(),
            player,
        });
        // A crash can have left events that were never signed.
        if state.unflushed().is_some() {
            drop(state.ledger());
        }
        state.report_failures();
        Ok(state)
    }

    /// Whoever takes it may write, so the sandbox is then among those that the periodic tick visits.
    pub(crate) fn ledger(self: &Arc<Self>) -> MutexGuard<'_, Ledger> {
        let mut ledger = self.ledger.lock();
        if ledger.quiet_ticks.replace(0).is_none() {
            self.active.add(self);
        }
        ledger
    }

    /// Writes an event at once.
    pub(crate) fn record(self: &Arc<Self>, mut entry: Entry) -> Result<(), Refusal> {
        let mut ledger = self.ledger();
        let recorded = ledger.record(&mut entry, When::Now);
        if recorded.as_ref().is_err_and(|failure| failure.reason == Reason::TraceFailed) {
            ledger.unrecorded += 1;
        }
        recorded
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
            let state = self.clone();
            runtime.spawn(async move {
                tokio::task::yield_now().await;
                let mut ledger = state.ledger.lock();
                ledger.is_catching_up = false;
                ledger.catch_up().or_log("events wait to be written");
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
        ledger.catch_up().or_log("events wait to be written");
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
            self.shared.tell(FromBroker::Unrecorded(self.id.clone(), unrecorded));
        }
        if let Some(loss) = loss {
            self.access.withdraw(evidence_lost(&loss));
            self.shared.tell(FromBroker::Lost(self.id.clone(), loss));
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
        if ticks > timeout
            && self.tenancy == ClientScope::OneOfMany
            && let Some(writer) = &mut ledger.writer
        {
            writer.rest();
        }
        ticks > timeout
    }

    /// Why nothing new may begin.
    pub(crate) fn refusal(&self) -> Option<Refusal> {
        self.access.withdrawal().or_else(|| self.shared.refusal())
    }

    /// Nothing more goes through here from now on, and `control` then stops the other brokers.
    pub(crate) fn heed_tripwire(&self, refusal: &Refusal) {
        let Some(rule) =
            refusal.rule.as_deref().filter(|rule| is_stopping_tripwire(refusal.reason.code(), rule))
        else {
            return;
        };
        self.access.stop(|| self.shared.tell(FromBroker::Tripped(self.id.clone(), rule.to_owned())));
    }

    /// Replaces the grants, and cuts the streams of those that have gone.
    pub(crate) fn set_grants(self: &Arc<Self>, grants: Vec<Grant>) -> Draining {
        let mut approvals = self.approvals.lock();
        for expires in approvals.replace_grants(grants) {
            // Its streams end on time, whatever `control` is doing.
            let state = Arc::downgrade(self);
            self.shared.runtime.spawn(async move {
                sleep_until(expires).await;
                if let Some(state) = state.upgrade() {
                    let approvals = state.approvals.lock();
                    state.open_streams.recheck_grants(|id| approvals.why_gone(id));
                }
            });
        }
        self.open_streams.recheck_grants(|id| approvals.why_gone(id))
    }

    /// Tells `control` of the questions that have been asked again since the last call.
    pub(crate) fn repeat_questions(&self) {
        for (question, _) in self.approvals.lock().open.values_mut().filter(|(known, _)| known.requests > 0) {
            self.shared.tell(FromBroker::Asked(self.id.clone(), question.clone()));
            question.requests = 0;
        }
    }

    /// Later events carry this profile and policy.
    pub(crate) fn set_rules(&self, profile: &str, policy: &Arc<Policy>) {
        self.ledger.lock().set_rules(profile, policy);
    }

    pub(crate) fn mark(&self, step: String) {
        if let Some(writer) = &mut self.ledger.lock().writer {
            writer.set_step(Some(step));
        }
    }

    /// Lets go of the chain. Returns its end, with the file if that has yet to be flushed.
    pub(crate) fn close(&self) -> Result<(Head, Option<Unflushed>), String> {
        self.unflushed();
        let mut ledger = self.ledger.lock();

        ledger.catch_up().or_log("events wait to be written");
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

/// Sleeps until the wall clock shows `time`.
pub(crate) async fn sleep_until(time: SystemTime) {
    while let Ok(left) = time.duration_since(SystemTime::now()) {
        tokio::time::sleep(left.clamp(Duration::from_millis(1), LONGEST_SLEEP)).await;
    }
}
