//! poetry.lock. Hashes stand with each package since format 2, and under `[metadata]` before it.

use std::collections::HashMap;

use outgate_policy::Ecosystem;
use serde::Deserialize;
use toml::Spanned;

use super::protocol::name_and_version;
use crate::Hash;
use crate::ecosystem::pypi::normalise;
use crate::lockfile::package::{FROM_GIT, FROM_URL, IN_PROJECT};
use crate::lockfile::syntax::{Text, major, too_new};
use crate::lockfile::{Fault, Package, Status};

#[derive(Deserialize)]
struct Lockfile {
    #[serde(default)]
    package: Vec<Spanned<Locked>>,
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    #[serde(rename = "lock-version")]
    version: String,
    files: HashMap<String, Vec<File>>,
    /// Poetry 0 wrote bare SHA-256 digits.
    hashes: HashMap<String, Vec<String>>,
}

#[derive(Deserialize)]
struct Locked {
    name: String,
    version: String,
    #[serde(default)]
    files: Vec<File>,
    #[serde(default)]
    source: Source,
}

#[derive(Deserialize)]
struct File {
    #[serde(default)]
    file: String,
    hash: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Source {
    #[serde(rename = "type")]
    kind: String,
    url: Option<String>,
    resolved_reference: Option<String>,
}

pub(super) fn parse(text: &str) -> Result<Vec<Package>, Fault> {
    let text = Text { text, writer: "poetry lock" };
    let Lockfile { package: packages, metadata } = text.toml()?;
    if major(&metadata.version).is_some_and(|major| major > 2) {
        return Err(too_new("poetry.lock", "2", metadata.version));
    }
    let unnamed = metadata.hashes.into_iter().map(|(name, hashes)| {
        (name, hashes.into_iter().map(|hash| File { file: String::new(), hash }).collect())
    });
    let by_name: HashMap<_, _> =
        metadata.files.into_iter().chain(unnamed).map(|(name, files)| (normalise(&name), files)).collect();
    text.rows(&packages, |locked| package(locked, &by_name))
}

fn package(locked: &Locked, by_name: &HashMap<String, Vec<File>>) -> Result<Package, String> {
    let name = normalise(&locked.name);
    // One list there holds the files of every locked version of a name.
    let is_its = |file: &&File| {
        name_and_version(&file.file)
            .is_none_or(|(_, version)| Ecosystem::Pypi.same_version(version, locked.version.trim()))
    };
    let files = locked.files.iter().chain(by_name.get(&name).into_iter().flatten().filter(is_its));
    let hash = |file: &File| Hash::from_hex("sha256", &file.hash).map_or_else(|| file.hash.parse(), Ok);
    let hashes = files.filter(|file| !file.hash.is_empty()).map(hash).collect::<Result<_, _>>()?;
    let package = Package::in_registry(
        Ecosystem::Pypi,
        &name,
        Some(&locked.version),
        locked.source.url.as_deref(),
        hashes,
    );
    Ok(match locked.source.kind.trim().to_ascii_lowercase().as_str() {
        "" | "legacy" | "pypi" => package,
        "directory" | "file" => package.elsewhere(Status::Local, IN_PROJECT),
        "git" | "hg" => package
            .elsewhere(Status::Unpinned, FROM_GIT)
            .at_commit(locked.source.resolved_reference.as_deref()),
        "url" => package.elsewhere(Status::Unpinned, FROM_URL),
        other => return Err(format!("{other:?} is not a kind of source")),
    })
}
