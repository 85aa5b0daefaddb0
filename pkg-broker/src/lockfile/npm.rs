//! package-lock.json and npm-shrinkwrap.json, versions 1 to 3.

use std::collections::BTreeMap;

use outgate_policy::Ecosystem;
use serde::Deserialize;
use serde_json::Value;

use super::{FROM_GIT, FROM_URL, Fault, IN_PROJECT, Package, Status, is_plain, is_version};
use crate::Hash;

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
    let advise = |what: String| format!("{what}; restore the file, or run npm install --package-lock-only");
    let invalid = |error: serde_json::Error| (Some(error.line()), advise(error.to_string()));
    let header: Header = serde_json::from_str(text).map_err(invalid)?;
    let mut packages = Vec::new();
    let read = match (header.version, header.packages) {
        (None, _) => {
            return Err((
                None,
                "it has no lockfileVersion; name the package-lock.json, not package.json".to_owned(),
            ));
        }
        (Some(version @ 4..), _) => {
            return Err((
                None,
                format!("this Outgate reads lockfileVersion up to 3, not {version}; upgrade Outgate"),
            ));
        }
        (_, Some(flat)) => read_flat(&flat, &mut packages),
        (_, None) => {
            read_tree(&serde_json::from_str::<Tree>(text).map_err(invalid)?.dependencies, &mut packages)
        }
    };
    read.map(|()| packages).map_err(|what| (None, advise(what)))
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
    let tokens = locked.integrity.iter().flat_map(|integrity| integrity.split_whitespace());
    let hashes = tokens.map(|token| {
        Hash::from_integrity(token).ok_or(format!("the integrity of {name:?} is not a whole hash"))
    });
    let hashes = hashes.collect::<Result<Vec<_>, _>>()?;
    // Version 1 keeps a git, file or tarball address where the version would be.
    let (name, version) = (name.trim(), version.map(str::trim));
    let (address, version) = match version {
        Some(address) if address.contains(':') => (Some(address), None),
        _ => (locked.resolved.as_str().map(str::trim).filter(|address| !address.is_empty()), version),
    };
    let is_bundled = locked.in_bundle && hashes.is_empty();
    let from =
        |source: Option<&str>| Package::in_registry(Ecosystem::Npm, name, version, source, hashes.clone());
    let package = match address {
        _ if is_bundled => {
            from(Some("bundled")).elsewhere(Status::Local, "comes inside its parent's tarball")
        }
        None => from(None),
        Some(url) if url.starts_with("http") => match registry_of(url, name) {
            Some(registry) => from(Some(registry)),
            None => from(address).elsewhere(Status::Unpinned, FROM_URL),
        },
        Some(path) if path.starts_with("file:") || !path.contains(':') => {
            from(address).elsewhere(Status::Local, IN_PROJECT)
        }
        Some(_) => from(address).elsewhere(Status::Unpinned, FROM_GIT),
    };
    if package.from_registry && !(is_name(name) && version.is_none_or(is_version)) {
        return Err(format!("the name or version of {name:?} is not one that a registry allows"));
    }
    Ok(package)
}

/// `https://npm.test/` for `https://npm.test/NAME/-/FILE.tgz`.
fn registry_of<'a>(url: &'a str, name: &str) -> Option<&'a str> {
    let spellings = [name.to_owned(), name.replace('/', "%2f"), name.replace('/', "%2F")];
    spellings.iter().find_map(|name| url.find(&format!("/{name}/-/"))).map(|slash| &url[..=slash])
}

fn is_name(name: &str) -> bool {
    let is_part = |part| is_plain(part, "-_.~!*'()");
    match name.strip_prefix('@').and_then(|scoped| scoped.split_once('/')) {
        Some((scope, name)) => is_part(scope) && is_part(name),
        None => is_part(name),
    }
}
