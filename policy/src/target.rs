//! Where a request wants to go.

use std::fmt;

use crate::{Host, Reason, Refusal};

/// A URL's scheme.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Scheme {
    Http,
    Https,
}

impl Scheme {
    pub fn parse(text: &str) -> Result<Self, Refusal> {
        match text.to_ascii_lowercase().as_str() {
            "http" => Ok(Self::Http),
            "https" => Ok(Self::Https),
            _ => Err(Refusal::new(
                Reason::BadRequest,
                "the scheme is neither http nor https",
                "use an http or https URL",
            )),
        }
    }

    pub fn default_port(self) -> u16 {
        match self {
            Self::Http => 80,
            Self::Https => 443,
        }
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Http => "http",
            Self::Https => "https",
        })
    }
}

/// A host and a port.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
}

impl Destination {
    /// Reads `host` or `host:port`. With no `default_port`, the port must be there.
    pub fn parse(authority: &str, default_port: Option<u16>) -> Result<Self, Refusal> {
        let (host, port) = match authority.rsplit_once(':') {
            Some((host, port)) if !authority.ends_with(']') => {
                (host, port.parse().ok().filter(|_| port.bytes().all(|b| b.is_ascii_digit())))
            }
            _ => (authority, default_port),
        };
        let unbracketed_ipv6 = host.contains(':') && !host.starts_with('[');
        match (Host::parse(host), port) {
            (Some(host), Some(port @ 1..)) if !unbracketed_ipv6 => Ok(Self { host, port }),
            _ => Err(Refusal::new(
                Reason::HostInvalid,
                "the target is not a valid host and port",
                "name one host, with no user name, and a port from 1 to 65535",
            )),
        }
    }

    /// The form that a `Host` header takes.
    pub fn authority(&self, scheme: Scheme) -> String {
        if self.port == scheme.default_port() { self.host.to_string() } else { self.to_string() }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// A URL whose path is exactly as the client spelt it, without its query.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Target {
    pub scheme: Scheme,
    pub destination: Destination,
    pub path: String,
}

impl Target {
    /// Reads a URL without normalising its path. A bare host means `https`.
    pub fn parse(url: &str) -> Result<Self, Refusal> {
        let (scheme, rest) = match url.trim().split_once("://") {
            Some((scheme, rest)) => (Scheme::parse(scheme)?, rest),
            None => (Scheme::Https, url.trim()),
        };
        let rest = rest.split(['?', '#']).next().unwrap_or_default();
        let (authority, path) = rest.find('/').map_or((rest, "/"), |slash| rest.split_at(slash));
        let destination = Destination::parse(authority, Some(scheme.default_port()))?;
        Ok(Self { scheme, destination, path: path.to_owned() })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}{}", self.scheme, self.destination.authority(self.scheme), self.path)
    }
}
