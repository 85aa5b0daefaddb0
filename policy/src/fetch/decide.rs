//! The one decision behind every entrance of the fetch broker.

use std::sync::Arc;

use super::deny::{fold, is_quiet_entry};
use super::tripwire::{is_tripwire, rank};
use super::{GitRequest, Keys, Push, Rule};
use crate::path::{PathPattern, is_ambiguous};
use crate::{Destination, Host, PACKAGES_NAME, Profile, Reason, Refusal, Registry};

/// What the fetch broker knows of a request when it must decide.
#[derive(Debug, Clone, Copy)]
pub enum FetchAttempt<'a> {
    /// Only the host and port. If the host is inspected, each request inside is judged too.
    Tunnel,
    Request(Request<'a>),
}

/// The parts of an HTTP request that rules match.
#[derive(Debug, Clone, Copy, Default)]
pub struct Request<'a> {
    pub method: &'a str,
    pub path: &'a str,
    pub query: Option<&'a str>,
    /// Whether the origin is to be reached over TLS.
    pub is_tls: bool,
    pub has_body: bool,
    pub is_websocket: bool,
    /// The commands of a push, if they could be read.
    pub push: Option<&'a Push>,
}

/// Why one rule doesn't admit a request, and how near it came. The nearest says what to change.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Nearness {
    OtherPort,
    OtherProtocol,
    OtherMethodAndPath,
    OtherRequest,
    OtherRepository,
    OneThingLacking,
}

impl Profile {
    pub fn decide_fetch(
        &self,
        destination: &Destination,
        ask: FetchAttempt<'_>,
    ) -> Result<&Arc<Rule>, Refusal> {
        // Where a tunnel would be refused before any request is seen, every entrance gives that reason.
        self.choose_rule(destination, ask).map_err(|refusal| {
            let refusal = match ask {
                FetchAttempt::Tunnel => refusal,
                FetchAttempt::Request(_) => {
                    self.choose_rule(destination, FetchAttempt::Tunnel).err().unwrap_or(refusal)
                }
            };
            self.with_remedy(refusal, destination, ask)
        })
    }

    fn choose_rule(&self, destination: &Destination, ask: FetchAttempt<'_>) -> Result<&Arc<Rule>, Refusal> {
        self.check_not_barred(destination, ask)?;
        let host = &destination.host;
        let at_this_port = |rule: &&Arc<Rule>| rule.ports.contains(&destination.port);
        if let Some(rule) = self.rules_for(host).filter(at_this_port).find(|rule| rule.is_dodged_by(ask)) {
            let message = "an origin may read this as a request that the rule checks or holds";
            let fix = "spell the method and the path as the rule does";
            return Err(Refusal::new(Reason::PathAmbiguous, message, fix).by(&rule.id));
        }
        let mut nearest: Option<(Nearness, Refusal)> = None;
        for rule in self.rules_in_order(host) {
            // A learning run doesn't lift the limits that a rule sets on a repository's refs.
            let is_ref_refused = |(_, refusal): &(Nearness, Refusal)| {
                matches!(refusal.reason, Reason::RefNotAllowed | Reason::DeleteNotAllowed)
            };
            if nearest.as_ref().is_some_and(is_ref_refused) && super::is_rule_for_unknown(&rule.id) {
                continue;
            }
            match rule.admits(destination, ask, self.grants_websocket(rule, host)) {
                Ok(()) if matches!(ask, FetchAttempt::Tunnel) && self.inspects(rule, host) => {
                    return Ok(rule);
                }
                Ok(()) => {
                    self.check_enforceable(rule, host)?;
                    return self.check_method_override(rule, host, ask).map(|()| rule);
                }
                Err((nearness, refusal)) if nearest.as_ref().is_none_or(|(best, _)| nearness > *best) => {
                    nearest = Some((nearness, refusal.by(&rule.id)));
                }
                Err(_) => {}
            }
        }
        Err(nearest.map_or_else(|| self.not_allowed(host, destination.port), |(_, refusal)| refusal))
    }

