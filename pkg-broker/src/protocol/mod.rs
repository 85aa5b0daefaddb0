//! What differs between ecosystems: a client's routes, a registry's listing, and our own listing.

pub(crate) mod apt;
pub(crate) mod cargo;
pub(crate) mod go;
pub(crate) mod npm;
pub(crate) mod pypi;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use jiff::Timestamp;
use outgate_policy::{Ecosystem, Refusal, Registry};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use url::Url;

use crate::Hash;
use crate::naming::{is_version, same_version};
use crate::upstream::{self, Document};

/// What a client asks for. Routes are known by how a path ends, because a client that comes by an
/// alias starts its paths differently from the registry's `url`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Route {
    CargoConfig,
    Listing {
        name: String,
    },
    /// What Poetry, corepack and go ask about one version. With none, about the latest.
    Details {
        name: String,
        version: Option<String>,
    },
    File {
        name: String,
        version: String,
        file_name: String,
    },
    /// Anything in an apt archive, where only the indexes say what a path holds.
    InArchive {
        path: String,
    },
    /// Something that clients ask in passing, and do without.
    Aside,
    Unknown,
}

impl Route {
    fn file(name: &str, version: &str, file_name: &str) -> Self {
        Self::File { name: name.to_owned(), version: version.to_owned(), file_name: file_name.to_owned() }
    }

    pub(crate) fn name(&self) -> Option<&str> {
        match self {
            Self::Listing { name } | Self::Details { name, .. } | Self::File { name, .. } => Some(name),
            _ => None,
        }
    }
}

/// Also returns how many leading segments are not part of the route.
pub(crate) fn route(ecosystem: Ecosystem, segments: &[&str]) -> (Route, usize) {
    let (route, used) = match ecosystem {
        Ecosystem::Cargo => cargo::route(segments),
        Ecosystem::Pypi => pypi::route(segments),
        Ecosystem::Npm => npm::route(segments),
        Ecosystem::Go => (go::route(segments), segments.len()),
        Ecosystem::Apt => {
            // A flat archive's paths start with `./`.
            let named: Vec<_> = segments.iter().copied().filter(|segment| *segment != ".").collect();
            (Route::InArchive { path: named.join("/") }, segments.len())
        }
        Ecosystem::File => (Route::Unknown, 0),
    };
    (route, segments.len().saturating_sub(used))
}

/// Clients look for a newer version of themselves without being asked to.
pub(crate) fn is_update_check(ecosystem: Ecosystem, name: &str) -> bool {
    matches!((ecosystem, name), (Ecosystem::Pypi, "pip") | (Ecosystem::Npm, "npm" | "pnpm"))
}

/// What a registry says of a name, or a part of that. The store keeps it in this form.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Catalogue {
    pub(crate) files: Vec<ListedFile>,
    /// npm's `dist-tags`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) tags: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct ListedFile {
    pub(crate) version: String,
    /// Empty where a version has one file.
    pub(crate) name: String,
    pub(crate) url: Option<Url>,
    /// The registry's claim. Against a pin it can rule a file out, but never in.
    pub(crate) hash: Option<Hash>,
    pub(crate) published: Option<Timestamp>,
    pub(crate) provenance: Option<Url>,
    /// The registry's own entry: an index line, a manifest or a file's attributes.
    pub(crate) metadata: Option<Arc<RawValue>>,
}

/// A JSON object whose values pass through unread.
pub(crate) type Fields = BTreeMap<String, Box<RawValue>>;

fn set(fields: &mut Fields, key: &str, value: &impl Serialize) {
    fields.extend(serde_json::value::to_raw_value(value).map(|value| (key.to_owned(), value)));
}

impl ListedFile {
    /// Python's may be the reason, as text.
    pub(crate) fn is_yanked(&self) -> bool {
        self.read_metadata::<Fields>()
            .get("yanked")
            .is_some_and(|yanked| !matches!(yanked.get(), "false" | "null"))
    }

