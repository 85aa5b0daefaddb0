//! Cargo.lock, versions 1 to 4.
//!
//! Read directly, because the cargo-lock crate takes time that grows with the square of the entries
//! and matches version 1 checksums without their source.

use std::collections::HashMap;

use outgate_policy::Ecosystem;
use serde::Deserialize;
use toml::Spanned;

use super::{FROM_GIT, Fault, IN_PROJECT, Package, Status, is_plain, is_version};
use crate::Hash;

/// The address that cargo uses when no other is configured.
pub const DEFAULT_CARGO_INDEX: &str = tame_index::CRATES_IO_HTTP_INDEX;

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
    let line_at = |offset: usize| 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
    let advise = |what: &str| format!("{what}; restore the file, or run cargo generate-lockfile");
    let lockfile: Lockfile = toml::from_str(text)
        .map_err(|error| (error.span().map(|span| line_at(span.start)), advise(error.message())))?;
    if let Some(version @ 5..) = lockfile.version {
        return Err((
            None,
            format!("this Outgate reads Cargo.lock up to version 4, not {version}; upgrade Outgate"),
        ));
    }
    if lockfile.package.is_empty() && lockfile.root.is_none() {
        return Err((None, advise("it lists no package, not even the project's own")));
    }
    let read = |locked: &Spanned<Locked>| {
        package(locked.get_ref(), &lockfile.metadata)
            .map_err(|what| (Some(line_at(locked.span().start)), advise(what)))
    };
    lockfile.root.iter().chain(&lockfile.package).map(read).collect()
}

fn package(locked: &Locked, metadata: &HashMap<String, String>) -> Result<Package, &'static str> {
    let (name, version, source) =
        (locked.name.trim(), locked.version.trim(), locked.source.as_deref().map(str::trim));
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
        Some("registry" | "sparse") if is_plain(name, "-_") && is_version(version) => Ok(package),
        Some("registry" | "sparse") => {
            Err("this package's name or version is not one that a registry allows")
        }
        _ => Err("this package's source is neither a registry nor git"),
    }
}
