//! What a sandbox may have: pinned versions, each under the registries that may supply it.

mod own;
mod set;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use outgate_policy::{Ecosystem, Host, Packages, Registry};
use serde::{Deserialize, Serialize};

pub(crate) use self::own::OwnPinsTable;
pub(crate) use self::set::PinSet;
use crate::ecosystem::{adapter, go, properties};
use crate::hash::{Algorithm, Expected};
use crate::lockfile::FrozenListing;
use crate::naming::{FileId, package_url};
use crate::protocol::ListedFile;
use crate::{Hash, Listing, Package};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Pin {
    pub(crate) ecosystem: Ecosystem,
    pub(crate) name: String,
    pub(crate) version: String,
    pub(crate) hashes: Vec<Hash>,
    /// Its files' places in the registry, where clients ask for files by their paths.
    pub(crate) paths: Vec<String>,
    /// By name, the likeliest first.
    pub(crate) registries: Vec<String>,
}

impl Pin {
    /// `None` if the pin has no hash for that file, as go.sum often has only that of a `go.mod`.
    pub(crate) fn expected(&self, file: &str) -> Option<Expected> {
        let is_for_file = |hash: &&Hash| (hash.algorithm == Algorithm::GoMod) == (file == go::MOD_FILE);
        let hashes: Vec<_> = self.hashes.iter().filter(is_for_file).cloned().collect();
        match () {
            _ if hashes.is_empty() || !self.covers_path(file) => None,
            _ if properties(self.ecosystem).has_many_files => Some(Expected::AnyOf(hashes)),
            _ => Some(Expected::AllOf(hashes)),
        }
    }

    /// Holds for an empty `file`, which stands for the version as a whole.
    fn covers_path(&self, file: &str) -> bool {
        !properties(self.ecosystem).addresses_by_path
            || file.is_empty()
            || self.paths.iter().any(|path| path == file)
    }

    /// Whether the registry's word on a file leaves it possible that it matches.
    pub(crate) fn may_match(&self, file: &ListedFile) -> bool {
        let expected = self.expected(&file.name);
        self.covers_path(&file.name)
            && file
                .hash
                .as_ref()
                .zip(expected)
                .is_none_or(|(claimed, expected)| !expected.contradicts(claimed))
    }

    pub(crate) fn id(&self, file: &str) -> FileId {
        FileId::new(self.ecosystem, &self.name, &self.version, file)
    }

    pub(crate) fn is_of(&self, version: &str) -> bool {
        self.ecosystem.same_version(&self.version, version)
    }

    pub(crate) fn url(&self) -> String {
        package_url(self.ecosystem, &self.name, &self.version)
    }
}

/// All that is pinned of one name.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct NamePins {
    versions: Vec<Pin>,
    /// By the name of each registry under which it is served.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    frozen: BTreeMap<String, FrozenListing>,
}

/// The pins of some lockfiles, by ecosystem and canonical name.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Pins {
    by_name: BTreeMap<String, NamePins>,
}

impl Pins {
    pub fn new(listing: &Listing, policy: &Packages) -> Self {
        let mut pins = Self::default();
        for file in &policy.files {
            let name = &file.origin.name;
            let pin = Pin {
                ecosystem: Ecosystem::File,
                name: name.clone(),
                version: String::new(),
                hashes: Vec::from_iter(file.hash.parse().ok()),
                paths: Vec::new(),
                registries: vec![name.clone()],
            };
            pins.by_name.entry(name_key(Ecosystem::File, name)).or_default().versions.push(pin);
        }
        pins.extend(listing, policy);
        pins
    }

    pub fn extend(&mut self, listing: &Listing, policy: &Packages) {
        for package in listing.packages.iter().filter(|package| package.is_usable(policy.weak_hashes)) {
            self.add(package, policy);
        }
        for frozen in &listing.frozen {
            let registries = registries_for(frozen.ecosystem, Some(&frozen.source), &policy.registries);
            let entry = &mut self.by_name.entry(name_key(frozen.ecosystem, &frozen.name)).or_default().frozen;
            for registry in registries {
                entry
                    .entry(registry.name.clone())
                    .and_modify(|known| known.absorb(frozen))
                    .or_insert_with(|| frozen.clone());
            }
        }
    }

