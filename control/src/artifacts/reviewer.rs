//! The background job that has one sandbox's uploads scanned, and releases those that the policy allows.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::Result;
use outgate_link::Question;
use outgate_policy::{Hold, HoldKind, Kind, Policy};
use outgate_trace::{
    Artifact, Entry, EventKind, Outcome, Role, SandboxId, SigningKey, field, reason, shorten,
};
use outgate_workers::Verdict;
use serde_json::json;

use super::{Actor, Catalogue, Exit, Item, ItemStatus, Released};
use crate::State;
use crate::supervisor::{Current, LoopEvent};

/// After a destination fails. It doubles with each failure in a row.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// After this, no further scan is begun until the other sandboxes have had a turn.
const TURN: Duration = Duration::from_secs(2);
/// How long a scan may take in the quick lane. One that takes longer starts again in the slow one.
const QUICK_SCAN: Duration = Duration::from_secs(1);

/// A kind of turn. Each kind has threads of its own, so a slow scan or destination delays only its like.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum JobKind {
    /// Reads the new uploads, and scans until one takes too long.
    Quick,
    Slow,
    Release,
}

/// What a turn needs of `control`.
pub(crate) struct ReviewContext {
    pub(crate) state: State,
    pub(crate) current: Current,
    pub(crate) key: Arc<SigningKey>,
    pub(crate) loop_events: Sender<LoopEvent>,
}

/// Between its turns it holds no descriptor and no worker.
pub(crate) struct Reviewer {
    id: SandboxId,
    /// The artifacts whose scans are in the trace already.
    noted: HashSet<String>,
    /// How much of the upload broker's chain has been read.
    offset: u64,
    to_scan: VecDeque<Artifact>,
    /// By the destination's name.
    to_release: HashMap<String, Queue>,
    /// Whether the first of `to_scan` has proved too slow for the quick lane.
    is_next_slow: bool,
    has_failed: bool,
}

struct Queue {
    items: VecDeque<Item>,
    next_try: Instant,
    pause: Duration,
}

struct ReviewJob<'a> {
    catalogue: Catalogue,
    current: &'a Current,
    loop_events: &'a Sender<LoopEvent>,
}

impl Reviewer {
    pub(crate) fn new(id: &SandboxId, noted: HashSet<String>) -> Self {
        let (to_scan, to_release) = Default::default();
        Self { id: id.clone(), noted, offset: 0, to_scan, to_release, is_next_slow: false, has_failed: false }
    }

    /// How long until it should have another turn, even if nothing more is uploaded.
    pub(crate) fn pause(&self) -> Option<Duration> {
        let waiting = self.to_release.values().filter(|queue| !queue.items.is_empty());
        let pauses = waiting.map(|queue| queue.next_try.saturating_duration_since(Instant::now()));
        pauses.chain(self.has_failed.then_some(FIRST_PAUSE)).min().map(|pause| pause.max(FIRST_PAUSE))
    }

    /// The turn that it needs straight after one in the lane `last`. Scans and releases alternate.
    pub(crate) fn next_lane(&self, last: JobKind, is_last: bool) -> Option<JobKind> {
        let is_last = is_last && self.to_scan.is_empty();
        let is_due = |queue: &Queue| !queue.items.is_empty() && (is_last || Instant::now() >= queue.next_try);
        match () {
            _ if self.has_failed => None,
            _ if last != JobKind::Release && self.to_release.values().any(is_due) => Some(JobKind::Release),
            _ if self.to_scan.is_empty() => None,
            _ => Some(if self.is_next_slow { JobKind::Slow } else { JobKind::Quick }),
        }
    }

    pub(crate) fn take_turn(&mut self, surroundings: &ReviewContext, lane: JobKind, is_last: bool) {
        let worked = self.work(surroundings, lane, is_last);
        if let (Err(error), false) = (&worked, self.has_failed) {
            tracing::warn!("uploads of {} wait unscanned or unreleased: {error:#}", self.id);
        }
        self.has_failed = worked.is_err();
    }

