//! One row of a listing, and what decides whether it is a pin.

use std::collections::HashMap;

use outgate_policy::{Ecosystem, PinnedFile};
use serde::Serialize;

use crate::Hash;
use crate::ecosystem::{properties, pypi};
use crate::naming::{is_name, is_version};

pub(crate) const IN_PROJECT: &str = "part of the project";
pub(crate) const FROM_GIT: &str =
    "from git, which has no file hash; allow its host under [[fetch.allow]], or vendor it";
pub(crate) const FROM_URL: &str =
    "from a URL outside any registry; allow its host under [[fetch.allow]], or vendor it";
const NO_VERSION: &str = "no exact version; run `outgate pkg pin`, or pin one with == and --hash";
const NO_HASH: &str = "no hash; run `outgate pkg pin`";
const REPACKED: &str =
    "yarn's checksum is of its own repacked zip, not the registry's file; run `outgate pkg pin`";
const ONLY_WEAK: &str = "only SHA-1 or MD5; run `outgate pkg pin`, or set packages.weak_hashes = true";
const CONFLICTING: &str = "its entries give different hashes for one file; find out which is right";

/// Whether a lockfile's entry is a pin.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Pinned,
    Unpinned,
    /// Nothing is fetched for it.
    Local,
}

/// One package that a lockfile names.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Package {
    pub ecosystem: Ecosystem,
    pub name: String,
    pub version: Option<String>,
    /// Where the lockfile says that it comes from, if it says.
    pub source: Option<String>,
    pub hashes: Vec<Hash>,
    pub status: Status,
    /// Why it is not pinned, and what to do.
    pub note: Option<&'static str>,
    #[serde(skip)]
    pub from_registry: bool,
    /// Where the lockfile says that its files are, which may not be the registry's own host.
    #[serde(skip)]
    pub file_host: Option<String>,
    /// A .deb's places in its archive.
    #[serde(skip)]
    pub(crate) paths: Vec<String>,
    /// The lines of requirements files that ask for it, which leave its dependencies to the client.
    #[serde(skip)]
    pub(crate) requirements: Vec<String>,
}

impl Package {
    pub(crate) fn in_registry(
        ecosystem: Ecosystem,
        name: &str,
        version: Option<&str>,
        source: Option<&str>,
        hashes: Vec<Hash>,
    ) -> Self {
        Self {
            ecosystem,
            name: name.trim().to_owned(),
            version: version.map(|version| version.trim().to_owned()),
            source: source.map(|source| without_secrets(source.trim())),
            hashes,
            status: Status::Unpinned,
            note: None,
            from_registry: true,
            file_host: None,
            paths: Vec::new(),
            requirements: Vec::new(),
        }
    }

    pub(crate) fn elsewhere(self, status: Status, note: &'static str) -> Self {
        Self { status, note: Some(note), from_registry: false, ..self }
    }

    pub(crate) fn with_file_at(self, url: Option<&str>) -> Self {
        let host = || Some(url::Url::parse(url?).ok()?.host_str()?.to_owned());
        Self { file_host: host(), ..self }
    }

    /// Its name and version are about to become part of a URL.
    pub(crate) fn checked(self) -> Result<Self, String> {
        let is_safe = is_name(self.ecosystem, &self.name) && self.version.as_deref().is_none_or(is_version);
        match self.from_registry && !is_safe {
            true => Err(format!(
                "this package's name or version is not one that a registry allows: {:?}",
                self.name
            )),
            false => Ok(self),
        }
    }

    /// Its source, or else its file's host as a URL.
    pub(crate) fn place(&self) -> Option<String> {
        self.source.clone().or_else(|| Some(format!("https://{}/", self.file_host.as_ref()?)))
    }

    /// Whether it becomes a pin, under a policy that does or doesn't accept weak hashes.
    pub fn is_usable(&self, weak_hashes: bool) -> bool {
        self.status == Status::Pinned || (weak_hashes && self.note == Some(ONLY_WEAK))
    }

