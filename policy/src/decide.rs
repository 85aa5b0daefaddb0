//! The decisions. Each is a function of the profile and the request, and nothing else.

use std::sync::Arc;

use crate::address;
use crate::host::{FETCH_NAME, PACKAGES_NAME, UPLOAD_NAME};
use crate::path::is_ambiguous;
use crate::{
    DEFAULT_PROFILE, Destination, Host, HostPattern, Profile, Reason, Refusal, Registry, Rule, UploadCaps,
};

/// What the fetch broker knows of a request when it must decide.
#[derive(Debug, Clone, Copy)]
pub enum Ask<'a> {
    /// Only the host and port. If the rule needs inspection, each request inside is judged too.
    Tunnel,
    Request {
        method: &'a str,
        path: &'a str,
        has_body: bool,
    },
}

/// The broker to which the resolver steers a name, and the rule that sends it there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NameDecision<'a> {
    Fetch(Option<&'a str>),
    Packages(Option<&'a str>),
    Upload,
}

impl Profile {
    /// The one decision behind every entrance of the fetch broker.
    pub fn decide_fetch(&self, destination: &Destination, ask: Ask<'_>) -> Result<&Arc<Rule>, Refusal> {
        let host = &destination.host;
        if host.is_internal() {
            let message = format!("{host} is a broker's own name");
            return Err(Refusal::new(
                Reason::OwnAddress,
                message,
                "reach it directly: add .outgate.internal to NO_PROXY",
            ));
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

        let mut closest: Option<Refusal> = None;
        for rule in self.allow.matching(host) {
            match rule.admits(destination, ask) {
                Ok(()) => return rule.check_supported().map(|()| rule),
                // A rule for this port says more about what to change than a rule for another.
                Err(refusal)
                    if closest.as_ref().is_none_or(|first| first.reason == Reason::PortNotAllowed) =>
                {
                    closest = Some(refusal.by(&rule.id));
                }
                Err(_) => {}
            }
        }
        Err(closest.unwrap_or_else(|| self.not_allowed(host, destination.port)))
    }

    pub fn decide_name(&self, host: &Host) -> Result<NameDecision<'_>, Refusal> {
        match host.name() {
            Some(FETCH_NAME) => return Ok(NameDecision::Fetch(None)),
            Some(PACKAGES_NAME) => return Ok(NameDecision::Packages(None)),
            Some(UPLOAD_NAME) => return Ok(NameDecision::Upload),
            _ => {}
        }
        self.check_not_denied(host)?;
        if let Some(registry) = self.registry_at(host) {
            return Ok(NameDecision::Packages(Some(&registry.id)));
        }
        let is_search_miss =
            host.parents().any(|parent| self.search_suffixes.iter().any(|suffix| suffix.is(parent)));
        match self.allow.matching(host).next().filter(|_| !host.is_internal()) {
            Some(rule) if !is_search_miss || matches!(rule.host, HostPattern::Exact(_)) => {
                Ok(NameDecision::Fetch(Some(&rule.id)))
            }
            _ if is_search_miss => Err(Refusal::new(
                Reason::SearchSuffix,
                format!("{host} ends in a search suffix"),
                "if it is the real name and no search miss, give it a rule of its own",
            )),
            _ => Err(self.not_allowed(host, 443)),
        }
    }

    pub fn decide_upload(&self) -> Result<UploadCaps, Refusal> {
        self.upload.ok_or_else(|| {
            let fix = format!("add an [{}] table to the policy", self.key("upload"));
            Refusal::new(Reason::UploadsDisabled, "the policy allows no uploads", fix)
        })
    }

    /// `key` as it is written for this profile.
    pub fn key(&self, key: &str) -> String {
        if self.name == DEFAULT_PROFILE { key.to_owned() } else { format!("profiles.{}.{key}", self.name) }
    }

    pub fn check_not_denied(&self, host: &Host) -> Result<(), Refusal> {
        let Some(entry) = self.deny.matching(host).next() else { return Ok(()) };
        let fix = "remove it from the deny list, which beats every allow rule";
        Err(Refusal::new(Reason::HostDenied, format!("{host} is denied"), fix).by(entry))
    }

    /// A registry owns every port of its names. One given by address shares it with other services.
    fn registry_for(&self, destination: &Destination) -> Option<&Arc<Registry>> {
        match destination.host.name() {
            Some(_) => self.registry_at(&destination.host),
            None => self.packages.registries.iter().find(|registry| registry.destination == *destination),
        }
    }

    fn not_allowed(&self, host: &Host, port: u16) -> Refusal {
        if let Some(ip) = host.address().filter(|ip| address::is_forbidden((*ip).into())) {
            return address::forbidden(ip);
        }
        let range = address::range_needed(host)
            .map(|range| format!(" and addresses = [\"{range}\"]"))
            .unwrap_or_default();
        let ports = if matches!(port, 80 | 443) { String::new() } else { format!(" and ports = [{port}]") };
        let fix = format!("add [[{}]] with host = \"{host}\"{ports}{range}", self.key("fetch.allow"));
        Refusal::new(Reason::HostNotAllowed, format!("no rule allows {host}"), fix)
    }
}

impl Rule {
    fn admits(&self, destination: &Destination, ask: Ask<'_>) -> Result<(), Refusal> {
        let Destination { host, port } = destination;
        if !self.ports.contains(port) {
            let message = format!("{host} is allowed, but not on port {port}");
            return Err(Refusal::new(
                Reason::PortNotAllowed,
                message,
                format!("add {port} to the rule's ports"),
            ));
        }
        let Ask::Request { method, path, has_body } = ask else { return Ok(()) };
        if let Some(methods) = &self.methods {
            if !methods.iter().any(|allowed| allowed == method || (allowed == "GET" && method == "HEAD")) {
                let message = format!("{host} is allowed, but only for {}", methods.join(", "));
                return Err(Refusal::new(
                    Reason::MethodNotAllowed,
                    message,
                    "add the method to the rule's methods",
                ));
            }
            if has_body && methods.iter().all(|allowed| allowed == "GET" || allowed == "HEAD") {
                let message = format!("{host} is allowed only for reading, and this request has a body");
                return Err(Refusal::new(
                    Reason::BodyNotAllowed,
                    message,
                    "send no body, or add POST to the rule's methods",
                ));
            }
        }
        if let Some(paths) = &self.paths {
            if is_ambiguous(path) {
                let message = "the path has a dot segment, a backslash or double encoding";
                return Err(Refusal::new(Reason::PathAmbiguous, message, "send the path in its plain form"));
            }
            if !paths.iter().any(|pattern| pattern.matches(path)) {
                let message = format!("{host} is allowed, but not this path");
                return Err(Refusal::new(
                    Reason::PathNotAllowed,
                    message,
                    "add the path to the rule's paths",
                ));
            }
        }
        Ok(())
    }

    fn check_supported(&self) -> Result<(), Refusal> {
        self.unsupported.map_or(Ok(()), |key| Err(unsupported(key).by(&self.id)))
    }
}

fn unsupported(key: &str) -> Refusal {
    let message = format!("the policy uses `{key}` here, which this version can't enforce");
    Refusal::new(Reason::NotSupported, message, format!("remove `{key}` from the policy"))
}
