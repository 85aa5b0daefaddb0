//! DNS look-ups of upstream hosts. Each query is built here from a parsed name, so nothing else of a sandbox's is
//! in it.

use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::time::{Duration, Instant};

use hickory_resolver::TokioResolver;
use hickory_resolver::config::{NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::lookup::Lookup;
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::rr::{RData, RecordType};
use outgate_policy::{Host, Reason, Refusal};
use outgate_trace::escape_bytes;
use tokio::time::timeout;

use super::{Dialler, STEP_TIMEOUT};
use crate::Recorded;

/// Some resolvers never answer for one family. So once the other has addresses, IPv6's are waited for as RFC 8305
/// advises, and IPv4's for longer, since many hosts have no route for IPv6.
const WAIT_FOR_IPV6: Duration = Duration::from_millis(50);
const WAIT_FOR_IPV4: Duration = Duration::from_secs(2);
/// How long a question for IPv6 alone goes unanswered before the name's IPv4 addresses are asked for too.
const IPV6_ALONE_TIMEOUT: Duration = Duration::from_secs(1);
/// Behind a parent proxy there may be no resolver for outside names. A name that got no answer in this time is not
/// asked for again for a while, and so many such names are remembered.
const LOCAL_LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
const UNANSWERED_FOR: Duration = Duration::from_secs(60);
const MAX_UNANSWERED: usize = 1024;

/// A version of IP.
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

    /// For a name that the parent proxy will resolve. It has no addresses if it doesn't resolve here.
    pub(super) async fn look_up_if_known_here(&self, host: &Host) -> Vec<IpAddr> {
        let unanswered = &self.usual.unanswered;
        if unanswered.lock().get(host).is_some_and(|asked| asked.elapsed() < UNANSWERED_FOR) {
            return Vec::new();
        }
        let Ok(found) = timeout(LOCAL_LOOKUP_TIMEOUT, self.find(host, None)).await else {
            let mut unanswered = unanswered.lock();
            if unanswered.len() >= MAX_UNANSWERED {
                unanswered.clear();
            }
            unanswered.insert(host.clone(), Instant::now());
            return Vec::new();
        };
        found.map(|found| found.addresses).unwrap_or_default()
    }

    async fn find(&self, host: &Host, family: Option<Family>) -> Result<Found, Refusal> {
        let own =
            self.zone_of(host).map(|(clients, zone)| (clients, &zone.dns)).filter(|(_, dns)| !dns.is_empty());
        let listed = self
            .host_network
            .hosts
            .iter()
            .filter(|(name, _)| own.is_none() && host.is(name))
            .map(|(_, ip)| *ip);
        let mut addresses: Vec<_> = listed.chain(host.address()).collect();
        if !addresses.is_empty() {
            addresses.retain(|ip| family.is_none_or(|family| family.has(*ip)));
            return Ok(Found { addresses, ..Found::default() });
        }
        let (clients, nameservers) = own.unwrap_or((&self.usual, &self.host_network.nameservers));
        let resolver = clients.resolver.get_or_init(|| resolver(nameservers));
        let resolver = resolver.as_ref().map_err(|why| unresolved(host, why))?;
        let answer = match family {
            Some(Family::Ipv4) => timeout(STEP_TIMEOUT, ask(resolver, host, RecordType::A)).await,
            Some(Family::Ipv6) => timeout(STEP_TIMEOUT, ask_for_ipv6(resolver, host)).await,
            None => timeout(STEP_TIMEOUT, ask_for_both(resolver, host)).await,
        };
        answer
            .map_err(|_| unresolved(host, "no resolver answered"))?
            .map_err(|error| unresolved(host, &error.to_string()))
    }
}

type LookupResult = Result<Found, NetError>;

fn has_addresses(answer: &LookupResult) -> bool {
    answer.as_ref().is_ok_and(|found| !found.addresses.is_empty())
}

async fn ask(resolver: &TokioResolver, host: &Host, record_type: RecordType) -> LookupResult {
    // The final dot keeps search suffixes off the name that was judged.
    match resolver.lookup(format!("{host}."), record_type).await {
        Ok(answer) => Ok(Found::from(answer)),
        Err(error) if error.is_no_records_found() => {
            Ok(Found { is_absent: error.is_nx_domain(), ..Found::default() })
        }
        Err(error) => Err(error),
    }
}

async fn ask_for_both(resolver: &TokioResolver, host: &Host) -> LookupResult {
    let mut ipv4 = pin!(ask(resolver, host, RecordType::A));
    let mut ipv6 = pin!(ask(resolver, host, RecordType::AAAA));
    let (first, other, wait) = tokio::select! {
        answer = &mut ipv4 => (answer, ipv6, WAIT_FOR_IPV6),
        answer = &mut ipv6 => (answer, ipv4, WAIT_FOR_IPV4),
    };
    let second = match &first {
        _ if has_addresses(&first) => timeout(wait, other).await.ok(),
        // A name that has no IPv4 addresses because it doesn't exist has no others either.
        Ok(found) if found.is_absent && wait == WAIT_FOR_IPV6 => {
            timeout(IPV6_ALONE_TIMEOUT, other).await.ok()
        }
        _ => Some(other.await),
    };
    match (first, second) {
        (Ok(mut first), Some(Ok(second))) => {
            first.addresses.extend(second.addresses);
            first.is_absent &= second.is_absent;
            Ok(first)
        }
        (first, None) => first,
        (Ok(found), Some(Err(error))) | (Err(error), Some(Ok(found))) => {
            if found.addresses.is_empty() && !found.is_absent { Err(error) } else { Ok(found) }
        }
        (Err(error), Some(Err(_))) => Err(error),
    }
}

/// A client waits for both of its questions. So a name that has IPv4 addresses, and no answer for IPv6, has none there.
async fn ask_for_ipv6(resolver: &TokioResolver, host: &Host) -> LookupResult {
    let has_ipv4 = async {
        tokio::time::sleep(IPV6_ALONE_TIMEOUT).await;
        has_addresses(&ask(resolver, host, RecordType::A).await)
    };
    tokio::select! {
        answer = ask(resolver, host, RecordType::AAAA) => answer,
        true = has_ipv4 => Ok(Found::default()),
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
        for connection in server.connections.iter_mut() {
            connection.port = address.port();
        }
        server
    };
    let config = ResolverConfig::from_name_servers(nameservers.iter().map(server).collect());
    let mut builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
    let options = builder.options_mut();
    options.use_hosts_file = ResolveHosts::Never;
    options.preserve_intermediates = true;
    options.num_concurrent_reqs = 1;
    // Well above the two for each connection that one sandbox may have, so that it can't take them all.
    options.max_active_requests = 16384;
    builder.build().map_err(|error| error.to_string())
}