    /// Whether `pkg pin` can make it a pin.
    pub fn can_be_pinned(&self) -> bool {
        self.from_registry && self.status == Status::Unpinned && self.note != Some(CONFLICTING)
    }

    fn judge(&mut self) {
        self.hashes.sort();
        self.hashes.dedup();
        if !self.from_registry {
            return;
        }
        let of_files: Vec<_> = self.hashes.iter().filter(|hash| hash.is_of_a_download()).collect();
        let conflict = of_files.windows(2).any(|pair| pair[0].algorithm == pair[1].algorithm);
        self.note = match () {
            _ if self.version.is_none() && self.ecosystem == Ecosystem::Pypi => Some(NO_VERSION),
            _ if self.version.is_none() => Some("no version; have the lockfile's tool write it again"),
            _ if self.hashes.is_empty() => Some(NO_HASH),
            _ if of_files.is_empty() => Some(REPACKED),
            _ if conflict && !properties(self.ecosystem).has_many_files => Some(CONFLICTING),
            _ if of_files.iter().all(|hash| hash.is_weak()) => Some(ONLY_WEAK),
            _ => None,
        };
        self.status = if self.note.is_none() { Status::Pinned } else { Status::Unpinned };
    }
}

impl From<&PinnedFile> for Package {
    fn from(PinnedFile { origin, hash }: &PinnedFile) -> Self {
        let url = crate::upstream::shown(&origin.url);
        let hashes = Vec::from_iter(hash.parse().ok());
        Self {
            status: Status::Pinned,
            ..Self::in_registry(Ecosystem::File, &origin.name, None, Some(&url), hashes)
        }
    }
}

/// Leaves one judged row for each ecosystem, name, version and source.
pub(crate) fn merge(packages: &mut Vec<Package>) {
    fn identity(package: &Package) -> (Ecosystem, &str, &Option<String>, bool) {
        (package.ecosystem, &package.name, &package.version, package.from_registry)
    }
    // An entry with no source sorts after its namesakes, and joins the registry one before it.
    packages.sort_by(|a, b| {
        (identity(a), a.source.is_none(), &a.source).cmp(&(identity(b), b.source.is_none(), &b.source))
    });
    packages.dedup_by(|next, kept| {
        let is_same = identity(next) == identity(kept)
            && (next.source == kept.source || (next.source.is_none() && next.from_registry));
        if is_same {
            kept.hashes.append(&mut next.hashes);
            kept.paths.append(&mut next.paths);
            kept.requirements.append(&mut next.requirements);
            kept.file_host = kept.file_host.take().or(next.file_host.take());
        }
        is_same
    });
    packages.iter_mut().for_each(Package::judge);
    drop_answered_requirements(packages);
}

/// A bare `requests>=2` is no longer left out once another file pins a version that fits it.
fn drop_answered_requirements(packages: &mut Vec<Package>) {
    let mut pinned: HashMap<String, Vec<String>> = HashMap::new();
    for package in packages.iter().filter(|p| p.ecosystem == Ecosystem::Pypi && p.status == Status::Pinned) {
        pinned.entry(package.name.clone()).or_default().extend(package.version.clone());
    }
    packages.retain(|package| {
        let is_bare = package.from_registry && package.hashes.is_empty() && !package.requirements.is_empty();
        let versions = pinned.get(&package.name).filter(|_| is_bare);
        let is_answered =
            |line: &String| versions.into_iter().flatten().any(|version| pypi::admits(line, version));
        !is_bare || !package.requirements.iter().all(is_answered)
    });
}

/// A lockfile's URLs are printed and recorded, and some carry a token before the host.
pub(crate) fn without_secrets(source: &str) -> String {
    let Some((scheme, rest)) = source.split_once("://").filter(|(scheme, _)| scheme.contains("http")) else {
        return source.to_owned();
    };
    let authority = rest.split('/').next().unwrap_or_default();
    format!("{scheme}://{}", &rest[authority.rfind('@').map_or(0, |at| at + 1)..])
}