    /// What neither a rule nor a redirect can open.
    pub fn check_not_barred(&self, destination: &Destination, ask: FetchAttempt<'_>) -> Result<(), Refusal> {
        let host = &destination.host;
        if host.is_internal() {
            let fix = "reach it directly: add .outgate.internal to NO_PROXY";
            return Err(Refusal::new(Reason::OwnAddress, format!("{host} is a broker's own name"), fix));
        }
        self.check_not_denied(host)?;
        if let Some(registry) = self.registry_for(destination) {
            let message = format!("{host} is a package registry, which only the package broker may reach");
            let fix = format!(
                "use the package broker: add {host} to NO_PROXY, or use http://{PACKAGES_NAME}/{}/",
                registry.name
            );
            return Err(Refusal::new(Reason::RegistryHost, message, fix).by(&registry.id));
        }
        let (FetchAttempt::Request(request), Some((_, first))) =
            (ask, self.denies.paths.matching(host).next())
        else {
            return Ok(());
        };
        // Naming a tripwire here would let a sandbox read it without setting it off.
        let named = || (!is_tripwire(Reason::PathDenied.code(), first)).then(|| first.clone());
        let folded = fold(request.path).ok_or_else(|| Refusal { rule: named(), ..ambiguous() })?;
        match self
            .denies
            .paths
            .matching(host)
            .filter(|(path, _)| path.covers(&folded))
            .min_by_key(|(_, entry)| rank(entry))
        {
            Some((_, entry)) => {
                Err(denied(Reason::PathDenied, format!("this path on {host} is denied"), entry))
            }
            None => Ok(()),
        }
    }

    pub fn check_not_denied(&self, host: &Host) -> Result<(), Refusal> {
        let Some(entry) = self.denies.hosts.matching(host).min_by_key(|entry| rank(entry)) else {
            return Ok(());
        };
        Err(denied(Reason::HostDenied, format!("{host} is denied"), entry))
    }

    /// Whether a tunnel that `rule` admitted must be opened, and each request in it judged.
    pub fn inspects(&self, rule: &Rule, host: &Host) -> bool {
        !rule.is_tcp && (rule.is_inspected || self.always_inspects(host))
    }

    /// Whether a blind tunnel would be a way round another entry for `host`.
    pub(super) fn always_inspects(&self, host: &Host) -> bool {
        self.denies.paths.matching(host).next().is_some()
            || self.rules_for(host).any(|rule| {
                rule.credential.is_some()
                    || rule.api.is_some()
                    || rule.max_requests.is_some()
                    || rule.holds_some_requests()
            })
    }

    /// A rule that only names the host must not carry in a WebSocket what another rule there would check or sign.
    fn grants_websocket(&self, rule: &Rule, host: &Host) -> bool {
        rule.grants_websocket
            && !(rule.implies_websocket && self.rules_for(host).any(|rule| rule.is_tried_first()))
    }

    /// What to do about a client that won't trust Outgate's CA for an inspected host.
    pub fn remedy_for_distrust(&self, host: &Host) -> String {
        let otherwise = match self.always_inspects(host) {
            true => format!(
                "{host} has a credential, a denied path, an approval or a rule on its API, so inspect = false can't apply"
            ),
            false => format!("if it pins certificates, give {host} a rule with inspect = false"),
        };
        format!(
            "have the client trust Outgate's CA, which is in the file that $SSL_CERT_FILE names; {otherwise}"
        )
    }

    /// Whether a tunnel to `destination` is allowed, and opened.
    pub fn inspects_at(&self, destination: &Destination) -> bool {
        self.decide_fetch(destination, FetchAttempt::Tunnel)
            .is_ok_and(|rule| self.inspects(rule, &destination.host))
    }

