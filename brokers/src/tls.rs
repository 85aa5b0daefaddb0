//! Terminates a sandbox's TLS with the certificate that `control` gave this broker.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use outgate_net::{Identity, Offer};
use outgate_policy::{Host, Reason, Refusal};
use parking_lot::Mutex;
use rustls::ServerConfig;

use crate::{Client, SandboxView};

/// The sandbox chooses the names, so the cache is emptied when it reaches this size.
const MAX_CACHED: usize = 1024;

/// A broker's certificate, and the TLS configurations that have been made from it.
#[derive(Default)]
pub struct Certificates(Mutex<CertificateCache>);

#[derive(Default)]
struct CertificateCache {
    identity: Option<Identity>,
    configs: HashMap<(Option<Host>, Offer), Arc<ServerConfig>>,
}

impl Certificates {
    pub(crate) fn replace(&self, identity: Option<Identity>) {
        *self.0.lock() = CertificateCache { identity, configs: HashMap::new() };
    }

    /// The root that its certificate leads to, in PEM.
    pub(crate) fn authority(&self) -> Option<String> {
        let held = self.0.lock();
        let chain = held.identity.as_ref()?.certificate_pem();
        Some(chain[chain.rfind("-----BEGIN CERTIFICATE-----")?..].to_owned())
    }

    /// With `mint_for`, the broker's identity signs a leaf for that host. Without, it is the leaf.
    /// A failed handshake is recorded.
    pub async fn accept(
        &self,
        sandbox: &SandboxView,
        client: Client,
        mint_for: Option<&Host>,
        offer: Offer,
    ) -> Option<Client> {
        let handle = client.handle();
        let context = client.context().clone();
        handle.note_own_tls();
        let handshake =
            async { tokio_rustls::TlsAcceptor::from(self.config(mint_for, offer)?).accept(client).await };
        let refusal = match tokio::time::timeout(sandbox.limits().header_timeout, handshake).await {
            Ok(Ok(stream)) => {
                let speaks_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
                let mut client = Client::over(stream, handle, context);
                client.speaks_http2 = speaks_http2;
                client.tunnel = mint_for.map(Host::to_string);
                return Some(client);
            }
            Ok(Err(error)) => Refusal::new(
                Reason::TlsFailed,
                format!("the TLS handshake with the client failed: {error}"),
                remedy(sandbox, mint_for, offer),
            ),
            Err(_) => sandbox.too_slow(),
        };
        sandbox.refuse_connection(&context, mint_for.map(Host::to_string).unwrap_or_default(), refusal);
        None
    }

    fn config(&self, mint_for: Option<&Host>, offer: Offer) -> io::Result<Arc<ServerConfig>> {
        let mut held = self.0.lock();
        let key = (mint_for.cloned(), offer);
        if let Some(config) = held.configs.get(&key) {
            return Ok(config.clone());
        }
        let identity =
            held.identity.as_ref().ok_or_else(|| io::Error::other("this broker has no certificate"))?;
        let config = match mint_for {
            Some(host) => identity.leaf([host])?.server_config(offer)?,
            None => identity.server_config(offer)?,
        };
        if held.configs.len() >= MAX_CACHED {
            held.configs.clear();
        }
        held.configs.insert(key, config.clone());
        Ok(config)
    }
}

/// For a client that gave up its handshake. Only an inspected tunnel is offered HTTP/2 first.
fn remedy(sandbox: &SandboxView, host: Option<&Host>, offer: Offer) -> String {
    match host.filter(|_| offer == Offer::Http2First) {
        Some(host) => sandbox.profile.remedy_for_distrust(host),
        None => "have the client trust Outgate's CA; `outgate env` prints the variables".to_owned(),
    }
}
