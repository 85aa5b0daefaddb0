//! Builds the receipt, which sums up a sandbox's trace when that is sealed.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use outgate_brokers::{Budget, USE_EVENT};
use outgate_policy::{Profile, Reason, Target, is_tripwire};
use outgate_trace::{Event, GLASS_EVENT, Head, Outcome, Role, SandboxId};
use outgate_upload_broker::Artifact;
use serde::Serialize;
use serde_json::{Value, json};

use crate::Detail;
use crate::State;
use crate::artifacts::{RELEASE_EVENT, SCAN_EVENT};
use crate::counts::{Attempts, Class, Counts, attempted_name};
use crate::supervisor::{GRANT_EVENTS, STOP_EVENT};

/// Format 1 counted events where this counts attempts, and had no `keep_until` or `decisions`.
const FORMAT_VERSION: u32 = 2;
/// A sandbox chooses its hosts and packages, so it must not decide how long their lists get.
const MAX_LISTED: usize = 10_000;
/// The reason of an inspected tunnel's end.
pub(crate) const INSPECTED: &str = "inspected";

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
    limits_reached: Value,
    files: Value,
    labels: Detail,
    profile: String,
    policy: String,
    /// Every profile and digest that was in force, in order.
    profiles: Vec<String>,
    policies: Vec<String>,
    channels: Vec<Channel>,
    hosts: BTreeSet<String>,
    /// Hosts that were looked up or dialled for it, and never reached. Their names may have left.
    attempted: BTreeSet<String>,
    packages: BTreeSet<String>,
    refused: Refusals,
    /// The counts for each step that `sandbox mark` named.
    steps: BTreeMap<String, Counts>,
    /// Whether a list above was cut at its limit.
    truncated: bool,
    artifacts: Vec<Handed>,
    /// Whether an operator ever opened what the policy doesn't allow.
    break_glass: bool,
    grants: Vec<Given>,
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
    attempts: Attempts,
    /// The targets of requests that have no end, by request. Their broker died, so they may have been reached.
    #[serde(skip)]
    unended: BTreeMap<String, String>,
    /// By the grant's ID.
    #[serde(skip)]
    uses: BTreeMap<String, u64>,
}

/// An operator's answer.
#[derive(Serialize)]
struct Given {
    id: String,
    kind: String,
    target: String,
    status: &'static str,
    time: String,
    used: u64,
    /// Its `operator`, `note`, `credential`, `expires` and `uses`.
    #[serde(flatten)]
    terms: Detail,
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
struct Handed {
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
            let mut receipt = Receipt::new(id, profile, state.is_stopped(id));
            receipt.read(|role, each| {
                evidence.events(id, &[role])?.try_for_each(|event| event.map(&mut *each))
            })?;
            Ok(serde_json::to_value(receipt)?)
        }
    }
}

impl Receipt {
    pub(crate) fn new(id: &SandboxId, profile: Option<&Profile>, is_stopped: bool) -> Self {
        Self {
            v: FORMAT_VERSION,
            sandbox: id.to_string(),
            stopped: is_stopped,
            limits_reached: Value::Array(Vec::new()),
            channels: profile.map(budgets).unwrap_or_default(),
            ..Self::default()
        }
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
        Ok(())
    }

    fn count(&mut self, event: &Event) {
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
        let Some(class) = self.attempts.classify(event) else { return };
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
        if let (Some(budget), Some(leased)) = (event.text("budget"), event.number("leased")) {
            self.channel(event.broker, budget).bytes_out = leased;
        }
        match event.event.as_str() {
            "fetch.request" | "fetch.tunnel" if event.outcome == Outcome::Allow => {
                self.unended.insert(event.request.clone(), event.target.clone());
            }
            USE_EVENT => {
                *self.uses.entry(event.text("grant").unwrap_or_default().to_owned()).or_default() += 1
            }
            "fetch.end" => {
                self.unended.remove(&event.request);
                let list =
                    if event.text("address").is_some() { &mut self.hosts } else { &mut self.attempted };
                if !was_never_sent(event) {
                    self.truncated |= !add(list, host_of(&event.target));
                }
            }
            "dns.end" if !was_never_sent(event) => {
                self.truncated |= !add(&mut self.attempted, Some(event.target.clone()));
            }
            _ if outgate_pkg_broker::delivers_a_package(event) => {
                self.truncated |= !add(&mut self.packages, Some(event.target.clone()));
            }
            _ => {}
        }
        if event.broker == Role::UploadBroker {
            if let charged @ 1.. = outgate_upload_broker::charged_bytes(event) {
                let channel = self.channel(event.broker, Budget::SHARED);
                channel.bytes_out = channel.bytes_out.saturating_add(charged);
            }
            self.artifacts.extend(Artifact::from_event(event).map(
                |Artifact { id, kind, name, size, sha256, step, .. }| {
                    let name = outgate_trace::redact(&name).into_owned();
                    Handed { id, kind, name, size, sha256, step, verdict: None, released: false }
                },
            ));
        }
    }

