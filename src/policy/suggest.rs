//! `policy suggest`: the narrowest rules that would have allowed what a sandbox was refused.
//!
//! The sandbox chose every name and path, so none of them may become a wildcard, and nothing that a
//! policy denies on purpose is ever proposed.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use outgate_control::State;
use outgate_launcher::settings::Settings;
use outgate_policy::{
    DEFAULT_PROFILE, FetchAttempt, GitRequest, HostPattern, NameDecision, Policy, Profile, Push, Reason,
    RefUpdate, Request, Scheme, Target, could_be_a_push,
};
use outgate_trace::{Data, Event, EventKind, Field, Outcome, Role, SandboxId, escape, field};
use serde_json::json;

use super::draft::{Draft, Git};
use crate::CommandResult;
use crate::output::{self, count};

/// The sandbox must not decide how much memory, or how much reading, its refusals take.
const MAX_RULES: usize = 10_000;
const MAX_NOTES: usize = 100;
/// git names no ref until it has been let in.
const UNKNOWN_REF: &str = "refs/heads/name-the-branch-here";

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

#[derive(Default)]
struct Suggestions {
    /// By profile. Each allows one request, and comes with what its reader should know.
    rules: BTreeMap<(String, Draft), BTreeSet<String>>,
    /// Refusals that no new rule answers, by target and reason.
    notes: BTreeMap<(String, String), String>,
    /// The rule whose origin redirected to each host.
    redirected_by: BTreeMap<String, String>,
    left_out: u64,
}

pub(super) fn run(
    settings: &Settings,
    policy: &Policy,
    state: &State,
    id: &SandboxId,
) -> Result<CommandResult> {
    let mut found = Suggestions::default();
    for event in state.evidence().events(id, &[Role::DnsResolver, Role::FetchBroker])? {
        let event = event?;
        let profile = policy.profile(&event.profile).map_err(outgate_control::BadInput)?;
        found.add(profile, &event);
    }
    if found.left_out > 0 {
        output::note(format_args!(
            "{} left out; `trace why` lists them",
            count(found.left_out, "further refusal")
        ));
    }
    let rules = merged(found.rules);
    if rules.is_empty() && found.notes.is_empty() {
        output::note(format_args!("sandbox {id} was refused no fetch that the policy doesn't now allow"));
    } else if !rules.is_empty() && !settings.json {
        output::line(format_args!(
            "# Sandbox {id} chose these hosts and paths. Read each before you add it."
        ))?;
    }
    for ((profile, rule), remarks) in &rules {
        if settings.json {
            let keys: BTreeMap<_, _> = rule.keys().into_iter().collect();
            output::json(&json!({ "kind": "rule", "profile": profile, "rule": keys, "remarks": remarks }))?;
            continue;
        }
        let remarks = remarks.iter().map(|remark| format!("# {remark}"));
        [String::new()].into_iter().chain(remarks).chain(rule.lines(profile)).try_for_each(output::line)?;
    }
    for ((target, reason), fix) in &found.notes {
        match settings.json {
            true => output::json(&json!({ "kind": "note", "target": target, "reason": reason, "fix": fix }))?,
            false => ["".to_owned(), format!("# No rule for {target} ({reason}): {fix}")]
                .iter()
                .try_for_each(output::line)?,
        }
    }
    Ok(CommandResult::Yes)
}

impl Suggestions {
    fn add(&mut self, profile: &Profile, event: &Event) {
        if let (Some(Ok(next)), Some(rule)) = (event.get(field::LOCATION).map(Target::parse), &event.rule)
            && self.redirected_by.len() < MAX_RULES
        {
            self.redirected_by.insert(next.destination.host.to_string(), rule.clone());
        }
        let needs_no_rule =
            [Reason::SearchSuffix, Reason::Housekeeping].iter().any(|reason| reason.code() == event.reason)
                || event.rule.as_ref().is_some_and(|rule| outgate_policy::is_quiet(&event.reason, rule));
        if event.outcome != Outcome::Deny || needs_no_rule {
            return;
        }
        let lacks_a_rule = LACKING_A_RULE.iter().any(|reason| reason.code() == event.reason);
        let Some(target) = Target::parse(&event.target).ok().filter(|_| lacks_a_rule) else {
            return self.note(event, event.get(field::FIX).unwrap_or_default().to_owned());
        };
        // `delete` holds for all of a rule's refs, so the refs that were only updated get another rule.
        let kinds = [(field::REFS, false), (field::DELETES, true)];
        let mut pushes: Vec<_> = kinds.into_iter().filter(|(key, _)| event.has(*key)).collect();
        pushes.extend(pushes.is_empty().then_some(kinds[0]));
        for kind in pushes {
            self.answer(profile, &Refused::new(event, &target, kind));
        }
    }

