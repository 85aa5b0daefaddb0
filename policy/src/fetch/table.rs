//! `[fetch]` as it is written.

use std::collections::BTreeMap;
use std::num::NonZeroU8;

use schemars::JsonSchema;
use serde::Deserialize;

use super::api::{OnReach, Provider};
use super::compile_api::NamePattern;
use super::deny::Denial;
use super::git::{RefPattern, RepositoryPattern};
use super::{OnSecret, ReplayRule, UnknownHosts};
use crate::file::{Amount, Method, OpenableRange, Port, Spanned, Text};
use crate::path::PathPattern;
use crate::{AllowedHost, HostPattern, Rate, Size};

pub(super) type List<T> = Option<Spanned<Vec<T>>>;

/// The fetch broker.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct FetchTable {
    /// Hosts, or paths such as "code.test/team/repo", that nothing may allow.
    pub(super) deny: Vec<Text<Denial>>,
    /// Refused and traced like `deny`, but counted apart and never suggested: an agent's own telemetry, say.
    pub(super) quiet: Vec<Text<Denial>>,
    /// The outgoing bytes that the rules share, for a sandbox's life. Default: 256 MiB.
    pub(crate) max_bytes_out: Option<Amount<Size>>,
    /// Whether TLS is ended and each request judged, under the rules that don't say. Default: true.
    pub(crate) inspect: Option<bool>,
    /// The hosts for which --allow and the API may add rules, as in ["*.docs.test"]. Default: none.
    pub(crate) may_allow: Option<Vec<Text<AllowedHost>>>,
    /// What becomes of a request to a public host that no rule names: "deny", or "ask" a person. Default: "deny".
    pub(crate) unknown: Option<UnknownHosts>,
    /// A request is allowed if any of these rules admits it.
    pub(super) allow: Vec<RuleTable>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a rule")]
pub(super) struct RuleTable {
    /// A name, an address, "*.docs.test" for every name below docs.test, or "*" for every public host.
    pub(super) host: Spanned<Text<AllowedHost>>,
    /// How many labels a wildcard's * may stand for. Default: any number.
    pub(super) max_depth: Option<Spanned<NonZeroU8>>,
    /// Default: 80 and 443.
    pub(super) ports: List<Amount<Port>>,
    /// "tcp" relays any protocol, such as SSH or a database's. It needs an exact host and ports.
    pub(super) protocol: Option<Spanned<Protocol>>,
    /// GET admits HEAD. A rule with only those two takes no request body.
    pub(super) methods: List<Text<Method>>,
    /// * matches within a segment, and a ** segment any number of them.
    pub(super) paths: List<Text<PathPattern>>,
    pub(super) git: Option<Spanned<GitTable>>,
    /// The name of a [credentials] table, whose secret is added to these requests.
    pub(super) credential: Option<Spanned<String>>,
    /// Refuses a JSON body if a field has one of these values, as in { "tools.type" = ["web_search*"] }.
    pub(super) deny_json: Option<Spanned<BTreeMap<String, Vec<ValuePattern>>>>,
    /// Sends the credential over plain HTTP too, but only to a server on the host's loopback. Default: false.
    pub(super) credential_over_http: Option<Spanned<bool>>,
    /// Reads each call of a model with this provider's API, and counts its tokens.
    pub(super) meter: Option<Spanned<Provider>>,
    /// The models that may be called, as in ["small-*"]. Default: any.
    pub(super) models: List<Text<NamePattern>>,
    /// The tokens that a sandbox may use in its life. The call that reaches this is the last.
    pub(super) max_tokens: Option<Spanned<u64>>,
    /// The requests that a sandbox may make in its life.
    pub(super) max_requests: Option<Spanned<u64>>,
    /// What becomes of a tool that the provider's servers would run, such as web search. Default: "refuse".
    pub(super) provider_reach: Option<Spanned<OnReach>>,
    /// Those of the provider's tools and fields that pass, as in ["web_search*", "url"]. Default: none.
    pub(super) allow_provider_reach: List<Text<NamePattern>>,
    pub(super) mcp: Option<Spanned<McpTable>>,
    pub(super) graphql: Option<Spanned<GraphqlTable>>,
    /// Whether a request may become a WebSocket. Default: if the rule has no key about requests, or meter = "openai".
    pub(super) websocket: Option<Spanned<bool>>,
    /// Hosts on which this origin's redirects may be followed, to that exact URL.
    pub(super) redirects: List<Text<HostPattern>>,
    /// false relays TLS unread, for a client that pins certificates. Default: fetch.inspect.
    pub(super) inspect: Option<Spanned<bool>>,
    /// What becomes of a request with a secret in it. Default: "refuse", or "record" with a credential.
    pub(super) secrets: Option<Spanned<OnSecret>>,
    /// The largest request body.
    pub(super) max_request: Option<Spanned<Amount<Size>>>,
    /// The largest response body.
    pub(super) max_response: Option<Spanned<Amount<Size>>>,
    /// A budget of this rule's own, apart from the shared one.
    pub(super) max_bytes_out: Option<Amount<Size>>,
    /// Requests or tunnels, as in "50/s" or "600/min".
    pub(super) max_rate: Option<Text<Rate>>,
    /// Non-public ranges that the host may resolve to.
    #[serde(default)]
    pub(super) addresses: Vec<Text<OpenableRange>>,
    /// Whether what this rule admits waits for a person.
    pub(super) approval: Option<bool>,
    #[serde(default)]
    pub(super) replay: ReplayRule,
}