    fn work(&mut self, surroundings: &ReviewContext, lane: JobKind, is_last: bool) -> Result<()> {
        let ReviewContext { state, current, key, loop_events } = surroundings;
        let mut tail = state.evidence().tail(&self.id, Role::UploadBroker, self.offset)?;
        while let Some((event, _)) = tail.read()? {
            self.to_scan.extend(Artifact::from_event(&event));
            self.offset = tail.offset();
        }
        if lane == JobKind::Quick && (self.to_scan.is_empty() || self.is_next_slow) {
            return Ok(());
        }
        let mut turn = ReviewJob { catalogue: Catalogue::open(state, &self.id)?, current, loop_events };
        turn.catalogue.log.use_key(key.clone());
        if lane == JobKind::Release {
            return self.release_due(&mut turn, is_last && self.to_scan.is_empty());
        }
        let began = Instant::now();
        while let Some(artifact) = self.to_scan.front().cloned().filter(|_| began.elapsed() < TURN) {
            self.is_next_slow =
                !self.scan(&mut turn, artifact, (lane == JobKind::Quick).then_some(QUICK_SCAN))?;
            if self.is_next_slow {
                break;
            }
            self.to_scan.pop_front();
        }
        Ok(())
    }

    /// Returns whether it was done within `limit`.
    fn scan(
        &mut self,
        turn: &mut ReviewJob<'_>,
        artifact: Artifact,
        limit: Option<Duration>,
    ) -> Result<bool> {
        // After a reload, the policy reaches the database a moment later than the brokers.
        let in_force = turn.current.get();
        if artifact.policy == in_force.terms.policy.digest
            && turn.catalogue.stored_terms(&artifact.policy)?.is_none()
        {
            turn.catalogue.keep(&in_force.terms)?;
        }
        let mut item = turn.catalogue.item(artifact, None)?;
        if !self.noted.contains(&item.artifact.id) && item.status() != ItemStatus::Purged {
            if !turn.catalogue.scan_within(&mut item, limit)? {
                return Ok(false);
            }
            _ = turn.loop_events.send(LoopEvent::Reviewed(self.id.clone(), scan_entry(&item)));
        }
        // The policy that it came under must name the destination. The one in force is asked at the release.
        let policy = turn.catalogue.terms(&item.artifact.policy)?.policy;
        let is_cleared = item.verdict() == Verdict::Clean && item.status() == ItemStatus::Quarantined;
        match kind_of(&policy, &item).filter(|_| is_cleared) {
            Some(Kind { auto_release: Some(release_destination), needs_approval: true, .. }) => {
                self.hold(turn, &item, &release_destination.name)
            }
            Some(Kind { auto_release: Some(release_destination), .. }) => {
                let new = Queue { items: VecDeque::new(), next_try: Instant::now(), pause: FIRST_PAUSE };
                self.to_release.entry(release_destination.name.clone()).or_insert(new).items.push_back(item);
            }
            _ => {}
        }
        Ok(true)
    }

    fn hold(&self, turn: &ReviewJob<'_>, item: &Item, destination: &str) {
        _ = turn.loop_events.send(LoopEvent::ReleaseHeld(self.id.clone(), question(item, destination)));
    }

