//! What a lockfile lets in, apart from how it is written.

use std::collections::BTreeSet;
use std::sync::Arc;

use outgate_policy::{Ecosystem, Host, Registry};

use super::{Listing, Package, Status};
use crate::ecosystem::{adapter, properties, pypi};
use crate::pins::{name_key, registries_for};

impl Listing {
    /// One statement for each thing that the listing pins, or would have `pkg pin` or `init` provide for.
    /// Two listings with equal statements give a sandbox the same under a policy with these `registries`.
    pub fn effects(&self, registries: &[Arc<Registry>]) -> BTreeSet<String> {
        let mut effects = BTreeSet::new();
        // `pkg pin` pins what a Python project's own packages need in order to be built and installed.
        let has_effect =
            |package: &&Package| package.status != Status::Local || package.ecosystem == Ecosystem::Pypi;
        for package in self.packages.iter().filter(has_effect) {
            effects.extend(effects_of(package, registries));
        }
        effects.extend(self.frozen.iter().map(|listing| format!("{listing:?}")));
        effects.extend(self.constraints.iter().chain(&self.indexes).cloned());
        effects.extend(self.includes.iter().map(|path| path.display().to_string()));
        effects
    }

    /// Removes the requirements with no hash and no extras for which `other` pins a version.
    pub fn drop_requirements_met_by(&mut self, other: &Self) {
        self.packages.retain(|package| {
            let pins = other.packages.iter().filter(|pin| {
                (pin.ecosystem, &pin.name, pin.status) == (package.ecosystem, &package.name, Status::Pinned)
            });
            let is_met = |line: &String| {
                !line.contains('[')
                    && pins.clone().flat_map(|pin| &pin.version).any(|version| pypi::admits(line, version))
            };
            let is_bare =
                package.from_registry && package.hashes.is_empty() && !package.requirements.is_empty();
            !is_bare || !package.requirements.iter().all(is_met)
        });
    }

    /// Whether reading it also read other files.
    pub fn has_includes(&self) -> bool {
        !self.includes.is_empty()
    }
}

fn effects_of(package: &Package, registries: &[Arc<Registry>]) -> Vec<String> {
    let Package { ecosystem, name, version, source, hashes, git, .. } = package;
    let key = name_key(*ecosystem, name);
    if !package.from_registry {
        return vec![format!("{key} {source:?} {git:?} {hashes:?}")];
    }
    let suppliers = registries_for(*ecosystem, package.place().as_deref(), registries);
    let release =
        format!("{key} {version:?} {:?}", Vec::from_iter(suppliers.iter().map(|registry| &registry.name)));
    // Where a file must match every hash, a weak one beside a strong one lets in nothing more.
    let needs_all = !properties(*ecosystem).has_many_files && package.status == Status::Pinned;
    let hashes = hashes.iter().filter(|hash| hash.is_of_a_download() && !(needs_all && hash.is_weak()));
    let mut effects = Vec::from_iter(hashes.map(|hash| format!("{release} {hash}")));
    effects.extend(package.paths.iter().map(|path| format!("{release} {path}")));
    effects.extend(package.requirements.iter().filter(|_| package.status != Status::Pinned).cloned());
    effects.extend(package.has_unhashed_files.then(|| format!("{release} has files with no hash")));
    effects.push(release);

    let is_a_registrys = |host: &str| {
        Host::parse(host).is_some_and(|host| suppliers.iter().any(|known| known.answers_to(&host)))
    };
    let source_host = |source: &String| Some(adapter(*ecosystem).source_url(source)?.host_str()?.to_owned());
    let other_source =
        source.iter().filter(|source| !source_host(source).is_some_and(|host| is_a_registrys(&host)));
    let other_host = package.file_host.iter().filter(|host| !is_a_registrys(host));
    effects.extend(other_source.chain(other_host).map(|place| format!("{key} from {place}")));
    effects
}
