//! bun.lock, which is JSON with trailing commas.

use std::collections::BTreeMap;

use outgate_policy::Ecosystem;
use serde::Deserialize;
use serde_json::Value;

use super::package_lock::{hashes_in, located};
use crate::lockfile::package::IN_PROJECT;
use crate::lockfile::syntax::{Text, too_new};
use crate::lockfile::{Fault, Package, Status};

#[derive(Deserialize)]
struct Lockfile {
    #[serde(rename = "lockfileVersion")]
    version: u32,
    /// Each entry starts with `NAME@RESOLUTION`, and the kind of resolution decides what follows.
    packages: BTreeMap<String, Vec<Value>>,
}

pub(super) fn parse(text: &str) -> Result<Vec<Package>, Fault> {
    let text = Text { text, writer: "bun install --lockfile-only" };
    // JSON is YAML too, and YAML allows the trailing commas.
    let Ok([lockfile]) = <[Lockfile; 1]>::try_from(text.yaml()?) else {
        return Err(text.fault(None, "it is not one JSON object"));
    };
    if lockfile.version > 2 {
        return Err(too_new("bun.lock", "2", lockfile.version));
    }
    let row = |(key, entry): (&String, &Vec<Value>)| {
        let package = package(entry).and_then(Package::checked);
        package.map_err(|what| text.fault(text.line_of(&format!("\"{key}\": [")), &what))
    };
    lockfile.packages.iter().map(row).collect()
}

fn package(entry: &[Value]) -> Result<Package, String> {
    let text_at = |position: usize| entry.get(position).and_then(Value::as_str).map(str::trim);
    let (name, resolution) =
        text_at(0).and_then(split_id).ok_or("this entry doesn't start with NAME@VERSION")?;
    if resolution.starts_with("workspace:") || resolution.starts_with("root:") {
        let package = Package::in_registry(Ecosystem::Npm, name, None, Some(resolution), Vec::new());
        return Ok(package.elsewhere(Status::Local, IN_PROJECT));
    }
    // Only a registry's package has a string in second place: its tarball's URL, or nothing for the default registry.
    match text_at(1) {
        Some(url) => Ok(located(name, Some(resolution), Some(url), hashes_in(text_at(3), name)?)),
        None if resolution.starts_with("http") => {
            Ok(located(name, None, Some(resolution), hashes_in(text_at(2), name)?))
        }
        None => Ok(located(name, None, Some(resolution), Vec::new())),
    }
}

/// Splits at the first `@` that doesn't start a scope.
fn split_id(id: &str) -> Option<(&str, &str)> {
    let (at, _) = id.match_indices('@').find(|(at, _)| *at > 0)?;
    Some((&id[..at], &id[at + 1..])).filter(|(_, resolution)| !resolution.is_empty())
}
