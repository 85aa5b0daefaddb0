//! pnpm-lock.yaml, versions 5, 6 and 9.

use std::collections::BTreeMap;

use outgate_policy::Ecosystem;
use serde::Deserialize;

use super::package_lock::{hashes_in, located};
use crate::lockfile::package::{FROM_GIT, FROM_URL, IN_PROJECT};
use crate::lockfile::syntax::{Text, major, too_new};
use crate::lockfile::{Fault, Package, Status};

type Wants = Option<BTreeMap<String, Want>>;

/// A file with one project and no `importers` is that project itself.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Document {
    lockfile_version: String,
    packages: Option<BTreeMap<String, Locked>>,
    importers: Option<BTreeMap<String, Document>>,
    dependencies: Wants,
    dev_dependencies: Wants,
    optional_dependencies: Wants,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Want {
    Bare(String),
    Described { version: String },
    Other(serde::de::IgnoredAny),
}

#[derive(Deserialize)]
struct Locked {
    name: Option<String>,
    version: Option<String>,
    resolution: Resolution,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resolution {
    #[serde(rename = "type")]
    kind: Option<String>,
    integrity: Option<String>,
    tarball: Option<String>,
    repo: Option<String>,
    commit: Option<String>,
    directory: Option<String>,
    url: Option<String>,
}

/// pnpm puts its own and its plug-ins' pins in a document before the project's.
pub(super) fn parse(text: &str) -> Result<Vec<Package>, Fault> {
    let text = Text { text, writer: "pnpm install --lockfile-only" };
    let documents = text.yaml::<Document>()?;
    let mut packages = Vec::new();
    if documents.is_empty() {
        return Err(text.fault(None, "it is empty"));
    }
    for document in documents {
        let version = match major(&document.lockfile_version) {
            None => return Err(text.fault(None, "it has no lockfileVersion")),
            Some(10..) => return Err(too_new("pnpm-lock.yaml", "9", document.lockfile_version)),
            Some(version) => version,
        };
        for (key, locked) in document.packages.iter().flatten() {
            let package = package(key, locked, version).and_then(Package::checked);
            packages.push(package.map_err(|what| text.fault(text.line_of(key), &what))?);
        }
        packages
            .extend(document.importers.iter().flat_map(BTreeMap::values).chain([&document]).flat_map(links));
    }
    Ok(packages)
}

/// Links to folders have no entry under `packages`.
fn links(project: &Document) -> impl Iterator<Item = Package> {
    let wants = [&project.dependencies, &project.dev_dependencies, &project.optional_dependencies];
    wants.into_iter().flatten().flatten().filter_map(|(name, want)| {
        let (Want::Bare(version) | Want::Described { version }) = want else { return None };
        let folder = version.strip_prefix("link:")?;
        Some(
            Package::in_registry(Ecosystem::Npm, name, None, Some(folder), Vec::new())
                .elsewhere(Status::Local, IN_PROJECT),
        )
    })
}

fn package(key: &str, locked: &Locked, format: u32) -> Result<Package, String> {
    let (in_key, after_name) = split_key(key, if format < 6 { '/' } else { '@' });
    let name = locked.name.as_deref().unwrap_or(in_key);
    // Peers follow the version: in brackets, or before format 6 after an underscore.
    let bare = after_name
        .split(['(', '_'])
        .next()
        .filter(|version| !version.is_empty() && !version.contains([':', '/']));
    let version = locked.version.as_deref().or(bare);

    let Resolution { kind, integrity, tarball, repo, commit, directory, url } = &locked.resolution;
    let hashes = hashes_in(integrity.as_deref(), name)?;
    let (source, status, note) = match kind.as_deref() {
        None => {
            return Ok(located(name, version, tarball.as_deref().filter(|url| url.contains(':')), hashes));
        }
        Some("directory") => (directory, Status::Local, IN_PROJECT),
        Some("git") => (repo, Status::Unpinned, FROM_GIT),
        Some(_) => (url, Status::Unpinned, FROM_URL),
    };
    Ok(Package::in_registry(Ecosystem::Npm, name, version, source.as_deref(), hashes)
        .elsewhere(status, note)
        .at_commit(commit.as_deref()))
}

/// At the first `separator` that is not part of a scope.
fn split_key(key: &str, separator: char) -> (&str, &str) {
    let key = key.trim().trim_start_matches('/');
    let scope = if key.starts_with('@') { key.find('/').map_or(1, |slash| slash + 1) } else { 0 };
    key[scope..].find(separator).map_or((key, ""), |at| (&key[..scope + at], &key[scope + at + 1..]))
}
