//! The narrowest rule for one attempt in a trace.

use outgate_policy::{
    DEFAULT_PROFILE, FetchAttempt, GitRequest, HostPattern, NameDecision, Policy, Profile, Push, Reason,
    RefUpdate, Request, Rule, Scheme, Target, could_be_a_push, is_rule_for_unknown,
};
use outgate_trace::{Data, Event, EventKind, Field, Role, escape, field};

use super::draft::{Draft, Git};

/// git names no ref until it has been let in.
pub(super) const UNKNOWN_REF: &str = "refs/heads/name-the-branch-here";
const PACKAGE_ENDINGS: [&str; 6] = [".whl", ".tgz", ".crate", ".deb", ".conda", ".jar"];

/// An event, read back as the question that was asked.
pub(super) struct Attempt<'a> {
    pub(super) event: &'a Event,
    pub(super) target: &'a Target,
    query: Option<String>,
    push: Push,
}

impl<'a> Attempt<'a> {
    /// Of a push, it takes the refs under `key`.
    pub(super) fn new(
        event: &'a Event,
        target: &'a Target,
        (key, is_delete): (Field<Data<Vec<String>>>, bool),
    ) -> Self {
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

    pub(super) fn is_now_allowed(&self, profile: &Profile) -> bool {
        let destination = &self.target.destination;
        if self.event.broker == Role::DnsResolver {
            return matches!(
                profile.decide_name(&destination.host),
                Ok(NameDecision::Allowed(_) | NameDecision::Fetch(_))
            ) && !profile
                .rules_for(&destination.host)
                .next()
                .is_some_and(|rule| is_rule_for_unknown(&rule.id));
        }
        let rule = profile
            .decide_fetch(destination, self.request().map_or(FetchAttempt::Tunnel, FetchAttempt::Request));
        rule.is_ok_and(|rule| !is_rule_for_unknown(&rule.id) && (rule.is_tcp || !self.wants_plain_tcp()))
    }

    /// The rule that checks or limits writes to this host, if `new` would let some pass without that.
    fn goes_round<'p>(&self, profile: &'p Profile, new: &Draft) -> Option<&'p Rule> {
        let is_beyond_its_refs = [Reason::RefNotAllowed, Reason::DeleteNotAllowed]
            .iter()
            .any(|reason| reason.code() == self.event.reason);
        let only_reads = match &new.git {
            Some(git) => git.push.is_empty(),
            None => new.methods.iter().eq(["GET"]) && !new.websocket,
        };
        let limits = |known: &&Rule| match is_beyond_its_refs {
            true => Some(&known.id) == self.event.rule.as_ref(),
            false => known.checks_bodies() || known.max_requests.is_some() || known.max_bytes_out.is_some(),
        };
        profile
            .rules_for(&self.target.destination.host)
            .map(|known| &**known)
            .find(limits)
            .filter(|_| !only_reads)
    }

    /// The error says why there is none to propose.
    pub(super) fn rule(&self, profile: &Profile) -> Result<(Draft, Vec<String>), String> {
        let destination = &self.target.destination;
        let ask = self.request().map_or(FetchAttempt::Tunnel, FetchAttempt::Request);
        profile.check_not_barred(destination, ask).map_err(|refusal| refusal.fix)?;
        let mut rule = Draft::new(&HostPattern::Exact(destination.host.clone()));
        let mut remarks = Vec::new();
        rule.ports.extend((self.event.broker != Role::DnsResolver).then_some(destination.port));
        let unread = "only the host was seen, so this allows every request to it; `outgate run --learn` finds a narrower rule";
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
        let goes_round = self.goes_round(profile, &rule);
        remarks
            .extend(goes_round.map(|known| format!("this goes round the checks or limits of {}", known.id)));
        rule.withheld = [
            (!rule.addresses.is_empty(), "it would open a private range"),
            (rule.protocol.is_some(), "it would relay plain TCP"),
            (goes_round.is_some(), "it would go round the checks or limits of another rule"),
            (rule.git.as_ref().is_some_and(|git| git.push.contains(UNKNOWN_REF)), "its push named no branch"),
        ]
        .into_iter()
        .find_map(|(is_so, why)| is_so.then_some(why));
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
        // A rule for GET admits HEAD.
        rule.methods.insert(if request.method == "HEAD" { "GET" } else { request.method }.to_owned());
        rule.paths.insert(request.path.to_owned());
        rule.websocket = request.is_websocket;
        let is_a_package = PACKAGE_ENDINGS.iter().any(|ending| request.path.ends_with(ending));
        return Ok(is_a_package.then(|| "packages from here would not be checked against pins; if it is a registry, put it under [packages.registries] instead".to_owned()));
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