    /// `artifact` is the position of the upload that the event continues.
    fn add_own(&mut self, event: &Event, artifact: Option<usize>) {
        if self.policies.last() != Some(&event.policy) {
            self.policies.push(event.policy.clone());
        }
        if self.profiles.last() != Some(&event.profile) {
            self.profiles.push(event.profile.clone());
        }
        if let Some((_, status)) = GRANT_EVENTS.iter().find(|(name, _)| *name == event.event) {
            self.add_grant(event, status);
        }
        (self.sealed, self.profile, self.policy) =
            (event.time.clone(), event.profile.clone(), event.policy.clone());
        match (event.event.as_str(), artifact.and_then(|position| self.artifacts.get_mut(position))) {
            ("sandbox.open", _) => {
                self.opened.clone_from(&event.time);
                self.labels = event
                    .detail
                    .get("labels")
                    .and_then(|labels| labels.as_object())
                    .cloned()
                    .unwrap_or_default();
            }
            (ending @ ("sandbox.close" | "sandbox.pause"), _) => {
                self.ending = if ending == "sandbox.close" { "closed" } else { "paused" };
                self.exit_code = event.number("exit_code");
                self.timed_out = event.detail.get("timed_out").is_some_and(|flag| flag == true);
                self.files = event.detail.get("files").cloned().unwrap_or_default();
                if let Some(reached) = event.detail.get("limits_reached") {
                    self.limits_reached.clone_from(reached);
                }
            }
            (STOP_EVENT, _) => self.stops += 1,
            (SCAN_EVENT, Some(handed)) => {
                (handed.name, handed.verdict) = (event.target.clone(), Some(event.reason.clone()))
            }
            (RELEASE_EVENT, Some(handed)) => handed.released |= event.outcome == Outcome::Allow,
            _ => {}
        }
    }

    fn add_grant(&mut self, event: &Event, status: &'static str) {
        let mut terms = event.detail.clone();
        let id = terms.remove("grant").and_then(|id| id.as_str().map(str::to_owned)).unwrap_or_default();
        self.break_glass |= event.event == GLASS_EVENT;
        match self.grants.iter_mut().rfind(|given| given.id == id) {
            Some(given) => given.status = status,
            None => {
                let (kind, target, time) = (event.reason.clone(), event.target.clone(), event.time.clone());
                let used = self.uses.get(&id).copied().unwrap_or(0);
                self.grants.push(Given { id, kind, target, status, time, used, terms });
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

/// Whether the end of a request says that nothing left: it was refused on a full disk, or it is a tunnel that was
/// inspected, whose requests have events of their own.
pub(crate) fn was_never_sent(end: &Event) -> bool {
    (end.reason == Reason::TraceFailed.code() || end.reason == INSPECTED) && end.text("address").is_none()
}

pub(crate) fn host_of(target: &str) -> Option<String> {
    Target::parse(target).ok().map(|target| target.destination.host.to_string())
}

/// Under the names that the brokers' events give them.
fn budgets(profile: &Profile) -> Vec<Channel> {
    let fixed = [
        (Role::DnsResolver, Budget::NAMES, profile.max_dns_bytes_out.0),
        (Role::PkgBroker, Budget::SHARED, profile.packages.max_bytes_out.0),
        (Role::UploadBroker, Budget::SHARED, profile.upload.as_ref().map_or(0, |caps| caps.max_total.0)),
        (Role::FetchBroker, Budget::SHARED, profile.max_bytes_out.0),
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
