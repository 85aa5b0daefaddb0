//! The `control` process: one loop over what the brokers, the launcher and the operators say. It never waits
//! for a flush, the database, a broker or a credential's file; other threads do.

mod background;
mod broker_link;
mod broker_process;
mod brokers;
mod closing;
mod closing_state;
mod database_worker;
mod granting;
mod history;
mod kill_switch;
mod late_answers;
mod liveness_checks;
mod loss;
mod managed_sandbox;
mod opening;
pub(crate) mod operator;
mod recovery;
mod reviewing;
mod rules;
mod sealing;
mod shutdown;
mod signing;
mod start;
mod status;
mod stop_state;
mod stopping;
mod watchdog;

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use outgate_link::{FromBroker, Question};
use outgate_net::{Identity, ThreadPool};
use outgate_trace::{Entry, EventKind, Role, SandboxId, SigningKey};

use self::background::{Continuation, DatabaseThread};
use self::broker_process::{BrokerProcess, Phase};
use self::closing::{Closings, Sealing};
pub(crate) use self::granting::GRANT_EVENTS;
use self::loss::StateWatch;
use self::managed_sandbox::ManagedSandbox;
use self::opening::Reservation;
use self::operator::Pending;
use self::reviewing::Reviewers;
pub(crate) use self::rules::{ActiveRules, Current};
use self::shutdown::Ending;
use self::signing::Signing;
pub use self::start::{run_alone, run_for_launcher};
pub(crate) use self::status::Status;
use self::stopping::Stopper;
use self::watchdog::Watchdog;
use crate::client::rpc::{self, ControlRequest, RpcClient};
use crate::credentials::{CHECK_INTERVAL, Rotation};
use crate::launch::ToControl;
use crate::telemetry::{Shipper, Webhook};
use crate::{Database, Instance, Launch, Ready, keys};

const TICK: Duration = Duration::from_secs(1);
/// A quarter of a broker's certificate's life.
const RENEW_INTERVAL: Duration = Duration::from_secs(12 * 3600);
const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
/// How many traces are sealed at once. Most of that is waiting for the disk.
const SEALERS: usize = 16;
/// How many stops wait for their brokers at once. The cuts themselves have all been sent.
const WAITERS: usize = 16;

pub(crate) enum LoopEvent {
    Broker(Role, FromBroker),
    /// With how the broker ended.
    Lost(Role, String),
    Launcher(ToControl),
    Operator(ControlRequest, Vec<OwnedFd>, RpcClient),
    Reviewed(SandboxId, Entry),
    ReleaseHeld(SandboxId, Question),
    /// Work on another thread has ended.
    Continue(Continuation),
}

struct Control {
    /// With the configuration that is in force.
    launch: Launch,
    current: Current,
    rotation: Rotation,
    authority: Identity,
    key: Arc<SigningKey>,
    database: DatabaseThread,
    stopper: Stopper,
    state_watch: StateWatch,
    /// The launch's own among them.
    sandboxes: HashMap<SandboxId, ManagedSandbox>,
    by_address: HashMap<IpAddr, SandboxId>,
    /// Pins files by digest, with how many sandboxes have each.
    pins: HashMap<String, (outgate_link::PinsText, usize)>,
    /// When each sandbox next has something due.
    timers: BTreeSet<(SystemTime, SandboxId)>,
    /// What is kept for the opens and claims that the database has yet to store.
    reserved: HashMap<SandboxId, Reservation>,
    closings: Closings,
    sealing: HashMap<SandboxId, Sealing>,
    broker_processes: Vec<BrokerProcess>,
    loop_events: Sender<LoopEvent>,
    signing: Signing,
    sealers: ThreadPool,
    reviewers: Reviewers,
    waiters: ThreadPool,
    /// For short work on files.
    chores: ThreadPool,
    sweeper: ThreadPool,
    shipper: Shipper,
    webhook: Webhook,
    counts: Status,
    /// When `stops/` was last changed, as far as that has been acted on.
    stops_seen: Option<SystemTime>,
    has_been_ready: bool,
    /// Orders that some broker has yet to confirm, and how many there have been.
    pending: Vec<Pending>,
    tickets: u64,
    ending: Option<Ending>,
}