    pub(crate) fn read_metadata<T: serde::de::DeserializeOwned + Default>(&self) -> T {
        self.metadata.as_ref().and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default()
    }
}

impl Catalogue {
    pub(crate) fn read(ecosystem: Ecosystem, listing: &Document) -> Result<Self, Refusal> {
        let mut catalogue = match ecosystem {
            Ecosystem::Cargo => cargo::files(listing).map(Self::of),
            Ecosystem::Pypi => pypi::files(listing).map(Self::of),
            Ecosystem::Npm => npm::catalogue(listing),
            Ecosystem::Go => Some(Self::of(go::versions(&listing.text))),
            Ecosystem::Apt | Ecosystem::File => None,
        }
        .ok_or_else(|| upstream::failed(&listing.url, &format!("is not a {ecosystem} listing")))?;
        catalogue.files.retain(|file| is_version(&file.version));
        Ok(catalogue)
    }

    pub(crate) fn of(files: Vec<ListedFile>) -> Self {
        Self { files, ..Self::default() }
    }

    pub(crate) fn release(&self, ecosystem: Ecosystem, version: &str) -> Vec<ListedFile> {
        let is_of = |file: &&ListedFile| same_version(ecosystem, &file.version, version);
        self.files.iter().filter(is_of).cloned().collect()
    }

    pub(crate) fn versions(&self) -> HashSet<&str> {
        self.files.iter().map(|file| file.version.as_str()).collect()
    }

    /// Roughly the memory that it takes.
    pub(crate) fn weight(&self) -> usize {
        self.files.iter().map(|file| 512 + file.metadata.as_ref().map_or(0, |raw| raw.get().len())).sum()
    }
}

/// The highest version that is no pre-release, or else the highest of all.
pub(crate) fn latest<'a>(ecosystem: Ecosystem, versions: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let is_final = |version: &str| match ecosystem {
        Ecosystem::Pypi => version.parse::<pep440_rs::Version>().is_ok_and(|version| version.is_stable()),
        _ => !version.split('+').next().unwrap_or_default().contains('-'),
    };
    let by_number = |a: &str, b: &str| ecosystem.compare_versions(a, b).unwrap_or_else(|| a.cmp(b));
    versions.max_by(|a, b| is_final(a).cmp(&is_final(b)).then_with(|| by_number(a, b)))
}

/// The URL and the `Accept` header.
pub(crate) fn listing_request(registry: &Registry, name: &str) -> Result<(Url, &'static str), Refusal> {
    let (path, accept) = match registry.ecosystem {
        Ecosystem::Cargo => (cargo::index_path(name), "*/*"),
        Ecosystem::Pypi => (format!("{name}/"), pypi::ACCEPT),
        Ecosystem::Go => (format!("{}/@v/list", go::escape(name)), "*/*"),
        _ => (name.replace('/', "%2f"), "application/json"),
    };
    Ok((below(&registry.url, &path)?, accept))
}

/// For a path that must never be read as a URL of its own, whatever colon it holds.
pub(crate) fn below(base: &Url, path: &str) -> Result<Url, Refusal> {
    join(base, &format!("./{path}"))
}

pub(crate) fn join(base: &Url, address: &str) -> Result<Url, Refusal> {
    base.join(address).map_err(|_| upstream::failed(base, "gives an address that is not a URL"))
}

/// As HTTP and apt write dates. Some servers give every file the year 1970, which says nothing.
pub(crate) fn mail_date(text: &str) -> Option<Timestamp> {
    const EARLIEST: Timestamp = Timestamp::constant(788_918_400, 0);
    let parser = jiff::fmt::rfc2822::DateTimeParser::new().relaxed_weekday(true);
    parser.parse_timestamp(text.trim().replace("UTC", "+0000")).ok().filter(|date| *date > EARLIEST)
}
