//! The supervisor's record of one sandbox. It keeps no descriptor open between events.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::SystemTime;

use outgate_link::{SandboxRules, SandboxSpec};
use outgate_policy::{Listen, Policy, Profile};
use outgate_trace::{
    Entry, EventKind, Evidence, HeadLog, Problem, Role, SandboxId, SigningKey, Stamp, When, Writer,
    check_exists,
};

use super::closing_state::Closing;
use super::history::History;
use super::reviewing::Review;
use crate::database::leases::{Lease, SandboxEnd};
use crate::evidence::totals::Totals;

pub(super) struct ManagedSandbox {
    pub(super) id: SandboxId,
    pub(super) labels: BTreeMap<String, String>,
    pub(super) profile: Arc<Profile>,
    pub(super) chain: Writer,
    pub(super) heads: HeadLog,
    pub(super) history: History,
    /// A flush of `chain` has failed, so no later one shows that its lines are on the disk.
    pub(super) is_unflushable: bool,
    /// The event that says that a damaged end of the heads was set aside, until it is recorded.
    pub(super) repair: Option<Entry>,
    /// `None` for the launch's own.
    pub(super) lease: Option<Lease>,
    /// When it is closed, unless its lease is renewed.
    pub(super) lapses: Option<SystemTime>,
    /// Those of an attached sandbox, once its `attach` has sent them.
    pub(super) sockets: Option<Listen<Vec<Arc<OwnedFd>>>>,
    pub(super) review: Review,
    pub(super) closing: Option<Closing>,
    /// Why some broker's chain can't be sealed.
    pub(super) damage: Option<String>,
    /// Its place among `control`'s timers.
    pub(super) timer: Option<SystemTime>,
    /// For the index, once its receipt has been made.
    pub(super) totals: Option<Box<Totals>>,
}

impl ManagedSandbox {
    pub(super) fn open(
        evidence: &Evidence,
        key: &Arc<SigningKey>,
        id: &SandboxId,
        labels: &BTreeMap<String, String>,
        policy: &Policy,
        profile: &Arc<Profile>,
    ) -> io::Result<Self> {
        // The heads are made first.
        if evidence.file(Role::Control, id).exists() {
            check_exists(&evidence.heads_file(id))?;
        }
        let (heads, repair) = HeadLog::open(evidence, id, key.clone())?;
        let stamp = Stamp {
            role: Role::Control,
            sandbox: id.clone(),
            profile: profile.name.clone(),
            policy: policy.digest.clone(),
        };
        let mut scanned = HashSet::new();
        let mut step = None;
        let mut history = History::default();
        if heads.is_sealed() {
            check_unaltered(evidence, id, &heads)?;
        }
        let mut chain = Writer::open(evidence, stamp, &heads.head(Role::Control), |event| {
            scanned.extend((event.kind() == EventKind::ArtifactScan).then(|| event.request.clone()));
            step.clone_from(&event.step);
            history.replay(event);
        })?;
        chain.set_step(step);
        chain.rest();
        Ok(Self {
            id: id.clone(),
            labels: labels.clone(),
            profile: profile.clone(),
            chain,
            heads,
            history,
            is_unflushable: false,
            repair,
            lease: None,
            lapses: None,
            sockets: None,
            review: Review::new(id, scanned),
            closing: None,
            damage: None,
            timer: None,
            totals: None,
        })
    }

    pub(super) fn record(&mut self, entry: Entry) -> io::Result<()> {
        let event = self.chain.append(entry);
        self.chain.rest();
        event.map(|event| self.apply(&event))
    }

    /// If the event can't be written now, it waits for [`Self::catch_up`] or the next one.
    pub(super) fn note(&mut self, mut entry: Entry) -> io::Result<()> {
        self.chain.add(&mut entry, When::Eventually)?;
        let event = self.chain.last_event()?;
        self.apply(&event);
        self.catch_up()
    }

    /// Logs an event that has just been added to the chain, and brings the history up to date with it.
    fn apply(&mut self, event: &outgate_trace::Event) {
        tracing::info!(sandbox = %self.id, about = event.target, "{}", event.kind().name());
        self.history.replay(event);
    }

    pub(super) fn catch_up(&mut self) -> io::Result<()> {
        let written = self.chain.catch_up();
        self.chain.rest();
        written
    }

    /// Fails with a loss if one of its files has been removed, or one of `control`'s own changed.
    pub(super) fn check_files(&self, evidence: &Evidence) -> io::Result<()> {
        self.heads.check_in_place()?;
        self.chain.check_in_place()?;
        if self.history.signed_scans > 0 {
            let decisions = evidence.decisions_file(&self.id);
            check_exists(&decisions)?;
            if decisions.metadata()?.len() == 0 {
                return Err(Problem::new(&decisions, 0, "it was emptied").into());
            }
        }
        let mut written = Role::BROKERS.into_iter().filter(|role| self.heads.head(*role).seq > 0);
        written.try_for_each(|role| check_exists(&evidence.file(role, &self.id)))
    }

    pub(super) fn end(&mut self, is_sealed: bool, policy: &Policy) -> SandboxEnd {
        SandboxEnd {
            is_sealed,
            retention: policy.trace_retention,
            recording_retention: policy.recording_retention.filter(|_| self.history.is_recorded),
            totals: self.totals.take(),
        }
    }

    pub(super) fn rules(&self) -> SandboxRules {
        SandboxRules { profile: self.profile.name.clone(), task: self.history.task_rules.clone() }
    }

    /// The kill switch fills in whether it is stopped, and its grants.
    pub(super) fn sandbox_spec(&self, role: Role) -> SandboxSpec {
        let mut open_options =
            self.lease.as_ref().map(|lease| lease.open_options.clone()).unwrap_or_default();
        // The broker is to find its chain's end, and no client is to be taken for it meanwhile.
        if self.closing.is_some() {
            (open_options.addresses, open_options.token_sha256, open_options.pins) = (Vec::new(), None, None);
            open_options.liveness = None;
        }
        SandboxSpec {
            id: self.id.clone(),
            rules: self.rules(),
            step: self.chain.step().map(str::to_owned),
            is_stopped: false,
            last_resumed: self.history.last_resumed.clone(),
            signed: self.heads.head(role),
            expires: self.lease.as_ref().and_then(|lease| lease.expires),
            loss: self.history.loss.clone(),
            grants: Vec::new(),
            open_options,
            is_recorded: self.history.is_recorded,
            replay: self.history.replay.clone(),
        }
    }

    pub(super) fn next_due(&self) -> Option<SystemTime> {
        let end = match &self.closing {
            Some(closing) => closing.timeout_ends,
            None => self.lease.iter().filter_map(|lease| lease.expires).chain(self.lapses).min(),
        };
        end.into_iter().chain(self.review.retry_at).min()
    }
}

/// Going on after a pause would sign whatever was added while the trace lay sealed.
fn check_unaltered(evidence: &Evidence, id: &SandboxId, heads: &HeadLog) -> io::Result<()> {
    for role in Role::ALL {
        check_exists(&evidence.file(role, id))?;
        if !evidence.ends_at(id, role, &heads.head(role))? {
            let why = format!("its trace was altered while it was paused; see `outgate trace verify {id}`");
            return Err(io::Error::new(io::ErrorKind::InvalidData, why));
        }
    }
    Ok(())
}
