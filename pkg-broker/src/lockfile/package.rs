//! One row of a listing, and what decides whether it is a pin.

use std::collections::HashMap;

use outgate_policy::{Destination, Ecosystem, FetchAttempt, Host, PinnedFile, Profile, Request};
use serde::Serialize;

use super::git::{GitSource, is_commit};
use crate::Hash;
use crate::ecosystem::{properties, pypi};
use crate::naming::{is_name, is_path, is_version};

pub(crate) const IN_PROJECT: &str = "part of the project";
pub(crate) const FROM_GIT: &str =
    "from git, so it needs a git rule for its repository, which `outgate init` writes";
pub(crate) const FROM_URL: &str =
    "from a URL outside any registry; allow its host under [[fetch.allow]], or vendor it";
const FROM_URL_WITH_HASH: &str =
    "from a URL outside any registry, so it needs a [[packages.files]] entry, which `outgate pkg pin` writes";
const PARTLY_HASHED: &str = "some of its files have no strong hash; run `outgate pkg pin`";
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub git: Option<GitSource>,
    /// Whether the lockfile names a file of it that may be installed here, and gives that file no strong hash.
    #[serde(skip)]
    pub(crate) has_unhashed_files: bool,
    #[serde(skip)]
    pub from_registry: bool,
    /// Where the lockfile says that its files are, which may not be the registry's own host.
    #[serde(skip)]
    pub file_host: Option<String>,
    /// Its files' places in the registry, where clients ask for files by their paths.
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
            git: None,
            has_unhashed_files: false,
            from_registry: true,
            file_host: None,
            paths: Vec::new(),
            requirements: Vec::new(),
        }
    }

    pub(crate) fn elsewhere(self, status: Status, note: &'static str) -> Self {
        let source = self.source.as_deref().unwrap_or_default();
        let (note, git) = match note {
            FROM_GIT => (note, GitSource::parse(source)),
            FROM_URL if self.strongest_hash().is_some() => (FROM_URL_WITH_HASH, None),
            FROM_URL => GitSource::of_archive(source).map_or((note, None), |git| (FROM_GIT, Some(git))),
            _ => (note, None),
        };
        Self { status, note: Some(note), git, from_registry: false, ..self }
    }

    /// For a package from git whose lockfile has the commit apart from the address.
    pub(crate) fn at_commit(mut self, commit: Option<&str>) -> Self {
        if let (Some(git), Some(commit)) =
            (&mut self.git, commit.map(str::trim).filter(|text| is_commit(text)))
        {
            git.commit = Some(commit.to_owned());
        }
        self
    }

    fn strongest_hash(&self) -> Option<&Hash> {
        self.hashes.iter().filter(|hash| hash.is_of_the_bytes() && !hash.is_weak()).max()
    }

    /// The URL and the hash of a package that is one file outside any registry.
    pub fn as_single_file(&self) -> Option<(url::Url, &Hash)> {
        let source = self.source.as_deref().filter(|_| self.note == Some(FROM_URL_WITH_HASH))?;
        let mut url = url::Url::parse(source).ok()?;
        url.set_fragment(None);
        Some((url, self.strongest_hash()?))
    }

    /// Whether a profile has what this package needs, though it comes from no registry: a git rule, or a pinned file.
    pub fn is_provided_for(&self, profile: &Profile) -> bool {
        let is_pinned_file = self.as_single_file().is_some_and(|(url, hash)| {
            let files = &profile.packages.files;
            files
                .iter()
                .any(|file| file.origin.url == url && file.hash == hash.to_string() && file.is_served_at_url)
        });
        let may_be_cloned = self.git.as_ref().is_some_and(|git| {
            let path = format!("/{}.git/info/refs", git.repository);
            let query = Some("service=git-upload-pack");
            let request = Request { method: "GET", path: &path, query, is_tls: true, ..Request::default() };
            let destination =
                Host::parse(&git.host).map(|host| Destination { host, port: git.port.unwrap_or(443) });
            destination.is_some_and(|to| profile.decide_fetch(&to, FetchAttempt::Request(request)).is_ok())
        });
        is_pinned_file || may_be_cloned
    }

    pub(crate) fn with_file_at(self, url: Option<&str>) -> Self {
        let host = || Some(url::Url::parse(url?).ok()?.host_str()?.to_owned());
        Self { file_host: host(), ..self }
    }

    /// Its name and version are about to become part of a URL.
    pub(crate) fn checked(self) -> Result<Self, String> {
        let is_safe = is_name(self.ecosystem, &self.name)
            && self.version.as_deref().is_none_or(is_version)
            && self.paths.iter().all(|path| is_path(path));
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
        self.status == Status::Pinned
            || self.note == Some(PARTLY_HASHED)
            || (weak_hashes && self.note == Some(ONLY_WEAK))
    }

    /// Whether `pkg pin` can make it a pin.
    pub fn can_be_pinned(&self) -> bool {
        self.from_registry && self.status == Status::Unpinned && self.note != Some(CONFLICTING)
    }

    fn judge(&mut self) {
        self.hashes.sort();
        self.hashes.dedup();
        self.paths.sort();
        self.paths.dedup();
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
            _ if self.has_unhashed_files => Some(PARTLY_HASHED),
            _ => None,
        };
        self.status = if self.note.is_none() { Status::Pinned } else { Status::Unpinned };
    }
}

impl From<&PinnedFile> for Package {
    fn from(PinnedFile { origin, hash, .. }: &PinnedFile) -> Self {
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
            kept.has_unhashed_files &= next.has_unhashed_files;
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
