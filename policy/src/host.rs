//! Host names, parsed once into the only form that is matched, logged and dialled.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

pub const FETCH_NAME: &str = "fetch.outgate.internal";
pub const PACKAGES_NAME: &str = "packages.outgate.internal";
pub const UPLOAD_NAME: &str = "upload.outgate.internal";

/// A lower-case ASCII name with no trailing dot, or an IP address in any spelling.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Host(Kind);

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Kind {
    Name(String),
    Address(IpAddr),
}

impl Host {
    pub fn parse(text: &str) -> Option<Self> {
        if is_already_plain(text) {
            return Some(Self(Kind::Name(text.to_owned())));
        }
        Self::parse_any(text)
    }

    pub(crate) fn parse_any(text: &str) -> Option<Self> {
        // The URL parser would percent-decode, which no resolver or origin does.
        if text.contains('%') {
            return None;
        }
        if let Ok(address) = text.parse::<Ipv6Addr>() {
            return Some(IpAddr::from(address).into());
        }
        match url::Host::parse(text).ok()? {
            url::Host::Ipv4(address) => Some(IpAddr::from(address).into()),
            url::Host::Ipv6(address) => Some(IpAddr::from(address).into()),
            url::Host::Domain(mut name) => {
                if name.ends_with('.') {
                    name.pop();
                }
                let valid = name.len() <= 253 && name.split('.').all(|label| is_label(label.as_bytes()));
                valid.then_some(Self(Kind::Name(name)))
            }
        }
    }

    /// The name in a DNS question, whose labels may hold any byte, dots included.
    pub fn from_labels<'a>(labels: impl Iterator<Item = &'a [u8]>) -> Option<Self> {
        let labels = labels.map(|label| str::from_utf8(label).ok().filter(|_| is_label(label)));
        let name = labels.collect::<Option<Vec<_>>>()?.join(".");
        Self::parse(&name).filter(|host| host.name().is_some())
    }

    pub fn name(&self) -> Option<&str> {
        match &self.0 {
            Kind::Name(name) => Some(name),
            Kind::Address(_) => None,
        }
    }

    pub fn address(&self) -> Option<IpAddr> {
        match self.0 {
            Kind::Name(_) => None,
            Kind::Address(address) => Some(address),
        }
    }

    pub fn is(&self, name: &str) -> bool {
        self.name() == Some(name)
    }

    /// Whether this is one of the names that Outgate keeps for its brokers.
    pub fn is_internal(&self) -> bool {
        self.is("outgate.internal") || self.parents().any(|parent| parent == "outgate.internal")
    }

    /// A name with one label, or below `localhost`, is the sandbox's own or a search list's.
    fn could_be_public(&self) -> bool {
        self.name().is_none() || self.parents().last().is_some_and(|top| top != "localhost")
    }

    /// `b.c` and then `c`, for `a.b.c`.
    pub(crate) fn parents(&self) -> impl Iterator<Item = &str> {
        let name = self.name().unwrap_or_default();
        name.match_indices('.').map(|(dot, _)| &name[dot + 1..])
    }
}

/// A name that the URL parser would leave as it is, as nearly all are. A test holds the two together.
fn is_already_plain(text: &str) -> bool {
    let mut labels = text.as_bytes().split(|byte| *byte == b'.');
    // A last label that starts with a digit may make it an address.
    labels.clone().next_back().is_some_and(|last| last.first().is_some_and(u8::is_ascii_lowercase))
        && text.len() <= 253
        && !text.bytes().any(|byte| byte.is_ascii_uppercase())
        && labels.all(|label| is_label(label) && !label.starts_with(b"xn--"))
}

fn is_label(label: &[u8]) -> bool {
    (1..=63).contains(&label.len())
        && label.iter().all(|b| b.is_ascii_alphanumeric() || matches!(b, b'-' | b'_'))
}

impl From<IpAddr> for Host {
    fn from(address: IpAddr) -> Self {
        Self(Kind::Address(address.to_canonical()))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Name(name) => f.write_str(name),
            Kind::Address(IpAddr::V4(address)) => write!(f, "{address}"),
            Kind::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

/// For hosts that an operator wrote: the error says what to write instead.
impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        Self::parse(text).ok_or_else(|| advice(text))
    }
}

