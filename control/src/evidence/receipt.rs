//! Builds the receipt, which sums up a sandbox's trace when that is sealed.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use outgate_policy::{PackageUrl, Profile, Reason, Target, is_tripwire};
use outgate_trace::{
    Artifact, Event, EventKind, Head, NAMES_BUDGET, Outcome, Role, RuleUsage, SHARED_BUDGET, SandboxId,
    UsageChange, charged_bytes, field, reason,
};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::counts::{Attempts, Class, Counts, attempted_name};
use super::totals::Totals;
use crate::State;
use crate::stop_files::is_stopped_after;
use crate::supervisor::GRANT_EVENTS;

/// Format 1 counted events where this counts attempts, and had no `keep_until` or `decisions`.
const FORMAT_VERSION: u32 = 2;
/// A sandbox chooses its hosts and packages, so it must not decide how long their lists get.
const MAX_LISTED: usize = 10_000;

#[derive(Default, Serialize)]
pub(crate) struct Receipt {
    v: u32,
    sandbox: String,
    opened: String,
    sealed: String,
    /// `closed`, or `paused` for a sandbox that a later `up` can go on with.
    ending: &'static str,
    exit_code: Option<u64>,
    timed_out: bool,
    /// Under `run`: the limits that the command reached, and the files that it changed.
    limits_reached: Vec<String>,
    files: Value,
    labels: BTreeMap<String, String>,
    profile: String,
    policy: String,
    /// Every profile and digest that was in force, in order.
    profiles: Vec<String>,
    policies: Vec<String>,
    /// The rules of its own that the sandbox was given, in order.
    allow: Vec<GivenRules>,
    /// What `--record` kept, and whose recording was replayed.
    recording: Option<RecordingTotals>,
    replay: Option<Value>,
    /// Whether it was a `run --learn`, which admits every public host.
    learn: bool,
    channels: Vec<Channel>,
    hosts: BTreeSet<String>,
    /// Hosts that were looked up or dialled for it, and never reached. Their names may have left.
    attempted: BTreeSet<String>,
    packages: BTreeSet<String>,
    refused: Refusals,
    /// The counts for each step that `sandbox mark` named.
    steps: BTreeMap<String, Counts>,
    /// The totals of each fetch rule that admitted a request, by the rule's ID.
    rules: BTreeMap<String, RuleUsage>,
    /// Whether a list above was cut at its limit.
    truncated: bool,
    artifacts: Vec<ArtifactRecord>,
    /// Whether an operator ever opened what the policy doesn't allow.
    break_glass: bool,
    grants: Vec<GrantRecord>,
    /// How often each was hit.
    tripwires: BTreeMap<String, u64>,
    stopped: bool,
    stops: u64,
    counts: Counts,
    pub(crate) heads: BTreeMap<Role, Head>,
    /// Where its chain of decisions had got to.
    pub(crate) decisions: Head,
    /// When `trace.retention` lets its trace go.
    pub(crate) keep_until: Option<String>,
    #[serde(skip)]
    pub(crate) totals: Totals,
    #[serde(skip)]
    attempts: Attempts,
    /// The targets of requests that have no end, by request. Their broker died, so they may have been reached.
    #[serde(skip)]
    unended: BTreeMap<String, String>,
    /// By the grant's ID.
    #[serde(skip)]
    uses: BTreeMap<String, u64>,
}

/// The size of a recording.
#[derive(Default, Serialize)]
pub struct RecordingTotals {
    pub exchanges: u64,
    pub bytes: u64,
    /// Exchanges that could not be recorded.
    pub gaps: u64,
}

impl RecordingTotals {
    pub(crate) fn add(totals: &mut Option<Self>, event: &Event) {
        match event.kind() {
            EventKind::SandboxOpen if event.has(field::RECORD) => _ = totals.get_or_insert_default(),
            EventKind::RecordingGap => totals.get_or_insert_default().gaps += 1,
            EventKind::RecordingExchange => {
                let totals = totals.get_or_insert_default();
                totals.exchanges += 1;
                totals.bytes = totals.bytes.saturating_add(event.get(field::BYTES).unwrap_or(0));
            }
            _ => {}
        }
    }
}

/// The rules that came with an opening or a switch. They held until the next switch.
#[derive(Serialize)]
struct GivenRules {
    time: String,
    profile: String,
    rules: Value,
    only_allowed: bool,
}

