//! A checksum database that lists a sandbox's pinned Go toolchains.
//!
//! go runs a downloaded toolchain only if a checksum database vouches for it. Here the pin does, so the broker
//! states the pin in that protocol. The signing key is public: go relies on the connection to the broker.

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outgate_brokers::http;
use outgate_policy::Ecosystem;

use crate::Hash;
use crate::hash::Algorithm;
use crate::naming::FileId;
use crate::serve::{PackageRequest, PkgBroker, ServeResult, typed};

pub(super) const DATABASE: &str = "outgate.internal";
/// The module whose versions are Go's toolchains.
pub(super) const MODULE: &str = "golang.org/toolchain";
/// The log stays within its first tile.
const MAX_RECORDS: usize = 255;

impl PkgBroker {
    pub(super) fn toolchain_checksums(&self, request: &PackageRequest<'_>, path: &str) -> ServeResult {
        let mut log = self.first_uses.toolchains.lock();
        let body = if path == "supported" {
            Some(Vec::new())
        } else if let Some(width) = path.strip_prefix("tile/8/0/000.p/") {
            let records = width.parse().ok().and_then(|width: usize| log.get(..width));
            records.map(|records| records.iter().flat_map(|record| leaf_hash(record)).collect())
        } else {
            let version =
                path.strip_prefix("lookup/").and_then(|rest| rest.strip_prefix(MODULE)?.strip_prefix('@'));
            version
                .and_then(|version| self.toolchain_record(version))
                .and_then(|record| look_up(&mut log, record))
        };
        drop(log);
        let Some(body) = body else { return self.side_request(request) };
        self.sandbox.record(request.context, request.entry.clone())?;
        Ok(typed("text/plain", http::full(body)))
    }

    /// A toolchain's line of go.sum, if some registry has it pinned.
    fn toolchain_record(&self, version: &str) -> Option<String> {
        let service = &self.package_service;
        let id = FileId::new(Ecosystem::Go, MODULE, version, "");
        let mut hashes = Vec::new();
        for registry in service.rules().registries_of(Ecosystem::Go) {
            let pins = service.pins.versions(registry, MODULE).into_iter().filter(|pin| pin.is_of(version));
            hashes.extend(pins.flat_map(|pin| pin.hashes.clone()));
            hashes.extend(self.first_uses.pinned(registry, &id).unwrap_or_default());
        }
        let hash = hashes.iter().find(|hash| hash.algorithm == Algorithm::GoModule)?;
        Some(format!("{MODULE} {version} h1:{}\n", STANDARD.encode(&hash.bytes)))
    }
}

/// The record's number and text, and the signed head of a log that holds it.
fn look_up(log: &mut Vec<String>, record: String) -> Option<Vec<u8>> {
    if !log.contains(&record) && log.len() < MAX_RECORDS {
        log.push(record.clone());
    }
    let position = log.iter().position(|known| *known == record)?;
    let head = format!("go.sum database tree\n{}\n{}\n", log.len(), STANDARD.encode(tree_hash(log)));
    let key = signing_key()?;
    let signature = STANDARD.encode([&key_id(&key), key.sign(head.as_bytes()).as_ref()].concat());
    Some(format!("{position}\n{record}\n{head}\n\u{2014} {DATABASE} {signature}\n").into_bytes())
}

fn sha256(parts: &[&[u8]]) -> Vec<u8> {
    Hash::sha256_of(&parts.concat()).bytes
}

fn leaf_hash(record: &str) -> Vec<u8> {
    sha256(&[&[0], record.as_bytes()])
}

/// The Merkle tree hash of RFC 6962.
fn tree_hash(records: &[String]) -> Vec<u8> {
    match records {
        [] => sha256(&[]),
        [only] => leaf_hash(only),
        _ => {
            let (left, right) = records.split_at(records.len().next_power_of_two() / 2);
            sha256(&[&[1], &tree_hash(left), &tree_hash(right)])
        }
    }
}

fn signing_key() -> Option<Ed25519KeyPair> {
    Ed25519KeyPair::from_seed_unchecked(&sha256(&[DATABASE.as_bytes()])).ok()
}

/// The four bytes by which a signed note names its key. The 1 stands for Ed25519.
fn key_id(key: &Ed25519KeyPair) -> Vec<u8> {
    sha256(&[DATABASE.as_bytes(), b"\n\x01", key.public_key().as_ref()]).into_iter().take(4).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clients_are_given_the_key_that_signs() {
        let key = signing_key().unwrap();
        let public = STANDARD.encode([&[1], key.public_key().as_ref()].concat());
        assert_eq!(
            format!("{DATABASE}+{}+{public}", hex::encode(key_id(&key))),
            outgate_policy::GO_CHECKSUM_DATABASE
        );
    }
}
