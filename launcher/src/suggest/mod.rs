//! The narrowest rules that would allow what a sandbox was refused, or was given under `fetch.unknown`.
//!
//! The sandbox chose every name and path. So no host becomes a wildcard, no star that it sent is kept, and nothing
//! that a policy denies on purpose is ever proposed.

mod attempt;
mod draft;
mod merge;
mod paths;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use outgate_control::{BadInput, State};
use outgate_policy::{DEFAULT_PROFILE, Policy, Profile, Reason, Target, is_rule_for_unknown};
use outgate_trace::{Event, EventKind, Outcome, Role, SandboxId, escape, field};

use self::attempt::Attempt;
pub use self::draft::{Draft, Git, table_name};

/// The sandbox must not decide how much memory, or how much reading, its refusals take.
const MAX_RULES: usize = 10_000;
const MAX_NOTES: usize = 100;

const LACKING_A_RULE: [Reason; 10] = [
    Reason::HostNotAllowed,
    Reason::PortNotAllowed,
    Reason::MethodNotAllowed,
    Reason::PathNotAllowed,
    Reason::WebSocketNotAllowed,
    Reason::RepositoryNotAllowed,
    Reason::PushNotAllowed,
    Reason::RefNotAllowed,
    Reason::DeleteNotAllowed,
    Reason::TlsRequired,
];

/// Rules by their profile, each with what its reader should know.
pub type Rules = BTreeMap<(String, Draft), BTreeSet<String>>;

/// What a policy lacks for one sandbox.
#[derive(Default)]
pub struct Suggestions {
    pub rules: Rules,
    /// Refusals that no new rule answers, by target and reason.
    pub notes: BTreeMap<(String, String), String>,
    /// The packages for each `pkg` command, by its profile and its first words.
    packages: BTreeMap<(String, String), BTreeSet<String>>,
    /// The rule whose origin redirected to each host.
    redirected_by: BTreeMap<String, String>,
    /// The attempts that came after a limit was reached.
    pub left_out: u64,
}

impl Suggestions {
    /// Reads a sandbox's trace, and leaves out what `policy` allows by now.
    pub fn read(policy: &Policy, state: &State, id: &SandboxId) -> Result<Self> {
        let mut found = Self::default();
        // What `fetch.unknown` admitted, by request. It counts once its origin has been reached.
        let mut admitted = HashMap::new();
        for event in state.evidence().events(id, &[Role::DnsResolver, Role::FetchBroker, Role::PkgBroker])? {
            let event = event?;
            let profile = policy.profile(&event.profile).map_err(BadInput)?;
            let is_admitted =
                event.outcome == Outcome::Allow && event.rule.as_deref().is_some_and(is_rule_for_unknown);
            match event.kind() {
                _ if event.broker == Role::PkgBroker => found.add_package(&event),
                EventKind::FetchRequest | EventKind::FetchTunnel if is_admitted => {
                    _ = admitted.insert(event.request.clone(), event)
                }
                EventKind::FetchEnd => {
                    if let Some(request) =
                        admitted.remove(&event.request).filter(|_| event.has(field::ADDRESS))
                    {
                        found.add_attempt(profile, &request);
                    }
                    found.add(profile, &event);
                }
                _ => found.add(profile, &event),
            }
        }
        found.rules = merge::merged(found.rules);
        Ok(found)
    }

