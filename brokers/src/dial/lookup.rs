//! Look-ups. Each query is built here from a parsed name, so nothing else of a sandbox's is in it.

use std::net::{IpAddr, SocketAddr};

use hickory_resolver::TokioResolver;
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::lookup::Lookup;
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::rr::{RData, RecordType};
use outgate_policy::{Host, Reason, Refusal};
use outgate_trace::escape_bytes;
use tokio::time::timeout;

use super::{Dialler, STEP_TIMEOUT};
use crate::Recorded;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Ipv4,
    Ipv6,
}

impl Family {
    pub fn has(self, address: IpAddr) -> bool {
        address.is_ipv4() == (self == Self::Ipv4)
    }
}

/// An upstream's answer. No guard has seen its addresses.
#[derive(Default)]
pub struct Found {
    pub addresses: Vec<IpAddr>,
    /// The CNAME records on the way.
    pub aliases: Vec<String>,
    /// The upstream says that the name doesn't exist at all.
    pub is_absent: bool,
}

impl Dialler {
    /// For the resolver, which passes addresses on and dials none.
    pub async fn query(&self, _: &Recorded, host: &Host, family: Family) -> Result<Found, Refusal> {
        self.find(host, Some(family)).await
    }

    /// The families take turns, so that one with no route delays a connection only once.
    pub(super) async fn look_up(
        &self,
        host: &Host,
        sandbox_chose_name: bool,
    ) -> Result<Vec<IpAddr>, Refusal> {
        let Found { addresses: found, is_absent, .. } = self.find(host, None).await?;
        // A name that the sandbox made up must not pass for an outage.
        if is_absent && sandbox_chose_name {
            return Err(Refusal::new(Reason::NoSuchHost, format!("{host} does not exist"), "check the name"));
        }
        let mut ranked: Vec<_> = [Family::Ipv4, Family::Ipv6]
            .into_iter()
            .flat_map(|family| found.iter().copied().filter(move |ip| family.has(*ip)).enumerate())
            .collect();
        ranked.sort_by_key(|(rank, _)| *rank);
        if ranked.is_empty() {
            return Err(unresolved(host, "it has no address"));
        }
        Ok(ranked.into_iter().map(|(_, ip)| ip).collect())
    }

    async fn find(&self, host: &Host, family: Option<Family>) -> Result<Found, Refusal> {
        let own =
            self.zone_of(host).map(|(clients, zone)| (clients, &zone.dns)).filter(|(_, dns)| !dns.is_empty());
        let listed =
            self.outside.hosts.iter().filter(|(name, _)| own.is_none() && host.is(name)).map(|(_, ip)| *ip);
        let mut addresses: Vec<_> = listed.chain(host.address()).collect();
        if !addresses.is_empty() {
            addresses.retain(|ip| family.is_none_or(|family| family.has(*ip)));
            return Ok(Found { addresses, ..Found::default() });
        }
        let (clients, nameservers) = own.unwrap_or((&self.usual, &self.outside.nameservers));
        let resolver = clients.resolver.get_or_init(|| resolver(nameservers));
        let resolver = resolver.as_ref().map_err(|why| unresolved(host, why))?;
        match timeout(STEP_TIMEOUT, ask(resolver, host, family)).await {
            Ok(Ok(answer)) => Ok(Found::from(answer)),
            Ok(Err(error)) if error.is_no_records_found() => {
                Ok(Found { is_absent: error.is_nx_domain(), ..Found::default() })
            }
            Ok(Err(error)) => Err(unresolved(host, &error.to_string())),
            Err(_) => Err(unresolved(host, "no resolver answered")),
        }
    }
}

async fn ask(resolver: &TokioResolver, host: &Host, family: Option<Family>) -> Result<Lookup, NetError> {
    // The final dot keeps search suffixes off the name that was judged.
    let name = format!("{host}.");
    match family {
        Some(Family::Ipv4) => resolver.lookup(name, RecordType::A).await,
        Some(Family::Ipv6) => resolver.lookup(name, RecordType::AAAA).await,
        None => resolver.lookup_ip(name).await.map(|found| found.as_lookup().clone()),
    }
}

impl From<Lookup> for Found {
    fn from(answer: Lookup) -> Self {
        let mut found = Self::default();
        for record in answer.answers() {
            match &record.data {
                RData::CNAME(alias) => {
                    found.aliases.push(escape_bytes(alias.to_ascii().trim_end_matches('.').as_bytes()));
                }
                data => found.addresses.extend(data.ip_addr()),
            }
        }
        found
    }
}

fn unresolved(host: &Host, why: &str) -> Refusal {
    let message = format!("{host} could not be resolved: {why}");
    Refusal::new(Reason::UpstreamUnresolved, message, "check the name, and upstream.dns")
}

fn resolver(nameservers: &[SocketAddr]) -> Result<TokioResolver, String> {
    let server = |address: &SocketAddr| {
        let mut server = NameServerConfig::udp_and_tcp(address.ip());
        server.connections.iter_mut().for_each(|connection| connection.port = address.port());
        server
    };
    let config = ResolverConfig::from_name_servers(nameservers.iter().map(server).collect());
    let mut builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
    let options = builder.options_mut();
    options.use_hosts_file = ResolveHosts::Never;
    options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
    options.preserve_intermediates = true;
    options.num_concurrent_reqs = 1;
    // Well above the two for each connection that one sandbox may have, so that it can't take them all.
    options.max_active_requests = 16384;
    builder.build().map_err(|error| error.to_string())
}
