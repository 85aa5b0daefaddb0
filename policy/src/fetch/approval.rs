//! Which of the requests that a rule admits wait for a person, and what `break-glass` can open.

use super::{FetchAttempt, GitRequest, OnSecret, Push, Request, Rule};
use crate::{Destination, Hold, HoldKind, HostPattern, Profile, Reason, Refusal, Scheme, Target};

impl Profile {
    /// What a request that `rule` admits must wait for. Any rule that matches it can ask for that, not only `rule`.
    pub fn hold(&self, rule: &Rule, destination: &Destination, ask: FetchAttempt<'_>) -> Option<Hold> {
        self.hold_and_its_rule(rule, destination, ask).map(|(hold, _)| hold)
    }

    /// The same, with the rule that asks. Of several, it is the one whose grant covers least.
    pub fn hold_and_its_rule(
        &self,
        rule: &Rule,
        destination: &Destination,
        ask: FetchAttempt<'_>,
    ) -> Option<(Hold, &Rule)> {
        let credential = rule.credential.as_ref().map(|credential| &credential.name);
        let hold_by = |holder: &Rule| match ask {
            FetchAttempt::Request(request) => holder.hold_request(destination, request, credential.is_some()),
            // An inspected tunnel sends nothing by itself, so it is each request inside that is held.
            FetchAttempt::Tunnel if self.inspects(rule, &destination.host) => None,
            FetchAttempt::Tunnel => Some(Hold::new(HoldKind::Host, destination.to_string())),
        };
        let holders = self
            .rules_for(&destination.host)
            .filter(|holder| holder.holds_any() && holder.ports.contains(&destination.port));
        let breadth = |hold: &Hold| {
            [HoldKind::Push, HoldKind::Request, HoldKind::Repository]
                .iter()
                .take_while(|kind| **kind != hold.kind)
                .count()
        };
        let (hold, holder) = holders
            .filter_map(|holder| Some((hold_by(holder)?, &**holder)))
            .min_by_key(|(hold, _)| breadth(hold))?;
        Some((Hold { credential: credential.cloned(), ..hold }, holder))
    }
}

fn refs(push: &Push) -> String {
    let updates = push.updates.iter().map(|update| match update.is_delete {
        true => format!("delete {}", update.name),
        false => format!("{} to {}", update.name, update.commit),
    });
    let options = push.has_options.then(|| "with push options".to_owned());
    options.into_iter().chain(updates).collect::<Vec<_>>().join(", ")
}

impl Rule {
    pub fn holds_any(&self) -> bool {
        self.needs_approval || self.git.as_ref().is_some_and(|git| git.needs_approval)
    }

    /// Whether it holds requests that only inspection can tell from the host's others.
    pub(super) fn holds_some_requests(&self) -> bool {
        self.holds_any() && (self.methods.is_some() || self.paths.is_some() || self.git.is_some())
    }

    /// `None` unless this rule is about the request, and holds it.
    fn hold_request(
        &self,
        destination: &Destination,
        request: Request<'_>,
        has_credential: bool,
    ) -> Option<Hold> {
        let scheme = if request.is_tls { Scheme::Https } else { Scheme::Http };
        let url = |path: &str| Target { scheme, destination: destination.clone(), path: path.to_owned() };
        let this_request =
            || Hold::new(HoldKind::Request, format!("{} {}", request.method, url(request.path)));
        let Some(git) = &self.git else {
            return match self.holds_some_requests() || has_credential {
                true => {
                    (self.admits_method(request.method) && self.admits_path(request.path)).then(this_request)
                }
                false => Some(Hold::new(HoldKind::Host, destination.to_string())),
            };
        };
        let asked = GitRequest::read(request.method, request.path, request.query)
            .filter(|asked| git.concerns(*asked, request.push))?;
        let repository = url(&format!("/{}", asked.repository));
        match request.push {
            Some(push) if !push.updates.is_empty() => {
                Some(Hold::new(HoldKind::Push, format!("{repository} {}", refs(push))))
            }
            // A wider rule would send on a push whose commands can't be read.
            None if asked.is_push && !asked.is_discovery => Some(this_request()),
            _ => self.needs_approval.then(|| Hold::new(HoldKind::Repository, repository.to_string())),
        }
    }

    /// It opens no private range, and has no credential.
    pub fn under_broken_glass(id: String, destination: &Destination, profile: &Profile) -> Self {
        Self {
            id,
            host: HostPattern::Exact(destination.host.clone()),
            ports: vec![destination.port],
            is_tcp: false,
            git: None,
            credential: None,
            credential_over_http: false,
            deny_json: None,
            api: None,
            max_tokens: None,
            max_requests: None,
            account: None,
            secrets: OnSecret::Refuse,
            redirects: Vec::new(),
            max_request: None,
            max_response: None,
            max_bytes_out: None,
            budget_name: String::new(),
            max_rate: None,
            addresses: Vec::new(),
            max_depth: None,
            methods: None,
            paths: None,
            grants_websocket: true,
            implies_websocket: false,
            is_inspected: profile.inspects_by_default,
            pinned_file: None,
            replay: Default::default(),
            needs_approval: false,
        }
    }
}

impl Refusal {
    /// Whether it says only that no rule allows something, which is all that `break-glass` overrules.
    pub fn is_for_want_of_a_rule(&self) -> bool {
        use Reason::*;
        matches!(self.reason, HostNotAllowed | PortNotAllowed | MethodNotAllowed | PathNotAllowed)
            || matches!(self.reason, BodyNotAllowed | WebSocketNotAllowed | RedirectNotGranted)
            || matches!(self.reason, RepositoryNotAllowed | PushNotAllowed | RefNotAllowed | DeleteNotAllowed)
    }
}
