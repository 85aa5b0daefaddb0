//! Task rules: the rules that one sandbox is given beside its profile's, by `--allow` or the API.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use toml::Table;

use super::{OnSecret, Rule, compile};
use crate::host::HostIndex;
use crate::lint::covers;
use crate::model::{by_host, by_redirect};
use crate::{AllowedHost, Host, HostPattern, Profile};

const MAX_RULES: usize = 1000;
const MAX_TEXT_BYTES: usize = 128 << 10;
/// The keys that would reach past the ceiling, each with what it would do.
const POLICY_ONLY_KEYS: [(&str, &str); 4] = [
    ("credential", "send one of the policy's secrets"),
    ("credential_over_http", "send one of the policy's secrets"),
    ("addresses", "open a private range"),
    ("max_bytes_out", "add a budget"),
];

/// One sandbox's own rules, each written as in the policy.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskRules {
    pub rules: Vec<Table>,
    /// Whether the profile's rules and registries then hold only for the hosts that these name.
    pub is_exclusive: bool,
}

impl TaskRules {
    pub fn is_empty(&self) -> bool {
        self.rules.is_empty() && !self.is_exclusive
    }

    /// Reads the value of `--allow`: `HOST`, `HOST:PORT`, or a rule in TOML's or JSON's braces.
    pub fn parse_rule(text: &str) -> Result<Table, String> {
        let text = text.trim();
        if text.starts_with('{') {
            let from_toml = |_| Table::deserialize(toml::de::ValueDeserializer::parse(text)?);
            let example = r#"write it as in '{ host = "docs.test", methods = ["GET"] }'"#;
            return serde_json::from_str(text)
                .or_else(from_toml)
                .map_err(|error| format!("{}; {example}", error.message().trim()));
        }
        let with_port = text.rsplit_once(':').filter(|_| Host::parse(text).is_none());
        let with_port = with_port.and_then(|(host, port)| Some((host, port.parse::<u16>().ok()?)));
        let host = with_port.map_or(text, |(host, _)| host);
        let AllowedHost(host) = host.parse().map_err(|advice: String| advice.replace('\n', "; "))?;
        let mut rule = Table::from_iter([("host".to_owned(), host.to_string().into())]);
        rule.extend(with_port.map(|(_, port)| ("ports".to_owned(), vec![i64::from(port)].into())));
        Ok(rule)
    }
}

impl Profile {
    /// Fails, with the cause and the fix, unless each rule is valid and under this profile's ceiling.
    pub fn check_task_rules(&self, task: &TaskRules) -> Result<(), String> {
        let bytes: usize = task.rules.iter().map(|rule| rule.to_string().len()).sum();
        if task.rules.len() > MAX_RULES || bytes > MAX_TEXT_BYTES {
            return Err(format!(
                "a sandbox takes up to {MAX_RULES} rules of its own, in 128 KiB; use wildcards, or a profile"
            ));
        }
        for (position, table) in task.rules.iter().enumerate() {
            self.task_rule(position, table).map_err(|why| format!("allow[{position}]: {why}"))?;
        }
        Ok(())
    }

    /// This profile with a sandbox's own rules. One that a reload has left above the ceiling is left out.
    pub fn with_task_rules(self: &Arc<Self>, task: &TaskRules) -> Arc<Self> {
        if task.is_empty() {
            return self.clone();
        }
        let mut profile = Self::clone(self);
        profile.has_task_rules = true;
        let mut ranks = HashMap::<_, u32>::new();
        let mut hosts = Vec::new();
        for mut rule in
            task.rules.iter().enumerate().flat_map(|(position, table)| self.task_rule(position, table))
        {
            if rule.meter().is_some() || rule.max_requests.is_some() {
                let rank = ranks.entry(rule.host.clone()).or_default();
                *rank += 1;
                rule.account = Some(format!("{} #task{rank}", rule.host));
            }
            hosts.push(rule.host.clone());
            profile.rules.push(Arc::new(rule));
        }
        if task.is_exclusive {
            let is_named = |host: &Host| hosts.iter().any(|pattern| pattern.matches(host));
            let unnamed =
                profile.packages.registries.extract_if(.., |registry| !registry.hosts().any(is_named));
            profile.withheld_registries = unnamed.collect();
            profile.packages.files.retain(|file| is_named(&file.origin.destination.host));
            profile.task_hosts = Some(HostIndex::new(hosts.into_iter().map(|host| (host, ()))));
        }
        profile.allow = by_host(&profile.rules);
        profile.redirects = by_redirect(&profile.rules);
        Arc::new(profile)
    }

