//! What the ecosystems' protocols have in common: a client's routes, a registry's listings, and URLs.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use outgate_policy::{Ecosystem, Reason, Refusal};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use url::Url;

use crate::Hash;
use crate::cache::Cached;
use crate::ecosystem::adapter;
use crate::metadata::Metadata;
use crate::naming::is_version;
use crate::spool::{MAX_IN_MEMORY, Part, Spool};
use crate::upstream::{self, Document};

/// What a client asks for. Routes are known by how a path ends, because a client that comes by an
/// alias starts its paths differently from the registry's `url`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Route {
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
    /// A path that the ecosystem's adapter answers by itself.
    Custom {
        path: String,
    },
    /// Something that clients ask in passing, and do without.
    Aside,
    Unknown,
}

impl Route {
    pub(crate) fn file(name: &str, version: &str, file_name: &str) -> Self {
        Self::File { name: name.to_owned(), version: version.to_owned(), file_name: file_name.to_owned() }
    }

    pub(crate) fn name(&self) -> Option<&str> {
        match self {
            Self::Listing { name } | Self::Details { name, .. } | Self::File { name, .. } => Some(name),
            Self::Custom { .. } | Self::Aside | Self::Unknown => None,
        }
    }
}

/// What a registry says of a name, or a part of that. The store keeps it in this form.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Catalogue {
    pub(crate) files: Vec<ListedFile>,
    /// npm's `dist-tags`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) tags: BTreeMap<String, String>,
    /// In what a sandbox is offered, the reason for which other versions may be missing.
    #[serde(skip)]
    pub(crate) hidden_by: Option<Reason>,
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
    pub(crate) metadata: Option<Metadata>,
}

/// A JSON object whose values pass through unread.
pub(crate) type Fields = BTreeMap<String, Box<RawValue>>;

pub(crate) fn set(fields: &mut Fields, key: &str, value: &impl Serialize) {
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
        self.metadata.as_ref().and_then(|raw| serde_json::from_str(&raw.text()?).ok()).unwrap_or_default()
    }
}

impl Catalogue {
    pub(crate) fn read(ecosystem: Ecosystem, listing: &Document) -> Result<Self, Refusal> {
        let mut catalogue = adapter(ecosystem)
            .read_listing(listing)
            .ok_or_else(|| upstream::failed(&listing.url, &format!("is not a {ecosystem} listing")))?;
        catalogue.files.retain(|file| is_version(&file.version));
        Ok(catalogue)
    }

    pub(crate) fn of(files: Vec<ListedFile>) -> Self {
        Self { files, ..Self::default() }
    }

    pub(crate) fn release(&self, ecosystem: Ecosystem, version: &str) -> Vec<ListedFile> {
        let is_of = |file: &&ListedFile| ecosystem.same_version(&file.version, version);
        self.files.iter().filter(is_of).cloned().collect()
    }

    pub(crate) fn versions(&self) -> HashSet<&str> {
        self.files.iter().map(|file| file.version.as_str()).collect()
    }

    /// The size of the registry's entries together.
    pub(crate) fn size(&self) -> u64 {
        self.files.iter().flat_map(|file| &file.metadata).map(Metadata::size).sum()
    }

    /// Moves the entries of a large listing to a file in `folder`.
    pub(crate) fn spooled(mut self, folder: &Path) -> io::Result<Self> {
        self.files.shrink_to_fit();
        if self.size() <= MAX_IN_MEMORY as u64 {
            return Ok(self);
        }
        let mut spool = Spool::new(folder);
        let mut ranges = Vec::new();
        for metadata in self.files.iter().flat_map(|file| &file.metadata) {
            ranges.push(spool.append(metadata.text().ok_or(io::ErrorKind::InvalidData)?.as_bytes())?);
        }
        let spool = Arc::new(spool);
        for (metadata, range) in self.files.iter_mut().flat_map(|file| &mut file.metadata).zip(ranges) {
            *metadata = Metadata::Spooled(Part { spool: spool.clone(), range });
        }
        Ok(self)
    }
}

impl Cached for Catalogue {
    fn weight(&self) -> u64 {
        const BYTES_FOR_A_FILE: u64 = 640;
        let entries = match self.files.iter().find_map(|file| file.metadata.as_ref()) {
            Some(Metadata::Spooled(part)) => part.spool.weight(),
            _ => self.size(),
        };
        entries + BYTES_FOR_A_FILE * self.files.len() as u64
    }
}

/// The highest version that is no pre-release, or else the highest of all.
pub(crate) fn latest<'a>(ecosystem: Ecosystem, versions: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let is_final = |version: &str| ecosystem.is_final_version(version);
    let by_number = |a: &str, b: &str| ecosystem.compare_versions(a, b).unwrap_or_else(|| a.cmp(b));
    versions.max_by(|a, b| is_final(a).cmp(&is_final(b)).then_with(|| by_number(a, b)))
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
