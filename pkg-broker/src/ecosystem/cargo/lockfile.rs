//! Cargo.lock, versions 1 to 4.
//!
//! Read directly, because the cargo-lock crate takes time that grows with the square of the entries
//! and matches version 1 checksums without their source.

use std::collections::HashMap;

use outgate_policy::Ecosystem;
use serde::Deserialize;
use toml::Spanned;

use crate::Hash;
use crate::lockfile::package::{FROM_GIT, IN_PROJECT};
use crate::lockfile::syntax::{Text, too_new};
use crate::lockfile::{Fault, Package, Status};

#[derive(Deserialize)]
struct Lockfile {
    version: Option<u32>,
    root: Option<Spanned<Locked>>,
    #[serde(default)]
    package: Vec<Spanned<Locked>>,
    #[serde(default)]
    metadata: HashMap<String, String>,
}

#[derive(Deserialize)]
struct Locked {
    name: String,
    version: String,
    source: Option<String>,
    checksum: Option<String>,
}

pub(super) fn parse(text: &str) -> Result<Vec<Package>, Fault> {
    let text = Text { text, writer: "cargo generate-lockfile" };
    let lockfile: Lockfile = text.toml()?;
    if let Some(version @ 5..) = lockfile.version {
        return Err(too_new("Cargo.lock", "4", version));
    }
    if lockfile.package.is_empty() && lockfile.root.is_none() {
        return Err(text.fault(None, "it lists no package, not even the project's own"));
    }
    text.rows(lockfile.root.iter().chain(&lockfile.package), |locked| package(locked, &lockfile.metadata))
}

fn package(locked: &Locked, metadata: &HashMap<String, String>) -> Result<Package, String> {
    let name = locked.name.trim();
    let version = locked.version.trim();
    let source = locked.source.as_deref().map(str::trim);
    let in_metadata =
        || metadata.get(&format!("checksum {name} {version} ({})", source?)).filter(|sum| *sum != "<none>");
    let checksum = locked.checksum.as_ref().or_else(in_metadata);
    let hash = checksum
        .map(|sum| Hash::from_hex("sha256", sum).ok_or("this package's checksum is not 64 hex digits"))
        .transpose()?;
    let package =
        Package::in_registry(Ecosystem::Cargo, name, Some(version), source, hash.into_iter().collect());
    match source.map(|source| source.split('+').next().unwrap_or_default()) {
        None | Some("path") if package.hashes.is_empty() => Ok(package.elsewhere(Status::Local, IN_PROJECT)),
        Some("git") => Ok(package.elsewhere(Status::Unpinned, FROM_GIT)),
        Some("registry" | "sparse") => Ok(package),
        _ => Err("this package's source is neither a registry nor git".to_owned()),
    }
}
