//! Terminates a sandbox's TLS with the certificate that `control` gave this broker.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use outgate_net::{Identity, Offer, WholeReads};
use outgate_policy::{Host, Reason, Refusal};
use parking_lot::Mutex;
use rustls::ServerConfig;

use crate::{Client, SandboxView};

/// The sandbox chooses the names, so the cache is emptied when it reaches this size.
const MAX_CACHED: usize = 1024;

/// A broker's certificate, and the TLS configurations that have been made from it.
#[derive(Default)]
pub struct Certificates {
    own: Mutex<CertificateCache>,
    /// For the TLS port, if the operator gave a certificate.
    operators: Mutex<Option<Arc<ServerConfig>>>,
}

#[derive(Default)]
struct CertificateCache {
    identity: Option<Identity>,
    configs: HashMap<(Option<Host>, Offer), Arc<ServerConfig>>,
}

impl Certificates {
    pub(crate) fn replace(&self, identity: Option<Identity>) {
        *self.own.lock() = CertificateCache { identity, configs: HashMap::new() };
    }

    pub(crate) fn replace_operators(&self, identity: Option<Identity>) -> io::Result<()> {
        *self.operators.lock() = identity.map(|identity| identity.server_config(Offer::Http1)).transpose()?;
        Ok(())
    }

    /// Ends the TLS of a client of the TLS port. A failed handshake is recorded.
    pub(crate) async fn accept_on_tls_port(&self, sandbox: &SandboxView, client: Client) -> Option<Client> {
        // Only the fetch broker's identity can sign.
        let name =
            sandbox.policy.tls_listeners.as_ref().map(|tls| &tls.name).filter(|_| sandbox.spec().is_proxy());
        let operators = self.operators.lock().clone();
        let config = operators.map_or_else(|| self.config(name, Offer::Http1), Ok);
        let mut client = handshake(sandbox, client, config, (None, Offer::Http1)).await?;
        client.is_inside_own_tls = true;
        Some(client)
    }

    /// The root that its certificate leads to, in PEM.
    pub(crate) fn authority(&self) -> Option<String> {
        let held = self.own.lock();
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
        handshake(sandbox, client, self.config(mint_for, offer), (mint_for, offer)).await
    }

    fn config(&self, mint_for: Option<&Host>, offer: Offer) -> io::Result<Arc<ServerConfig>> {
        let mut held = self.own.lock();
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

async fn handshake(
    sandbox: &SandboxView,
    client: Client,
    config: io::Result<Arc<ServerConfig>>,
    (mint_for, offer): (Option<&Host>, Offer),
) -> Option<Client> {
    let handle = client.handle();
    let context = client.context().clone();
    handle.note_own_tls();
    let handshake = async { tokio_rustls::TlsAcceptor::from(config?).accept(client).await };
    let refusal = match tokio::time::timeout(sandbox.limits().header_timeout, handshake).await {
        Ok(Ok(stream)) => {
            let speaks_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            let mut client = Client::over(WholeReads::new(stream), handle, context);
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

/// For a client that gave up its handshake. Only an inspected tunnel is offered HTTP/2 first.
fn remedy(sandbox: &SandboxView, host: Option<&Host>, offer: Offer) -> String {
    match host.filter(|_| offer == Offer::Http2First) {
        Some(host) => sandbox.profile.remedy_for_distrust(host),
        None => "have the client trust Outgate's CA; `outgate env` prints the variables".to_owned(),
    }
}
