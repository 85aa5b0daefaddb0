//! uv.lock.

use std::collections::BTreeMap;

use outgate_policy::Ecosystem;
use serde::Deserialize;
use toml::Spanned;

use crate::ecosystem::pypi::{normalise, runs_here};
use crate::lockfile::package::{FROM_GIT, FROM_URL, IN_PROJECT};
use crate::lockfile::syntax::{Text, too_new};
use crate::lockfile::{Fault, Package, Status};

#[derive(Deserialize)]
struct Lockfile {
    version: u32,
    #[serde(default, alias = "distribution")]
    package: Vec<Spanned<Locked>>,
}

#[derive(Deserialize)]
struct Locked {
    name: String,
    version: Option<String>,
    source: BTreeMap<String, String>,
    sdist: Option<File>,
    #[serde(default)]
    wheels: Vec<File>,
}

#[derive(Deserialize)]
struct File {
    url: Option<String>,
    hash: Option<String>,
}

pub(super) fn parse(text: &str) -> Result<Vec<Package>, Fault> {
    let text = Text { text, writer: "uv lock" };
    let lockfile: Lockfile = text.toml()?;
    if lockfile.version > 1 {
        return Err(too_new("uv.lock", "1", lockfile.version));
    }
    text.rows(&lockfile.package, package)
}

fn package(locked: &Locked) -> Result<Package, String> {
    let files = || locked.sdist.iter().chain(&locked.wheels);
    let hashes = files().filter_map(|file| file.hash.as_deref()).map(str::parse).collect::<Result<_, _>>()?;
    let (kind, address) =
        locked.source.iter().find(|(kind, _)| *kind != "subdirectory").ok_or("this package has no source")?;
    let package = Package::in_registry(
        Ecosystem::Pypi,
        &normalise(&locked.name),
        locked.version.as_deref(),
        Some(address),
        hashes,
    );
    Ok(match kind.as_str() {
        "registry" if address.trim().starts_with("http") => {
            let has_unhashed_files = files().any(|file| {
                file.hash.is_none() && file.url.as_deref().is_some_and(|url| runs_here(url, None))
            });
            Package { has_unhashed_files, ..package }
                .with_file_at(files().find_map(|file| file.url.as_deref()))
        }
        "registry" | "path" | "directory" | "editable" | "virtual" => {
            package.elsewhere(Status::Local, IN_PROJECT)
        }
        "git" => package.elsewhere(Status::Unpinned, FROM_GIT),
        "url" => package.elsewhere(Status::Unpinned, FROM_URL),
        other => return Err(format!("{other:?} is not a kind of source")),
    })
}
