//! The one dialler. Every look-up and every outgoing connection of every broker is made here.

mod abortable;
mod early;
mod http;
mod lookup;
mod parent;

use std::error::Error;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use hickory_resolver::TokioResolver;
use outgate_policy::{
    Destination, Guard, Host, OwnAddresses, Parent, Policy, Reason, Refusal, VettedAddress, Zone,
};
use rustix::io::Errno;
use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

pub(crate) use self::abortable::Abortable;
pub use self::http::{HttpConnection, Speaks};
pub use self::lookup::{Family, Found};
use crate::life::Life;
use crate::link::Outside;
use crate::{Recorded, Stream, Vault};

/// For each of: the look-up, the connection, the parent proxy's answer and the TLS handshake.
const STEP_TIMEOUT: Duration = Duration::from_secs(15);
/// A dead address delays the next by no more than this.
const STAGGER: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 16;

#[derive(Clone)]
pub struct Dialler {
    policy: Arc<Policy>,
    outside: Arc<Outside>,
    vault: Arc<Vault>,
    /// `None` for an operator's own command.
    sandbox: Option<Arc<Life>>,
    usual: Arc<Clients>,
    /// One for each of the policy's zones.
    zoned: Arc<[Clients]>,
}

/// Built on first use, since many runs never dial.
#[derive(Default)]
struct Clients {
    resolver: OnceLock<Result<TokioResolver, String>>,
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
    pub fn new(policy: Arc<Policy>, outside: Outside, vault: Arc<Vault>) -> Self {
        let zoned = policy.upstream.zones.iter().map(|_| Clients::default()).collect();
        Self { policy, outside: Arc::new(outside), vault, sandbox: None, usual: Arc::default(), zoned }
    }

    fn zone_of(&self, host: &Host) -> Option<(&Clients, &Zone)> {
        let (position, zone) = self.policy.upstream.zone_of(host)?;
        Some((self.zoned.get(position)?, zone))
    }

    pub(crate) fn for_sandbox(&self, sandbox: Arc<Life>) -> Self {
        Self { sandbox: Some(sandbox), ..self.clone() }
    }

    pub fn own_addresses(&self) -> &OwnAddresses {
        &self.outside.own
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
            false => vec![destination.to_string()],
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
    pub async fn connect(&self, _: &Recorded, route: &Route) -> Result<(Stream, SocketAddr), Refusal> {
        match &route.onward {
            Some(onward) => self.tunnel_through_parent(&route.addresses, onward).await,
            None => self.dial(&route.addresses).await,
        }
    }

    /// Boxed, since the package broker's futures are otherwise nested too deep for the compiler.
    fn dial<'a>(
        &'a self,
        addresses: &'a [VettedAddress],
    ) -> BoxFuture<'a, Result<(Stream, SocketAddr), Refusal>> {
        Box::pin(async move {
            let (stream, address) = race(addresses).await?;
            Ok((self.wrap(stream).map_err(|error| upstream_failed(&error))?, address))
        })
    }

    /// Treats a connection that came from the host as one that was dialled, so that it is cut in the same way.
    pub fn adopt(&self, _: &Recorded, stream: TcpStream) -> std::io::Result<Stream> {
        self.wrap(stream)
    }

    fn wrap(&self, stream: TcpStream) -> std::io::Result<Stream> {
        Ok(match self.sandbox.clone() {
            Some(sandbox) => Box::new(Abortable::new(stream, sandbox)?),
            None => Box::new(stream),
        })
    }

    /// The upstream's certificate is always verified.
    async fn start_tls(
        &self,
        stream: Stream,
        host: &Host,
        offers_http2: bool,
    ) -> Result<TlsStream<Stream>, Refusal> {
        let failed = |why: &dyn std::fmt::Display| {
            let fix = "if it uses a private CA, add that to upstream.ca_files";
            Refusal::new(Reason::UpstreamTls, format!("TLS with {host} failed: {why}"), fix)
        };
        let name = match host.address() {
            Some(ip) => ServerName::from(ip),
            None => ServerName::try_from(host.to_string()).map_err(|error| failed(&error))?,
        };
        let own = self.zone_of(host).and_then(|(clients, zone)| Some((clients, zone.roots.as_ref()?)));
        let (clients, roots) = own.unwrap_or((&self.usual, &self.outside.roots));
        let connectors = clients.tls.get_or_init(|| connectors(roots));
        let connector = &connectors.as_ref().map_err(|error| failed(error))?[usize::from(offers_http2)];
        let stream =
            timeout(STEP_TIMEOUT, connector.connect(name, stream)).await.map_err(|error| failed(&error))?;
        stream.map_err(|error| failed(&error))
    }
}

#[allow(clippy::disallowed_methods, reason = "this is the one dialler")]
async fn race(addresses: &[VettedAddress]) -> Result<(TcpStream, SocketAddr), Refusal> {
    let race = async {
        let (mut waiting, mut attempts) =
            (addresses.iter().map(|vetted| vetted.get()), FuturesUnordered::new());
        let mut failure = None;
        loop {
            attempts.extend(
                waiting.next().map(|address| async move { (TcpStream::connect(address).await, address) }),
            );
            match timeout(STAGGER, attempts.next()).await {
                Ok(Some((Ok(stream), address))) if stream.set_nodelay(true).is_ok() => {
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

pub(crate) fn out_of_descriptors() -> Refusal {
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

fn connectors(roots_pem: &str) -> Result<[TlsConnector; 2], rustls::Error> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(roots_pem.as_bytes()).flatten());
    let config = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok([&["http/1.1"][..], &["h2", "http/1.1"]].map(|protocols| {
        let mut config = config.clone();
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        TlsConnector::from(Arc::new(config))
    }))
}
