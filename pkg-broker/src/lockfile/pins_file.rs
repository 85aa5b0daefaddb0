//! Outgate's own lockfile, which `pkg pin` writes for people to review.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::path::Path;

use outgate_policy::Ecosystem;
use serde::{Deserialize, Serialize};
use toml::{Spanned, Value};

use super::syntax::{Text, too_new};
use super::{Fault, Listing, LockfileError, Package, at, text_of};
use crate::Hash;
use crate::ecosystem::properties;
use crate::naming::{FileId, is_name, is_path};

pub(crate) const VERSION_KEY: &str = "outgate_pins";
const FORMAT_VERSION: u32 = 1;

/// Outgate's own lockfile, which `pkg pin` writes.
#[derive(Debug, Default)]
pub struct PinsFile {
    /// [`PinsFile::add`] keeps them in order.
    pub(crate) pins: Vec<WrittenPin>,
    pub(crate) listings: Vec<FrozenListing>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct WrittenPin {
    pub(crate) ecosystem: Ecosystem,
    pub(crate) name: String,
    pub(crate) version: String,
    pub(crate) source: Option<String>,
    /// For the reviewer. Nothing is decided by it.
    #[serde(default)]
    pub(crate) reason: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) paths: Vec<String>,
    pub(crate) hashes: Vec<Hash>,
}

/// What a client was shown of a name, and needs again in order to resolve as it did. These versions
/// are listed, but their files still need pins.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct FrozenListing {
    pub(crate) ecosystem: Ecosystem,
    pub(crate) name: String,
    pub(crate) source: String,
    #[serde(default)]
    pub(crate) versions: Vec<String>,
    /// npm's `dist-tags`, or the artifacts that a Maven group has for its plug-ins' prefixes.
    #[serde(default)]
    pub(crate) tags: BTreeMap<String, String>,
    /// Files that a client looked for and the registry didn't have.
    #[serde(default)]
    pub(crate) absent: BTreeSet<String>,
}

#[derive(Deserialize)]
struct Header {
    outgate_pins: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tables {
    #[serde(rename = "outgate_pins")]
    _version: u32,
    #[serde(default)]
    pin: Vec<Spanned<WrittenPin>>,
    #[serde(default)]
    listing: Vec<FrozenListing>,
}

impl FrozenListing {
    pub(crate) fn absorb(&mut self, other: &Self) {
        let known: HashSet<_> = self.versions.iter().cloned().collect();
        self.versions.extend(other.versions.iter().filter(|version| !known.contains(*version)).cloned());
        self.absent.extend(other.absent.iter().cloned());
        for (tag, version) in &other.tags {
            self.tags.entry(tag.clone()).or_insert_with(|| version.clone());
        }
    }
}

impl WrittenPin {
    fn package(&self) -> Result<Package, String> {
        if self.ecosystem == Ecosystem::File {
            return Err("a single file is pinned in the policy, under [[packages.files]]".to_owned());
        }
        if let Some(path) = self.paths.iter().find(|path| !is_path(path)) {
            return Err(format!("{path:?} is not a path inside an archive"));
        }
        let name = if properties(self.ecosystem).normalises_names {
            self.ecosystem.canonical_name(&self.name)
        } else {
            self.name.clone()
        };
        let package = Package::in_registry(
            self.ecosystem,
            &name,
            Some(&self.version),
            self.source.as_deref(),
            self.hashes.clone(),
        );
        Ok(Package { paths: self.paths.clone(), ..package })
    }

    fn identity(&self) -> (Ecosystem, &str, &str, &Option<String>) {
        (self.ecosystem, &self.name, &self.version, &self.source)
    }
}

impl PinsFile {
    /// `bytes` are what `path` holds.
    pub fn read(path: &Path, bytes: &[u8]) -> Result<Self, LockfileError> {
        match text_of(path, bytes)? {
            text if text.trim().is_empty() => Ok(Self::default()),
            text => Self::parse(&text).map_err(|fault| at(path, fault)),
        }
    }

    pub(crate) fn parse(text: &str) -> Result<Self, Fault> {
        let text = Text { text, writer: "outgate pkg pin" };
        let Header { outgate_pins: version } = text.toml()?;
        if version > FORMAT_VERSION {
            return Err(too_new("a pins file", &FORMAT_VERSION.to_string(), version));
        }
        let Tables { pin, listing: listings, .. } = text.toml()?;
        text.rows(&pin, WrittenPin::package)?;
        if let Some(FrozenListing { name, .. }) =
            listings.iter().find(|listing| !is_name(listing.ecosystem, &listing.name))
        {
            return Err(
                text.fault(text.line_of(name), &format!("{name:?} is not a name that a registry allows"))
            );
        }
        let mut file = Self::default();
        file.add(&Self { pins: pin.into_iter().map(Spanned::into_inner).collect(), listings });
        Ok(file)
    }

