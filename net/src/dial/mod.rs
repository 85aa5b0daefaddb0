//! The one dialler. Every look-up and every outgoing connection of every broker is made here.

mod abortable;
mod early;
mod http;
mod http1_stream;
mod lookup;
mod parent;
mod recorded;
mod tls;

use std::collections::HashMap;
use std::error::Error;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use hickory_resolver::TokioResolver;
use outgate_policy::{
    Destination, Guard, Host, OwnAddresses, Parent, Policy, Reason, Refusal, VettedAddress, Zone,
};
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::sockopt;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use self::abortable::Abortable;
pub use self::abortable::bare_socket;
pub use self::http::{HttpConnection, HttpVersion};
pub use self::lookup::{Family, Found};
pub use self::recorded::{AbortCondition, Recorded};
use crate::Vault;

/// For each of: the look-up, the connection, the parent proxy's answer and the TLS handshake.
const STEP_TIMEOUT: Duration = Duration::from_secs(15);
/// A dead address delays the next by no more than this.
const STAGGER: Duration = Duration::from_millis(250);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(30);
const MAX_ADDRESSES: usize = 16;

/// A connection that can be read and written, at any layer.
pub trait Io: std::any::Any + AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

/// A connection whose layers, such as TLS or a tunnel, don't show in its type.
pub type Stream = Box<dyn Io>;

/// The host's view of the network, for the dialler.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct HostNetworkConfig {
    pub nameservers: Vec<SocketAddr>,
    pub hosts: Vec<(String, IpAddr)>,
    /// PEM: the host's roots and the policy's `ca_files`.
    pub roots: String,
    pub own: OwnAddresses,
}

/// Looks hosts up and connects to them, under the address guard and through any parent proxy.
#[derive(Clone)]
pub struct Dialler {
    policy: Arc<Policy>,
    host_network: Arc<HostNetworkConfig>,
    vault: Arc<Vault>,

    usual: Arc<Clients>,
    /// One for each of the policy's zones.
    zoned: Arc<[Clients]>,
}

/// Built on first use, since many runs never dial.
#[derive(Default)]
struct Clients {
    resolver: OnceLock<Result<TokioResolver, String>>,
    /// When a look-up last got no answer, for each name that the parent proxy is then asked for.
    unanswered: Mutex<HashMap<Host, Instant>>,
    /// Without HTTP/2 on offer, and with it.
    tls: OnceLock<Result<[TlsConnector; 2], rustls::Error>>,
}

/// Addresses that passed the guard. They are dialled as they are, with no second look-up.
pub struct Route {
    addresses: Vec<VettedAddress>,
    /// If the addresses are the parent proxy's: what to ask it for, in turn.
    onward: Option<Vec<String>>,
}

impl Dialler {
    pub fn new(policy: Arc<Policy>, host_network: HostNetworkConfig, vault: Arc<Vault>) -> Self {
        let zoned = policy.upstream.zones.iter().map(|_| Clients::default()).collect();
        Self { policy, host_network: Arc::new(host_network), vault, usual: Arc::default(), zoned }
    }

    fn zone_of(&self, host: &Host) -> Option<(&Clients, &Zone)> {
        let (position, zone) = self.policy.upstream.zone_of(host)?;
        Some((self.zoned.get(position)?, zone))
    }

    pub fn own_addresses(&self) -> &OwnAddresses {
        &self.host_network.own
    }

    pub fn parent_for(&self, destination: &Destination) -> Option<&Parent> {
        self.policy.upstream.parent_for(destination)
    }

    /// Judges a destination that needs no look-up, so that its refusal is the decision itself.
    pub fn precheck(
        &self,
        guard: Guard<'_>,
        destination: &Destination,
    ) -> Result<Option<VettedAddress>, Refusal> {
        guard.without_lookup(&self.policy, destination).transpose()
    }

    pub async fn resolve(
        &self,
        _: &Recorded,
        guard: Guard<'_>,
        destination: &Destination,
    ) -> Result<Route, Refusal> {
        let known = self.precheck(guard, destination)?;
        let own_addresses = async || match known {
            Some(address) => Ok(vec![address]),
            None => self.vetted(destination, guard.sandbox_chose_name, |address| guard.vet(address)).await,
        };
        let Some(parent) = self.parent_for(destination) else {
            return Ok(Route { addresses: own_addresses().await?, onward: None });
        };
        let onward = match parent.is_given_addresses {
            true => own_addresses().await?.iter().map(|address| address.get().to_string()).collect(),
            false => {
                // The parent may pick any of them, so each must pass.
                for ip in self.look_up_if_known_here(&destination.host).await {
                    guard.vet(SocketAddr::new(ip, destination.port))?;
                }
                vec![destination.to_string()]
            }
        };
        let addresses = self.vetted(&parent.destination, false, |address| guard.vet_parent(address)).await;
        Ok(Route { addresses: addresses.map_err(parent::at_the_parent)?, onward: Some(onward) })
    }