impl Control {
    fn open(
        launch: Launch,
        sockets: Option<Vec<OwnedFd>>,
        process_lookups: Vec<OwnedFd>,
        loop_events: Sender<LoopEvent>,
    ) -> Result<Self> {
        outgate_fence::raise_open_file_limit();
        let (in_force, rotation) = ActiveRules::of(&launch.config, None)?;
        let key = Arc::new(keys::signing_key(&launch.state, launch.signing_key.as_deref())?);
        // Before the sandbox is on record or its stop is read, so that no `stop` falls in between.
        let listener = Instance::bind(&launch.state, &launch.instance, rpc::CONTROL)?;
        let database = DatabaseThread::new(Database::open(&launch.state)?);
        rotation.await_first_readings();

        let mut shares = sockets.map(|all| launch.config.share_out(all));
        let mut process_lookups = process_lookups.into_iter();
        let mut shares = shares.iter_mut().flat_map(|shares| shares.each_mut()).map(std::mem::take);
        let current = Current::new(in_force);
        let mut control = Self {
            broker_processes: Role::BROKERS
                .map(|role| BrokerProcess::new(role, shares.next(), process_lookups.next()))
                .into(),
            database,
            stopper: Stopper::new(&launch.state, loop_events.clone()),
            state_watch: StateWatch::new(&launch)?,
            signing: Signing::new(&launch.state.evidence())?,
            authority: keys::authority(&launch)?,
            shipper: Shipper::new(&launch.state, current.clone()),
            webhook: Webhook::new(current.clone()),
            launch,
            current,
            rotation,
            key,
            sandboxes: HashMap::new(),
            by_address: HashMap::new(),
            pins: HashMap::new(),
            timers: BTreeSet::new(),
            sealing: HashMap::new(),
            loop_events,
            reserved: HashMap::new(),
            closings: Closings::default(),
            sealers: ThreadPool::new(SEALERS),
            reviewers: Reviewers::default(),
            waiters: ThreadPool::new(WAITERS),
            chores: ThreadPool::new(1),
            sweeper: ThreadPool::new(1),
            counts: Status::default(),
            stops_seen: None,
            has_been_ready: false,
            pending: Vec::new(),
            tickets: 0,
            ending: None,
        };
        control.take_up_sandboxes()?;
        control.listen(listener)?;
        Ok(control)
    }

    fn run(mut self, inbox: &Receiver<LoopEvent>, on_ready: impl Fn(Ready)) -> Result<()> {
        let mut next_tick = Instant::now();
        let mut next_reading = Instant::now();
        let mut next_sweep = Instant::now();
        let mut last_renewal = SystemTime::now();
        let watchdog = Watchdog::start()?;
        loop {
            watchdog.note_progress();
            let now = Instant::now();
            if now >= next_reading {
                next_reading = now + CHECK_INTERVAL;
                self.rotate();
            }
            if now >= next_tick {
                next_tick = now + TICK;
                self.flush_and_sign();
                self.heed_stop_files();
                self.watch_state();
                self.retry_stores();
                self.answer_stalled_closes();
            }
            if now >= next_sweep {
                next_sweep = now + SWEEP_INTERVAL;
                self.sweep();
            }
            // By the wall clock, which runs on while a laptop sleeps.
            if last_renewal.elapsed().is_ok_and(|age| age > RENEW_INTERVAL) {
                last_renewal = SystemTime::now();
                self.renew_certificates()?;
            }
            self.heed_timers();
            self.fill_broker_processes()?;
            match self.go_on_ending() {
                Ok(false) => {}
                Ok(true) => {
                    // Nothing is served any more, and the last receipt takes as long as its trace is large.
                    drop(watchdog);
                    return self.finish();
                }
                Err(error) => return self.abandon(error),
            }

            let retries =
                self.broker_processes.iter().filter_map(|broker_process| match broker_process.phase {
                    Phase::Absent { until } => Some(until),
                    _ => None,
                });
            let due = self
                .timers
                .first()
                .map(|(time, _)| time.duration_since(SystemTime::now()).unwrap_or_default());
            let wake = retries
                .chain(self.rotation.can_change().then_some(next_reading))
                .chain(due.map(|left| now + left.min(TICK)))
                .fold(next_tick, Instant::min);
            if let Ok(loop_event) = inbox.recv_timeout(wake.saturating_duration_since(now))
                && let Err(error) = self.handle(loop_event, &on_ready)
            {
                return self.abandon(error);
            }
        }
    }

