//! Reads the host's view of the network once, so that no broker has to read a system file.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use outgate_net::HostNetworkConfig;
use outgate_policy::{OwnAddresses, Policy, decode_text};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::BadInput;

/// Where the common distributions keep their roots, for clients that read no variable.
const USUAL_BUNDLES: [&str; 5] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

pub fn host_bundles() -> Vec<PathBuf> {
    USUAL_BUNDLES.into_iter().map(PathBuf::from).filter(|path| path.is_file()).collect()
}

pub fn own_addresses(listeners: Vec<SocketAddr>) -> Result<OwnAddresses> {
    let needs_interfaces = listeners.iter().any(|listener| listener.ip().is_unspecified());
    let interfaces = if needs_interfaces { if_addrs::get_if_addrs()? } else { Vec::new() };
    Ok(OwnAddresses { listeners, interfaces: interfaces.iter().map(if_addrs::Interface::ip).collect() })
}

/// `folder` is the policy file's, and `listeners` are the brokers' addresses.
pub fn survey(policy: &Policy, folder: &Path, listeners: Vec<SocketAddr>) -> Result<HostNetworkConfig> {
    let mut host_network = HostNetworkConfig {
        roots: roots(policy, folder)?,
        own: own_addresses(listeners)?,
        ..HostNetworkConfig::default()
    };
    if !policy.upstream.dns.is_empty() {
        host_network.nameservers.clone_from(&policy.upstream.dns);
        return Ok(host_network);
    }

    for words in table("/etc/resolv.conf") {
        if let [keyword, address, ..] = &words[..]
            && keyword == "nameserver"
        {
            host_network.nameservers.extend(address.parse::<IpAddr>().map(|ip| SocketAddr::new(ip, 53)));
        }
    }
    for words in table("/etc/hosts") {
        if let Some((Ok(ip), names)) =
            words.split_first().map(|(address, names)| (address.parse::<IpAddr>(), names))
        {
            host_network.hosts.extend(names.iter().map(|name| (name.to_ascii_lowercase(), ip)));
        }
    }
    Ok(host_network)
}

fn roots(policy: &Policy, folder: &Path) -> Result<String> {
    let host = openssl_probe::probe().cert_file.and_then(|path| fs::read(path).ok()).unwrap_or_default();
    Ok(certificates_only(&String::from_utf8_lossy(&host)) + &named_roots(policy, folder)?)
}

/// The certificates in the policy's `ca_files`.
pub fn named_roots(policy: &Policy, folder: &Path) -> Result<String> {
    let mut roots = String::new();
    for path in policy.upstream.ca_files.iter().map(|path| folder.join(path)) {
        let bad =
            |why: &dyn std::fmt::Display| BadInput(format!("upstream.ca_files, {}: {why}", path.display()));
        let text = decode_text(&fs::read(&path).map_err(|error| bad(&error))?);
        if CertificateDer::from_pem_slice(text.as_bytes()).is_err() {
            bail!(bad(&"it holds no PEM certificate; convert it with `openssl x509 -inform der`"));
        }
        roots = roots + "\n" + &text;
    }
    Ok(certificates_only(&roots))
}

/// The sandbox is given these, and a CA's file sometimes holds its key as well.
fn certificates_only(pem: &str) -> String {
    const END: &str = "-----END CERTIFICATE-----";
    let blocks = pem.split_inclusive(END).filter(|block| block.ends_with(END));
    blocks
        .filter_map(|block| Some(format!("{}\n", &block[block.rfind("-----BEGIN CERTIFICATE-----")?..])))
        .collect()
}

/// The words of each line, without comments. A missing file has none.
fn table(path: &str) -> Vec<Vec<String>> {
    let text = decode_text(&fs::read(path).unwrap_or_default());
    text.lines()
        .map(|line| {
            line.split('#').next().unwrap_or_default().split_whitespace().map(str::to_owned).collect()
        })
        .collect()
}
