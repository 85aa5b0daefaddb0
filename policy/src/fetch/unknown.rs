//! `fetch.unknown`: what becomes of a host that no rule names.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::Rule;
use crate::{Destination, Host, HostPattern, Profile};

const KEY: &str = "fetch.unknown";

/// The values of `fetch.unknown`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum UnknownHosts {
    #[default]
    Deny,
    Ask,
    /// Admits whatever only lacks a rule. `run --learn` sets it, and a file can't.
    #[schemars(skip)]
    Learn,
}

/// Whether this is the ID of the rule that `fetch.unknown` makes.
pub fn is_rule_for_unknown(id: &str) -> bool {
    id.ends_with(KEY) && !id.contains(' ')
}

impl Profile {
    /// Adds the rule that [`Profile::unknown_hosts`] calls for.
    pub(crate) fn with_rule_for_unknown(mut self) -> Self {
        let placeholder = Destination { host: Host::from(std::net::IpAddr::from([0, 0, 0, 0])), port: 0 };
        let rule = Rule {
            host: HostPattern::Any,
            ports: vec![80, 443],
            implies_websocket: true,
            ..Rule::under_broken_glass(self.key(KEY), &placeholder, &self)
        };
        match self.unknown_hosts {
            UnknownHosts::Deny => {}
            UnknownHosts::Ask => self.asking_rule = Some(Arc::new(Rule { needs_approval: true, ..rule })),
            UnknownHosts::Learn => {
                self.rules.push(Arc::new(rule));
                self.allow = crate::model::by_host(&self.rules);
            }
        }
        self
    }

    /// The rule that holds `host` for a person, if nothing else in the profile names it.
    pub(crate) fn asking_rule_for(&self, host: &Host) -> Option<&Arc<Rule>> {
        self.asking_rule.as_ref().filter(|rule| {
            rule.host.matches(host)
                && self.allow.matching(host).all(|known| !known.is_deep_enough_for(host))
                && self.redirects.matching(host).next().is_none()
        })
    }
}
