//! What differs between package ecosystems. Each has a folder here, which implements [`Adapter`].

pub(crate) mod apt;
pub(crate) mod cargo;
mod conda;
mod file;
pub(crate) mod go;
mod maven;
mod npm;
pub(crate) mod pypi;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::future::ready;
use std::io;

use futures_util::future::BoxFuture;
use outgate_policy::{Ecosystem, Reason, Refusal, Registry};
use percent_encoding::percent_decode_str;
use url::Url;

use crate::archive::{PackageReader, Scripts};
use crate::fetcher::{CachingFetcher, Wanted};
use crate::hash::{Algorithm, Expected};
use crate::lockfile::{Parser, Sample};
use crate::naming::FileId;
use crate::pins::Pin;
use crate::protocol::{Catalogue, ListedFile, Route};
use crate::serve::{PackageRequest, PkgBroker, ServeResult};
use crate::upstream::{self, Document, Source};
use crate::{Need, PackageService};

/// The adapter of an ecosystem.
pub(crate) fn adapter(ecosystem: Ecosystem) -> &'static dyn Adapter {
    match ecosystem {
        Ecosystem::Cargo => &cargo::Cargo,
        Ecosystem::Pypi => &pypi::Pypi,
        Ecosystem::Npm => &npm::Npm,
        Ecosystem::Go => &go::Go,
        Ecosystem::Apt => &apt::Apt,
        Ecosystem::Conda => &conda::Conda,
        Ecosystem::Maven => &maven::Maven,
        Ecosystem::File => &file::SingleFile,
    }
}

/// The properties of an ecosystem.
pub(crate) fn properties(ecosystem: Ecosystem) -> Properties {
    adapter(ecosystem).properties()
}

/// The result of a step that may have to ask a registry.
pub(crate) type Pending<'a, T> = BoxFuture<'a, Result<T, Refusal>>;

/// The URL of a registry's document, and the `Accept` header to ask for it with.
pub(crate) type DocumentRequest = Result<(Url, &'static str), Refusal>;

/// The facts about an ecosystem that the shared code branches on.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Properties {
    pub(crate) listings: Listings,
    /// Whether one version has several files, each with a hash of its own.
    pub(crate) has_many_files: bool,
    /// Whether `pkg pin --from` keeps whole listings, for clients that resolve with versions that they never download.
    pub(crate) freezes_listings: bool,
    /// Whether clients ask for a file by its path in the registry, so that its pin holds that path.
    pub(crate) addresses_by_path: bool,
    /// Whether pins and URLs spell a name in its canonical form.
    pub(crate) normalises_names: bool,
    /// Whether a client finds a package by trying every prefix of a path as its name.
    pub(crate) probes_prefixes: bool,
    /// Whether a client prints an error's body only if it is plain text.
    pub(crate) needs_plain_errors: bool,
    /// The clients that look for a newer version of themselves without being asked to.
    pub(crate) self_updating_clients: &'static [&'static str],
    /// The ecosystem's name in OSV advisories, in lower case and up to any dot. `None` if those can't be applied.
    pub(crate) osv_name: Option<&'static str>,
}

/// What a registry's listing of a name holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Listings {
    /// The registry has no listing of a name.
    None,
    /// Only version numbers. Each version is asked about separately, and has these files.
    Versions { files: &'static [&'static str] },
    /// Every file, with its hash and its date.
    Files,
}

impl Listings {
    pub(crate) fn has_only_versions(self) -> bool {
        matches!(self, Self::Versions { .. })
    }
}

/// One ecosystem's protocol, lockfiles and package format.
///
/// Whatever could let a package past a rule has no default, so each ecosystem has to state it.
pub(crate) trait Adapter: Sync {
    fn properties(&self) -> Properties;

    /// Whether a registry allows this name. A name that passes becomes part of a URL.
    fn is_name(&self, name: &str) -> bool;