    /// The route to a port of this host's loopback, in either family. It never leads through a parent proxy.
    pub fn route_to_loopback(&self, _: &Recorded, guard: Guard<'_>, port: u16) -> Result<Route, Refusal> {
        let ipv4 = guard.vet((Ipv4Addr::LOCALHOST, port).into())?;
        let ipv6 = guard.vet((Ipv6Addr::LOCALHOST, port).into()).ok();
        Ok(Route { addresses: [ipv4].into_iter().chain(ipv6).collect(), onward: None })
    }

    async fn vetted(
        &self,
        destination: &Destination,
        sandbox_chose_name: bool,
        vet: impl Fn(SocketAddr) -> Result<VettedAddress, Refusal>,
    ) -> Result<Vec<VettedAddress>, Refusal> {
        let found = self.look_up(&destination.host, sandbox_chose_name).await?.into_iter();
        let (passed, failed): (Vec<_>, Vec<_>) =
            found.map(|ip| vet(SocketAddr::new(ip, destination.port))).partition(Result::is_ok);
        if passed.is_empty() { failed } else { passed }.into_iter().take(MAX_ADDRESSES).collect()
    }

    /// Also returns the address that took the connection, which may be the parent proxy's.
    pub async fn connect(&self, recorded: &Recorded, route: &Route) -> Result<(Stream, SocketAddr), Refusal> {
        match &route.onward {
            Some(onward) => self.tunnel_through_parent(recorded, &route.addresses, onward).await,
            None => self.dial(recorded, &route.addresses).await,
        }
    }

    /// Boxed, since the package broker's futures are otherwise nested too deep for the compiler.
    fn dial<'a>(
        &'a self,
        recorded: &'a Recorded,
        addresses: &'a [VettedAddress],
    ) -> BoxFuture<'a, Result<(Stream, SocketAddr), Refusal>> {
        Box::pin(async move {
            let (stream, address) = race(addresses).await?;
            Ok((Abortable::wrap(stream, recorded).map_err(|error| upstream_failed(&error))?, address))
        })
    }

    /// Treats a connection that came from the host as one that was dialled, so that it is cut in the same way.
    pub fn adopt(&self, recorded: &Recorded, stream: TcpStream) -> std::io::Result<Stream> {
        Abortable::wrap(stream, recorded)
    }
}

#[allow(clippy::disallowed_methods, reason = "this is the one dialler")]
async fn race(addresses: &[VettedAddress]) -> Result<(TcpStream, SocketAddr), Refusal> {
    let race = async {
        let mut waiting = addresses.iter().map(|vetted| vetted.get());
        let mut attempts = FuturesUnordered::new();
        let mut failure = None;
        loop {
            attempts.extend(
                waiting.next().map(|address| async move { (TcpStream::connect(address).await, address) }),
            );
            match timeout(STAGGER, attempts.next()).await {
                Ok(Some((Ok(stream), address))) if tune(&stream).is_ok() => {
                    return Ok((stream, address));
                }
                Ok(Some((Err(error), address))) => failure = Some((address, error)),
                Ok(None) => return Err(failure),
                _ => {}
            }
        }
    };
    let fix = "the policy allows it, so check that the upstream is up";
    Err(match timeout(STEP_TIMEOUT, race).await {
        Ok(Ok(connected)) => return Ok(connected),
        Ok(Err(Some((_, error))))
            if matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE)) =>
        {
            out_of_descriptors()
        }
        Ok(Err(Some((address, error)))) => {
            Refusal::new(Reason::UpstreamUnreachable, format!("could not connect to {address}: {error}"), fix)
        }
        _ => {
            Refusal::new(Reason::UpstreamTimeout, format!("no connection was made in {STEP_TIMEOUT:?}"), fix)
        }
    })
}

/// A client's own keep-alive ends at the broker, and a firewall forgets a call that is silent for minutes.
fn tune(stream: &TcpStream) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_tcp_keepidle(stream, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(stream, KEEPALIVE_INTERVAL)?;
    Ok(sockopt::set_socket_keepalive(stream, true)?)
}

/// The refusal of a broker that has reached its open-file limit.
pub fn out_of_descriptors() -> Refusal {
    let fix = "try again, or raise its open-file limit";
    Refusal::new(Reason::Overloaded, "the broker has run out of descriptors", fix)
}

/// An upstream that broke off or spoke nonsense.
pub fn upstream_failed(error: &(dyn Error + 'static)) -> Refusal {
    // The text that comes with an origin's GOAWAY may quote our headers.
    let describe = |cause: &(dyn Error + 'static)| match cause.downcast_ref().and_then(h2::Error::reason) {
        Some(reason) => format!("HTTP/2 error {reason:?}"),
        None => cause.to_string(),
    };
    let causes: Vec<_> =
        std::iter::successors(Some(error), |error| (*error).source()).map(describe).collect();
    Refusal::new(
        Reason::UpstreamFailed,
        format!("the upstream failed: {}", causes.join(": ")),
        "the policy allows it, so try again",
    )
}