    /// All that `listing` could pin under any policy, in a form that can be stored.
    pub fn of(listing: &Listing) -> Self {
        let pin = |package: &Package| {
            Some(WrittenPin {
                ecosystem: package.ecosystem,
                name: package.name.clone(),
                version: package.version.clone()?,
                source: package.place(),
                reason: String::new(),
                paths: package.paths.clone(),
                hashes: package.hashes.iter().filter(|hash| hash.is_of_a_download()).cloned().collect(),
            })
        };
        let usable = listing.packages.iter().filter(|package| package.is_usable(true));
        Self { pins: usable.filter_map(pin).collect(), listings: listing.frozen.clone() }
    }

    pub(crate) fn packages(&self) -> Vec<Package> {
        self.pins.iter().flat_map(WrittenPin::package).collect()
    }

    pub(crate) fn named(&self, id: &FileId) -> &[WrittenPin] {
        let is_before = |pin: &WrittenPin| (pin.ecosystem, &pin.name) < (id.ecosystem, &id.name);
        let rest = &self.pins[self.pins.partition_point(is_before)..];
        &rest[..rest.partition_point(|pin| (pin.ecosystem, &pin.name) == (id.ecosystem, &id.name))]
    }

    pub fn is_empty(&self) -> bool {
        self.pins.is_empty() && self.listings.is_empty()
    }

    /// Each pin as `pkg pin --json` prints it.
    pub fn rows(&self) -> impl Iterator<Item = impl Serialize> {
        self.pins.iter()
    }

    /// Keeps all that it had, and returns how many pins it has gained.
    pub fn add(&mut self, other: &Self) -> usize {
        let before = self.pins.len();
        self.pins.extend_from_slice(&other.pins);
        self.pins.sort_by(|a, b| a.identity().cmp(&b.identity()));
        self.pins.dedup_by(|next, kept| {
            let is_same = next.identity() == kept.identity();
            if is_same {
                kept.hashes.append(&mut next.hashes);
                kept.paths.append(&mut next.paths);
            }
            is_same
        });
        for pin in &mut self.pins {
            pin.hashes.sort();
            pin.hashes.dedup();
            pin.paths.sort();
            pin.paths.dedup();
        }
        self.listings.extend_from_slice(&other.listings);
        self.listings
            .sort_by_cached_key(|listing| (listing.ecosystem, listing.name.clone(), listing.source.clone()));
        self.listings.dedup_by(|next, kept| {
            let is_same =
                (next.ecosystem, &next.name, &next.source) == (kept.ecosystem, &kept.name, &kept.source);
            if is_same {
                kept.absorb(next);
            }
            is_same
        });
        self.pins.len().saturating_sub(before)
    }
}

/// In a fixed order and with one hash a line, so that a change makes a small diff.
impl fmt::Display for PinsFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let field = |f: &mut fmt::Formatter<'_>, key: &str, value: &str| match value {
            "" => Ok(()),
            _ => writeln!(f, "{key} = {}", Value::from(value)),
        };
        let list = |f: &mut fmt::Formatter<'_>, key: &str, items: Vec<String>| match &items[..] {
            [only] => writeln!(f, "{key} = [{}]", Value::from(only.as_str())),
            _ => writeln!(
                f,
                "{key} = [\n{}]",
                items.into_iter().map(|item| format!("    {},\n", Value::from(item))).collect::<String>()
            ),
        };
        writeln!(f, "# Written by `outgate pkg pin`. Review each change to it.")?;
        writeln!(f, "{VERSION_KEY} = {FORMAT_VERSION}")?;
        for pin in &self.pins {
            writeln!(f, "\n[[pin]]\necosystem = \"{}\"", pin.ecosystem)?;
            field(f, "name", &pin.name)?;
            field(f, "version", &pin.version)?;
            field(f, "source", pin.source.as_deref().unwrap_or_default())?;
            field(f, "reason", &pin.reason)?;
            if !pin.paths.is_empty() {
                list(f, "paths", pin.paths.clone())?;
            }
            list(f, "hashes", pin.hashes.iter().map(Hash::to_string).collect())?;
        }
        for listing in &self.listings {
            writeln!(f, "\n[[listing]]\necosystem = \"{}\"", listing.ecosystem)?;
            field(f, "name", &listing.name)?;
            field(f, "source", &listing.source)?;
            if !listing.versions.is_empty() {
                writeln!(f, "versions = {}", Value::from(listing.versions.clone()))?;
            }
            if !listing.absent.is_empty() {
                list(f, "absent", Vec::from_iter(listing.absent.iter().cloned()))?;
            }
            if !listing.tags.is_empty() {
                writeln!(f, "tags = {}", Value::from(listing.tags.clone()))?;
            }
        }
        Ok(())
    }
}