#[derive(Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum Protocol {
    Http,
    Tcp,
}

/// Admits only MCP over HTTP, and in that only these tools.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { tools = [\"search\"] }")]
pub(super) struct McpTable {
    /// The tools that may be called, as in ["search", "read_*"]. The others are hidden from tools/list.
    pub(super) tools: Vec<Text<NamePattern>>,
    /// Methods that pass beside those for tools and for the session, as in ["resources/*"]. Default: none.
    #[serde(default)]
    pub(super) methods: Vec<Text<NamePattern>>,
}

/// Admits only GraphQL: any query, and these mutations.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { mutations = [\"addComment\"] }")]
pub(super) struct GraphqlTable {
    /// The fields of the mutation type that may be called. Default: none.
    #[serde(default)]
    pub(super) mutations: Vec<Text<NamePattern>>,
}

/// Admits only git's smart HTTP, for these repositories.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { repositories = [\"team/app\"] }")]
pub(super) struct GitTable {
    /// As in "team/app" or "team/*".
    pub(super) repositories: Spanned<Vec<Text<RepositoryPattern>>>,
    /// Whether they may be cloned and fetched. Default: true.
    pub(super) fetch: Option<bool>,
    /// The refs that may be pushed, as in "agent/*" or "refs/tags/v*". Default: none.
    pub(super) push: Option<Pushable>,
    /// Whether those refs may be deleted. Default: false.
    pub(super) delete: Option<bool>,
    /// Whether each push waits for a person. Default: false.
    pub(super) approval: Option<bool>,
    /// The largest pack in one push. Default: 2 GiB.
    pub(super) max_pack: Option<Amount<Size>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "toml::Value")]
#[schemars(with = "Vec<String>")]
pub(super) struct Pushable(pub(super) Vec<RefPattern>);

impl TryFrom<toml::Value> for Pushable {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let not_refs = || {
            "`push` is a list of refs\nwrite [\"agent/*\"] for some branches, or [\"refs/*\"] for all"
                .to_owned()
        };
        let patterns = value.as_array().ok_or_else(not_refs)?.iter();
        patterns
            .map(|item| item.as_str().ok_or_else(not_refs)?.trim().parse())
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "this is not a value\nlist text, numbers, true or false, or \"*\" for any value"
)]
pub(super) enum ValuePattern {
    Text(String),
    Number(f64),
    Flag(bool),
}
