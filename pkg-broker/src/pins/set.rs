//! Looks up a sandbox's pins, among its profile's and its own.

use std::sync::Arc;

use outgate_policy::Registry;

use super::own::OwnPins;
use super::{NamePins, Pin, Pins, name_key};
use crate::lockfile::FrozenListing;

/// Every pin of one sandbox.
#[derive(Clone)]
pub(crate) struct PinSet {
    pub(crate) of_profile: Arc<Pins>,
    pub(crate) own: Option<Arc<OwnPins>>,
}

impl PinSet {
    /// The records of a name. A sandbox's own include what its profile has for that name.
    fn named(&self, key: &str) -> Vec<&NamePins> {
        let own = self.own.iter().flat_map(|own| own.from(key));
        let own: Vec<_> = own.take_while(|(found, _)| *found == key).map(|(_, named)| named).collect();
        if own.is_empty() { Vec::from_iter(self.of_profile.by_name.get(key)) } else { own }
    }

    /// Every pin that `registry` may supply, among the names that start with `prefix`. One may come twice.
    pub(crate) fn starting_with(&self, registry: &Registry, prefix: &str) -> Vec<&Pin> {
        let start = name_key(registry.ecosystem, prefix);
        let is_below = |(key, _): &(&str, &NamePins)| key.starts_with(&start);
        let of_profile = self.of_profile.by_name.range(start.clone()..).map(|(key, named)| (&**key, named));
        let own = self.own.iter().flat_map(|own| own.from(&start));
        let names = of_profile.take_while(is_below).chain(own.take_while(is_below));
        let pins = names.flat_map(|(_, named)| &named.versions);
        pins.filter(|pin| pin.registries.contains(&registry.name)).collect()
    }

    /// Whether some registry of the policy may supply a pin of this name. `key` is from [`name_key`].
    pub(crate) fn has_supplier(&self, key: &str) -> bool {
        self.named(key).iter().flat_map(|named| &named.versions).any(|pin| !pin.registries.is_empty())
    }

    pub(crate) fn versions(&self, registry: &Registry, name: &str) -> Vec<&Pin> {
        let all =
            self.named(&name_key(registry.ecosystem, name)).into_iter().flat_map(|named| &named.versions);
        let mut versions: Vec<_> = all.filter(|pin| pin.registries.contains(&registry.name)).collect();
        versions.sort_by_key(|pin| &pin.version);
        versions.dedup_by_key(|pin| &pin.version);
        versions
    }

    pub(crate) fn frozen(&self, registry: &Registry, name: &str) -> Option<&FrozenListing> {
        let records = self.named(&name_key(registry.ecosystem, name));
        records.into_iter().rev().find_map(|named| named.frozen.get(&registry.name))
    }
}
