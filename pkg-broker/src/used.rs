//! What a sandbox was really given, read back from its trace: as pins, and as a bill of materials.

use std::collections::{BTreeMap, BTreeSet};

use outgate_brokers::Permit;
use outgate_policy::{Ecosystem, Registry};
use outgate_trace::{Detail, Event, EventKind, GitDependency, Outcome, Role, SandboxId, field};
use serde_json::{Value, json};

use crate::ecosystem::{adapter, properties};
use crate::hash::Algorithm;
use crate::lockfile::{FrozenListing, WrittenPin};
use crate::naming::{FileId, package_url};
use crate::protocol::Catalogue;
use crate::upstream::shown;
use crate::{GitSource, Hash, PinsFile};

/// What an event says of a file, beside its package URL.
pub(crate) fn detail(registry: &Registry, id: &FileId, hashes: &[Hash]) -> Detail {
    let mut detail = Detail::default().with(field::SOURCE, shown(&registry.url));
    detail.set(field::HASHES, Vec::from_iter(hashes.iter().map(Hash::to_string)));
    // A Release file's decision is recorded before its version is known.
    if properties(id.ecosystem).addresses_by_path {
        detail.set(field::PATH, id.file.as_str());
        detail.set(field::VERSION, id.version.as_str());
    }
    detail
}

/// Notes what a listing showed beyond the pins, for the clients that resolve with versions that they
/// never download: those of other platforms, features and dependency groups.
pub(crate) fn note_whole_listing(permit: &Permit, registry: &Registry, offer: &Catalogue) {
    if properties(registry.ecosystem).freezes_listings {
        permit.note(field::SOURCE, shown(&registry.url));
        permit.note(field::VERSIONS, Vec::from_iter(offer.files.iter().map(|file| file.version.clone())));
    }
    if let Some(tags) = adapter(registry.ecosystem).tags(offer) {
        permit.note(
            field::TAGS,
            BTreeMap::from_iter(tags.into_iter().map(|(tag, version)| (tag.to_owned(), version.to_owned()))),
        );
    }
}

pub(crate) fn file_of(event: &Event) -> Option<(FileId, Vec<Hash>)> {
    let mut id = FileId::from_url(&event.target)?;
    if let (Some(path), Some(version)) = (event.get(field::PATH), event.get(field::VERSION)) {
        (id.file, id.version) = (path.to_owned(), version.to_owned());
    }
    let hashes =
        event.get(field::HASHES).and_then(|hashes| hashes.iter().map(|hash| hash.parse().ok()).collect());
    Some((id, hashes.or_else(|| Some(vec![Hash::from_hex("sha256", event.get(field::SHA256)?)?]))?))
}

struct UsedFile {
    source: Option<String>,
    hashes: Vec<Hash>,
    scripts: Vec<String>,
    repository: Option<String>,
}

/// The files and listings that a sandbox was given.
#[derive(Default)]
pub struct Used {
    /// By name and SHA-256.
    files: BTreeMap<(FileId, String), UsedFile>,
    /// By package URL and source.
    listings: BTreeMap<(String, String), FrozenListing>,
    /// Wheels of which only the metadata was read. They are frozen, and are not in the bill of materials.
    considered: BTreeMap<FileId, UsedFile>,
    git_dependencies: BTreeSet<GitDependency>,
    /// The URLs of the git requests and the archives that the fetch broker admitted.
    git_requests: BTreeSet<String>,
    last_time: Option<String>,
}

impl Used {
    /// Takes a sandbox's events in order.
    pub fn add(&mut self, event: &Event) {
        self.git_dependencies.extend(event.get(field::GIT_DEPENDENCIES).unwrap_or_default());
        if event.kind() == EventKind::FetchRequest && event.outcome == Outcome::Allow {
            let repository = event
                .target
                .strip_suffix("/git-upload-pack")
                .map(|url| url.trim_end_matches(".git").to_owned());
            self.git_requests
                .extend(repository.or_else(|| GitSource::of_archive(&event.target).map(|git| git.url())));
        }
        if event.broker == Role::PkgBroker {
            self.last_time = Some(event.time.clone());
        }
        if event.kind() != EventKind::PkgEnd {
            return;
        }
        let source = event.get(field::SOURCE).map(str::to_owned);

        // It counts even if the client left before the end, since it may have read enough.
        if let (Some(sha256), Some((id, hashes))) = (event.get(field::SHA256), file_of(event)) {
            let scripts = event.get(field::SCRIPTS).unwrap_or_default();
            let repository = event.get(field::PROVENANCE).and_then(|built_from| built_from.repository);
            self.files.insert((id, sha256.to_owned()), UsedFile { source, hashes, scripts, repository });
        } else if let Some((id, hashes)) = file_of(event).filter(|(_, hashes)| !hashes.is_empty()) {
            self.considered.insert(id, UsedFile { source, hashes, scripts: Vec::new(), repository: None });
        } else if let (Some(FileId { ecosystem, name, .. }), Some(source)) =
            (FileId::from_url(&event.target), source)
            && (event.has(field::VERSIONS) || event.has(field::TAGS) || event.has(field::ABSENT))
        {
            let versions = event.get(field::VERSIONS).unwrap_or_default();
            let tags = event.get(field::TAGS).unwrap_or_default();
            let absent = event.get(field::ABSENT).into_iter().flatten().collect();
            let key = (package_url(ecosystem, &name, ""), source.clone());
            let mut listing = FrozenListing { ecosystem, name, source, versions, tags, absent };
            if let Some(earlier) = self.listings.get(&key) {
                listing.absorb(earlier);
            }
            self.listings.insert(key, listing);
        }
    }

