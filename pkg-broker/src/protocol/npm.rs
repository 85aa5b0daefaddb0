//! The npm registry's packuments and tarballs.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::{ListedFile, Release, Route};
use crate::Hash;
use crate::pins::Pin;
use crate::upstream::Document;

/// Where the time of publication rides in a stored manifest.
const PUBLISHED: &str = "_published";

pub(super) fn route(segments: &[&str]) -> (Route, usize) {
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
        Some(version) => (
            Route::File { name, version: version.to_owned(), file_name: String::new() },
            segments.len() - dash + name_segments,
        ),
        // Audits, pings and searches. An empty answer to an audit would print a false all-clear.
        None => (Route::Aside, segments.len() - dash),
    }
}

fn unscoped(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

pub(crate) fn tarball_path(pin: &Pin) -> String {
    format!("{}/-/{}-{}.tgz", pin.name, unscoped(&pin.name), pin.version)
}

/// A packument can list thousands of versions, so only the pinned ones are parsed.
#[derive(Deserialize)]
struct Packument<'a> {
    #[serde(borrow)]
    versions: HashMap<String, &'a RawValue>,
    #[serde(default)]
    time: Value,
}

pub(super) fn files(listing: &Document, versions: &[&Pin]) -> Option<Vec<(String, ListedFile)>> {
    let packument: Packument<'_> = serde_json::from_slice(&listing.bytes).ok()?;
    let file = |pin: &&Pin| {
        let mut manifest: Map<String, Value> =
            serde_json::from_str(packument.versions.get(&pin.version)?.get()).ok()?;
        let dist = |key| manifest.get("dist")?.get(key)?.as_str();
        let url = dist("tarball").and_then(|tarball| listing.url.join(tarball).ok());
        let hash = dist("integrity")
            .and_then(Hash::from_integrity)
            .or_else(|| Hash::from_hex("sha1", dist("shasum")?));
        manifest.extend(packument.time.get(&pin.version).map(|time| (PUBLISHED.to_owned(), time.clone())));
        Some((pin.version.clone(), ListedFile { name: String::new(), url, hash, metadata: manifest.into() }))
    };
    Some(versions.iter().filter_map(file).collect())
}

/// The registry's own manifests, since npm installs half a tree if `dependencies` or `bin` are missing.
pub(crate) fn listing(base: &str, releases: &[(&Pin, &Release)]) -> Value {
    let (mut versions, mut times) = (Map::new(), Map::new());
    for (pin, release) in releases {
        let Some(mut manifest) = release.files.first().and_then(|file| file.metadata.as_object()).cloned()
        else {
            continue;
        };
        times.extend(manifest.remove(PUBLISHED).map(|time| (pin.version.clone(), time)));
        let mut dist = manifest.get("dist").and_then(Value::as_object).cloned().unwrap_or_default();
        dist.insert("tarball".to_owned(), format!("{base}{}", tarball_path(pin)).into());
        dist.extend(
            pin.hashes.iter().max().map(|strongest| ("integrity".to_owned(), strongest.integrity().into())),
        );
        manifest.insert("dist".to_owned(), dist.into());
        versions.insert(pin.version.clone(), manifest.into());
    }
    let latest = versions.keys().max_by_key(|version| precedence(version)).cloned();
    let name = releases.first().map(|(pin, _)| &pin.name);
    json!({ "name": name, "dist-tags": { "latest": latest }, "versions": versions, "time": times })
}

/// Any release ranks above every pre-release, as the `latest` tag does.
fn precedence(version: &str) -> (bool, Vec<u64>) {
    let core = version.split('+').next().unwrap_or_default();
    (!core.contains('-'), core.split(['.', '-']).filter_map(|number| number.parse().ok()).collect())
}
