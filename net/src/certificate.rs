//! Outgate's certificate authority and what it issues.

use std::io;
use std::sync::Arc;

use outgate_policy::Host;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::{Deserialize, Serialize};
use time::{Duration, OffsetDateTime};

/// `control` renews a broker's certificate long before this.
const ISSUED_LIFETIME: Duration = Duration::days(2);
const ROOT_LIFETIME: Duration = Duration::days(3650);
/// For a sandbox whose clock is behind.
const BACKDATING: Duration = Duration::days(1);

/// A certificate with its key. It has no `Debug`, so that the key can't reach a message.
#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    name: String,
    key: String,
    /// PEM, this certificate first.
    chain: String,
}

impl Identity {
    pub fn root(name: &str) -> io::Result<Self> {
        let key = KeyPair::generate().map_err(io::Error::other)?;
        // Clients look a root up by its name, so two roots must never share one.
        let name = format!("{name} {}", &outgate_trace::sha256_hex(key.public_key_raw())[..12]);
        let certificate = authority(&name, 1, ROOT_LIFETIME).self_signed(&key).map_err(io::Error::other)?;
        Ok(Self { name, key: key.serialize_pem(), chain: certificate.pem() })
    }

    /// A server's certificate and key from elsewhere, in PEM. It fails unless they belong together.
    pub fn from_pem(chain: String, key: String) -> io::Result<Self> {
        let identity = Self { name: String::new(), key, chain };
        identity.server_config(Offer::Http1).map(|_| identity)
    }

    /// May sign leaves, and no further authority.
    pub fn intermediate(&self, name: &str) -> io::Result<Self> {
        self.issue(name, authority(name, 0, ISSUED_LIFETIME))
    }

    pub fn leaf<'a>(&self, hosts: impl IntoIterator<Item = &'a Host>) -> io::Result<Self> {
        const NAME: &str = "Outgate";
        let mut params = named(NAME, ISSUED_LIFETIME);
        for host in hosts {
            params.subject_alt_names.push(match host.address() {
                Some(address) => rcgen::SanType::IpAddress(address),
                None => rcgen::SanType::DnsName(host.to_string().try_into().map_err(io::Error::other)?),
            });
        }
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        self.issue(NAME, params)
    }

    pub fn certificate_pem(&self) -> &str {
        &self.chain
    }

    pub fn server_config(&self, offer: Offer) -> io::Result<Arc<rustls::ServerConfig>> {
        let chain = CertificateDer::pem_slice_iter(self.chain.as_bytes())
            .collect::<Result<_, _>>()
            .map_err(io::Error::other)?;
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).map_err(io::Error::other)?;
        let config =
            rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
                .with_safe_default_protocol_versions()
                .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
        let mut config = config.map_err(io::Error::other)?;
        config.alpn_protocols = offer.protocols().iter().map(|name| name.as_bytes().to_vec()).collect();
        Ok(Arc::new(config))
    }

    fn issue(&self, name: &str, mut params: CertificateParams) -> io::Result<Self> {
        // Python's strict mode rejects a certificate without it.
        params.use_authority_key_identifier_extension = true;
        let issuer_key = KeyPair::from_pem(&self.key).map_err(io::Error::other)?;
        let issuer = Issuer::new(authority(&self.name, 0, ISSUED_LIFETIME), issuer_key);
        let key = KeyPair::generate().map_err(io::Error::other)?;
        let certificate = params.signed_by(&key, &issuer).map_err(io::Error::other)?;
        Ok(Self { name: name.to_owned(), key: key.serialize_pem(), chain: certificate.pem() + &self.chain })
    }
}

fn named(name: &str, lifetime: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    let now = OffsetDateTime::now_utc();
    (params.not_before, params.not_after) = (now - BACKDATING, now + lifetime);
    params
}

fn authority(name: &str, depth: u8, lifetime: Duration) -> CertificateParams {
    let mut params = named(name, lifetime);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(depth));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

/// The versions of HTTP that a handshake offers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Offer {
    Http1,
    /// HTTP/2 only to a client that has nothing else, such as gRPC's.
    Http1First,
    Http2First,
}

impl Offer {
    fn protocols(self) -> &'static [&'static str] {
        match self {
            Self::Http1 => &["http/1.1", "http/1.0"],
            Self::Http1First => &["http/1.1", "http/1.0", "h2"],
            Self::Http2First => &["h2", "http/1.1", "http/1.0"],
        }
    }
}