    fn add(&mut self, package: &Package, policy: &Packages) {
        let Some(version) = &package.version else { return };
        // Where any one hash admits a file, a weak one would be enough by itself.
        let takes_weak = policy.weak_hashes || !properties(package.ecosystem).has_many_files;
        let hashes =
            package.hashes.iter().filter(|hash| hash.is_of_a_download() && (takes_weak || !hash.is_weak()));
        let candidates = registries_for(package.ecosystem, package.place().as_deref(), &policy.registries);
        let suppliers = candidates.iter().filter(|registry| !registry.excludes(&package.name));
        let registries: Vec<_> = suppliers.map(|registry| registry.name.clone()).collect();
        // A package that every registry excludes comes from elsewhere, such as its repository.
        if registries.is_empty() && !candidates.is_empty() {
            return;
        }
        let versions =
            &mut self.by_name.entry(name_key(package.ecosystem, &package.name)).or_default().versions;
        match versions.iter_mut().find(|pin| pin.is_of(version) && pin.registries == registries) {
            Some(pin) => {
                pin.hashes.extend(hashes.cloned());
                pin.paths.extend_from_slice(&package.paths);
            }
            None => versions.push(Pin {
                ecosystem: package.ecosystem,
                name: package.name.clone(),
                version: version.clone(),
                hashes: hashes.cloned().collect(),
                paths: package.paths.clone(),
                registries,
            }),
        }
    }

    pub fn count(&self) -> usize {
        self.all().count()
    }

    /// The ecosystems that have pins but no registry to fetch them from.
    pub fn without_registry(&self) -> BTreeSet<Ecosystem> {
        self.all().filter(|pin| pin.registries.is_empty()).map(|pin| pin.ecosystem).collect()
    }

    /// Whether an apt archive is frozen, and so will pass its Valid-Until.
    pub fn freeze_apt(&self) -> bool {
        self.all().any(|pin| pin.ecosystem == Ecosystem::Apt)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Pin> {
        self.by_name.values().flat_map(|named| &named.versions)
    }

    /// Whether a name has a pin or a frozen listing. `key` is from [`name_key`].
    pub(crate) fn mention(&self, key: &str) -> bool {
        self.by_name.contains_key(key)
    }

    /// Each name with a frozen listing, and the name of its registry.
    pub(crate) fn frozen_names(&self) -> impl Iterator<Item = (&str, &str)> {
        let first = self.by_name.values().filter_map(|named| named.frozen.first_key_value());
        first.map(|(registry, listing)| (listing.name.as_str(), registry.as_str()))
    }
}

pub(crate) fn name_key(ecosystem: Ecosystem, name: &str) -> String {
    [ecosystem.name(), "/", &ecosystem.canonical_name(name)].concat()
}

/// A lockfile's URL only selects among the policy's registries. If it selects none, any of them may
/// supply the file: the hash decides whether it is the right one.
pub(crate) fn registries_for<'a>(
    ecosystem: Ecosystem,
    source: Option<&str>,
    registries: &'a [Arc<Registry>],
) -> Vec<&'a Arc<Registry>> {
    let url = source.and_then(|source| adapter(ecosystem).source_url(source));
    let closeness = |registry: &Registry| match &url {
        Some(url) if format!("{url}/").starts_with(registry.url.as_str()) => 1 + registry.url.path().len(),
        Some(url) => {
            usize::from(url.host_str().and_then(Host::parse).is_some_and(|host| registry.answers_to(&host)))
        }
        None => 0,
    };
    let mut candidates: Vec<_> =
        registries.iter().filter(|registry| registry.ecosystem == ecosystem).collect();
    let best = candidates.iter().map(|registry| closeness(registry)).max();
    candidates.retain(|registry| Some(closeness(registry)) == best);
    candidates.sort_by_key(|registry| registry.name != ecosystem.name());
    candidates
}
