//! The one dialler. Every look-up and every outgoing connection of every broker is made here.

use std::error::Error;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use outgate_policy::{
    Destination, Guard, Host, OwnAddresses, Policy, Reason, Refusal, Scheme, VettedAddress,
};
use rustix::io::Errno;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::Recorded;
use crate::http::Body;
use crate::link::Outside;

/// For each of: the look-up, the connection, and the TLS handshake.
const STEP_TIMEOUT: Duration = Duration::from_secs(15);
/// A dead address delays the next by no more than this.
const STAGGER: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 16;

pub struct Dialler {
    policy: Arc<Policy>,
    outside: Outside,
    // Built on first use, since many runs never dial.
    resolver: OnceLock<Result<TokioResolver, String>>,
    tls: OnceLock<Result<TlsConnector, rustls::Error>>,
}

/// An HTTP/1.1 connection to an upstream. Dropping it closes the socket.
pub struct HttpConnection {
    pub sender: SendRequest<Body>,
    pub address: SocketAddr,
    driver: tokio::task::AbortHandle,
}

impl Drop for HttpConnection {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

impl Dialler {
    pub fn new(policy: Arc<Policy>, outside: Outside) -> Self {
        Self { policy, outside, resolver: OnceLock::new(), tls: OnceLock::new() }
    }

    pub fn own_addresses(&self) -> &OwnAddresses {
        &self.outside.own
    }

    /// Judges a destination that needs no look-up, so that its refusal is the decision itself.
    pub fn precheck(&self, guard: Guard<'_>, destination: &Destination) -> Result<(), Refusal> {
        guard.without_lookup(&self.policy, destination).transpose().map(drop)
    }

    /// The addresses of `destination` that pass the guard. They are dialled as they are, with no
    /// second look-up.
    pub async fn resolve(
        &self,
        _: &Recorded,
        guard: Guard<'_>,
        destination: &Destination,
    ) -> Result<Vec<VettedAddress>, Refusal> {
        if let Some(known) = guard.without_lookup(&self.policy, destination) {
            return known.map(|address| vec![address]);
        }
        let found = self.look_up(&destination.host).await?;
        let (passed, failed): (Vec<_>, Vec<_>) = found
            .into_iter()
            .map(|ip| guard.vet(SocketAddr::new(ip, destination.port)))
            .partition(Result::is_ok);
        if passed.is_empty() { failed } else { passed }.into_iter().take(MAX_ADDRESSES).collect()
    }

    async fn look_up(&self, host: &Host) -> Result<Vec<IpAddr>, Refusal> {
        let listed: Vec<_> =
            self.outside.hosts.iter().filter(|(name, _)| host.is(name)).map(|(_, ip)| *ip).collect();
        if !listed.is_empty() {
            return Ok(listed);
        }
        let unresolved = |why: &str| {
            Refusal::new(
                Reason::UpstreamUnresolved,
                format!("{host} could not be resolved: {why}"),
                "check the name, and upstream.dns",
            )
        };
        let resolver = self
            .resolver
            .get_or_init(|| resolver(&self.outside.nameservers))
            .as_ref()
            .map_err(|why| unresolved(why))?;
        // The final dot keeps search suffixes off the name that was judged.
        match timeout(STEP_TIMEOUT, resolver.lookup_ip(format!("{host}."))).await {
            Ok(Ok(found)) if found.iter().next().is_some() => Ok(found.iter().collect()),
            Ok(Err(error)) if !error.is_no_records_found() => Err(unresolved(&error.to_string())),
            Ok(_) => Err(unresolved("it has no address")),
            Err(_) => Err(unresolved("no resolver answered")),
        }
    }

    #[allow(clippy::disallowed_methods, reason = "this is the one dialler")]
    pub async fn connect(
        &self,
        _: &Recorded,
        addresses: &[VettedAddress],
    ) -> Result<(TcpStream, SocketAddr), Refusal> {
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
                Refusal::new(
                    Reason::Overloaded,
                    "the broker has run out of descriptors",
                    "try again, or raise its open-file limit",
                )
            }
            Ok(Err(Some((address, error)))) => Refusal::new(
                Reason::UpstreamUnreachable,
                format!("could not connect to {address}: {error}"),
                fix,
            ),
            _ => Refusal::new(
                Reason::UpstreamTimeout,
                format!("no connection was made in {STEP_TIMEOUT:?}"),
                fix,
            ),
        })
    }

    /// Resolves, connects and, for `https`, verifies the upstream's certificate.
    pub async fn open_http(
        &self,
        recorded: &Recorded,
        guard: Guard<'_>,
        scheme: Scheme,
        destination: &Destination,
    ) -> Result<HttpConnection, Refusal> {
        let addresses = self.resolve(recorded, guard, destination).await?;
        let (stream, address) = self.connect(recorded, &addresses).await?;
        if scheme == Scheme::Http {
            return handshake(stream, address).await;
        }
        let host = &destination.host;
        let failed = |why: &dyn std::fmt::Display| {
            let fix = "if it uses a private CA, add that to upstream.ca_files";
            Refusal::new(Reason::UpstreamTls, format!("TLS with {host} failed: {why}"), fix)
        };
        let name = match host.address() {
            Some(ip) => ServerName::from(ip),
            None => ServerName::try_from(host.to_string()).map_err(|error| failed(&error))?,
        };
        let connector = self
            .tls
            .get_or_init(|| connector(&self.outside.roots))
            .as_ref()
            .map_err(|error| failed(error))?;
        let stream =
            timeout(STEP_TIMEOUT, connector.connect(name, stream)).await.map_err(|error| failed(&error))?;
        handshake(stream.map_err(|error| failed(&error))?, address).await
    }
}

async fn handshake(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    address: SocketAddr,
) -> Result<HttpConnection, Refusal> {
    let mut options = http1::Builder::new();
    options.preserve_header_case(true).title_case_headers(true).max_headers(crate::http::MAX_HEADERS);
    let (sender, connection) =
        options.handshake(TokioIo::new(io)).await.map_err(|error| upstream_failed(&error))?;
    Ok(HttpConnection { sender, address, driver: tokio::spawn(connection).abort_handle() })
}

/// An upstream that broke off or spoke nonsense.
pub fn upstream_failed(error: &(dyn Error + 'static)) -> Refusal {
    let causes: Vec<_> =
        std::iter::successors(Some(error), |error| (*error).source()).map(ToString::to_string).collect();
    Refusal::new(
        Reason::UpstreamFailed,
        format!("the upstream failed: {}", causes.join(": ")),
        "the policy allows it, so try again",
    )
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
    options.num_concurrent_reqs = 1;
    // One for each family of each connection that a sandbox may open by default.
    options.max_active_requests = 2048;
    builder.build().map_err(|error| error.to_string())
}

fn connector(roots_pem: &str) -> Result<TlsConnector, rustls::Error> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(roots_pem.as_bytes()).flatten());
    let mut config =
        rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(TlsConnector::from(Arc::new(config)))
}
