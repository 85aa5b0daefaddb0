//! The fetch broker's rules.

mod api;
mod approval;
mod change;
mod compile;
mod compile_api;
mod decide;
mod deny;
mod git;
mod json;
mod keys;
mod overrides;
mod remedy;
mod table;
mod task;
mod tripwire;
mod unknown;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::Deserialize;

pub use self::api::{
    ApiRule, Endpoint, GraphqlRule, McpRule, Meter, NamePatterns, OnReach, Provider, name_matches,
};
pub(crate) use self::compile::{Denies, compile};
pub use self::decide::{FetchAttempt, Request, needs_tls};
pub use self::deny::is_quiet;
pub(crate) use self::deny::{DeniedPath, fold};
pub use self::git::{GitRequest, GitRule, Push, RefUpdate, could_be_a_push};
pub use self::json::JsonFilter;
pub use self::keys::{Keys, Placeholders};
pub use self::overrides::Overrides;
pub use self::remedy::{ALLOW_REMEDY, BRANCH_TO_FILL_IN};
pub(crate) use self::table::FetchTable;
pub use self::task::TaskRules;
pub(crate) use self::tripwire::TripwiresTable;
pub use self::tripwire::{PlantedValue, is_stopping_tripwire, is_tripwire};
pub use self::unknown::{UnknownHosts, is_rule_for_unknown};
use crate::path::PathPattern;
use crate::{Credential, Host, HostPattern, Rate, Size};

/// One `[[fetch.allow]]` rule.
#[derive(Debug)]
pub struct Rule {
    /// Its place in the file and its host, as refusals and events name it.
    pub id: String,
    pub host: HostPattern,
    pub ports: Vec<u16>,
    /// Its bytes are relayed unread, whatever their protocol.
    pub is_tcp: bool,
    pub git: Option<GitRule>,
    pub credential: Option<Credential>,
    /// Whether the credential may go over plain HTTP to a server on the host's loopback.
    pub credential_over_http: bool,
    pub deny_json: Option<JsonFilter>,
    pub api: Option<ApiRule>,
    pub max_tokens: Option<u64>,
    pub max_requests: Option<u64>,
    /// The name under which its requests and tokens are counted, if they are. It is made as `budget_name` is.
    pub account: Option<String>,
    pub secrets: OnSecret,
    pub redirects: Vec<HostPattern>,
    pub max_request: Option<Size>,
    pub max_response: Option<Size>,
    /// A budget apart from the profile's shared one.
    pub max_bytes_out: Option<Size>,
    /// Its host, and its rank among that host's budgets, so that no edit of the rule refills it.
    pub budget_name: String,
    pub max_rate: Option<Rate>,
    pub addresses: Vec<IpNet>,
    /// The name of the pinned file whose URL this rule admits. Its requests are redirected to the package broker.
    pub pinned_file: Option<String>,
    pub replay: ReplayRule,
    pub(crate) max_depth: Option<usize>,
    pub(crate) methods: Option<Vec<String>>,
    pub(crate) paths: Option<Vec<PathPattern>>,
    pub(crate) grants_websocket: bool,
    /// Whether it grants WebSocket only because it says nothing about requests.
    implies_websocket: bool,
    pub(crate) is_inspected: bool,
    needs_approval: bool,
}

/// What becomes of this rule's requests under --replay.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { live = true }")]
pub struct ReplayRule {
    /// Sends them to the origin, and not to the recording. Default: false.
    pub live: bool,
    /// What may differ from the recorded request: "?name" in the query, a field of the body as in "metadata.id", or all of the "body".
    pub ignore: Vec<String>,
}

/// What becomes of a request that has a secret in it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnSecret {
    /// No secret is looked for, but for planted values.
    Off,
    /// It passes, and the trace has the secret's kind and fingerprint.
    Record,
    /// It is refused, unless the secret is a login to that host or the match is doubtful.
    Refuse,
}

impl Rule {
    pub fn has_every_path(&self) -> bool {
        self.paths.is_none() && self.git.is_none()
    }

    /// A wider rule must not take this one's requests, which would then go unchecked or unsigned.
    pub(crate) fn is_tried_first(&self) -> bool {
        self.credential.is_some()
            || self.checks_bodies()
            || self.max_requests.is_some()
            || self.pinned_file.is_some()
    }

    /// Whether a request's body is held back until it has been judged.
    pub fn checks_bodies(&self) -> bool {
        self.deny_json.is_some() || self.api.is_some()
    }

    pub fn meter(&self) -> Option<&Meter> {
        match &self.api {
            Some(ApiRule::Meter(meter)) => Some(meter),
            _ => None,
        }
    }

    /// For a host that its pattern matches.
    pub(crate) fn is_deep_enough_for(&self, host: &Host) -> bool {
        let (Some(depth), HostPattern::Below(suffix)) = (self.max_depth, &self.host) else { return true };
        host.parents().take(depth).any(|parent| parent == suffix)
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.methods
            .as_ref()
            .is_some_and(|methods| methods.iter().all(|method| method == "GET" || method == "HEAD"))
    }
}
