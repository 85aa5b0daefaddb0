//! The npm registry's packuments and tarballs.

use std::collections::BTreeMap;
use std::sync::Arc;

use outgate_policy::Ecosystem;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::Hash;
use crate::metadata::Metadata;
use crate::protocol::{Catalogue, Fields, ListedFile, Route, latest, set};
use crate::serve::PackageRequest;
use crate::upstream::Document;

pub(super) fn route(segments: &[&str]) -> (Route, usize) {
    // GitHub's registry has this form, and lockfiles keep it.
    if let [.., "download", scope, name, version, _] = segments
        && scope.starts_with('@')
        && *version != "-"
    {
        return (Route::file(&format!("{scope}/{name}"), version, ""), 5);
    }
    if let [before @ .., last] = segments
        && (*last == "latest"
            || (last.matches('.').count() >= 2 && Ecosystem::Npm.compare_versions(last, last).is_some()))
        && before.last().is_some_and(|name| !name.starts_with('@'))
        && let (Route::Listing { name }, used) = by_name(before)
    {
        return (Route::Details { name, version: Some((*last).to_owned()) }, used + 1);
    }
    by_name(segments)
}

fn by_name(segments: &[&str]) -> (Route, usize) {
    let dash = segments.iter().position(|segment| *segment == "-");
    let (name, name_segments) = match &segments[..dash.unwrap_or(segments.len())] {
        [.., scope, name] if scope.starts_with('@') => (format!("{scope}/{name}"), 2),
        [.., name] => ((*name).to_owned(), 1),
        [] => (String::new(), 0),
    };
    let Some(dash) = dash else {
        return (if name.is_empty() { Route::Unknown } else { Route::Listing { name } }, name_segments);
    };
    let stem = segments.last().and_then(|file| file.strip_suffix(".tgz"));
    match stem.and_then(|stem| stem.strip_prefix(unscoped(&name))?.strip_prefix('-')) {
        Some(version) => (Route::file(&name, version, ""), segments.len() - dash + name_segments),
        // Audits, pings and searches. An empty answer to an audit would print a false all-clear.
        None => (Route::Aside, segments.len() - dash),
    }
}

fn unscoped(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

pub(crate) fn tarball_path(name: &str, version: &str) -> String {
    format!("{name}/-/{}-{version}.tgz", unscoped(name))
}

pub(crate) fn attestations_path(name: &str, version: &str) -> String {
    format!("-/npm/v1/attestations/{}@{version}", name.replace('/', "%2f"))
}

pub(super) fn catalogue(listing: &Document) -> Option<Catalogue> {
    #[derive(Deserialize)]
    struct Packument {
        /// A package that has been withdrawn has none, and only its times.
        versions: Option<BTreeMap<String, Arc<RawValue>>>,
        #[serde(default)]
        time: Value,
        #[serde(default, rename = "dist-tags")]
        tags: Value,
    }
    #[derive(Deserialize)]
    struct Manifest {
        #[serde(default)]
        dist: Value,
    }
    let Packument { versions, time, tags } = serde_json::from_str(&listing.text).ok()?;
    let file = |(version, manifest): (String, Arc<RawValue>)| {
        let Manifest { dist } = serde_json::from_str(manifest.get()).ok()?;
        let integrity = dist["integrity"].as_str().unwrap_or_default().split_whitespace();
        let hash = integrity.filter_map(Hash::from_integrity).max();
        Some(ListedFile {
            url: dist["tarball"].as_str().and_then(|tarball| listing.url.join(tarball).ok()),
            hash: hash.or_else(|| Hash::from_hex("sha1", dist["shasum"].as_str()?)),
            published: time[&version].as_str().and_then(|time| time.parse().ok()),
            metadata: Some(Metadata::InMemory(manifest)),
            version,
            ..ListedFile::default()
        })
    };
    let versions = versions.or_else(|| time.is_object().then(BTreeMap::new))?;
    Some(Catalogue {
        files: versions.into_iter().filter_map(file).collect(),
        tags: serde_json::from_value(tags).unwrap_or_default(),
        hidden_by: None,
    })
}

/// The registry's own manifests, since npm installs half a tree if `dependencies` or `bin` are missing.
/// Nothing in it tells of a version that `catalogue` lacks.
pub(crate) fn listing(request: &PackageRequest<'_>, name: &str, catalogue: &Catalogue) -> String {
    #[derive(Serialize)]
    struct Packument<'a> {
        name: &'a str,
        #[serde(rename = "dist-tags")]
        tags: BTreeMap<&'a str, &'a str>,
        versions: BTreeMap<&'a str, Fields>,
        time: BTreeMap<&'a str, String>,
    }
    let mut packument =
        Packument { name, tags: tags(catalogue), versions: BTreeMap::new(), time: BTreeMap::new() };
    for file in &catalogue.files {
        packument.versions.insert(&file.version, manifest(request, name, file));
        packument.time.extend(file.published.map(|time| (file.version.as_str(), format!("{time:.3}"))));
    }
    serde_json::to_string(&packument).unwrap_or_default()
}

