//! The `[packages]` table: where packages come from, and the rules that each download must pass.

mod compile;
mod decide;
mod ecosystem;
mod maven_version;
mod purl;
mod selector;
mod table;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

pub(crate) use compile::compile;
pub use decide::ProvenanceNeed;
pub use ecosystem::Ecosystem;
pub use purl::PackageUrl;
pub use selector::{Selector, Subject};
pub(crate) use table::PackagesTable;

use crate::path::glob;
use crate::{Credential, Destination, Host, HostPattern, Size};

/// The first segment of a pinned file's path at the mirror.
pub const FILES_MIRROR: &str = "files";

/// The `[packages]` table, checked.
#[derive(Debug, Clone)]
pub struct Packages {
    pub lockfiles: Vec<PathBuf>,
    pub registries: Vec<Arc<Registry>>,
    pub files: Vec<PinnedFile>,
    /// Whether a package with no pin is given one at its first use.
    pub records_unpinned: bool,
    /// Whether that waits for a person.
    pub holds_unpinned: bool,
    /// Whether one answer then covers a whole install, and not one name or one file.
    pub approves_installs: bool,
    pub offline: bool,
    pub weak_hashes: bool,
    pub max_file: Size,
    /// `None` leaves it to the size of the disk.
    pub max_store: Option<Size>,
    pub max_bytes_out: Size,
    pub max_names: usize,
    pub advisories: Vec<PathBuf>,
    pub advisory_exceptions: Vec<String>,
    pub trusted_root: Option<PathBuf>,
    /// Each with its id.
    denied: Vec<(Selector, String)>,
    age_limits: Vec<Restriction<AgeLimit>>,
    scripts: Restriction<table::Scripts>,
    provenance: Restriction<table::Provenance>,
    /// Each with its id.
    repositories: Vec<(Selector, String, String)>,
}

/// A setting, and the packages that it doesn't hold for.
#[derive(Debug, Clone)]
struct Restriction<T> {
    id: String,
    setting: T,
    exceptions: Vec<Selector>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum AgeLimit {
    PublishedBefore(Timestamp),
    MinAge(Duration),
}

/// One registry of the policy.
#[derive(Debug)]
pub struct Registry {
    pub id: String,
    pub name: String,
    pub ecosystem: Ecosystem,
    /// Ends in a slash, except for a single file.
    pub url: url::Url,
    pub destination: Destination,
    pub aliases: Vec<Host>,
    pub credential: Option<Credential>,
    /// The hosts to which a file's download may be redirected. `None` allows any public one.
    redirects: Option<Vec<HostPattern>>,
    /// The patterns of the names that are never sent to it.
    pub(crate) exclude: Vec<String>,
    /// A Go checksum database, since a module proxy states no hashes itself.
    pub checksums: Option<url::Url>,
}

/// One file, pinned by its URL and hash. Its origin is a registry that holds nothing else.
#[derive(Debug, Clone)]
pub struct PinnedFile {
    pub origin: Arc<Registry>,
    /// As `algorithm:hex`.
    pub hash: String,
    /// Whether a request for its own URL gets it too.
    pub is_served_at_url: bool,
}

impl Registry {
    pub fn hosts(&self) -> impl Iterator<Item = &Host> {
        [&self.destination.host].into_iter().chain(&self.aliases)
    }

    /// Whether a file's download may follow a redirect to a public host that the policy doesn't name.
    pub fn may_redirect_to(&self, host: &Host) -> bool {
        self.redirects.as_ref().is_none_or(|patterns| patterns.iter().any(|pattern| pattern.matches(host)))
    }

    /// Whether a name must not be sent to this registry. As in `GOPRIVATE`, a pattern matches a name's first segments.
    pub fn excludes(&self, name: &str) -> bool {
        self.exclude.iter().any(|pattern| {
            let name = self.ecosystem.folded_name(name);
            let mut segments = name.split('/');
            self.ecosystem.folded_name(pattern).split('/').all(|part| {
                segments.next().is_some_and(|segment| {
                    glob(part.as_bytes(), segment.as_bytes(), |byte| *byte == b'*', u8::eq)
                })
            })
        })
    }

    /// Whether the policy has said what this registry may be asked: it is a private one, or it has an `exclude`.
    pub fn may_learn_private_names(&self) -> bool {
        self.credential.is_some() || !self.exclude.is_empty()
    }

    pub fn answers_to(&self, host: &Host) -> bool {
        self.hosts().any(|own| own == host)
    }
}

impl Packages {
    pub fn registries_of(&self, ecosystem: Ecosystem) -> impl Iterator<Item = &Arc<Registry>> {
        self.registries.iter().filter(move |registry| registry.ecosystem == ecosystem)
    }

    /// The registries, and the origins of single files.
    pub fn sources(&self) -> impl Iterator<Item = &Arc<Registry>> {
        self.registries.iter().chain(self.files.iter().map(|file| &file.origin))
    }
}
