//! Reads a summary from a sandbox's trace: what it did, and its refusals with their remedies.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use outgate_trace::{
    Artifact, Event, EventKind, Field, Outcome, Role, SandboxId, SecretAction, Text, field, reason,
};
use serde::Serialize;

use super::counts::{Attempts, Class, Counts, attempted_name};
use super::receipt::{RecordingTotals, delivers_a_package, host_of, was_never_sent};
use crate::State;

/// The sandbox chooses the targets, so it must not decide how much memory their list takes.
const MAX_LISTED: usize = 10_000;

/// What a sandbox did, as read from its trace.
#[derive(Default, Serialize)]
pub struct Summary {
    pub hosts: BTreeSet<String>,
    pub requests: u64,
    pub bytes_out: u64,
    /// The tokens that were charged under metered rules, and how many of those calls were charged their worst case.
    pub tokens: u64,
    pub worst_case_calls: u64,
    /// The provider's tools that were removed from calls of a model.
    pub stripped: BTreeSet<String>,
    /// Hosts that were looked up or dialled outside, and never reached.
    pub attempted: BTreeSet<String>,
    /// Connections from the host to a port that `run` published.
    pub visits: u64,
    pub packages: BTreeSet<String>,
    /// Everything that the package broker served or asked a registry for, listings too.
    pub package_requests: u64,
    /// The listings that left out versions, among those since the last package was delivered. The latest comes last.
    pub hidden: Vec<HiddenVersions>,
    /// Everything that the upload broker admitted, finished or not.
    pub upload_requests: u64,
    pub counts: Counts,
    /// Whether it was a `run --learn`, which admits every public host.
    pub learn: bool,
    pub recording: Option<RecordingTotals>,
    /// Why the first exchange that the recording lacks is missing.
    pub first_gap: Option<String>,
    /// The requests to the fetch broker that a recording answered.
    pub replayed: u64,
    pub uploads: u64,
    pub uploaded_bytes: u64,
    /// How many uploads have each verdict, and how many the policy `released`.
    pub artifacts: BTreeMap<String, u64>,
    /// Allowed names that were looked up, and never connected to on a port that has a listener.
    #[serde(skip)]
    pub unreached: BTreeSet<String>,
    /// Inspected hosts to which a client opened TLS, and then sent no request.
    pub unused_tunnels: BTreeSet<String>,
    /// Secrets other than logins that were recorded and sent, each as its kind and its host.
    pub secrets_sent: BTreeSet<String>,
    /// The hosts that a request was made for, or a handshake failed with.
    #[serde(skip)]
    heard_of: BTreeSet<String>,
    /// Each time that an operator opened what the policy doesn't allow: what, who and why.
    pub break_glass: Vec<String>,
    /// In the order in which each first happened. Those of `fetch.quiet` are left out.
    pub refusals: Vec<Refused>,
    /// Refusals of further targets, once the list is full.
    pub unlisted: u64,
}

/// A listing from which Outgate left out versions.
#[derive(Serialize)]
pub struct HiddenVersions {
    /// Its package URL.
    pub package: String,
    pub reason: String,
    /// The latest few of the versions that it showed.
    pub offered: Vec<String>,
}

/// Every refusal of one target for one reason, with one remedy.
#[derive(Serialize)]
pub struct Refused {
    pub time: String,
    pub broker: Role,
    pub target: String,
    pub outcome: Outcome,
    pub reason: String,
    pub rule: Option<String>,
    pub message: String,
    pub fix: String,
    pub count: u64,
}

impl Summary {
    pub fn read(state: &State, id: &SandboxId) -> Result<Self> {
        let mut summary = Self::default();
        let mut positions: HashMap<_, usize> = HashMap::new();
        let mut attempts = Attempts::default();
        // The hosts of requests that have no end yet, by request.
        let mut unended = HashMap::new();
        for event in state.evidence().events(id, &Role::ALL)? {
            let mut event = event?;
            summary.count(&event, &mut unended);
            attempts.note_opening(&event);
            summary.note_inspection(&event);
            summary.counts.secrets += u64::from(attempts.is_first_secret(&event));
            let Some(class) = attempts.classify(&event) else { continue };
            summary.counts.add(class);
            if matches!(class, Class::Quiet | Class::Hold | Class::OriginError) {
                continue;
            }
            event.target = attempted_name(&event).to_owned();
            // Several tools or models can be refused at one URL, each with a remedy of its own.
            let fix = event.get(field::FIX).map(str::to_owned);
            let key = (event.broker, event.target.clone(), event.reason.clone(), fix);
            match positions.get(&key).and_then(|position| summary.refusals.get_mut(*position)) {
                Some(known) => known.count += 1,
                None if positions.len() == MAX_LISTED => summary.unlisted += 1,
                None => {
                    positions.insert(key, summary.refusals.len());
                    summary.refusals.push(Refused::from(event));
                }
            }
        }
        // Their broker died, so they may have been reached.
        summary.requests += unended.len() as u64;
        summary.hosts.extend(unended.into_values().flatten());
        summary.attempted.retain(|host| !summary.hosts.contains(host));
        summary.unused_tunnels.retain(|host| !summary.heard_of.contains(host));
        Ok(summary)
    }

