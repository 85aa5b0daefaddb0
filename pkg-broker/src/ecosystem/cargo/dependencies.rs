//! What cargo locks together with a crate, on any platform, given the features that are asked of it.

use std::collections::{BTreeMap, BTreeSet};

use outgate_policy::Ecosystem;
use serde::Deserialize;

use crate::Need;
use crate::protocol::ListedFile;

#[derive(Default, Deserialize)]
#[serde(default)]
struct IndexLine {
    deps: Vec<Dependency>,
    features: BTreeMap<String, Vec<String>>,
    features2: Option<BTreeMap<String, Vec<String>>>,
}

#[derive(Deserialize)]
struct Dependency {
    name: String,
    /// The crate's real name, if `name` renames it.
    package: Option<String>,
    req: String,
    kind: Option<String>,
    #[serde(default)]
    features: Vec<String>,
    #[serde(default)]
    optional: bool,
    default_features: Option<bool>,
}

pub(super) fn of(listed: &ListedFile, features: &[String]) -> Vec<Need> {
    let IndexLine { deps, features: mut table, features2 } = listed.read_metadata();
    table.extend(features2.unwrap_or_default());
    let mut enabled = BTreeSet::new();
    let mut pending = Vec::from_iter(features.iter().map(String::as_str));
    // The optional dependencies that are in use, and any dependency of which a feature asks for features.
    let mut asked: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    while let Some(feature) = pending.pop() {
        if !enabled.insert(feature) {
            continue;
        }
        if let Some((name, inner)) = feature.split_once('/') {
            // cargo locks the dependency of `NAME?/FEATURE` too, though it may not build it.
            asked.entry(name.trim_end_matches('?')).or_default().push(inner.to_owned());
            pending.extend(Some(name).filter(|name| table.contains_key(*name)));
        } else if let Some(implied) = table.get(feature) {
            pending.extend(implied.iter().map(String::as_str));
        } else {
            asked.entry(feature.trim_start_matches("dep:")).or_default();
        }
    }
    let is_used = |dep: &&Dependency| {
        dep.kind.as_deref() != Some("dev") && (!dep.optional || asked.contains_key(&*dep.name))
    };
    let need = |dep: &Dependency| {
        let mut features = [&dep.features[..], asked.get(&*dep.name).map_or(&[][..], |more| more)].concat();
        features.extend((dep.default_features != Some(false)).then(|| "default".to_owned()));
        Need { features, ..Need::new(Ecosystem::Cargo, dep.package.as_ref().unwrap_or(&dep.name), &dep.req) }
    };
    deps.iter().filter(is_used).map(need).collect()
}
