//! pdm.lock. Hashes stand with each package since format 4.3, and under `[metadata.files]` before it.

use std::collections::HashMap;

use outgate_policy::Ecosystem;
use serde::Deserialize;
use toml::Spanned;

use super::normalise;
use crate::lockfile::package::{FROM_GIT, FROM_URL, IN_PROJECT};
use crate::lockfile::syntax::{Text, major, too_new};
use crate::lockfile::{Fault, Package, Status};

#[derive(Deserialize)]
struct Lockfile {
    metadata: Metadata,
    #[serde(default)]
    package: Vec<Spanned<Locked>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    lock_version: String,
    /// By `NAME VERSION`.
    files: HashMap<String, Vec<File>>,
}

#[derive(Deserialize)]
struct Locked {
    name: String,
    version: Option<String>,
    #[serde(default)]
    files: Vec<File>,
    #[serde(alias = "hg", alias = "svn", alias = "bzr")]
    git: Option<String>,
    revision: Option<String>,
    path: Option<String>,
    url: Option<String>,
}

#[derive(Deserialize)]
struct File {
    /// Only under the strategy `static_urls`.
    url: Option<String>,
    hash: String,
}

/// The files under `[metadata.files]`, by canonical name and version.
type OlderFiles = HashMap<(String, String), Vec<File>>;

pub(super) fn parse(text: &str) -> Result<Vec<Package>, Fault> {
    let text = Text { text, writer: "pdm lock" };
    let Lockfile { metadata, package: packages } = text.toml()?;
    if major(&metadata.lock_version).is_some_and(|major| major > 4) {
        return Err(too_new("pdm.lock", "4", metadata.lock_version));
    }
    let mut older = OlderFiles::new();
    for (key, files) in metadata.files {
        let (name, version) = key.trim().rsplit_once(' ').unwrap_or((&key, ""));
        let without_extras = name.split('[').next().unwrap_or_default();
        older.entry((normalise(without_extras), version.to_owned())).or_default().extend(files);
    }
    text.rows(&packages, |locked| package(locked, &older))
}

fn package(locked: &Locked, older: &OlderFiles) -> Result<Package, String> {
    let name = normalise(locked.name.trim());
    let version = locked.version.as_deref().map(str::trim);
    let in_metadata = older.get(&(name.clone(), version.unwrap_or_default().to_owned()));
    let files = || locked.files.iter().chain(in_metadata.into_iter().flatten());
    let hashes = files().map(|file| file.hash.trim().parse()).collect::<Result<_, _>>()?;
    let from = |source| Package::in_registry(Ecosystem::Pypi, &name, version, source, hashes);
    let remote = locked.url.as_deref().filter(|url| !url.starts_with("file:"));
    let local = locked.path.as_deref().or(locked.url.as_deref());
    Ok(if locked.git.is_some() {
        from(locked.git.as_deref())
            .elsewhere(Status::Unpinned, FROM_GIT)
            .at_commit(locked.revision.as_deref())
    } else if remote.is_some() {
        from(remote).elsewhere(Status::Unpinned, FROM_URL)
    } else if local.is_some() {
        from(local).elsewhere(Status::Local, IN_PROJECT)
    } else {
        from(None).with_file_at(files().find_map(|file| file.url.as_deref()))
    })
}