    fn note_inspection(&mut self, event: &Event) {
        let Some(host) = host_of(&event.target).filter(|_| event.broker == Role::FetchBroker) else { return };
        let secrets = event.get(field::SECRETS).filter(|_| event.outcome == Outcome::Allow);
        if self.stripped.len() < MAX_LISTED {
            self.stripped.extend(event.get(field::STRIPPED).unwrap_or_default());
        }
        for secret in secrets.unwrap_or_default() {
            if secret.action == SecretAction::Recorded && self.secrets_sent.len() < MAX_LISTED {
                self.secrets_sent.insert(format!("{} to {host}", secret.kind));
            }
        }
        let list = match event.kind() {
            EventKind::FetchEnd if event.reason == reason::INSPECTED => &mut self.unused_tunnels,
            EventKind::FetchRequest | EventKind::FetchConnection => &mut self.heard_of,
            _ => return,
        };
        if list.len() < MAX_LISTED {
            list.insert(host);
        }
    }

    fn count(&mut self, event: &Event, unended: &mut HashMap<String, Option<String>>) {
        let is_allowed = event.outcome == Outcome::Allow;
        RecordingTotals::add(&mut self.recording, event);
        self.learn |= event.broker == Role::Control && event.has(field::LEARN);
        match event.kind() {
            EventKind::RecordingGap if self.first_gap.is_none() => {
                self.first_gap = event.get(field::MESSAGE).map(|why| format!("{}: {why}", event.target))
            }
            EventKind::FetchRequest if is_allowed && event.has(field::REPLAYED) => self.replayed += 1,
            EventKind::FetchTunnel if is_allowed && event.get(field::ENTRANCE) == Some("publish") => {
                self.visits += 1
            }
            EventKind::FetchRequest | EventKind::FetchTunnel if is_allowed => {
                unended.insert(event.request.clone(), host_of(&event.target));
            }
            EventKind::FetchUsage => {
                self.tokens = self.tokens.saturating_add(event.get(field::CHARGED).unwrap_or(0));
                self.worst_case_calls += u64::from(event.has(field::WORST_CASE));
            }
            EventKind::FetchEnd => {
                self.bytes_out += event.bytes_out;
                match unended.remove(&event.request) {
                    Some(host) if event.get(field::ADDRESS).is_some() => {
                        self.requests += 1;
                        self.hosts.extend(host);
                    }
                    Some(_) if was_never_sent(event) => {}
                    Some(host) => self.attempted.extend(host.filter(|_| self.attempted.len() < MAX_LISTED)),
                    None => {}
                }
            }
            EventKind::DnsQuery
                if is_allowed && !event.has(field::ADDRESSES) && self.attempted.len() < MAX_LISTED =>
            {
                self.attempted.insert(event.target.clone());
            }
            EventKind::PkgMetadata | EventKind::PkgDownload | EventKind::PkgRequest if is_allowed => {
                self.package_requests += 1
            }
            kind if is_allowed
                && event.broker == Role::UploadBroker
                && !matches!(kind, EventKind::UploadEnd | EventKind::SandboxWhy) =>
            {
                self.upload_requests += 1
            }
            _ => {}
        }
        if event.broker == Role::Control && event.kind() == EventKind::GrantBreakGlass {
            let text = |key: Field<Text>| event.get(key).unwrap_or_default();
            let who = text(field::OPERATOR);
            let until = text(field::EXPIRES);
            let why = text(field::NOTE);
            self.break_glass
                .push(format!("{who} opened {} from {} until {until}: {why}", event.target, event.time));
        }
        if delivers_a_package(event) {
            self.packages.insert(event.target.clone());
            self.hidden.clear();
        }
        if let Some(reason) = event.get(field::HIDDEN).filter(|_| self.hidden.len() < MAX_LISTED) {
            let offered = event.get(field::OFFERED).unwrap_or_default();
            self.hidden.push(HiddenVersions {
                package: event.target.clone(),
                reason: reason.to_owned(),
                offered,
            });
        }
        let is_for_fetch = event.rule.as_ref().is_some_and(|rule| rule.contains(".allow["));
        if event.reason == reason::STEERED && is_for_fetch && self.unreached.len() < MAX_LISTED {
            self.unreached.insert(event.target.clone());
        } else if let Some(host) = host_of(&event.target).filter(|_| event.broker == Role::FetchBroker) {
            self.unreached.remove(&host);
        }
        if matches!(event.kind(), EventKind::ArtifactScan | EventKind::ArtifactRelease)
            && event.broker == Role::Control
            && event.outcome == Outcome::Allow
        {
            *self.artifacts.entry(event.reason.clone()).or_default() += 1;
        }
        if let Some(artifact) = Artifact::from_event(event) {
            (self.uploads, self.uploaded_bytes) = (self.uploads + 1, self.uploaded_bytes + artifact.size);
        }
    }
}

impl From<Event> for Refused {
    fn from(event: Event) -> Self {
        let text = |key: Field<Text>| event.get(key).unwrap_or_default().to_owned();
        let message = text(field::MESSAGE);
        let fix = text(field::FIX);
        let Event { time, broker, target, outcome, reason, rule, .. } = event;
        Self { time, broker, target, outcome, reason, rule, message, fix, count: 1 }
    }
}