/// Where a client is sent for a tarball. Some write that into their lockfile, so it is the registry's own URL if
/// the client came by the registry's host and a request for that URL would get this very file.
fn tarball_url(request: &PackageRequest<'_>, name: &str, file: &ListedFile) -> String {
    let leads_back = |url: &&url::Url| {
        let path = percent_encoding::percent_decode_str(url.path()).decode_utf8_lossy();
        let segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).collect();
        request.base == request.registry.url.as_str()
            && url.origin() == request.registry.url.origin()
            && url.query().is_none()
            && !url.authority().contains('@')
            && route(&segments).0 == Route::file(name, &file.version, "")
    };
    let usual = || format!("{}{}", request.base, tarball_path(name, &file.version));
    file.url.as_ref().filter(leads_back).map_or_else(usual, ToString::to_string)
}

pub(crate) fn manifest(request: &PackageRequest<'_>, name: &str, file: &ListedFile) -> Fields {
    let mut manifest: Fields = file.read_metadata();
    let dist = manifest.get("dist").and_then(|dist| serde_json::from_str(dist.get()).ok());
    let mut dist: Fields = dist.unwrap_or_default();
    set(&mut dist, "tarball", &tarball_url(request, name, file));
    for hash in file.hash.iter() {
        set(&mut dist, "integrity", &hash.integrity());
    }
    set(&mut manifest, "dist", &dist);
    // Some registries put the newest release's text into every version.
    manifest.remove("readme");
    defer_to_the_tarball(&mut manifest);
    manifest
}

/// npm would run a listing's install scripts, though only the tarball's are pinned and inspected.
/// They are renamed and not removed, since yarn looks through them for node-gyp.
fn defer_to_the_tarball(manifest: &mut Fields) {
    let Some(scripts) = manifest.remove("scripts") else { return };
    let mut scripts: Fields = serde_json::from_str(scripts.get()).unwrap_or_default();
    for name in ["preinstall", "install", "postinstall", "prepare"] {
        if let Some(command) = scripts.remove(name) {
            scripts.insert(format!("listed:{name}"), command);
            if name != "prepare" {
                set(manifest, "hasInstallScript", &true);
            }
        }
    }
    set(manifest, "scripts", &scripts);
}

/// A `latest` that has been left out moves back to the highest version below it.
pub(crate) fn tags(catalogue: &Catalogue) -> BTreeMap<&str, &str> {
    let versions = || catalogue.files.iter().map(|file| file.version.as_str());
    let stated = catalogue.tags.iter().map(|(tag, version)| (tag.as_str(), version.as_str()));
    let mut tags: BTreeMap<_, _> =
        stated.filter(|(_, tagged)| versions().any(|version| version == *tagged)).collect();
    let is_below = |version: &&str| {
        let order =
            catalogue.tags.get("latest").and_then(|top| Ecosystem::Npm.compare_versions(version, top));
        order.is_some_and(|order| order.is_le())
    };
    if let Some(version) =
        latest(Ecosystem::Npm, versions().filter(is_below)).or(latest(Ecosystem::Npm, versions()))
    {
        tags.entry("latest").or_insert(version);
    }
    tags
}