    /// `None` if no rule for `host` has a credential.
    pub fn keys_at(&self, host: &Host) -> Option<Keys<'_>> {
        let held = self.rules_for(host).filter_map(|rule| Some((&**rule, rule.credential.as_ref()?)));
        Some(Keys(held.collect())).filter(|keys| !keys.0.is_empty())
    }

    /// The most specific host first, and otherwise in the order of the file.
    pub fn rules_for<'p: 'h, 'h>(&'p self, host: &'h Host) -> impl Iterator<Item = &'p Arc<Rule>> + 'h {
        let is_in_scope = self.task_hosts.as_ref().is_none_or(|hosts| hosts.matching(host).next().is_some());
        let rules = self.allow.matching(host).chain(self.asking_rule_for(host));
        rules.filter(move |rule| is_in_scope && rule.is_deep_enough_for(host))
    }

    /// As they are tried.
    pub(crate) fn rules_in_order<'p: 'h, 'h>(
        &'p self,
        host: &'h Host,
    ) -> impl Iterator<Item = &'p Arc<Rule>> + 'h {
        // A sandbox's own rule comes last, so that it can't take a request from one that checks or limits it.
        let groups: &[_] = match self.has_task_rules {
            true => &[(false, true), (false, false), (true, true), (true, false)],
            false => &[(false, true), (false, false)],
        };
        groups.iter().flat_map(move |group| {
            self.rules_for(host).filter(move |rule| (rule.is_of_a_task(), rule.is_tried_first()) == *group)
        })
    }

    /// A registry owns every port of its names. One given by address shares it with other services.
    fn registry_for(&self, destination: &Destination) -> Option<&Arc<Registry>> {
        self.packages.registries.iter().chain(&self.withheld_registries).find(|registry| {
            match destination.host.name() {
                Some(_) => registry.answers_to(&destination.host),
                None => registry.destination == *destination,
            }
        })
    }

    fn check_enforceable(&self, rule: &Rule, host: &Host) -> Result<(), Refusal> {
        match self.denies.paths.matching(host).next().filter(|_| rule.is_tcp) {
            Some((_, entry)) => {
                let message =
                    format!("a path on {host} is denied, and plain TCP would hide which is asked for");
                // Nothing says that the tripwire's path was meant.
                let entry = if is_tripwire(Reason::PathDenied.code(), entry) { &rule.id } else { entry };
                Err(denied(Reason::PathDenied, message, entry))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn not_allowed(&self, host: &Host, port: u16) -> Refusal {
        if let Some(ip) = host.address().filter(|ip| crate::address::is_forbidden((*ip).into())) {
            return crate::address::forbidden(ip);
        }
        if let Some(rule) = self.redirects.matching(host).next() {
            let message = format!(
                "{host} is reached only by GET, at a URL that an allowed origin has just redirected to"
            );
            let fix = "ask that origin again, and follow its redirect at once";
            return Refusal::new(Reason::RedirectNotGranted, message, fix).by(&rule.id);
        }
        let fix = match (&self.task_hosts, crate::address::range_needed(host)) {
            (Some(_), _) => format!("add {host} to the hosts that the task allows"),
            // `outgate allow` opens no private range.
            (None, Some(range)) => {
                let ports =
                    if matches!(port, 80 | 443) { String::new() } else { format!(", ports = [{port}]") };
                format!(
                    "add [[{}]] with host = \"{host}\"{ports} and addresses = [\"{range}\"]",
                    self.key("fetch.allow")
                )
            }
            (None, None) => self.allow_remedy(&Destination { host: host.clone(), port }, false, ""),
        };
        Refusal::new(Reason::HostNotAllowed, format!("no rule allows {host}"), fix)
    }
}

impl Rule {
    fn admits(
        &self,
        destination: &Destination,
        ask: FetchAttempt<'_>,
        grants_websocket: bool,
    ) -> Result<(), (Nearness, Refusal)> {
        let Destination { host, port } = destination;
        let miss = |nearness, reason, what: &str, fix: &str| {
            Err((nearness, Refusal::new(reason, format!("{host} is allowed{what}"), fix)))
        };
        if !self.ports.contains(port) {
            let what = format!(", but not on port {port}");
            let fix = format!("add {port} to the rule's ports");
            return miss(Nearness::OtherPort, Reason::PortNotAllowed, &what, &fix);
        }
        let (FetchAttempt::Request(request), false) = (ask, self.is_tcp) else { return Ok(()) };
        if (self.paths.is_some() || self.git.is_some() || self.api.is_some()) && is_ambiguous(request.path) {
            return Err((Nearness::OtherRequest, ambiguous()));
        }
        if let Some(git) = &self.git {
            let asked = GitRequest::read(request.method, request.path, request.query);
            let Some(asked) = asked.filter(|asked| !(asked.is_discovery && request.has_body)) else {
                let fix = "give other requests a rule of their own";
                return miss(Nearness::OtherProtocol, Reason::PathNotAllowed, ", but only for git", fix);
            };
            git.admits(asked, request.push).map_err(|refusal| match refusal.reason {
                Reason::RepositoryNotAllowed => (Nearness::OtherRepository, refusal),
                _ => (Nearness::OneThingLacking, refusal),
            })?;
        }
        let has_path = self.admits_path(request.path);
        if let Some(methods) = self.methods.as_ref().filter(|_| !self.admits_method(request.method)) {
            let what = format!(", but only for {}", methods.join(", "));
            let fix = "add the method to the rule's methods";
            let nearness = if has_path { Nearness::OtherRequest } else { Nearness::OtherMethodAndPath };
            return miss(nearness, Reason::MethodNotAllowed, &what, fix);
        }
        if request.has_body && self.is_read_only() && has_path {
            let what = " only for reading, and this request has a body";
            let fix = "send no body, or add POST to the rule's methods";
            return miss(Nearness::OneThingLacking, Reason::BodyNotAllowed, what, fix);
        }
        if !has_path {
            let fix = "add the path to the rule's paths";
            return miss(Nearness::OtherRequest, Reason::PathNotAllowed, ", but not this path", fix);
        }
        if request.is_websocket && !grants_websocket {
            let fix = "add websocket = true to the rule";
            return miss(
                Nearness::OneThingLacking,
                Reason::WebSocketNotAllowed,
                ", but not for WebSocket",
                fix,
            );
        }
        if let Some(Err(admitted)) = self.api.as_ref().map(|api| api.admits(request)) {
            let fix = "give other requests a rule of their own";
            let what = format!(", but only for {admitted}");
            return miss(Nearness::OneThingLacking, Reason::PathNotAllowed, &what, fix);
        }
        if self.credential.is_some() && !request.is_tls && !self.credential_over_http {
            let what = ", but its credential is sent only over TLS";
            let fix =
                "use an https URL; for a server on the host's loopback, set credential_over_http = true";
            return miss(Nearness::OneThingLacking, Reason::TlsRequired, what, fix);
        }
        Ok(())
    }

    /// Whether a request is one that this rule checks or holds, in another spelling, which a wider
    /// rule would then take unchecked.
    fn is_dodged_by(&self, ask: FetchAttempt<'_>) -> bool {
        let FetchAttempt::Request(request) = ask else { return false };
        let Request { method, path, has_body, .. } = request;
        if let Some(git) = &self.git {
            return self.holds_any() && git.is_dodged_by(request, self.needs_approval);
        }
        if !self.needs_approval && !self.is_tried_first() {
            return false;
        }
        let paths = self.paths.as_deref();
        let is_as_written = self.admits_method(method) && self.admits_path(path);
        let could_mean = |known: &PathPattern| {
            fold(path)
                .zip(fold(known.as_str()))
                .is_none_or(|(path, known)| PathPattern::unchecked(known).matches(&path))
        };
        let is_checked =
            (has_body && self.deny_json.is_some()) || self.api.is_some() || self.max_requests.is_some();
        let upper_method = method.to_ascii_uppercase();
        let is_respelt =
            !is_as_written || self.api.as_ref().is_some_and(|api| api.is_respelt(request, paths.is_some()));
        (self.needs_approval || is_checked)
            && is_respelt
            && self.admits_method(&upper_method)
            && paths.is_none_or(|paths| paths.iter().any(could_mean))
    }

    pub(super) fn admits_path(&self, path: &str) -> bool {
        self.paths.as_ref().is_none_or(|paths| paths.iter().any(|known| known.matches(path)))
    }

    pub(crate) fn admits_method(&self, method: &str) -> bool {
        let admits = |allowed: &String| allowed == method || (allowed == "GET" && method == "HEAD");
        self.methods.as_ref().is_none_or(|methods| methods.iter().any(admits))
    }
}

/// For a tunnel that carries neither TLS nor HTTP, under a rule that doesn't grant plain TCP.
pub fn needs_tls(destination: &Destination) -> Refusal {
    let fix = "use an https URL; for another protocol, write a rule with protocol = \"tcp\"";
    Refusal::new(Reason::TlsRequired, format!("a tunnel to {destination} must carry TLS"), fix)
}

fn ambiguous() -> Refusal {
    let message = "the path has a dot segment, a backslash or double encoding";
    Refusal::new(Reason::PathAmbiguous, message, "send the path in its plain form")
}

fn denied(reason: Reason, message: String, entry: &str) -> Refusal {
    let list = if is_tripwire(reason.code(), entry) {
        "the tripwires, which beat"
    } else if is_quiet_entry(entry) {
        "fetch.quiet, which beats"
    } else {
        "the deny list, which beats"
    };
    Refusal::new(reason, message, format!("remove it from {list} every allow rule")).by(entry)
}