    /// Adds to `found` whatever in a package would run while it is installed or built.
    fn find_install_scripts(
        &self,
        id: &FileId,
        file: &mut dyn PackageReader,
        found: &mut Scripts,
    ) -> io::Result<()>;

    /// The parser for a lockfile, if the lockfile is of this ecosystem.
    fn lockfile_parser(&self, sample: &Sample<'_>) -> Option<Parser>;

    /// What a client's path asks for, and how many of its last segments say so.
    fn route(&self, segments: &[&str]) -> (Route, usize);

    /// Where the registry has a file.
    fn download_url<'a>(
        &self,
        fetcher: &'a CachingFetcher,
        source: Source<'a>,
        wanted: &'a Wanted,
    ) -> Pending<'a, Url>;

    // Files and pins.

    /// A second place to try when the registry has nothing at [`Adapter::download_url`].
    fn fallback_url<'a>(
        &self,
        _: &'a CachingFetcher,
        _: Source<'a>,
        _: &'a FileId,
    ) -> Pending<'a, Option<Url>> {
        Box::pin(ready(Ok(None)))
    }

    /// The kind of hash by which the ecosystem's own tools pin and attest a file.
    fn pin_algorithm(&self, _file: &str) -> Algorithm {
        Algorithm::Sha256
    }

    /// The name that tells a file apart from its version's other files in the store.
    fn stored_name<'a>(&self, id: &'a FileId) -> &'a str {
        &id.file
    }

    /// The file that one of a pin's paths stands for, if the registry has it under another name.
    fn real_file<'a>(
        &self,
        _: &'a PackageService,
        _: &'a Registry,
        _: &'a Pin,
        _path: &'a str,
    ) -> BoxFuture<'a, Option<FileId>> {
        Box::pin(ready(None))
    }

    /// Whether the age limits apply to a file.
    fn has_age(&self, id: &FileId) -> bool {
        id.is_package_file()
    }

    /// Whether the listing is read before a pinned file is fetched.
    fn needs_listing(&self, needs_date: bool) -> bool {
        needs_date && self.properties().listings != Listings::None
    }

    /// The entry of a pinned file, among the files that the registry lists for its version.
    fn listed_file(
        &self,
        pin: &Pin,
        _file: &str,
        release: Vec<ListedFile>,
    ) -> Result<Option<ListedFile>, Refusal> {
        Ok(release.into_iter().min_by_key(|listed| !pin.may_match(listed)))
    }

    /// What a file with no pin has to match.
    fn expected_unpinned<'a>(
        &self,
        service: &'a PackageService,
        source: Source<'a>,
        id: &'a FileId,
        listed: &'a ListedFile,
    ) -> Pending<'a, Expected> {
        Box::pin(ready(
            service.stated_hash(source.registry, id, listed).map(|hash| Expected::AllOf(vec![hash])),
        ))
    }

    /// The files of a release that an installer would take on this machine. `python` is a minor version.
    fn for_this_platform<'a>(&self, files: &'a [ListedFile], _python: Option<u64>) -> Vec<&'a ListedFile> {
        files.iter().collect()
    }

    /// A version as the registry spells it.
    fn spell_version(&self, version: &str) -> String {
        version.to_owned()
    }

    /// The URL of the registry that a lockfile's `source` stands for.
    fn source_url(&self, source: &str) -> Option<Url> {
        source.parse().ok()
    }

    /// Whether `pkg add` can work out what a package depends on. Otherwise only a recorded run pins it all.
    fn finds_dependencies(&self) -> bool {
        false
    }

    /// Whether a version is in a range, as the ecosystem's manifests write ranges.
    fn is_in_range(&self, _range: &str, _version: &str) -> bool {
        false
    }

    /// What a release depends on, given the `features` that are asked of it.
    fn dependencies(&self, _listed: &ListedFile, _features: &[String]) -> Vec<Need> {
        Vec::new()
    }

    // The registry's documents.

    /// Where the registry lists a name.
    fn listing_request(&self, registry: &Registry, _name: &str) -> DocumentRequest {
        Err(upstream::failed(&registry.url, "has no listings"))
    }

    /// The listing of a name, where the registry has one index of every name in place of such listings.
    fn listing_from_index<'a>(
        &self,
        _: &'a CachingFetcher,
        _: Source<'a>,
        _name: &'a str,
    ) -> Option<Pending<'a, Option<Catalogue>>> {
        None
    }

    /// Reads the registry's listing of a name. `None` if the document is no such listing.
    fn read_listing(&self, _: &Document) -> Option<Catalogue> {
        None
    }

    /// Where the registry describes one version, for [`Listings::Versions`]. With no `query`, the latest.
    fn version_request(&self, registry: &Registry, _name: &str, _query: Option<&str>) -> DocumentRequest {
        Err(upstream::failed(&registry.url, "describes no single version"))
    }

    /// Reads the registry's description of one version.
    fn read_version(&self, _: &Document) -> Option<ListedFile> {
        None
    }

    /// Where the registry has a file's attestations.
    fn attestations_request(
        &self,
        registry: &Registry,
        _: &FileId,
        _: Option<&ListedFile>,
    ) -> DocumentRequest {
        Err(upstream::failed(&registry.url, "has no attestations"))
    }

    /// Whether an attestation's subject names this file.
    fn is_attested_subject(&self, id: &FileId, subject: &str) -> bool {
        percent_decode_str(subject).eq(percent_decode_str(&id.release_url()))
    }

    // Answers to clients.

    /// Like [`Adapter::route`], for a path that is known to start at the registry's root.
    fn route_from_root(&self, segments: &[&str]) -> (Route, usize) {
        self.route(segments)
    }

    /// Whether a path may be meant for `registry`, though it doesn't start with the registry's own.
    fn may_come_by_alias(&self, _registry: &Registry, _segments: &[&str]) -> bool {
        true
    }

    /// How many leading segments are the registry's root, for a client that comes by an alias.
    fn alias_root_length(&self, _segments: &[&str]) -> usize {
        0
    }

    /// The content type and the body of the listing that a client is given.
    fn render_listing(
        &self,
        _: &PackageRequest<'_>,
        _name: &str,
        offer: &Catalogue,
    ) -> (&'static str, String) {
        ("text/plain", offer.files.iter().map(|file| format!("{}\n", file.version)).collect())
    }

    /// The JSON that describes one version to a client. `None` if `release` is empty.
    fn render_version(
        &self,
        _: &PackageRequest<'_>,
        _name: &str,
        _version: &str,
        _release: &[ListedFile],
    ) -> Option<String> {
        None
    }

    /// The tags, such as `latest`, that a listing shows, each with its version. `None` if the ecosystem has no tags.
    fn tags<'a>(&self, _: &'a Catalogue) -> Option<BTreeMap<&'a str, &'a str>> {
        None
    }

    /// A made-up file to list in place of a refusal, for a client that would hide the refusal's reason.
    fn stand_in(&self, _: &PackageRequest<'_>, _name: &str, _: &Refusal) -> Option<ListedFile> {
        None
    }

    /// A made-up file to add to a listing that leaves out versions, for a client that prints the versions it passed over.
    fn mark_of_hidden(&self, _: &PackageRequest<'_>, _name: &str, _: Reason) -> Option<ListedFile> {
        None
    }

    /// Whether a version is that of an [`Adapter::stand_in`].
    fn is_stand_in(&self, _version: &str) -> bool {
        false
    }

    /// Answers a [`Route::Custom`].
    fn serve_custom<'a>(
        &self,
        broker: &'a PkgBroker,
        request: &'a PackageRequest<'a>,
        _path: &'a str,
    ) -> BoxFuture<'a, ServeResult> {
        Box::pin(ready(Err(broker.refuse_route(request))))
    }
}