    /// The rules as tables to append to a policy, and the rest as comments.
    pub fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for ((profile, rule), remarks) in &self.rules {
            lines.push(String::new());
            lines.extend(remarks.iter().map(|remark| format!("# {remark}")));
            lines.extend(rule.lines(profile));
        }
        for command in self.package_commands() {
            lines.extend([String::new(), format!("# To pin the packages that it needed: outgate {command}")]);
        }
        for ((target, reason), fix) in &self.notes {
            lines.extend([
                String::new(),
                escape(&format!("# No rule for {target} ({reason}): {fix}")).into_owned(),
            ]);
        }
        lines
    }

    /// The words after `outgate` of each command that pins what was refused, or was pinned at first use.
    pub fn package_commands(&self) -> Vec<String> {
        let command = |((profile, start), specs): (&(String, String), &BTreeSet<String>)| {
            let flag = (profile != DEFAULT_PROFILE).then(|| format!("--profile {profile}"));
            Vec::from_iter([start.clone()].into_iter().chain(specs.iter().cloned()).chain(flag)).join(" ")
        };
        self.packages.iter().map(command).collect()
    }

    fn add_package(&mut self, event: &Event) {
        let fix = event.get(field::FIX).unwrap_or_default();
        // The broker names a package in its fix only if that is safe to paste.
        let spec = fix.split_once("`outgate pkg add ").and_then(|(_, rest)| rest.split([' ', '`']).next());
        if event.kind() == EventKind::PkgPin {
            self.packages
                .entry((event.profile.clone(), format!("pkg pin --from {}", event.sandbox)))
                .or_default();
        } else if let Some(spec) = spec.filter(|_| event.reason == Reason::PackageNotPinned.code()) {
            let specs = self.packages.entry((event.profile.clone(), "pkg add".to_owned())).or_default();
            match specs.len() < MAX_NOTES {
                true => _ = specs.insert(spec.to_owned()),
                false => self.left_out += 1,
            }
        } else if event.outcome == Outcome::Deny && event.reason != Reason::Housekeeping.code() {
            self.note(event, fix.to_owned());
        }
    }

    fn add(&mut self, profile: &Profile, event: &Event) {
        if let (Some(Ok(next)), Some(rule)) = (event.get(field::LOCATION).map(Target::parse), &event.rule)
            && self.redirected_by.len() < MAX_RULES
        {
            self.redirected_by.insert(next.destination.host.to_string(), rule.clone());
        }
        let needs_no_rule =
            [Reason::SearchSuffix, Reason::Housekeeping].iter().any(|reason| reason.code() == event.reason)
                || event.rule.as_ref().is_some_and(|rule| outgate_policy::is_quiet(&event.reason, rule));
        if event.outcome == Outcome::Deny && !needs_no_rule {
            self.add_attempt(profile, event);
        }
    }

    fn add_attempt(&mut self, profile: &Profile, event: &Event) {
        let lacks_a_rule = event.outcome == Outcome::Allow
            || LACKING_A_RULE.iter().any(|reason| reason.code() == event.reason);
        let Some(target) = Target::parse(&event.target).ok().filter(|_| lacks_a_rule) else {
            return self.note(event, event.get(field::FIX).unwrap_or_default().to_owned());
        };
        // `delete` holds for all of a rule's refs, so the refs that were only updated get another rule.
        let kinds = [(field::REFS, false), (field::DELETES, true)];
        let mut pushes: Vec<_> = kinds.into_iter().filter(|(key, _)| event.has(*key)).collect();
        pushes.extend(pushes.is_empty().then_some(kinds[0]));
        for kind in pushes {
            self.answer(profile, &Attempt::new(event, &target, kind));
        }
    }

    fn answer(&mut self, profile: &Profile, attempt: &Attempt<'_>) {
        let event = attempt.event;
        let host = &attempt.target.destination.host;
        if attempt.is_now_allowed(profile) {
            return;
        }
        if let Some(rule) = self
            .redirected_by
            .get(&host.to_string())
            .filter(|_| event.reason == Reason::HostNotAllowed.code())
        {
            return self.note(
                event,
                format!("an allowed origin redirected there; add redirects = [\"{host}\"] to {rule}"),
            );
        }
        match attempt.rule(profile) {
            Ok(_) if self.rules.len() >= MAX_RULES => self.left_out += 1,
            Ok((rule, remarks)) => {
                self.rules.entry((profile.name.clone(), rule)).or_default().extend(remarks)
            }
            Err(why) => self.note(event, why),
        }
    }

    fn note(&mut self, event: &Event, fix: String) {
        let key = (
            if event.target.is_empty() { event.broker.name() } else { &event.target }.to_owned(),
            event.reason.clone(),
        );
        match self.notes.len() < MAX_NOTES || self.notes.contains_key(&key) {
            true => drop(self.notes.insert(key, fix)),
            false => self.left_out += 1,
        }
    }
}