fn advice(text: &str) -> String {
    let after_scheme = text.split_once("://").map_or(text, |(_, rest)| rest);
    let authority = after_scheme.split(['/', '?', '#']).next().unwrap_or_default();
    let host_and_port = authority.rsplit('@').next().unwrap_or_default();
    let (host, port) = match host_and_port.rsplit_once(':') {
        Some((host, port)) if port.parse::<u16>().is_ok() => (host, Some(port)),
        _ => (host_and_port, None),
    };
    if text.parse::<ipnet::IpNet>().is_ok() {
        return format!(
            "{text:?} is an address range, not a host\nname the host, and put ranges in its `addresses`"
        );
    }
    if host != text && Host::parse(host.trim_start_matches("*.")).is_some() {
        let what = if host_and_port == text {
            "has a port, which is no part of a host"
        } else {
            "is a URL, not a host"
        };
        let ports = port
            .map(|port| format!("; an allow rule takes the port as `ports = [{port}]`"))
            .unwrap_or_default();
        return format!("this {what}\nwrite \"{host}\"{ports}");
    }
    if let Some(rest) = text.strip_prefix('.').filter(|rest| Host::parse(rest).is_some()) {
        return format!(
            "a host can't start with a dot\nwrite \"*.{rest}\" for the names below it, and \"{rest}\" for itself"
        );
    }
    if text.contains('*') {
        return format!(
            "{text:?} is not a wildcard that can stand here\n\
             allow and deny rules take one leading \"*.\" before a name, as in \"*.docs.test\""
        );
    }
    format!(
        "{text:?} is not a host name\nwrite one name, such as \"docs.test\", of letters, digits, hyphens and dots"
    )
}

/// What a rule names: one host, everything below a name, or every host.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum HostPattern {
    Exact(Host),
    Below(String),
    /// `*`: every address, and every name that could be public. Only an [`AllowedHost`] is read as this.
    Any,
}

/// The host of an allow rule, or an entry of `may_allow`. These alone can be `*`.
#[derive(Debug, Clone)]
pub struct AllowedHost(pub HostPattern);

impl FromStr for AllowedHost {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim() == "*" { Ok(Self(HostPattern::Any)) } else { text.parse().map(Self) }
    }
}

impl FromStr for HostPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        match text.strip_prefix("*.").map(Host::parse) {
            None => text.parse().map(Self::Exact),
            Some(Some(Host(Kind::Name(name)))) => Ok(Self::Below(name)),
            Some(_) => Err(advice(text)),
        }
    }
}

impl HostPattern {
    pub fn matches(&self, host: &Host) -> bool {
        match self {
            Self::Exact(exact) => exact == host,
            Self::Below(name) => host.parents().any(|parent| parent == name),
            Self::Any => host.could_be_public(),
        }
    }

    /// Whether it matches every host that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        match other {
            Self::Exact(host) => self.matches(host),
            Self::Any => self == other,
            Self::Below(name) if *self == Self::Any => {
                Host(Kind::Name(format!("_.{name}"))).could_be_public()
            }
            Self::Below(name) => {
                self == other || self.is_wildcard() && self.matches(&Host(Kind::Name(name.clone())))
            }
        }
    }

    pub fn is_wildcard(&self) -> bool {
        !matches!(self, Self::Exact(_))
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(host) => host.fmt(f),
            Self::Below(name) => write!(f, "*.{name}"),
            Self::Any => f.write_str("*"),
        }
    }
}

/// Values filed by pattern. A look-up costs one probe per label, however many patterns there are.
#[derive(Debug, Clone)]
pub(crate) struct HostIndex<T> {
    exact: std::collections::HashMap<Host, Vec<T>>,
    below: std::collections::HashMap<String, Vec<T>>,
    any: Vec<T>,
}

impl<T> HostIndex<T> {
    pub(crate) fn new(entries: impl IntoIterator<Item = (HostPattern, T)>) -> Self {
        let mut index = Self { exact: Default::default(), below: Default::default(), any: Vec::new() };
        for (pattern, value) in entries {
            match pattern {
                HostPattern::Exact(host) => index.exact.entry(host).or_default().push(value),
                HostPattern::Below(name) => index.below.entry(name).or_default().push(value),
                HostPattern::Any => index.any.push(value),
            }
        }
        index
    }

    /// The most specific first, and otherwise in the order of the file.
    pub(crate) fn matching<'i: 'h, 'h>(&'i self, host: &'h Host) -> impl Iterator<Item = &'i T> + 'h {
        let wildcards = host.parents().filter_map(|parent| self.below.get(parent));
        let any = Some(&self.any).filter(|any| !any.is_empty() && host.could_be_public());
        self.exact.get(host).into_iter().chain(wildcards).chain(any).flatten()
    }
}
