//! What a sandbox did, summed up from its trace when that is sealed.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use outgate_brokers::{Budget, USE_EVENT};
use outgate_policy::{Fault, Profile, Target, is_tripwire};
use outgate_trace::{Event, Evidence, Head, Outcome, Role, SandboxId};
use outgate_upload_broker::Artifact;
use serde::Serialize;
use serde_json::Value;

use crate::Detail;
use crate::State;
use crate::artifacts::{RELEASE_EVENT, SCAN_EVENT};
use crate::supervisor::{GLASS_EVENT, GRANT_EVENTS, STOP_EVENT};

const FORMAT_VERSION: u32 = 1;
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
    packages: BTreeSet<String>,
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
    heads: BTreeMap<Role, Head>,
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

/// The failures are outages, and the rest is the sandbox's doing.
#[derive(Default, Serialize)]
struct Counts {
    denials: u64,
    budgets_exhausted: u64,
    upstream_failures: u64,
    broker_failures: u64,
    /// Requests that the client gave up on, and failed handshakes.
    client_errors: u64,
    /// Requests that waited for a person, whatever became of them.
    holds: u64,
}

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
        _ => Ok(serde_json::to_value(Receipt::read(
            &evidence,
            id,
            profile,
            BTreeMap::new(),
            state.is_stopped(id),
        )?)?),
    }
}

impl Receipt {
    pub(crate) fn read(
        evidence: &Evidence,
        id: &SandboxId,
        profile: Option<&Profile>,
        heads: BTreeMap<Role, Head>,
        is_stopped: bool,
    ) -> io::Result<Self> {
        let mut receipt = Self {
            v: FORMAT_VERSION,
            sandbox: id.to_string(),
            heads,
            limits_reached: Value::Array(Vec::new()),
            channels: profile.map(budgets).unwrap_or_default(),
            ..Self::default()
        };
        for role in Role::BROKERS {
            for event in evidence.events(id, &[role])? {
                let event = event?;
                receipt.count(&event);
                receipt.add_traffic(&event);
            }
        }
        // A verdict is about an upload, so control's events come last.
        let positions: BTreeMap<_, _> =
            receipt.artifacts.iter().map(|handed| handed.id.clone()).zip(0..).collect();
        for event in evidence.events(id, &[Role::Control])? {
            let event = event?;
            receipt.count(&event);
            receipt.add_own(&event, positions.get(&event.request).copied());
        }
        for target in std::mem::take(&mut receipt.unended).values() {
            receipt.truncated |= !add(&mut receipt.hosts, host_of(target));
        }
        Ok(Self { stopped: is_stopped, ..receipt })
    }

    fn count(&mut self, event: &Event) {
        // Every look-up in a Kubernetes pod misses on the search suffixes first.
        if event.outcome == Outcome::Allow || event.reason == outgate_policy::Reason::SearchSuffix.code() {
            return;
        }
        if event.outcome == Outcome::Hold {
            return self.counts.holds += u64::from(event.broker != Role::Control);
        }
        let is = |fault: Fault| event.text("fault") == Some(fault.name());
        *match event.outcome {
            _ if is(Fault::Budget) => &mut self.counts.budgets_exhausted,
            _ if is(Fault::Upstream) => &mut self.counts.upstream_failures,
            Outcome::Error if is(Fault::Sandbox) => &mut self.counts.client_errors,
            Outcome::Error => &mut self.counts.broker_failures,
            _ => &mut self.counts.denials,
        } += 1;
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
                self.truncated |=
                    !add(&mut self.hosts, event.text("address").and_then(|_| host_of(&event.target)));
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

fn host_of(target: &str) -> Option<String> {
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