/// An operator's answer.
#[derive(Serialize)]
struct GrantRecord {
    id: String,
    kind: String,
    target: String,
    status: &'static str,
    time: String,
    used: u64,
    /// Its `operator`, `note`, `credential`, `expires` and `uses`.
    #[serde(flatten)]
    terms: Map<String, Value>,
}

#[derive(Serialize)]
struct Channel {
    broker: Role,
    budget: String,
    bytes_out: u64,
    /// `None` if the last profile has no such budget.
    limit: Option<u64>,
}

#[derive(Serialize)]
struct ArtifactRecord {
    id: String,
    kind: String,
    name: String,
    size: u64,
    sha256: String,
    step: Option<String>,
    /// `None` if it had not been scanned by then.
    verdict: Option<String>,
    released: bool,
}

/// How often each target was refused for each reason.
#[derive(Default)]
struct Refusals(BTreeMap<(String, String), u64>);

impl Serialize for Refusals {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(
            self.0.iter().map(
                |((target, reason), count)| json!({ "target": target, "reason": reason, "count": count }),
            ),
        )
    }
}

/// Shows the events of one role's chain to a function.
type Each<'a> = &'a mut dyn FnMut(Event);

/// What its receipt says. If it has none, or that isn't to be trusted, what one would say now, unsigned.
pub fn account_of(
    state: &State,
    id: &SandboxId,
    profile: Option<&Profile>,
    trusts_receipt: bool,
) -> anyhow::Result<Value> {
    let evidence = state.evidence();
    match std::fs::read(evidence.receipt_file(id)) {
        Ok(signed) if trusts_receipt => Ok(serde_json::from_slice::<Value>(&signed)?["receipt"].take()),
        _ => {
            let mut receipt = Receipt::as_of_now(state, id, profile)?;
            // A sandbox that is not running is stopped with no event.
            receipt.stopped = state.is_stopped(id);
            Ok(serde_json::to_value(receipt)?)
        }
    }
}

impl Receipt {
    pub(crate) fn new(id: &SandboxId, profile: Option<&Profile>) -> Self {
        Self {
            v: FORMAT_VERSION,
            sandbox: id.to_string(),

            channels: profile.map(budgets).unwrap_or_default(),
            ..Self::default()
        }
    }

    /// From the trace as it stands, which is not verified.
    pub(crate) fn as_of_now(state: &State, id: &SandboxId, profile: Option<&Profile>) -> io::Result<Self> {
        let evidence = state.evidence();
        let mut receipt = Self::new(id, profile);
        receipt
            .read(|role, each| evidence.events(id, &[role])?.try_for_each(|event| event.map(&mut *each)))?;
        Ok(receipt)
    }

