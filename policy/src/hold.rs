//! What a policy holds for a person, and what a grant is then for.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Destination, Host, HostPattern};

/// The one exact thing that waits for an operator's approval. A grant admits a request only if all of this is
/// the same.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Hold {
    pub kind: HoldKind,
    pub target: String,
    /// The credential that would be sent with it.
    pub credential: Option<String>,
}

/// The kind of thing that waits for approval.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HoldKind {
    Host,
    Request,
    Repository,
    Push,
    /// Asking a registry about a name that is not pinned.
    PackageName,
    Package,
    /// Every package that one run of a client needs and that is not pinned.
    Install,
    Release,
    /// Nothing asks for it. Its target is a [`GlassScope`].
    BreakGlass,
}

impl Hold {
    pub fn new(kind: HoldKind, target: impl Into<String>) -> Self {
        Self { kind, target: target.into(), credential: None }
    }
}

impl HoldKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Request => "request",
            Self::Repository => "repository",
            Self::Push => "push",
            Self::PackageName => "package-name",
            Self::Package => "package",
            Self::Install => "install",
            Self::Release => "release",
            Self::BreakGlass => "break-glass",
        }
    }

    /// What changes something happens once. Reading takes a client several requests.
    pub fn usual_uses(self) -> u32 {
        if matches!(self, Self::Request | Self::Push | Self::Install | Self::Release) { 1 } else { 100 }
    }
}

/// Where `break-glass` opens: `*`, a host or a wildcard, with or without a port.
#[derive(Debug, Clone, Default)]
pub struct GlassScope {
    host: Option<HostPattern>,
    port: Option<u16>,
}

impl GlassScope {
    pub fn has_host(&self, host: &Host) -> bool {
        self.host.as_ref().is_none_or(|pattern| pattern.matches(host))
    }

    pub fn has(&self, Destination { host, port }: &Destination) -> bool {
        self.has_host(host) && self.port.map_or(matches!(port, 80 | 443), |own| own == *port)
    }
}

impl FromStr for GlassScope {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let with_port = text.rsplit_once(':').filter(|(host, _)| !host.contains(':') || host.ends_with(']'));
        let with_port = with_port.and_then(|(host, port)| Some((host, port.parse().ok()?)));
        let (host, port) = with_port.map_or((text, None), |(host, port)| (host, Some(port)));
        let host = Some(host).filter(|host| *host != "*").map(str::parse).transpose();
        Ok(Self { host: host.map_err(|advice: String| advice.replace('\n', "; "))?, port })
    }
}

impl fmt::Display for GlassScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Some(host) => write!(f, "{host}")?,
            None => f.write_str("*")?,
        }
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}
