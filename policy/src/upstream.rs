//! `[upstream]`: how the brokers reach the outside.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::path::PathBuf;

use crate::compile::Compiler;
use crate::file::{DialAddress, ProxyUrl, Spanned, Text, UpstreamTable};
use crate::host::HostIndex;
use crate::{
    Clamd, Credential, Destination, DestinationKind, Diagnostic, Host, HostPattern, Policy, Profile, Scheme,
    SecretSource,
};

/// The `[upstream]` table, checked.
#[derive(Debug)]
pub struct Upstream {
    pub dns: Vec<SocketAddr>,
    pub ca_files: Vec<PathBuf>,
    pub parent: Option<Parent>,
    pub zones: Vec<Zone>,
    pub(crate) connect_to: HashMap<Destination, SocketAddr>,
    zone_positions: HostIndex<usize>,
}

/// The proxy through which the brokers reach the outside.
#[derive(Debug)]
pub struct Parent {
    pub scheme: Scheme,
    pub destination: Destination,
    pub credential: Option<Credential>,
    /// Otherwise it is given names, and resolves them where the guard can't see.
    pub is_given_addresses: bool,
    direct: HostIndex<()>,
}

/// The name servers and roots for a group of upstream hosts.
#[derive(Debug)]
pub struct Zone {
    /// Empty for the usual resolvers.
    pub dns: Vec<SocketAddr>,
    /// PEM, in place of the usual roots.
    pub roots: Option<String>,
}

impl Upstream {
    /// `None` if `destination` is dialled directly.
    pub fn parent_for(&self, destination: &Destination) -> Option<&Parent> {
        let parent = self.parent.as_ref().filter(|_| !self.connect_to.contains_key(destination))?;
        let host = &destination.host;
        (parent.direct.matching(host).next().is_none() && self.zone_of(host).is_none()).then_some(parent)
    }

    /// The most specific one, with its position in `zones`.
    pub fn zone_of(&self, host: &Host) -> Option<(usize, &Zone)> {
        let position = *self.zone_positions.matching(host).next()?;
        Some((position, self.zones.get(position)?))
    }
}

impl Policy {
    /// Whether the policy has a use for `host` that names it, exactly or by its domain.
    pub(crate) fn names(&self, host: &Host) -> bool {
        let is_named_in = |profile: &Profile| {
            let mut ceiling = profile.may_allow.iter();
            profile.has_rule_naming(host)
                || ceiling.any(|pattern| *pattern != HostPattern::Any && pattern.matches(host))
                || profile.packages.sources().any(|registry| registry.destination.host == *host)
        };
        self.profiles.values().any(|profile| is_named_in(profile))
            || self.own_servers().iter().any(|server| server.host == *host)
    }

    /// The servers that Outgate itself connects to, for no sandbox.
    fn own_servers(&self) -> Vec<&Destination> {
        let recipients = self.collector.iter().chain(&self.approvals.webhook);
        let mut servers = Vec::from_iter(recipients.map(|recipient| &recipient.url.destination));
        if let Some(Clamd::Tcp(clamd)) = &self.scan.clamd {
            servers.push(clamd);
        }
        for destination in &self.artifacts.release_destinations {
            if let DestinationKind::Bucket(bucket) = &destination.place {
                servers.extend(bucket.servers());
            }
        }
        for credential in &self.credentials {
            if let SecretSource::Oauth(client) = &credential.source {
                servers.push(&client.token_url.destination);
            }
        }
        servers
    }
}

impl Profile {
    /// Whether a rule names `host`, as its own or as one that it may redirect to. One for `*` names none.
    pub(crate) fn has_rule_naming(&self, host: &Host) -> bool {
        self.rules_for(host).chain(self.redirects.matching(host)).any(|rule| rule.host != HostPattern::Any)
    }
}

pub(crate) fn compile(table: UpstreamTable, compiler: &Compiler) -> Result<Upstream, Diagnostic> {
    let mut connect_to = HashMap::new();
    let mut zones = Vec::new();
    let mut patterns = Vec::new();
    add_routes(&mut connect_to, table.connect_to, None)?;
    let mut of_exact_zones = HashMap::new();
    for (key, zone) in table.zones {
        let pattern: HostPattern = key.get_ref().parse().map_err(|_| {
            Diagnostic::error(
                key.span(),
                "this is not a host or a wildcard",
                "write one such as \"*.corp.test\"",
            )
        })?;
        if patterns.contains(&pattern) {
            return Err(Diagnostic::error(key.span(), "this zone is listed twice", "keep one of the two"));
        }
        if let Some(roots) =
            zone.roots.as_ref().filter(|pem| !pem.get_ref().contains("-----BEGIN CERTIFICATE-----"))
        {
            let fix = "paste the CA's PEM here, between triple quotes";
            return Err(Diagnostic::error(roots.span(), "this holds no certificate", fix));
        }
        let routes =
            if matches!(pattern, HostPattern::Exact(_)) { &mut of_exact_zones } else { &mut connect_to };
        add_routes(routes, zone.connect_to, Some(&pattern))?;
        // A multi-line string is often indented, and PEM can't be.
        let unindented =
            |pem: Spanned<String>| pem.get_ref().lines().map(|line| format!("{}\n", line.trim())).collect();
        zones.push(Zone {
            dns: zone.dns.0.into_iter().map(|server| server.0).collect(),
            roots: zone.roots.map(unindented),
        });
        patterns.push(pattern);
    }
    let stray = table
        .proxy_credential
        .as_ref()
        .map(Spanned::span)
        .or(table.proxy_by_address.as_ref().map(Spanned::span));
    if let (Some(span), None) = (stray, &table.proxy) {
        return Err(Diagnostic::error(span, "there is no parent proxy", "add `proxy`, or remove this key"));
    }
    connect_to.extend(of_exact_zones);

    let credential = table.proxy_credential.map(|name| compiler.credential(&name).cloned()).transpose()?;
    let parent = table.proxy.map(|Text(ProxyUrl((scheme, destination)))| Parent {
        scheme,
        destination,
        credential,
        is_given_addresses: table.proxy_by_address.is_some_and(Spanned::into_inner),
        direct: HostIndex::new(table.no_proxy.into_iter().map(|host| (host.0, ()))),
    });
    Ok(Upstream {
        parent,
        dns: table.dns.0.into_iter().map(|server| server.0).collect(),
        ca_files: table.ca_files,
        zones,
        connect_to,
        zone_positions: HostIndex::new(patterns.into_iter().zip(0..)),
    })
}

fn add_routes(
    routes: &mut HashMap<Destination, SocketAddr>,
    table: BTreeMap<Spanned<String>, Text<DialAddress>>,
    zone: Option<&HostPattern>,
) -> Result<(), Diagnostic> {
    for (key, address) in table {
        let error = |message, fix| Diagnostic::error(key.span(), message, fix);
        let destination = Destination::parse(key.get_ref().trim(), None).map_err(|_| {
            error("this is not a host and port", "write both, such as \"api.vendor.test:443\"")
        })?;
        if zone.is_some_and(|zone| !zone.matches(&destination.host)) {
            return Err(error("this host is outside the zone", "move it to [upstream.connect_to]"));
        }
        if routes.insert(destination, address.0.0).is_some() {
            return Err(error("this host and port are listed twice", "keep one of the two"));
        }
    }
    Ok(())
}
