//! pylock.toml (PEP 751).

use std::collections::BTreeMap;

use outgate_policy::Ecosystem;
use serde::Deserialize;
use toml::Spanned;

use super::protocol::name_and_version;
use crate::Hash;
use crate::ecosystem::pypi::normalise;
use crate::hash::Algorithm;
use crate::lockfile::package::{FROM_GIT, FROM_URL, IN_PROJECT};
use crate::lockfile::syntax::{Text, major, too_new};
use crate::lockfile::{Fault, Package, Status};

#[derive(Deserialize)]
struct Lockfile {
    #[serde(rename = "lock-version")]
    version: String,
    #[serde(default)]
    packages: Vec<Spanned<Locked>>,
}

#[derive(Deserialize)]
struct Locked {
    name: String,
    version: Option<String>,
    index: Option<String>,
    vcs: Option<FileLocation>,
    directory: Option<FileLocation>,
    archive: Option<FileLocation>,
    sdist: Option<FileLocation>,
    #[serde(default)]
    wheels: Vec<FileLocation>,
}

#[derive(Deserialize)]
struct FileLocation {
    url: Option<String>,
    #[serde(rename = "commit-id")]
    commit: Option<String>,
    path: Option<String>,
    #[serde(default)]
    hashes: BTreeMap<String, String>,
}

impl FileLocation {
    fn remote(&self) -> Option<&str> {
        self.url.as_deref().filter(|url| !url.starts_with("file:"))
    }
}

pub(super) fn parse(text: &str) -> Result<Vec<Package>, Fault> {
    let text = Text { text, writer: "the tool that it names in created-by" };
    let lockfile: Lockfile = text.toml()?;
    if major(&lockfile.version) != Some(1) {
        return Err(too_new("pylock.toml", "1", lockfile.version));
    }
    text.rows(&lockfile.packages, package)
}

fn package(locked: &Locked) -> Result<Package, String> {
    let files = || locked.sdist.iter().chain(&locked.wheels);
    // Any algorithm of Python's is allowed, and one that we lack pins nothing.
    let stated = files().chain(&locked.archive).flat_map(|file| &file.hashes);
    let hashes = stated
        .filter(|(algorithm, _)| Algorithm::parse(algorithm).is_some())
        .map(|(algorithm, digits)| format!("{algorithm}:{digits}").parse())
        .collect::<Result<Vec<Hash>, _>>()?;
    let url = files().find_map(FileLocation::remote);
    let version = locked.version.as_deref().or_else(|| Some(name_and_version(url?.rsplit('/').next()?)?.1));
    let from =
        |source| Package::in_registry(Ecosystem::Pypi, &normalise(&locked.name), version, source, hashes);

    let direct = [&locked.vcs, &locked.directory, &locked.archive].into_iter().flatten().next();
    Ok(match direct.or(files().next().filter(|_| url.is_none())) {
        None => from(locked.index.as_deref()).with_file_at(url),
        Some(place) => match place.remote() {
            None => from(place.path.as_deref().or(place.url.as_deref())).elsewhere(Status::Local, IN_PROJECT),
            remote => from(remote)
                .elsewhere(Status::Unpinned, if locked.vcs.is_some() { FROM_GIT } else { FROM_URL })
                .at_commit(place.commit.as_deref()),
        },
    })
}
