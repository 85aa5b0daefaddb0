//! Pipfile.lock.

use std::collections::BTreeMap;

use outgate_policy::Ecosystem;
use serde::Deserialize;

use super::normalise;
use crate::lockfile::package::{FROM_GIT, FROM_URL, IN_PROJECT};
use crate::lockfile::syntax::{Text, too_new};
use crate::lockfile::{Fault, Package, Status};

#[derive(Deserialize)]
struct Lockfile {
    #[serde(rename = "_meta")]
    meta: Meta,
    /// `default`, `develop`, and any that the project has added.
    #[serde(flatten)]
    categories: BTreeMap<String, BTreeMap<String, Locked>>,
}

#[derive(Deserialize)]
struct Meta {
    #[serde(rename = "pipfile-spec", default)]
    version: u32,
    #[serde(default)]
    sources: Vec<Index>,
}

#[derive(Deserialize)]
struct Index {
    name: Option<String>,
    url: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Locked {
    version: Option<String>,
    hashes: Vec<String>,
    index: Option<String>,
    #[serde(alias = "hg", alias = "svn", alias = "bzr")]
    git: Option<String>,
    #[serde(rename = "ref")]
    revision: Option<String>,
    file: Option<String>,
    path: Option<String>,
}

pub(super) fn parse(text: &str) -> Result<Vec<Package>, Fault> {
    let advice = Text { text, writer: "pipenv lock" };
    let Lockfile { meta, categories } =
        serde_json::from_str(text).map_err(|error| advice.fault(Some(error.line()), &error.to_string()))?;
    if meta.version > 6 {
        return Err(too_new("Pipfile.lock", "6", meta.version));
    }
    let row = |(name, locked): (&String, &Locked)| {
        let package = package(name, locked, &meta.sources).and_then(Package::checked);
        package.map_err(|what| advice.fault(advice.line_of(&format!("\"{name}\":")), &what))
    };
    categories.values().flatten().map(row).collect()
}

fn package(name: &str, locked: &Locked, indexes: &[Index]) -> Result<Package, String> {
    let hashes = locked.hashes.iter().map(|hash| hash.trim().parse()).collect::<Result<_, _>>()?;
    let exact = locked.version.as_deref().and_then(|version| version.trim().strip_prefix("=="));
    let version =
        exact.map(|version| version.trim_start_matches('=')).filter(|version| !version.contains('*'));
    let from = |source| Package::in_registry(Ecosystem::Pypi, &normalise(name), version, source, hashes);
    if locked.git.is_some() {
        return Ok(from(locked.git.as_deref())
            .elsewhere(Status::Unpinned, FROM_GIT)
            .at_commit(locked.revision.as_deref()));
    }
    if let Some(place) = locked.file.as_deref().or(locked.path.as_deref()) {
        let is_remote = place.starts_with("http://") || place.starts_with("https://");
        let (status, note) =
            if is_remote { (Status::Unpinned, FROM_URL) } else { (Status::Local, IN_PROJECT) };
        return Ok(from(Some(place)).elsewhere(status, note));
    }
    // Pipenv takes a package that names no index from the first.
    let index = indexes.iter().find(|index| locked.index.is_none() || index.name == locked.index);
    Ok(from(index.map(|index| index.url.as_str())))
}