    fn answer(&mut self, profile: &Profile, refused: &Refused<'_>) {
        let event = refused.event;
        let host = &refused.target.destination.host;
        if refused.is_now_allowed(profile) {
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
        match refused.rule(profile) {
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

/// A refusal, read back as the question that was asked.
struct Refused<'a> {
    event: &'a Event,
    target: &'a Target,
    query: Option<String>,
    push: Push,
}

impl<'a> Refused<'a> {
    /// Of a push, it takes the refs under `key`.
    fn new(event: &'a Event, target: &'a Target, (key, is_delete): (Field<Data<Vec<String>>>, bool)) -> Self {
        let names = event.get(key).unwrap_or_default();
        let updates = names.into_iter().map(|name| RefUpdate { commit: String::new(), name, is_delete });
        let query = event.get(field::SERVICE).map(|service| format!("service={service}"));
        Self { event, target, query, push: Push { updates: updates.collect(), has_options: false } }
    }

    /// `None` for a look-up or a tunnel.
    fn request(&self) -> Option<Request<'_>> {
        Some(Request {
            method: self.event.get(field::METHOD)?,
            path: &self.target.path,
            query: self.query.as_deref(),
            is_tls: self.target.scheme == Scheme::Https,
            has_body: false,
            is_websocket: self.event.has(field::WEBSOCKET),
            push: Some(&self.push),
        })
    }

    fn wants_plain_tcp(&self) -> bool {
        self.event.reason == Reason::TlsRequired.code() && self.event.kind() == EventKind::FetchEnd
    }

    fn is_now_allowed(&self, profile: &Profile) -> bool {
        let destination = &self.target.destination;
        if self.event.broker == Role::DnsResolver {
            return matches!(
                profile.decide_name(&destination.host),
                Ok(NameDecision::Allowed(_) | NameDecision::Fetch(_))
            );
        }
        let rule = profile
            .decide_fetch(destination, self.request().map_or(FetchAttempt::Tunnel, FetchAttempt::Request));
        rule.is_ok_and(|rule| rule.is_tcp || !self.wants_plain_tcp())
    }

    /// The error says why there is none to propose.
    fn rule(&self, profile: &Profile) -> Result<(Draft, Vec<String>), String> {
        let destination = &self.target.destination;
        let ask = self.request().map_or(FetchAttempt::Tunnel, FetchAttempt::Request);
        profile.check_not_barred(destination, ask).map_err(|refusal| refusal.fix)?;
        let mut rule = Draft::new(&HostPattern::Exact(destination.host.clone()));
        let mut remarks = Vec::new();
        rule.ports.extend((self.event.broker != Role::DnsResolver).then_some(destination.port));
        let unread = "only the host was seen, so this allows every request to it; narrow it with `methods` and `paths`";
        match ask {
            FetchAttempt::Request(_) if self.event.reason == Reason::TlsRequired.code() => {
                return Err("a credential is sent only over TLS; use an https URL".to_owned());
            }
            FetchAttempt::Request(request) => remarks.extend(narrow_to(&mut rule, request)?),
            FetchAttempt::Tunnel if self.wants_plain_tcp() => {
                let is_inspected = profile.inspects_at(destination);
                if is_inspected || matches!(destination.port, 80 | 443) {
                    return Err(
                        "it sent neither TLS nor HTTP, and a plain TCP rule would void the port's others"
                            .to_owned(),
                    );
                }
                rule.protocol = Some("tcp");
                remarks.push("this relays anything, unread".to_owned());
            }
            FetchAttempt::Tunnel => {
                remarks.push(unread.to_owned());
                let no_port =
                    "no port was seen; for SSH or a database, add its `ports` and protocol = \"tcp\"";
                remarks.extend(rule.ports.is_empty().then(|| no_port.to_owned()));
            }
        }
        for known in profile.rules_for(&destination.host) {
            rule.addresses.extend(known.addresses.iter().map(ToString::to_string));
            let credential = known.credential.as_ref().filter(|_| rule.protocol.is_none());
            remarks.extend(
                credential.map(|known| format!("if it needs the key, add credential = \"{}\"", known.name)),
            );
        }
        remarks.extend(
            (!rule.addresses.is_empty()).then(|| "this opens addresses that are not public".to_owned()),
        );
        let alone = Policy::parse(&format!("version = 1\n{}", rule.lines(DEFAULT_PROFILE).join("\n")));
        let alone = alone.map_err(|error| error.message)?;
        match alone.profile(DEFAULT_PROFILE)?.decide_fetch(destination, ask) {
            Ok(_) => Ok((rule, remarks)),
            Err(_) => Err("no rule can be written for its method or ref".to_owned()),
        }
    }
}

/// Returns a remark, if the rule needs one.
fn narrow_to(rule: &mut Draft, request: Request<'_>) -> Result<Option<String>, String> {
    let updates = request.push.iter().flat_map(|push| &push.updates);
    let is_exact =
        |text: &str| !text.contains(['*', '…']) && !text.contains("[redacted") && escape(text) == text;
    if !is_exact(request.path) || !updates.clone().all(|update| is_exact(&update.name)) {
        return Err(
            "its path or ref has a *, a secret or a hidden character, or is too long to be recorded whole"
                .to_owned(),
        );
    }
    let Some(asked) = GitRequest::read(request.method, request.path, request.query) else {
        if could_be_a_push(request.path) {
            return Err(
                "it is a push in an odd spelling, and a rule for its path would check no ref".to_owned()
            );
        }
        rule.methods.insert(request.method.to_owned());
        rule.paths.insert(request.path.to_owned());
        rule.websocket = request.is_websocket;
        return Ok(None);
    };
    let git = rule.git.insert(Git { repositories: [asked.repository.to_owned()], ..Git::default() });
    if !asked.is_push {
        return Ok(None);
    }
    git.fetch = Some(false);
    git.delete = updates.clone().any(|update| update.is_delete);
    git.push = updates.map(|update| update.name.clone()).collect();
    if !git.push.is_empty() {
        return Ok(None);
    }
    git.push.insert(UNKNOWN_REF.to_owned());
    Ok(Some("the push was refused before it named its refs; put them in".to_owned()))
}

/// Joins only rules whose union allows nothing more: the methods of one path, then the paths that
/// have the same methods, then the refs of one repository. A look-up's rule gives way to any that knows more of its host.
fn merged(rules: BTreeMap<(String, Draft), BTreeSet<String>>) -> BTreeMap<(String, Draft), BTreeSet<String>> {
    let known: BTreeSet<_> = rules
        .keys()
        .filter(|(_, rule)| !rule.ports.is_empty())
        .map(|(profile, rule)| (profile.clone(), rule.host.clone()))
        .collect();
    let is_needed = |(profile, rule): &(String, Draft)| {
        !rule.ports.is_empty() || !known.contains(&(profile.clone(), rule.host.clone()))
    };
    let rules = rules.into_iter().filter(|(key, _)| is_needed(key)).collect();
    let rules = join(join(rules, |rule| Some(&mut rule.methods)), |rule| Some(&mut rule.paths));
    join(rules, |rule| Some(&mut rule.git.as_mut()?.push))
}

fn join(
    rules: BTreeMap<(String, Draft), BTreeSet<String>>,
    list: fn(&mut Draft) -> Option<&mut BTreeSet<String>>,
) -> BTreeMap<(String, Draft), BTreeSet<String>> {
    let mut groups = BTreeMap::<_, (BTreeSet<_>, BTreeSet<_>)>::new();
    for ((profile, mut rule), remarks) in rules {
        let items = list(&mut rule).map(std::mem::take).unwrap_or_default();
        let group = groups.entry((profile, rule, items.is_empty())).or_default();
        group.0.extend(items);
        group.1.extend(remarks);
    }
    let rejoin = |((profile, mut rule, _), (items, remarks))| {
        if let Some(list) = list(&mut rule) {
            *list = items;
        }
        ((profile, rule), remarks)
    };
    groups.into_iter().map(rejoin).collect()
}
