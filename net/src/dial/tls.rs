//! TLS to an upstream, whose certificate is always verified.

use std::sync::Arc;

use outgate_policy::{Host, Reason, Refusal};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{
    WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
    verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::spki::SubjectPublicKeyInfoOwned;
use x509_cert::{Certificate, Version};

use super::{Dialler, STEP_TIMEOUT};
use crate::Stream;

impl Dialler {
    pub(super) async fn start_tls(
        &self,
        stream: Stream,
        host: &Host,
        offers_http2: bool,
    ) -> Result<TlsStream<Stream>, Refusal> {
        let failed = |why: &dyn std::fmt::Display| {
            let fix = "if it uses a private CA or a self-signed certificate, add that to upstream.ca_files; \
                       if it needs a client's certificate, TLS older than 1.2 or old ciphers, give it a rule with inspect = false";
            Refusal::new(Reason::UpstreamTls, format!("TLS with {host} failed: {why}"), fix)
        };
        let name = match host.address() {
            Some(ip) => ServerName::from(ip),
            None => ServerName::try_from(host.to_string()).map_err(|error| failed(&error))?,
        };
        let own = self.zone_of(host).and_then(|(clients, zone)| Some((clients, zone.roots.as_ref()?)));
        let (clients, roots) = own.unwrap_or((&self.usual, &self.host_network.roots));
        let connectors = clients.tls.get_or_init(|| connectors(roots));
        let connector = &connectors.as_ref().map_err(|error| failed(error))?[usize::from(offers_http2)];
        let stream =
            timeout(STEP_TIMEOUT, connector.connect(name, stream)).await.map_err(|error| failed(&error))?;
        stream.map_err(|error| failed(&error))
    }
}

fn connectors(roots_pem: &str) -> Result<[TlsConnector; 2], rustls::Error> {
    let provider = rustls::crypto::aws_lc_rs::default_provider();
    let trusted = Vec::from_iter(CertificateDer::pem_slice_iter(roots_pem.as_bytes()).flatten());
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().cloned());
    let verifier = Verifier { roots, trusted, algorithms: provider.signature_verification_algorithms };
    let config = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth();
    Ok([&["http/1.1"][..], &["h2", "http/1.1"]].map(|protocols| {
        let mut config = config.clone();
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        TlsConnector::from(Arc::new(config))
    }))
}

/// The usual verification, which also takes a server's certificate that is itself among the trusted ones, as
/// OpenSSL's clients do. `openssl req -x509` marks such a certificate as a CA's, which rustls alone rejects.
#[derive(Debug)]
struct Verifier {
    roots: RootCertStore,
    trusted: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    /// `openssl x509 -req` makes certificates of version 1, which rustls can't read.
    fn key_of_version_1(&self, certificate: &CertificateDer<'_>) -> Option<SubjectPublicKeyInfoOwned> {
        let trusted = self.trusted.iter().find(|trusted| *trusted == certificate)?;
        let signed = Certificate::from_der(trusted).ok()?.tbs_certificate;
        (signed.version == Version::V1).then_some(signed.subject_public_key_info)
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let parsed = ParsedCertificate::try_from(end_entity);
        if self.trusted.iter().any(|trusted| trusted == end_entity) {
            let certificate = Certificate::from_der(end_entity).map_err(|_| CertificateError::BadEncoding)?;
            check_dates(&certificate, now)?;
            if has_only_common_name(&certificate, name) {
                return Ok(ServerCertVerified::assertion());
            }
        } else {
            verify_server_cert_signed_by_trust_anchor(
                parsed.as_ref().map_err(Clone::clone)?,
                &self.roots,
                intermediates,
                now,
                self.algorithms.all,
            )?;
        }
        verify_server_name(&parsed?, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let Some(key) = self.key_of_version_1(certificate) else {
            return verify_tls12_signature(message, certificate, signature, &self.algorithms);
        };
        let schemes = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signature.scheme);
        let is_valid = schemes.flat_map(|(_, algorithms)| *algorithms).any(|algorithm| {
            algorithm
                .verify_signature(key.subject_public_key.raw_bytes(), message, signature.signature())
                .is_ok()
        });
        is_valid.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let Some(key) = self.key_of_version_1(certificate) else {
            return verify_tls13_signature(message, certificate, signature, &self.algorithms);
        };
        let key = key.to_der().map_err(|_| CertificateError::BadEncoding)?;
        verify_tls13_signature_with_raw_key(message, &key.into(), signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn check_dates(certificate: &Certificate, now: UnixTime) -> Result<(), CertificateError> {
    let validity = &certificate.tbs_certificate.validity;
    match now.as_secs() {
        now if now < validity.not_before.to_unix_duration().as_secs() => Err(CertificateError::NotValidYet),
        now if now > validity.not_after.to_unix_duration().as_secs() => Err(CertificateError::Expired),
        _ => Ok(()),
    }
}

/// Whether it lists no names, and its subject is `name`.
fn has_only_common_name(certificate: &Certificate, name: &ServerName<'_>) -> bool {
    let signed = &certificate.tbs_certificate;
    let lists_names =
        signed.extensions.iter().flatten().any(|extension| extension.extn_id == SubjectAltName::OID);
    let mut subject = signed.subject.0.iter().flat_map(|part| part.0.iter());
    !lists_names
        && subject.any(|part| {
            part.oid == COMMON_NAME && part.value.value().eq_ignore_ascii_case(name.to_str().as_bytes())
        })
}
