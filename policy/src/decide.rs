//! The resolver's and the upload broker's decisions, which depend on the profile and nothing else.

use std::sync::Arc;

use crate::host::{FETCH_NAME, PACKAGES_NAME, UPLOAD_NAME};
use crate::{DEFAULT_PROFILE, Host, HostPattern, Kind, Profile, Reason, Refusal, Rule, Uploads};

/// The broker to which the resolver steers a name, and the rule that sends it there.
#[derive(Debug, Clone, Copy)]
pub enum NameDecision<'a> {
    /// A host that a rule allows. It alone can be given its real addresses.
    Allowed(&'a Arc<Rule>),
    /// The fetch broker's own name, or a host that only redirects lead to.
    Fetch(Option<&'a str>),
    Packages(Option<&'a str>),
    Upload,
    /// `localhost` or a name below it, which is the sandbox itself (RFC 6761).
    Loopback,
}

impl Profile {
    pub fn decide_name(&self, host: &Host) -> Result<NameDecision<'_>, Refusal> {
        match host.name() {
            Some(FETCH_NAME) => return Ok(NameDecision::Fetch(None)),
            Some(PACKAGES_NAME) => return Ok(NameDecision::Packages(None)),
            Some(UPLOAD_NAME) => return Ok(NameDecision::Upload),
            _ if self.kind_at(host).is_some() => return Ok(NameDecision::Upload),
            _ => {}
        }
        self.check_not_denied(host)?;
        if let Some(registry) = self.registry_at(host) {
            return Ok(NameDecision::Packages(Some(&registry.id)));
        }
        let is_search_miss =
            host.parents().any(|parent| self.search_suffixes.iter().any(|suffix| suffix.is(parent)));
        let fits = |pattern: &HostPattern| !is_search_miss || !pattern.is_wildcard();
        let allowing = self.rules_for(host).next().filter(|rule| fits(&rule.host));
        let redirecting = self.redirects.matching(host).next().filter(|_| !is_search_miss);
        match (allowing, redirecting) {
            // Nobody has agreed yet that this name may be looked up outside.
            (Some(rule), _) if self.asking_rule_for(host).is_some() && !host.is_internal() => {
                Ok(NameDecision::Fetch(Some(&rule.id)))
            }
            (Some(rule), _) if !host.is_internal() => Ok(NameDecision::Allowed(rule)),
            (_, Some(rule)) if !host.is_internal() => Ok(NameDecision::Fetch(Some(&rule.id))),
            _ if host.is("localhost") || host.parents().any(|parent| parent == "localhost") => {
                Ok(NameDecision::Loopback)
            }
            _ if is_search_miss => Err(Refusal::new(
                Reason::SearchSuffix,
                format!("{host} ends in a search suffix"),
                "if it is the real name and no search miss, give it a rule of its own",
            )),
            _ => Err(self.not_allowed(host, 443)),
        }
    }

    pub fn decide_upload(&self) -> Result<&Arc<Uploads>, Refusal> {
        self.upload.as_ref().ok_or_else(|| {
            let fix = format!("add an [{}] table to the policy", self.key("upload"));
            Refusal::new(Reason::UploadsDisabled, "the policy allows no uploads", fix)
        })
    }

    /// Most S3 libraries put the bucket in the host's name.
    pub fn kind_at(&self, host: &Host) -> Option<&Kind> {
        self.upload.as_ref()?.kind(host.name()?.strip_suffix(UPLOAD_NAME)?.strip_suffix('.')?)
    }

    /// `key` as it is written for this profile.
    pub fn key(&self, key: &str) -> String {
        if self.name == DEFAULT_PROFILE { key.to_owned() } else { format!("profiles.{}.{key}", self.name) }
    }
}