    /// A destination that fails gets one try in each round, and the artifact goes to the back.
    fn release_due(&mut self, turn: &mut ReviewJob<'_>, is_last: bool) -> Result<()> {
        let in_force = turn.current.get();
        let id = &self.id;
        let policy = &in_force.terms.policy;
        for (name, queue) in &mut self.to_release {
            let mut exit = None;
            while let Some(item) =
                queue.items.front_mut().filter(|_| is_last || Instant::now() >= queue.next_try)
            {
                let kind = kind_of(policy, item);
                let release_destination = kind
                    .and_then(|kind| kind.auto_release.as_ref())
                    .filter(|release_destination| release_destination.name == *name);
                let Some(release_destination) =
                    release_destination.filter(|_| kind.is_some_and(|kind| !kind.needs_approval))
                else {
                    if release_destination.is_some() {
                        _ = turn.loop_events.send(LoopEvent::ReleaseHeld(id.clone(), question(item, name)));
                    }
                    queue.items.pop_front();
                    continue;
                };
                let Artifact { profile, kind, .. } = &item.artifact;
                let rule = policy
                    .profile(profile)
                    .map_err(anyhow::Error::msg)?
                    .key(&format!("upload.auto_release.{kind}"));
                let by = Actor { operator: format!("policy ({rule})"), note: None };
                let entry = about(EventKind::ArtifactRelease, item)
                    .rule(rule)
                    .with(field::DESTINATION, name.as_str());
                let open = || {
                    Exit::named(
                        &in_force.terms,
                        release_destination,
                        &in_force.host_network,
                        &in_force.secrets,
                    )
                };
                let released = match exit.get_or_insert_with(open) {
                    Ok(exit) => turn.catalogue.release(item, exit, &by, false)?,
                    Err(error) => Released::Failed(error.to_string()),
                };
                let tell = |entry| _ = turn.loop_events.send(LoopEvent::Reviewed(id.clone(), entry));
                match released {
                    Released::Withheld => {}
                    Released::Frozen => break,
                    Released::At(place) => tell(entry.reason(reason::RELEASED).with(field::LOCATION, place)),
                    Released::Failed(why) => {
                        let kind = &item.artifact.kind;
                        let fix = format!(
                            "once it works: outgate artifacts release {id} --kind {kind} --destination {name}"
                        );
                        let entry = entry
                            .reason("release-failed")
                            .with(field::FAULT, "upstream")
                            .with(field::MESSAGE, shorten(why))
                            .with(field::FIX, fix);
                        tell(Entry { outcome: Outcome::Error, ..entry });
                        (queue.next_try, queue.pause) =
                            (Instant::now() + queue.pause, (queue.pause * 2).min(LONGEST_PAUSE));
                        queue.items.rotate_left(1);
                        break;
                    }
                }
                queue.items.pop_front();
                queue.pause = FIRST_PAUSE;
            }
        }
        Ok(())
    }
}

fn kind_of<'a>(policy: &'a Policy, item: &Item) -> Option<&'a Kind> {
    policy.kind(&item.artifact.profile, &item.artifact.kind)
}

fn question(item: &Item, destination: &str) -> Question {
    let Artifact { id, kind, size, sha256, .. } = &item.artifact;
    let target = format!("{kind}/{} sha256:{sha256} to {destination}", outgate_trace::redact(item.name()));
    let facts = [
        ("artifact", json!(id)),
        ("sha256", json!(sha256)),
        ("size", json!(size)),
        ("verdict", json!(item.verdict().name())),
        ("destination", json!(destination)),
    ];
    Question {
        hold: Hold::new(HoldKind::Release, target),
        rule: "upload.approval".to_owned(),
        facts: facts.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
        requests: 1,
        is_repeat: false,
    }
}

fn about(event: EventKind, item: &Item) -> Entry {
    let Artifact { id, kind, sha256, .. } = &item.artifact;
    Entry { request: Some(id.clone()), ..Entry::new(event, item.name()) }
        .with(field::KIND, kind.as_str())
        .with(field::SHA256, sha256.as_str())
}

fn scan_entry(item: &Item) -> Entry {
    let entry = about(EventKind::ArtifactScan, item);
    let report = item.report().cloned().unwrap_or_default();
    let rules: BTreeSet<_> = report.findings.iter().map(|finding| shorten(finding.rule.clone())).collect();
    entry
        .reason(item.verdict().name())
        .with(field::FILE_TYPE, report.file_type.map(shorten))
        .with(field::FINDINGS, report.findings.len())
        .with(field::RULES, Vec::from_iter(rules))
        .with(field::GAPS, report.gaps.len())
        .with(field::CLAMD, report.clamd)
}