    fn task_rule(&self, position: usize, table: &Table) -> Result<Rule, String> {
        let only_in_policy =
            |what: &str| format!("a sandbox's own rule can't {what}; put this rule in the policy");
        if let Some((key, effect)) = POLICY_ONLY_KEYS.iter().find(|(key, _)| table.contains_key(*key)) {
            return Err(only_in_policy(&format!("have `{key}`, which would {effect}")));
        }
        let text = table.to_string();
        let explain = |error: crate::Diagnostic| format!("{}; {}", error.message, error.fix);
        let parsed =
            toml::from_str(&text).map_err(|error| explain(crate::Diagnostic::from_toml(&error, &text)))?;
        let place = format!("sandbox.allow[{position}]");
        let rule = compile::rule(&[], place, parsed, self.inspects_by_default).map_err(explain)?;
        if rule.is_tcp || (self.inspects_by_default && !rule.is_inspected) || rule.secrets != OnSecret::Refuse
        {
            return Err(only_in_policy("let traffic pass unread, or with a secret in it"));
        }
        if rule.replay.live {
            return Err(only_in_policy("stay live in a replay"));
        }
        let is_under_ceiling =
            |host: &&HostPattern| self.may_allow.iter().any(|ceiling| ceiling.covers(host));
        let above =
            [&rule.host].into_iter().chain(&rule.redirects).find(|host| !is_under_ceiling(host)).cloned();
        match above {
            Some(host) => Err(format!(
                "the policy lets no sandbox be given {host}; add \"{host}\" to {}",
                self.key("fetch.may_allow")
            )),
            None => Ok(rule),
        }
    }

    /// Whether this profile may allow something that `earlier` didn't. In doubt, it says yes.
    pub fn may_be_wider_than(&self, earlier: &Self) -> bool {
        let is_same_profile = self.name == earlier.name;
        let is_old_rule = |rule: &&Arc<Rule>| {
            let is_kept = earlier.rules.iter().any(|old| Arc::ptr_eq(old, rule));
            is_kept
                || earlier.rules.iter().any(|old| earlier.is_in_scope(&rule.host) && admits_all_of(old, rule))
        };
        let has_wider_scope = match (&self.task_hosts, &earlier.task_hosts) {
            (_, None) => false,
            (None, Some(_)) => true,
            (Some(_), Some(_)) => self.own_rules().any(|rule| !earlier.is_in_scope(&rule.host)),
        };
        let has_lost_a_limit = !self.rules.is_empty()
            && earlier.rules.iter().any(|old| {
                has_own_terms(old)
                    && !self.rules.iter().any(|rule| Arc::ptr_eq(old, rule))
                    && self
                        .rules
                        .iter()
                        .any(|rule| rule.host.covers(&old.host) || old.host.covers(&rule.host))
            });
        let has_fewer_denies =
            earlier.denies.entries.iter().any(|(_, id)| self.denies.entries.iter().all(|(_, own)| own != id));
        let has_wider_limits = !is_same_profile
            && (self.packages.sources().next().is_some()
                || self.upload.is_some()
                || (!self.rules.is_empty()
                    && (self.max_bytes_out > earlier.max_bytes_out || has_fewer_denies)));
        let has_begun_asking = self.asking_rule.is_some() && earlier.asking_rule.is_none();
        has_wider_scope
            || has_wider_limits
            || has_lost_a_limit
            || has_begun_asking
            || !self.rules.iter().all(|rule| is_old_rule(&rule))
    }

    fn own_rules(&self) -> impl Iterator<Item = &Arc<Rule>> {
        self.rules.iter().filter(|rule| rule.is_of_a_task())
    }

    fn is_in_scope(&self, hosts: &HostPattern) -> bool {
        self.task_hosts.is_none() || self.own_rules().any(|rule| rule.host.covers(hosts))
    }
}

impl Rule {
    /// Whether it is one of a sandbox's own.
    pub(super) fn is_of_a_task(&self) -> bool {
        self.id.starts_with("sandbox.")
    }
}

/// Whether the rule checks, holds or limits what it admits.
fn has_own_terms(rule: &Rule) -> bool {
    rule.checks_bodies()
        || rule.holds_any()
        || rule.max_requests.is_some()
        || rule.max_rate.is_some()
        || [rule.max_request, rule.max_response, rule.max_bytes_out].iter().any(Option::is_some)
}

/// Whether `old` lets through all that `new` does, on no stricter terms.
fn admits_all_of(old: &Rule, new: &Rule) -> bool {
    let reaches_further = new.credential.is_some()
        || new.max_bytes_out.is_some()
        || new.secrets < old.secrets
        || (old.is_inspected && !new.is_inspected)
        || !new.addresses.iter().all(|range| old.addresses.contains(range))
        || !new.redirects.iter().all(|host| old.redirects.contains(host));
    covers(old, new)
        && new.ports.iter().all(|port| old.ports.contains(port))
        && !has_own_terms(old)
        && !reaches_further
}
