//! package-lock.json and npm-shrinkwrap.json, versions 1 to 4.

use std::collections::BTreeMap;

use outgate_policy::Ecosystem;
use serde::Deserialize;
use serde_json::Value;

use crate::Hash;
use crate::lockfile::package::{FROM_GIT, FROM_URL, IN_PROJECT};
use crate::lockfile::syntax::{Text, too_new};
use crate::lockfile::{Fault, Package, Status};

#[derive(Deserialize)]
struct Header {
    #[serde(rename = "lockfileVersion")]
    version: Option<u32>,
    /// Version 2 has both this and the older tree, which say the same.
    packages: Option<BTreeMap<String, Locked>>,
}

#[derive(Deserialize)]
struct Tree {
    #[serde(default)]
    dependencies: BTreeMap<String, Node>,
}

#[derive(Deserialize)]
struct Node {
    #[serde(flatten)]
    locked: Locked,
    #[serde(default)]
    dependencies: BTreeMap<String, Node>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Locked {
    name: Option<String>,
    version: Option<String>,
    /// Old versions of npm wrote `false` here.
    resolved: Value,
    integrity: Option<String>,
    link: bool,
    #[serde(rename = "inBundle", alias = "bundled")]
    in_bundle: bool,
}

pub(super) fn parse(text: &str) -> Result<Vec<Package>, Fault> {
    let advice = Text { text, writer: "npm install --package-lock-only" };
    let invalid = |error: serde_json::Error| advice.fault(Some(error.line()), &error.to_string());
    let header: Header = serde_json::from_str(text).map_err(invalid)?;
    let mut packages = Vec::new();
    let read = match (header.version, header.packages) {
        (None, _) => {
            return Err((
                None,
                "it has no lockfileVersion; name the package-lock.json, not package.json".to_owned(),
            ));
        }
        (Some(version @ 5..), _) => return Err(too_new("package-lock.json", "4", version)),
        (_, Some(flat)) => read_flat(&flat, &mut packages),
        (_, None) => {
            read_tree(&serde_json::from_str::<Tree>(text).map_err(invalid)?.dependencies, &mut packages)
        }
    };
    read.map(|()| packages).map_err(|what| advice.fault(None, &what))
}

fn read_flat(flat: &BTreeMap<String, Locked>, packages: &mut Vec<Package>) -> Result<(), String> {
    // The empty path is the project itself.
    for (path, locked) in flat.iter().filter(|(path, _)| !path.is_empty()) {
        let installed_as = path.rsplit_once("node_modules/").map(|(_, name)| name);
        packages.push(match installed_as {
            Some(name) if !locked.link => {
                package(locked.name.as_deref().unwrap_or(name), locked.version.as_deref(), locked)?
            }
            _ => {
                let folder = if locked.link { locked.resolved.as_str().unwrap_or(path) } else { path };
                let target = flat.get(folder).unwrap_or(locked);
                let name =
                    target.name.as_deref().or(installed_as).or(folder.rsplit('/').next()).unwrap_or(folder);
                Package::in_registry(
                    Ecosystem::Npm,
                    name,
                    target.version.as_deref(),
                    Some(folder),
                    Vec::new(),
                )
                .elsewhere(Status::Local, IN_PROJECT)
            }
        });
    }
    Ok(())
}

fn read_tree(tree: &BTreeMap<String, Node>, packages: &mut Vec<Package>) -> Result<(), String> {
    for (name, node) in tree {
        let version = node.locked.version.as_deref();
        let alias = version.and_then(|version| version.strip_prefix("npm:")?.rsplit_once('@'));
        let (name, version) = alias.map_or((name.as_str(), version), |(real, version)| (real, Some(version)));
        packages.push(package(name, version, &node.locked)?);
        read_tree(&node.dependencies, packages)?;
    }
    Ok(())
}

fn package(name: &str, version: Option<&str>, locked: &Locked) -> Result<Package, String> {
    let hashes = hashes_in(locked.integrity.as_deref(), name)?;
    // Version 1 keeps a git, file or tarball address where the version would be.
    let (address, version) = match version {
        Some(address) if address.contains(':') => (Some(address), None),
        _ => (locked.resolved.as_str(), version),
    };
    if locked.in_bundle && hashes.is_empty() {
        let package = Package::in_registry(Ecosystem::Npm, name, version, Some("bundled"), hashes);
        return Ok(package.elsewhere(Status::Local, "comes inside its parent's tarball"));
    }
    located(name, version, address, hashes).checked()
}

pub(super) fn hashes_in(integrity: Option<&str>, name: &str) -> Result<Vec<Hash>, String> {
    let hash = |token| {
        Hash::from_integrity(token).ok_or_else(|| format!("the integrity of {name:?} is not a whole hash"))
    };
    integrity.into_iter().flat_map(str::split_whitespace).map(hash).collect()
}

/// An npm package, whose `address` tells whether it comes from a registry. With none, it does.
pub(super) fn located(
    name: &str,
    version: Option<&str>,
    address: Option<&str>,
    hashes: Vec<Hash>,
) -> Package {
    let from = |source| Package::in_registry(Ecosystem::Npm, name, version, source, hashes);
    let address = address.map(str::trim).filter(|address| !address.is_empty());
    match address {
        None => from(None),
        Some(url) if url.starts_with("http") => match registry_of(url, name.trim()) {
            Some(registry) => from(Some(registry)),
            None if url.contains(".git#") => from(address).elsewhere(Status::Unpinned, FROM_GIT),
            None => from(address).elsewhere(Status::Unpinned, FROM_URL),
        },
        Some(path) if path.starts_with("file:") || path.starts_with("link:") || !path.contains(':') => {
            from(address).elsewhere(Status::Local, IN_PROJECT)
        }
        Some(_) => from(address).elsewhere(Status::Unpinned, FROM_GIT),
    }
}

/// `https://npm.test/` for `https://npm.test/NAME/-/FILE.tgz`, and for GitHub's
/// `https://npm.test/download/@SCOPE/NAME/VERSION/ID`.
fn registry_of<'a>(url: &'a str, name: &str) -> Option<&'a str> {
    let spellings = [name.to_owned(), name.replace('/', "%2f"), name.replace('/', "%2F")];
    let usual = spellings.iter().find_map(|name| url.find(&format!("/{name}/-/")));
    let at_github = || url.find(&format!("/download/{name}/")).filter(|_| name.starts_with('@'));
    usual.or_else(at_github).map(|slash| &url[..=slash])
}
