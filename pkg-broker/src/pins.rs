//! What a sandbox may have: pinned versions, each under the registries that may supply it.

use std::collections::BTreeMap;
use std::sync::Arc;

use outgate_policy::{Ecosystem, Host, Packages, Registry};
use serde::{Deserialize, Serialize};

use crate::{DEFAULT_CARGO_INDEX, Hash, Package, protocol};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Pin {
    pub(crate) ecosystem: Ecosystem,
    pub(crate) name: String,
    pub(crate) version: String,
    pub(crate) hashes: Vec<Hash>,
    /// By name, the likeliest first.
    pub(crate) registries: Vec<String>,
}

impl Pin {
    /// A Python release has many files, and one hash for each. Elsewhere there is one file, which
    /// must match every hash that a lockfile gave.
    pub(crate) fn accepts(&self, computed: &[Hash]) -> bool {
        let mut pinned = self.hashes.iter();
        match self.ecosystem {
            Ecosystem::Pypi => pinned.any(|hash| computed.contains(hash)),
            _ => pinned.len() > 0 && pinned.all(|hash| computed.contains(hash)),
        }
    }

    /// Whether a registry's word about a file already rules it out.
    pub(crate) fn contradicts(&self, claimed: &Hash) -> bool {
        let is_comparable = |hash: &Hash| hash.algorithm == claimed.algorithm;
        let decisive = match self.ecosystem {
            Ecosystem::Pypi => self.hashes.iter().all(is_comparable),
            _ => self.hashes.iter().any(is_comparable),
        };
        decisive && !self.hashes.contains(claimed)
    }

    pub(crate) fn url(&self) -> String {
        package_url(self.ecosystem, &self.name, Some(&self.version))
    }
}

/// The package URL (purl) by which events name a package.
pub(crate) fn package_url(ecosystem: Ecosystem, name: &str, version: Option<&str>) -> String {
    let version = version.map(|version| format!("@{}", version.replace('+', "%2B"))).unwrap_or_default();
    format!("pkg:{ecosystem}/{}{version}", name.replace('@', "%40"))
}

/// Keyed by ecosystem and by the name as that ecosystem compares names.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Pins(BTreeMap<String, Vec<Pin>>);

impl Pins {
    pub fn new(packages: &[Package], policy: &Packages) -> Self {
        let mut pins = Self::default();
        for package in packages {
            let Some(version) = package.version.clone().filter(|_| package.is_usable(policy.weak_hashes))
            else {
                continue;
            };
            let mut hashes = package.hashes.clone();
            // Any one hash admits a Python file, so there a weak one would be enough by itself.
            hashes
                .retain(|hash| policy.weak_hashes || package.ecosystem != Ecosystem::Pypi || !hash.is_weak());
            let registries = registries_for(package, &policy.registries);
            let versions = pins.0.entry(key(package.ecosystem, &package.name)).or_default();
            let is_same = |pin: &&mut Pin| {
                protocol::same_version(pin.ecosystem, &pin.version, &version) && pin.registries == registries
            };
            match versions.iter_mut().find(is_same) {
                Some(pin) => pin.hashes.extend(hashes),
                None => versions.push(Pin {
                    ecosystem: package.ecosystem,
                    name: package.name.clone(),
                    version,
                    hashes,
                    registries,
                }),
            }
        }
        pins
    }

    pub fn count(&self) -> usize {
        self.all().count()
    }

    /// The ecosystems that have pins but no registry to fetch them from.
    pub fn without_registry(&self) -> std::collections::BTreeSet<Ecosystem> {
        self.all().filter(|pin| pin.registries.is_empty()).map(|pin| pin.ecosystem).collect()
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Pin> {
        self.0.values().flatten()
    }

    pub(crate) fn versions(&self, registry: &Registry, name: &str) -> Vec<&Pin> {
        let all = self.0.get(&key(registry.ecosystem, name)).into_iter().flatten();
        let mut versions: Vec<_> = all.filter(|pin| pin.registries.contains(&registry.name)).collect();
        versions.sort_by_key(|pin| &pin.version);
        versions.dedup_by_key(|pin| &pin.version);
        versions
    }
}

fn key(ecosystem: Ecosystem, name: &str) -> String {
    match ecosystem {
        Ecosystem::Cargo => format!("cargo/{}", name.to_ascii_lowercase()),
        Ecosystem::Pypi => format!("pypi/{}", protocol::pypi::normalise(name)),
        other => format!("{other}/{name}"),
    }
}

/// A lockfile's URL only selects among the policy's registries. If it selects none, any of them may
/// supply the file: the hash decides whether it is the right one.
fn registries_for(package: &Package, registries: &[Arc<Registry>]) -> Vec<String> {
    let source = package.source.as_deref().unwrap_or_default();
    let source = if source.ends_with(tame_index::CRATES_IO_INDEX) { DEFAULT_CARGO_INDEX } else { source };
    let url = url::Url::parse(source.trim_start_matches("sparse+").trim_start_matches("registry+")).ok();
    let closeness = |registry: &Registry| match &url {
        Some(url) if format!("{url}/").starts_with(registry.url.as_str()) => 1 + registry.url.path().len(),
        Some(url) => {
            usize::from(url.host_str().and_then(Host::parse).is_some_and(|host| registry.answers_to(&host)))
        }
        None => 0,
    };
    let mut candidates: Vec<_> =
        registries.iter().filter(|registry| registry.ecosystem == package.ecosystem).collect();
    let best = candidates.iter().map(|registry| closeness(registry)).max();
    candidates.retain(|registry| Some(closeness(registry)) == best);
    candidates.sort_by_key(|registry| registry.name != package.ecosystem.name());
    candidates.iter().map(|registry| registry.name.clone()).collect()
}