    fn handle(&mut self, loop_event: LoopEvent, on_ready: &impl Fn(Ready)) -> Result<()> {
        match loop_event {
            LoopEvent::Launcher(ToControl::Started(detail)) => {
                self.note_own(Entry { detail, ..Entry::new(EventKind::SandboxStart, &self.launch.subject) })
            }
            LoopEvent::Launcher(ToControl::Close(detail)) => self.begin_ending(detail, None),
            LoopEvent::Broker(role, news) => self.hear(role, news, on_ready)?,
            LoopEvent::Lost(role, status) => self.lose(role, &status)?,
            LoopEvent::Operator(order, descriptors, caller) => self.obey(order, descriptors, caller),
            LoopEvent::Reviewed(id, entry) => self.note(&id, entry),
            LoopEvent::ReleaseHeld(id, question) => self.asked(&id, question),
            LoopEvent::Continue(Continuation(then)) => then(self),
        }
        Ok(())
    }

    /// For what has happened whether or not it can be written. On a full disk the event waits for room.
    fn note(&mut self, id: &SandboxId, entry: Entry) {
        let Some(managed) = self.sandboxes.get_mut(id) else { return };
        let written = managed.note(entry);
        self.signing.grew(id);
        if let Err(error) = written {
            self.heed_error(id, &error);
        }
    }

    fn note_own(&mut self, entry: Entry) {
        self.note(&self.launch.sandbox.clone(), entry);
    }

    /// For what may happen only once it is written. Does nothing for a sandbox that has been sealed.
    fn record(&mut self, id: &SandboxId, entry: Entry) -> std::io::Result<()> {
        let Some(managed) = self.sandboxes.get_mut(id) else { return Ok(()) };
        managed.record(entry).map(|()| self.signing.grew(id)).inspect_err(|error| self.heed_error(id, error))
    }

    fn heed_timers(&mut self) {
        let now = SystemTime::now();
        while let Some((_, id)) = self.timers.first().filter(|(time, _)| *time <= now).cloned() {
            self.timers.pop_first();
            self.expire_grants(&id, now);
            self.expire_lease(&id, now);
            self.lapse_liveness(&id, now);
            self.retry_review(&id, now);
            self.schedule(&id);
            self.seal_if_done(&id);
        }
    }

    fn schedule(&mut self, id: &SandboxId) {
        let Some(managed) = self.sandboxes.get_mut(id) else { return };
        let grants_end = self.stopper.switch.grants(id).into_iter().map(|grant| grant.expires);
        let next = grants_end.chain(managed.next_due()).min();
        if let Some(earlier) = std::mem::replace(&mut managed.timer, next) {
            self.timers.remove(&(earlier, id.clone()));
        }
        self.timers.extend(next.map(|time| (time, id.clone())));
    }

    fn sweep(&self) {
        let policy = self.current.policy();
        let state = self.launch.state.clone();
        if policy.trace_retention.or(policy.recording_retention).is_some()
            || policy.profiles.values().any(|profile| profile.upload.is_some())
        {
            self.sweeper.run(move || {
                let artifacts = crate::purge_expired(&state).unwrap_or_else(|error| vec![Err(error)]);
                let failures = artifacts
                    .into_iter()
                    .filter_map(Result::err)
                    .chain(crate::purge_traces(&state).err())
                    .chain(crate::purge_recordings(&state).err());
                for error in failures {
                    tracing::warn!("{error:#}");
                }
            });
        }
    }
}
