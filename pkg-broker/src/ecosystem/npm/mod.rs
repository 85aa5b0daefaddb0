//! Node packages, for npm, pnpm, yarn and bun.

mod bun;
mod dependencies;
mod package_lock;
mod pnpm;
mod protocol;
mod scripts;
mod yarn;

use std::collections::BTreeMap;
use std::future::ready;
use std::io;

use outgate_policy::Registry;
use url::Url;

use super::{Adapter, DocumentRequest, Listings, Pending, Properties};
use crate::Need;
use crate::archive::{PackageReader, Scripts};
use crate::fetcher::{CachingFetcher, Wanted};
use crate::hash::Algorithm;
use crate::lockfile::{Parser, Sample};
use crate::naming::{FileId, is_plain};
use crate::protocol::{Catalogue, ListedFile, Route, below};
use crate::serve::PackageRequest;
use crate::upstream::{Document, Source};

/// The adapter for npm.
pub(super) struct Npm;

impl Adapter for Npm {
    fn properties(&self) -> Properties {
        Properties {
            listings: Listings::Files,
            has_many_files: false,
            freezes_listings: true,
            addresses_by_path: false,
            normalises_names: false,
            probes_prefixes: false,
            needs_plain_errors: false,
            self_updating_clients: &["npm", "pnpm"],
            osv_name: Some("npm"),
        }
    }

    fn is_name(&self, name: &str) -> bool {
        let is_part = |part| is_plain(part, "-_.~!*'()");
        match name.strip_prefix('@').and_then(|scoped| scoped.split_once('/')) {
            Some((scope, name)) => is_part(scope) && is_part(name),
            None => is_part(name),
        }
    }

    fn find_install_scripts(
        &self,
        _: &FileId,
        file: &mut dyn PackageReader,
        found: &mut Scripts,
    ) -> io::Result<()> {
        scripts::find(file, found)
    }

    fn lockfile_parser(&self, sample: &Sample<'_>) -> Option<Parser> {
        if sample.contains("\"pipfile-spec\"") || sample.name == "pipfile.lock" {
            None
        } else if sample.start_without_spaces().contains(r#""workspaces":{"":"#) || sample.name == "bun.lock"
        {
            Some(bun::parse)
        } else if sample.first_line().starts_with('{') || sample.name.ends_with(".json") {
            Some(package_lock::parse)
        } else if sample.has_key("__metadata", ':') {
            Some(yarn::parse_berry)
        } else if sample.has_key("lockfileVersion", ':') || sample.name.starts_with("pnpm-lock") {
            Some(pnpm::parse)
        } else if sample.has_line("# yarn lockfile")
            || sample.has_line("resolved \"")
            || sample.name == "yarn.lock"
        {
            Some(yarn::parse_classic)
        } else {
            None
        }
    }

    fn route(&self, segments: &[&str]) -> (Route, usize) {
        protocol::route(segments)
    }

    /// Gives the usual path, where nearly every registry has the file. That saves reading a large listing.
    fn download_url<'a>(
        &self,
        _: &'a CachingFetcher,
        source: Source<'a>,
        wanted: &'a Wanted,
    ) -> Pending<'a, Url> {
        Box::pin(ready(below(
            &source.registry.url,
            &protocol::tarball_path(&wanted.id.name, &wanted.id.version),
        )))
    }

    fn fallback_url<'a>(
        &self,
        fetcher: &'a CachingFetcher,
        source: Source<'a>,
        id: &'a FileId,
    ) -> Pending<'a, Option<Url>> {
        Box::pin(
            async move { Ok(fetcher.current_release(source, id).await?.pop().and_then(|file| file.url)) },
        )
    }

    fn pin_algorithm(&self, _: &str) -> Algorithm {
        Algorithm::Sha512
    }

    fn listing_request(&self, registry: &Registry, name: &str) -> DocumentRequest {
        Ok((below(&registry.url, &name.replace('/', "%2f"))?, "application/json"))
    }

    fn read_listing(&self, listing: &Document) -> Option<Catalogue> {
        protocol::catalogue(listing)
    }

    fn attestations_request(
        &self,
        registry: &Registry,
        id: &FileId,
        _: Option<&ListedFile>,
    ) -> DocumentRequest {
        Ok((below(&registry.url, &protocol::attestations_path(&id.name, &id.version))?, "application/json"))
    }

    /// Reads `NAME/TAG`, which from an unknown root looks like the listing of `TAG`.
    fn route_from_root(&self, segments: &[&str]) -> (Route, usize) {
        match self.route(segments) {
            (Route::Listing { name: tag }, used) if used < segments.len() => {
                let name = segments[..segments.len() - used].join("/");
                (Route::Details { name, version: Some(tag) }, segments.len())
            }
            other => other,
        }
    }

    fn render_listing(
        &self,
        request: &PackageRequest<'_>,
        name: &str,
        offer: &Catalogue,
    ) -> (&'static str, String) {
        ("application/json", protocol::listing(request, name, offer))
    }

    fn render_version(
        &self,
        request: &PackageRequest<'_>,
        name: &str,
        _: &str,
        release: &[ListedFile],
    ) -> Option<String> {
        serde_json::to_string(&protocol::manifest(request, name, release.first()?)).ok()
    }

    fn finds_dependencies(&self) -> bool {
        true
    }

    fn is_in_range(&self, range: &str, version: &str) -> bool {
        let parsed = range.parse::<js_semver::Range>().ok().zip(version.parse::<js_semver::Version>().ok());
        parsed.is_some_and(|(range, version)| range.satisfies(&version))
    }

    fn dependencies(&self, listed: &ListedFile, _: &[String]) -> Vec<Need> {
        dependencies::of(listed)
    }

    fn tags<'a>(&self, offer: &'a Catalogue) -> Option<BTreeMap<&'a str, &'a str>> {
        Some(protocol::tags(offer))
    }
}