    pub(crate) fn read(&mut self, read_chain: impl Fn(Role, Each<'_>) -> io::Result<()>) -> io::Result<()> {
        read_chain(Role::Control, &mut |event| self.attempts.note_opening(&event))?;
        for role in Role::BROKERS {
            read_chain(role, &mut |event| {
                self.count(&event);
                self.add_traffic(&event);
            })?;
        }
        // A verdict is about an upload, so control's events come last.
        let positions: BTreeMap<_, _> =
            self.artifacts.iter().map(|handed| handed.id.clone()).zip(0..).collect();
        read_chain(Role::Control, &mut |event| {
            self.count(&event);
            self.add_own(&event, positions.get(&event.request).copied());
        })?;
        for target in std::mem::take(&mut self.unended).values() {
            self.truncated |= !add(&mut self.hosts, host_of(target));
        }
        self.attempted.retain(|host| !self.hosts.contains(host));
        self.totals.overall.tokens =
            self.rules.values().map(|usage| usage.charged).fold(0, u64::saturating_add);
        self.totals.overall.bytes_out =
            self.channels.iter().map(|channel| channel.bytes_out).fold(0, u64::saturating_add);
        Ok(())
    }

    fn count(&mut self, event: &Event) {
        RecordingTotals::add(&mut self.recording, event);
        if let Some(step) = event.step.as_ref().filter(|step| !self.steps.contains_key(*step)) {
            match self.steps.len() {
                MAX_LISTED => self.truncated = true,
                _ => _ = self.steps.insert(step.clone(), Counts::default()),
            }
        }
        if self.attempts.is_first_secret(event) {
            self.counts.secrets += 1;
            if let Some(counts) = event.step.as_ref().and_then(|step| self.steps.get_mut(step)) {
                counts.secrets += 1;
            }
        }
        let class = self.attempts.classify(event);
        self.totals.add(event, class);
        let Some(class) = class else { return };
        self.counts.add(class);
        if let Some(counts) = event.step.as_ref().and_then(|step| self.steps.get_mut(step)) {
            counts.add(class);
        }
        if matches!(class, Class::Denial | Class::BudgetExhausted) {
            let key = (attempted_name(event).to_owned(), event.reason.clone());
            let has_room = self.refused.0.len() < MAX_LISTED || self.refused.0.contains_key(&key);
            self.truncated |= !has_room;
            if has_room {
                *self.refused.0.entry(key).or_default() += 1;
            }
        }
        if let Some(rule) = event.rule.as_ref().filter(|rule| is_tripwire(&event.reason, rule)) {
            *self.tripwires.entry(rule.clone()).or_default() += 1;
        }
    }

    fn add_traffic(&mut self, event: &Event) {
        // The last lease is what was spent, or after a crash what may have been.
        if let (Some(budget), Some(leased)) = (event.get(field::BUDGET), event.get(field::LEASED)) {
            self.channel(event.broker, budget).bytes_out = leased;
        }
        self.add_usage(event);
        match event.kind() {
            EventKind::FetchRequest | EventKind::FetchTunnel if event.outcome == Outcome::Allow => {
                self.unended.insert(event.request.clone(), event.target.clone());
            }
            EventKind::GrantUse => {
                *self.uses.entry(event.get(field::GRANT).unwrap_or_default().to_owned()).or_default() += 1
            }
            EventKind::FetchEnd => {
                self.unended.remove(&event.request);
                let list =
                    if event.get(field::ADDRESS).is_some() { &mut self.hosts } else { &mut self.attempted };
                if !was_never_sent(event) {
                    self.truncated |= !add(list, host_of(&event.target));
                }
            }
            EventKind::DnsEnd if !was_never_sent(event) => {
                self.truncated |= !add(&mut self.attempted, Some(event.target.clone()));
            }
            _ if delivers_a_package(event) => {
                self.truncated |= !add(&mut self.packages, Some(event.target.clone()));
            }
            _ => {}
        }
        if event.broker == Role::UploadBroker {
            if let charged @ 1.. = charged_bytes(event) {
                let channel = self.channel(event.broker, SHARED_BUDGET);
                channel.bytes_out = channel.bytes_out.saturating_add(charged);
            }
            self.artifacts.extend(Artifact::from_event(event).map(
                |Artifact { id, kind, name, size, sha256, step, .. }| {
                    let name = outgate_trace::redact(&name).into_owned();
                    ArtifactRecord { id, kind, name, size, sha256, step, verdict: None, released: false }
                },
            ));
        }
    }

    fn add_usage(&mut self, event: &Event) {
        let (Some(rule), Some(change)) = (&event.rule, UsageChange::of_event(event)) else { return };
        let usage = self.rules.entry(rule.clone()).or_default();
        // A call counts at its worst case until its usage is recorded, which a broker that died never did.
        let reserved = event.get(field::RESERVED).unwrap_or(0);
        usage.charged = match change {
            UsageChange::Request => usage.charged.saturating_add(reserved),
            _ => usage.charged.saturating_sub(reserved),
        };
        usage.apply(change);
    }

    /// `artifact` is the position of the upload that the event continues.
    fn add_own(&mut self, event: &Event, artifact: Option<usize>) {
        if self.policies.last() != Some(&event.policy) {
            self.policies.push(event.policy.clone());
        }
        if self.profiles.last() != Some(&event.profile) {
            self.profiles.push(event.profile.clone());
        }
        if let Some(rules) = event.get(field::ALLOW) {
            let is_repeated = event.kind() == EventKind::SandboxResume
                && self.allow.last().is_some_and(|last| last.rules == rules);
            let only_allowed = event.get(field::ONLY_ALLOWED).unwrap_or(false);
            let given =
                GivenRules { time: event.time.clone(), profile: event.profile.clone(), rules, only_allowed };
            self.allow.extend((!is_repeated).then_some(given));
        }
        if let Some((_, status)) = GRANT_EVENTS.iter().find(|(name, _)| *name == event.kind()) {
            self.add_grant(event, status);
        }
        (self.sealed, self.profile, self.policy) =
            (event.time.clone(), event.profile.clone(), event.policy.clone());
        self.stopped = is_stopped_after(event, self.stopped);
        match (event.kind(), artifact.and_then(|position| self.artifacts.get_mut(position))) {
            (EventKind::SandboxOpen, _) => {
                self.opened.clone_from(&event.time);
                self.learn = event.has(field::LEARN);
                self.labels = event.get(field::LABELS).unwrap_or_default();
                self.replay = event
                    .get(field::REPLAY)
                    .map(|replay| json!({ "sandbox": replay.sandbox, "signed_by": replay.signed_by }));
            }
            (ending @ (EventKind::SandboxClose | EventKind::SandboxPause), _) => {
                self.ending = if ending == EventKind::SandboxClose { "closed" } else { "paused" };
                self.exit_code = event.get(field::EXIT_CODE);
                self.timed_out = event.get(field::TIMED_OUT).unwrap_or(false);
                self.files = event.get(field::FILES).unwrap_or_default();
                if let Some(reached) = event.get(field::LIMITS_REACHED) {
                    self.limits_reached = reached;
                }
            }
            (EventKind::SandboxStop, _) => self.stops += 1,
            (EventKind::ArtifactScan, Some(handed)) => {
                (handed.name, handed.verdict) = (event.target.clone(), Some(event.reason.clone()))
            }
            (EventKind::ArtifactRelease, Some(handed)) => handed.released |= event.outcome == Outcome::Allow,
            _ => {}
        }
    }

    fn add_grant(&mut self, event: &Event, status: &'static str) {
        let mut terms = event.detail.clone();
        terms.remove(field::GRANT.key());
        let id = event.get(field::GRANT).unwrap_or_default().to_owned();
        self.break_glass |= event.kind() == EventKind::GrantBreakGlass;
        match self.grants.iter_mut().rfind(|given| given.id == id) {
            Some(given) => given.status = status,
            None => {
                let kind = event.reason.clone();
                let target = event.target.clone();
                let time = event.time.clone();
                let used = self.uses.get(&id).copied().unwrap_or(0);
                self.grants.push(GrantRecord { id, kind, target, status, time, used, terms });
            }
        }
    }

    fn channel(&mut self, broker: Role, budget: &str) -> &mut Channel {
        let known =
            self.channels.iter().position(|channel| channel.broker == broker && channel.budget == budget);
        let position = known.unwrap_or_else(|| {
            self.channels.push(Channel { broker, budget: budget.to_owned(), bytes_out: 0, limit: None });
            self.channels.len() - 1
        });
        &mut self.channels[position]
    }
}

/// Returns whether there was room.
fn add(list: &mut BTreeSet<String>, item: Option<String>) -> bool {
    item.is_none_or(|item| list.contains(&item) || (list.len() < MAX_LISTED && list.insert(item)))
}

/// Whether the end of a request says that nothing left: it was refused on a full disk, it was redirected to a
/// pinned file, it was replayed, or it is a tunnel that was inspected, whose requests have events of their own.
pub(crate) fn was_never_sent(end: &Event) -> bool {
    let reasons = [Reason::TraceFailed.code(), reason::INSPECTED, reason::PINNED_FILE];
    (reasons.contains(&end.reason.as_str()) || end.has(field::REPLAYED)) && end.get(field::ADDRESS).is_none()
}

pub(crate) fn host_of(target: &str) -> Option<String> {
    Target::parse(target).ok().map(|target| target.destination.host.to_string())
}

/// Under the names that the brokers' events give them.
fn budgets(profile: &Profile) -> Vec<Channel> {
    let fixed = [
        (Role::DnsResolver, NAMES_BUDGET, profile.max_dns_bytes_out.0),
        (Role::PkgBroker, SHARED_BUDGET, profile.packages.max_bytes_out.0),
        (Role::UploadBroker, SHARED_BUDGET, profile.upload.as_ref().map_or(0, |caps| caps.max_total.0)),
        (Role::FetchBroker, SHARED_BUDGET, profile.max_bytes_out.0),
    ];
    let own = profile
        .rules
        .iter()
        .filter_map(|rule| Some((Role::FetchBroker, rule.budget_name.as_str(), rule.max_bytes_out?.0)));
    let channel = |(broker, budget, limit): (_, &str, _)| Channel {
        broker,
        budget: budget.to_owned(),
        bytes_out: 0,
        limit: Some(limit),
    };
    fixed.into_iter().chain(own).map(channel).collect()
}

/// Whether the event ends the download of a package, and not of an index or a listing.
pub(crate) fn delivers_a_package(event: &Event) -> bool {
    event.kind() == EventKind::PkgEnd
        && (event.has(field::SHA256) || event.has(field::HASHES))
        && PackageUrl::parse(&event.target).is_some_and(|url| url.ecosystem.is_package_file(&url.file_name))
}