    /// Files that the policy itself pins are left to it.
    pub fn frozen(&self, sandbox: &SandboxId) -> PinsFile {
        let pin = |(id, used): (&FileId, &UsedFile)| WrittenPin {
            ecosystem: id.ecosystem,
            name: id.name.clone(),
            version: id.version.clone(),
            source: used.source.clone(),
            reason: match self.considered.contains_key(id) {
                true => format!("its metadata was read by sandbox {sandbox}"),
                false => format!("used by sandbox {sandbox}"),
            },
            paths: Vec::from_iter(properties(id.ecosystem).addresses_by_path.then(|| id.file.clone())),
            hashes: used.hashes.clone(),
        };
        let files = self.files.iter().map(|((id, _), used)| (id, used)).chain(&self.considered);
        let mut file = PinsFile::default();
        file.add(&PinsFile {
            pins: files.filter(|(id, _)| id.ecosystem != Ecosystem::File).map(pin).collect(),
            listings: self.listings.values().cloned().collect(),
        });
        file
    }

    /// In CycloneDX 1.6. The same trace always gives the same document.
    pub fn bill_of_materials(&self, sandbox: &SandboxId) -> Value {
        let installed = self.files.iter().filter(|((id, _), _)| id.is_package_file());
        let was_fetched = |dependency: &&GitDependency| {
            self.git_requests.iter().any(|url| url.eq_ignore_ascii_case(&dependency.repository))
        };
        let from_git = self.git_dependencies.iter().filter(was_fetched).map(git_component);
        let tool = json!({ "type": "application", "name": "outgate", "version": env!("CARGO_PKG_VERSION") });
        let mut metadata = json!({
            "tools": { "components": [tool] },
            "component": { "type": "application", "name": sandbox, "description": "What this sandbox downloaded" },
        });
        if let Some(time) = &self.last_time {
            metadata["timestamp"] = time.as_str().into();
        }
        json!({
            "bomFormat": "CycloneDX",
            "specVersion": "1.6",
            "version": 1,
            "metadata": metadata,
            "components": installed.map(|((id, sha256), used)| component(id, sha256, used)).chain(from_git).collect::<Vec<_>>(),
        })
    }
}

/// The commit is the lockfile's. The trace shows only that its repository was fetched.
fn git_component(GitDependency { package, repository, commit }: &GitDependency) -> Value {
    let purl = format!("{package}?vcs_url={}", crate::naming::encode(&format!("git+{repository}@{commit}")));
    let id = FileId::from_url(package);
    let mut component = json!({
        "type": "library",
        "bom-ref": purl,
        "name": id.as_ref().map_or(package, |id| &id.name),
        "purl": purl,
        "externalReferences": [{ "type": "vcs", "url": repository }],
        "properties": [{ "name": "outgate:locked-commit", "value": commit }],
    });
    if let Some(id) = id.filter(|id| !id.version.is_empty()) {
        component["version"] = id.version.into();
    }
    component
}

fn component(id: &FileId, sha256: &str, used: &UsedFile) -> Value {
    let sha512 = used
        .hashes
        .iter()
        .filter(|hash| hash.algorithm == Algorithm::Sha512)
        .map(|hash| ("SHA-512", hash.hex()));
    let hashes = [("SHA-256", sha256.to_owned())].into_iter().chain(sha512);
    let references = [("distribution", &used.source), ("vcs", &used.repository)];
    let references =
        references.into_iter().filter_map(|(kind, url)| Some(json!({ "type": kind, "url": url.as_ref()? })));
    let scripts =
        used.scripts.iter().map(|script| json!({ "name": "outgate:install-script", "value": script }));
    let mut component = json!({
        "type": if id.ecosystem == Ecosystem::File { "file" } else { "library" },
        // Two registries may have different files under one package URL.
        "bom-ref": format!("{}#{sha256:.16}", id.url()),
        "name": id.name,
        "purl": id.url(),
        "hashes": hashes.map(|(algorithm, digits)| json!({ "alg": algorithm, "content": digits })).collect::<Vec<_>>(),
        "externalReferences": references.collect::<Vec<_>>(),
        "properties": scripts.collect::<Vec<_>>(),
    });
    if !id.version.is_empty() {
        component["version"] = id.version.as_str().into();
    }
    component
}
