//! The pins that sandboxes were opened with. Each name's are parsed and held once, for every sandbox that has them.

use std::collections::HashMap;
use std::hash::Hash;
use std::path::Path;
use std::sync::{Arc, OnceLock, Weak};

use outgate_link::{PinsEntry, PinsText};
use outgate_policy::Profile;
use outgate_trace::LogError;
use parking_lot::Mutex;

use super::{NamePins, Pins, name_key};
use crate::Listing;

/// An entry starts with its table, its ecosystem and its name, one on each line.
const HEADING_LINES: usize = 3;

/// What the sandboxes of one profile share of their own pins.
pub(crate) struct OwnPinsTable {
    profile: Arc<Profile>,
    of_profile: Arc<Pins>,
    by_digest: Mutex<HashMap<String, Weak<OwnPins>>>,
    /// By the identities of the entries that each was read from.
    names: Mutex<HashMap<Vec<usize>, Weak<SharedName>>>,
}

/// One sandbox's own pins. They are read at the first look-up, so that a reload doesn't wait for them.
pub(crate) struct OwnPins {
    text: PinsText,
    table: Arc<OwnPinsTable>,
    /// In the order of their keys.
    names: OnceLock<Vec<Arc<SharedName>>>,
}

/// The pins of one name, joined with those that the profile has for it.
struct SharedName {
    key: String,
    pins: NamePins,
    /// Keeps the identities under which this is filed from being used again.
    _entries: Vec<PinsEntry>,
}

impl OwnPinsTable {
    pub(crate) fn new(profile: Arc<Profile>, of_profile: Arc<Pins>) -> Arc<Self> {
        Arc::new(Self { profile, of_profile, by_digest: Mutex::default(), names: Mutex::default() })
    }

    pub(crate) fn pins(self: &Arc<Self>, digest: String, text: PinsText) -> Option<Arc<OwnPins>> {
        shared(&self.by_digest, digest, || {
            Some(OwnPins { text, table: self.clone(), names: OnceLock::new() })
        })
    }

    /// `entries` are all about one name. Those that can't be read pin nothing.
    fn name(&self, header: &PinsEntry, entries: &[PinsEntry]) -> Option<Arc<SharedName>> {
        let read = || {
            let text = Vec::from_iter([header].into_iter().chain(entries).map(PinsEntry::as_str)).join("\n");
            let listing = Listing::read_as(Path::new("outgate-pins.toml"), text.as_bytes(), &[])
                .or_log("a sandbox's own pin was not read")?;
            let of_pins = listing.packages.iter().map(|package| name_key(package.ecosystem, &package.name));
            let of_listings = listing.frozen.iter().map(|frozen| name_key(frozen.ecosystem, &frozen.name));
            let key = of_pins.chain(of_listings).next()?;
            let known = self.of_profile.by_name.get(&key).cloned().unwrap_or_default();
            let mut joined = Pins { by_name: [(key.clone(), known)].into() };
            joined.extend(&listing, &self.profile.packages);
            let mut pins = joined.by_name.remove(&key)?;
            pins.versions.shrink_to_fit();
            Some(SharedName { key, pins, _entries: entries.to_vec() })
        };
        shared(&self.names, entries.iter().map(PinsEntry::identity).collect(), read)
    }
}

impl OwnPins {
    /// The names from `key` on, in order, each with its key.
    pub(super) fn from<'a>(&'a self, key: &str) -> impl Iterator<Item = (&'a str, &'a NamePins)> + use<'a> {
        let names = self.names.get_or_init(|| self.read());
        let start = names.partition_point(|name| *name.key < *key);
        names[start..].iter().map(|name| (name.key.as_str(), &name.pins))
    }

    fn read(&self) -> Vec<Arc<SharedName>> {
        let Some((header, entries)) = self.text.entries().split_first() else { return Vec::new() };
        let is_same_name = |a: &PinsEntry, b: &PinsEntry| {
            a.as_str().lines().take(HEADING_LINES).eq(b.as_str().lines().take(HEADING_LINES))
        };
        let mut names: Vec<_> =
            entries.chunk_by(is_same_name).filter_map(|group| self.table.name(header, group)).collect();
        names.sort_by(|a, b| a.key.cmp(&b.key));
        names.shrink_to_fit();
        names
    }
}

/// The value that someone still holds under `key`, or else a new one.
fn shared<K: Eq + Hash, T>(
    table: &Mutex<HashMap<K, Weak<T>>>,
    key: K,
    make: impl FnOnce() -> Option<T>,
) -> Option<Arc<T>> {
    if let Some(known) = table.lock().get(&key).and_then(Weak::upgrade) {
        return Some(known);
    }
    let value = Arc::new(make()?);
    let mut table = table.lock();
    if table.len() == table.capacity() {
        table.retain(|_, value| value.strong_count() > 0);
        let left = table.len();
        table.reserve(left);
    }
    table.insert(key, Arc::downgrade(&value));
    Some(value)
}
