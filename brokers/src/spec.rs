//! The facts about a broker that the shared runtime goes by, so that it never asks which broker it is.

use outgate_fence::MemoryLimit;
use outgate_policy::Profile;
use outgate_trace::{EventKind, Role};

/// What the runtime needs to know of one kind of broker.
pub struct BrokerSpec {
    pub role: Role,
    /// The kind of event for a connection that is refused before any request could be read.
    pub connection_event: EventKind,
    /// The kind of event that ends a permit.
    pub end_event: EventKind,
    /// Whether its job needs outgoing connections.
    pub dials: bool,
    pub max_memory: Option<MemoryLimit>,
    /// `None` if its clients speak no HTTP. They are then known by their addresses alone.
    pub http: Option<HttpOptions>,
    /// Whether `outgate lease` redeems claims at its listeners.
    pub accepts_claims: bool,
    /// Says whether it sends a credential under a profile. `None` if it never does.
    pub sends_credential: Option<fn(&Profile) -> bool>,
}

/// How a broker serves HTTP.
#[derive(Clone, Copy)]
pub struct HttpOptions {
    /// Whether it passes requests on to origins. It then takes SOCKS5 and `listen.token_file`, keeps a request's
    /// spelling, and leaves a steered client's TLS to the broker.
    pub is_proxy: bool,
    /// Whether the names of a response's headers are capitalised.
    pub title_case_headers: bool,
    /// Where a client may put its sandbox's token, in the order in which they are searched.
    pub token_places: &'static [TokenPlace],
}

/// A part of an HTTP request that can hold a sandbox's token.
#[derive(Clone, Copy)]
pub enum TokenPlace {
    /// The header with this name, in lower case. The token may be a password, a bearer's token or an S3 access key.
    Header(&'static str),
    FirstPathSegment,
    Query,
}

impl BrokerSpec {
    pub(crate) fn is_proxy(&self) -> bool {
        self.http.is_some_and(|http| http.is_proxy)
    }

    pub(crate) fn token_places(&self) -> &'static [TokenPlace] {
        self.http.map_or(&[], |http| http.token_places)
    }
}
