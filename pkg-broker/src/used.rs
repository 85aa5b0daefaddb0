//! What a sandbox was really given, read back from its trace: as pins, and as a bill of materials.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use outgate_brokers::Permit;
use outgate_policy::{Ecosystem, Registry};
use outgate_trace::{Event, SandboxId};
use serde_json::{Map, Value, json};

use crate::admit::is_installed;
use crate::hash::Algorithm;
use crate::lockfile::{FrozenListing, WrittenPin};
use crate::naming::FileId;
use crate::upstream::shown;
use crate::{Hash, PinsFile};

/// What an event says of a file, beside its package URL.
pub(crate) fn detail(registry: &Registry, id: &FileId, hashes: &[Hash]) -> Map<String, Value> {
    // A Release file's decision is recorded before its version is known.
    let in_archive =
        (id.ecosystem == Ecosystem::Apt).then(|| [("path", json!(id.file)), ("version", json!(id.version))]);
    let fields = [("source", json!(shown(&registry.url))), ("hashes", json!(hashes))];
    fields
        .into_iter()
        .chain(in_archive.into_iter().flatten())
        .map(|(key, value)| (key.to_owned(), value))
        .collect()
}

/// Marks the end of a listing that went beyond the pins.
pub(crate) fn note_whole_listing(permit: &Permit, registry: &Registry, as_of: Timestamp) {
    permit.note("source", shown(&registry.url));
    permit.note("as_of", as_of.to_string());
}

pub(crate) fn file_of(event: &Event) -> Option<(FileId, Vec<Hash>)> {
    let mut id = FileId::from_url(&event.target)?;
    if let (Some(path), Some(version)) = (event.text("path"), event.text("version")) {
        (id.file, id.version) = (path.to_owned(), version.to_owned());
    }
    let hashes = event.detail.get("hashes").and_then(|hashes| serde_json::from_value(hashes.clone()).ok());
    Some((id, hashes.or_else(|| Some(vec![Hash::from_hex("sha256", event.text("sha256")?)?]))?))
}

/// Whether it ends the download of a package, and not of an index or a listing.
pub fn delivers_a_package(event: &Event) -> bool {
    event.event == "pkg.end" && file_of(event).is_some_and(|(id, _)| is_installed(&id))
}

struct UsedFile {
    source: Option<String>,
    hashes: Vec<Hash>,
    sha256: String,
    scripts: Vec<String>,
    repository: Option<String>,
}

#[derive(Default)]
pub struct Used {
    files: BTreeMap<(FileId, String), UsedFile>,
    listings: BTreeMap<(Ecosystem, String, String), Timestamp>,
    last_time: Option<String>,
}

impl Used {
    /// Takes the package broker's events in order.
    pub fn add(&mut self, event: &Event) {
        self.last_time = Some(event.time.clone());
        if event.event != "pkg.end" {
            return;
        }
        let source = event.text("source").map(str::to_owned);
        // It counts even if the client left before the end, since it may have read enough.
        if let (Some(sha256), Some((id, hashes))) = (event.text("sha256"), file_of(event)) {
            let field = |key: &str| event.detail.get(key).cloned().unwrap_or_default();
            let scripts = serde_json::from_value(field("scripts")).unwrap_or_default();
            let repository = field("provenance")["repository"].as_str().map(str::to_owned);
            self.files.insert(
                (id, sha256.to_owned()),
                UsedFile { source, hashes, sha256: sha256.to_owned(), scripts, repository },
            );
        } else if let (Some(id), Some(source), Some(Ok(as_of))) =
            (FileId::from_url(&event.target), source, event.text("as_of").map(str::parse))
        {
            self.listings.entry((id.ecosystem, id.name, source)).or_insert(as_of);
        }
    }

    /// Files that the policy itself pins are left to it.
    pub fn frozen(&self, sandbox: &SandboxId) -> PinsFile {
        let pin = |((id, _), used): (&(FileId, String), &UsedFile)| WrittenPin {
            ecosystem: id.ecosystem,
            name: id.name.clone(),
            version: id.version.clone(),
            source: used.source.clone(),
            reason: format!("used by sandbox {sandbox}"),
            paths: Vec::from_iter((id.ecosystem == Ecosystem::Apt).then(|| id.file.clone())),
            hashes: used.hashes.clone(),
        };
        let downloaded: BTreeSet<_> = self.files.keys().map(|(id, _)| (id.ecosystem, &id.name)).collect();
        // cargo resolves for every platform and feature, so it may need versions of any crate that it
        // doesn't download. npm reads about the optional packages of other platforms.
        let is_needed = |(ecosystem, name, _): &(Ecosystem, String, String)| {
            *ecosystem == Ecosystem::Cargo
                || (*ecosystem == Ecosystem::Npm && !downloaded.contains(&(*ecosystem, name)))
        };
        let listing = |((ecosystem, name, source), as_of): (&(Ecosystem, String, String), &Timestamp)| {
            FrozenListing { ecosystem: *ecosystem, name: name.clone(), source: source.clone(), as_of: *as_of }
        };
        let mut file = PinsFile::default();
        file.add(&PinsFile {
            pins: self.files.iter().filter(|((id, _), _)| id.ecosystem != Ecosystem::File).map(pin).collect(),
            listings: self.listings.iter().filter(|(key, _)| is_needed(key)).map(listing).collect(),
        });
        file
    }

    /// In CycloneDX 1.6. The same trace always gives the same document.
    pub fn bill_of_materials(&self, sandbox: &SandboxId) -> Value {
        let installed = self.files.iter().filter(|((id, _), _)| is_installed(id));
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
            "components": installed.map(|((id, _), used)| component(id, used)).collect::<Vec<_>>(),
        })
    }
}

fn component(id: &FileId, used: &UsedFile) -> Value {
    let sha512 = used
        .hashes
        .iter()
        .filter(|hash| hash.algorithm == Algorithm::Sha512)
        .map(|hash| ("SHA-512", hash.hex()));
    let hashes = [("SHA-256", used.sha256.clone())].into_iter().chain(sha512);
    let references = [("distribution", &used.source), ("vcs", &used.repository)];
    let references =
        references.into_iter().filter_map(|(kind, url)| Some(json!({ "type": kind, "url": url.as_ref()? })));
    let scripts =
        used.scripts.iter().map(|script| json!({ "name": "outgate:install-script", "value": script }));
    let mut component = json!({
        "type": if id.ecosystem == Ecosystem::File { "file" } else { "library" },
        // Two registries may have different files under one package URL.
        "bom-ref": format!("{}#{:.16}", id.url(), used.sha256),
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
