//! The APIs whose calls a rule can judge: a model's, MCP and GraphQL.

use std::fmt;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Request, fold};
use crate::path::glob;

/// The protocol that a rule's requests must speak, with what it allows in that.
#[derive(Debug, PartialEq)]
pub enum ApiRule {
    Meter(Meter),
    Mcp(McpRule),
    Graphql(GraphqlRule),
}

/// A rule's `meter`, with the keys that go with it.
#[derive(Debug, PartialEq)]
pub struct Meter {
    pub provider: Provider,
    /// `None` admits every model.
    pub models: Option<NamePatterns>,
    pub on_reach: OnReach,
    /// The tools and fields that may have the provider's servers act for the sandbox.
    pub allowed_reach: NamePatterns,
}

/// Whose API a model speaks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    Anthropic,
    OpenAi,
}

/// What becomes of a request that offers the model a tool which the provider's servers would run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnReach {
    /// It is refused.
    Refuse,
    /// The tool is removed from it, and the trace says so.
    Strip,
}

/// One of a provider's paths that take a body.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    Messages,
    /// Chat Completions, and the older Completions.
    Completions,
    Responses,
    Embeddings,
    /// It counts a request's tokens, and uses none.
    Counting,
}

/// A rule's `mcp`.
#[derive(Debug, PartialEq)]
pub struct McpRule {
    pub tools: NamePatterns,
    /// The methods that pass beside those that any session needs.
    pub methods: NamePatterns,
}

/// A rule's `graphql`.
#[derive(Debug, PartialEq)]
pub struct GraphqlRule {
    pub mutations: NamePatterns,
}

/// A list of names, in which `*` stands for any characters.
#[derive(Debug, Default, PartialEq)]
pub struct NamePatterns(pub(crate) Vec<String>);

impl NamePatterns {
    pub fn matches(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| name_matches(pattern, name))
    }

    pub fn patterns(&self) -> &[String] {
        &self.0
    }
}

/// Whether `name` fits a pattern in which `*` stands for any characters.
pub fn name_matches(pattern: &str, name: &str) -> bool {
    glob(pattern.as_bytes(), name.as_bytes(), |byte| *byte == b'*', |a, b| a == b)
}

impl fmt::Display for NamePatterns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() { f.write_str("none") } else { f.write_str(&self.0.join(", ")) }
    }
}

impl Provider {
    pub fn name(self) -> &'static str {
        match self {
            Self::Anthropic => "anthropic",
            Self::OpenAi => "openai",
        }
    }

    /// Goes by how the path ends, since gateways put their own prefixes before it.
    pub fn endpoint(self, path: &str) -> Option<Endpoint> {
        self.endpoints().iter().find(|(end, _)| path.ends_with(end)).map(|(_, endpoint)| *endpoint)
    }

    fn endpoints(self) -> &'static [(&'static str, Endpoint)] {
        match self {
            Self::Anthropic => {
                &[("/messages", Endpoint::Messages), ("/messages/count_tokens", Endpoint::Counting)]
            }
            Self::OpenAi => &[
                ("/completions", Endpoint::Completions),
                ("/responses", Endpoint::Responses),
                ("/responses/compact", Endpoint::Responses),
                ("/responses/input_tokens", Endpoint::Counting),
                ("/embeddings", Endpoint::Embeddings),
            ],
        }
    }
}

impl ApiRule {
    /// The policy key that makes a rule one of this kind.
    pub fn key(&self) -> &'static str {
        match self {
            Self::Meter(_) => "meter",
            Self::Mcp(_) => "mcp",
            Self::Graphql(_) => "graphql",
        }
    }

    /// Whether a request with this method and path can be one of the API's. The error says which can.
    pub(super) fn admits(&self, request: Request<'_>) -> Result<(), String> {
        let is_read = matches!(request.method, "GET" | "HEAD") && !request.has_body;
        let is_post = request.method == "POST";
        match self {
            Self::Meter(Meter { provider, .. }) => {
                let is_known = match request.is_websocket {
                    true => request.path.ends_with("/responses"),
                    false => is_read || (is_post && provider.endpoint(request.path).is_some()),
                };
                let ends = || Vec::from_iter(provider.endpoints().iter().map(|(end, _)| *end)).join(", ");
                is_known
                    .then_some(())
                    .ok_or_else(|| format!("reads, and the calls that can be metered: POST to {}", ends()))
            }
            Self::Mcp(_) if is_read || is_post || (request.method == "DELETE" && !request.has_body) => Ok(()),
            Self::Mcp(_) => Err("MCP's own requests".to_owned()),
            Self::Graphql(_) if is_read || is_post => Ok(()),
            Self::Graphql(_) => Err("GraphQL, by GET and POST".to_owned()),
        }
    }

    /// Whether a request that [`Self::admits`] turns down could still be taken for a call by its origin.
    /// `names_its_paths` says that the rule's paths are the API's own, and not all of the host's.
    pub(super) fn is_respelt(&self, request: Request<'_>, names_its_paths: bool) -> bool {
        self.admits(request).is_err()
            && request.method != "OPTIONS"
            && match self {
                Self::Meter(meter) => {
                    fold(request.path).is_none_or(|path| meter.provider.endpoint(&path).is_some())
                }
                Self::Mcp(_) | Self::Graphql(_) => names_its_paths || request.has_body,
            }
    }
}

impl fmt::Display for ApiRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Meter(Meter { provider, models, on_reach, allowed_reach }) => {
                write!(f, "its tokens metered ({})", provider.name())?;
                models.iter().try_for_each(|models| write!(f, ", only these models ({models})"))?;
                let verb = if *on_reach == OnReach::Strip { "stripped" } else { "refused" };
                write!(f, ", the provider's own tools {verb}")?;
                if allowed_reach.0.is_empty() { Ok(()) } else { write!(f, " (but for {allowed_reach})") }
            }
            Self::Mcp(McpRule { tools, methods }) if methods.0.is_empty() => {
                write!(f, "only these MCP tools ({tools})")
            }
            Self::Mcp(McpRule { tools, methods }) => {
                write!(f, "only these MCP tools ({tools}) and further methods ({methods})")
            }
            Self::Graphql(GraphqlRule { mutations }) => {
                write!(f, "only GraphQL queries and these mutations ({mutations})")
            }
        }
    }
}
