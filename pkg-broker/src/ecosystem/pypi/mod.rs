//! Python packages, from an index with the simple repository API.

mod metadata;
mod pdm;
mod pinning;
mod pipfile;
mod platform;
mod poetry;
mod protocol;
mod pylock;
mod render;
pub(crate) mod requirements;
mod resolve;
mod separate_metadata;
mod uv;

use std::future::ready;
use std::io;

use futures_util::future::BoxFuture;
use hyper::header::{ACCEPT, USER_AGENT};
use outgate_policy::{Reason, Refusal, Registry};
use url::Url;

pub use self::pinning::{Project, PythonTarget};
pub(crate) use self::platform::{for_this_platform, runs_here};
pub(crate) use self::protocol::{admits, name_and_version, normalise, requirement};
use super::{Adapter, DocumentRequest, Listings, Pending, Properties};
use crate::archive::{PackageReader, Scripts};
use crate::fetcher::{self, CachingFetcher, Wanted};
use crate::lockfile::{Parser, Sample};
use crate::naming::{FileId, is_plain};
use crate::pins::Pin;
use crate::protocol::{Catalogue, ListedFile, Route, below, join};
use crate::serve::{PackageRequest, PkgBroker, ServeResult};
use crate::upstream::{Document, Source};

/// The adapter for Python.
pub(super) struct Pypi;

impl Adapter for Pypi {
    fn properties(&self) -> Properties {
        Properties {
            listings: Listings::Files,
            has_many_files: true,
            freezes_listings: false,
            addresses_by_path: false,
            normalises_names: true,
            probes_prefixes: false,
            needs_plain_errors: false,
            self_updating_clients: &["pip", "pdm"],
            osv_name: Some("pypi"),
        }
    }

    fn is_name(&self, name: &str) -> bool {
        is_plain(name, "-_.")
    }

    /// Counts every source archive, since a build backend runs on it whatever it holds.
    fn find_install_scripts(
        &self,
        id: &FileId,
        _: &mut dyn PackageReader,
        found: &mut Scripts,
    ) -> io::Result<()> {
        if !id.file.ends_with(".whl") && id.is_package_file() {
            found.insert("sdist");
        }
        Ok(())
    }

    fn lockfile_parser(&self, sample: &Sample<'_>) -> Option<Parser> {
        if sample.contains("\"pipfile-spec\"") || sample.name == "pipfile.lock" {
            Some(pipfile::parse)
        } else if sample.has_key("content_hash", '=')
            || sample.has_key("lock_version", '=')
            || sample.name == "pdm.lock"
        {
            Some(pdm::parse)
        } else if sample.has_key("content-hash", '=') || sample.has_key("python-versions", '=') {
            Some(poetry::parse)
        } else if sample.has_key("lock-version", '=') || sample.has_line("[[packages]]") {
            Some(pylock::parse)
        } else if sample.has_key("requires-python", '=')
            || sample.has_line("source = {")
            || sample.name == "uv.lock"
        {
            Some(uv::parse)
        } else {
            (sample.name == "poetry.lock").then_some(poetry::parse)
        }
    }

    fn route(&self, segments: &[&str]) -> (Route, usize) {
        protocol::route(segments)
    }

    fn download_url<'a>(&self, _: &'a CachingFetcher, _: Source<'a>, wanted: &'a Wanted) -> Pending<'a, Url> {
        let url = wanted.listed.as_ref().and_then(|listed| listed.url.clone());
        Box::pin(ready(url.ok_or_else(|| fetcher::unlisted(&wanted.id.url()))))
    }

    /// Always holds, since only the listing says where a file is.
    fn needs_listing(&self, _: bool) -> bool {
        true
    }

    fn listed_file(
        &self,
        pin: &Pin,
        file: &str,
        release: Vec<ListedFile>,
    ) -> Result<Option<ListedFile>, Refusal> {
        if release.is_empty() {
            return Err(fetcher::unlisted(&pin.url()));
        }
        let listed =
            release.iter().filter(|listed| listed.name == file).min_by_key(|listed| !pin.may_match(listed));
        match listed {
            Some(listed) if pin.may_match(listed) => Ok(Some(listed.clone())),
            Some(listed) if !release.iter().any(|other| pin.may_match(other)) => {
                Err(fetcher::mismatch(&pin.url(), listed.hash.as_ref()))
            }
            Some(_) | None => Err(crate::admit::other_file(pin)),
        }
    }

    fn for_this_platform<'a>(&self, files: &'a [ListedFile], python: Option<u64>) -> Vec<&'a ListedFile> {
        for_this_platform(files, python)
    }

    fn listing_request(&self, registry: &Registry, name: &str) -> DocumentRequest {
        Ok((below(&registry.url, &format!("{name}/"))?, protocol::ACCEPT))
    }

    fn read_listing(&self, listing: &Document) -> Option<Catalogue> {
        protocol::files(listing).map(Catalogue::of)
    }

    fn attestations_request(
        &self,
        registry: &Registry,
        id: &FileId,
        listed: Option<&ListedFile>,
    ) -> DocumentRequest {
        let url = match listed.and_then(|listed| listed.provenance.clone()) {
            Some(url) => url,
            None => join(&registry.url, &protocol::provenance_path(id))?,
        };
        Ok((url, protocol::ACCEPT_PROVENANCE))
    }

    fn is_attested_subject(&self, id: &FileId, subject: &str) -> bool {
        normalise(subject) == normalise(&id.file)
    }

    fn render_listing(
        &self,
        request: &PackageRequest<'_>,
        name: &str,
        offer: &Catalogue,
    ) -> (&'static str, String) {
        if request.has_header(ACCEPT, |accept| accept.contains(protocol::JSON)) {
            (protocol::JSON, render::json_listing(&links(request), name, &offer.files).to_string())
        } else {
            ("text/html; charset=utf-8", render::html_listing(&links(request), &offer.files))
        }
    }

    fn render_version(
        &self,
        request: &PackageRequest<'_>,
        name: &str,
        version: &str,
        release: &[ListedFile],
    ) -> Option<String> {
        (!release.is_empty()).then(|| render::details(&links(request), name, version, release).to_string())
    }

    fn stand_in(&self, request: &PackageRequest<'_>, name: &str, refusal: &Refusal) -> Option<ListedFile> {
        let is_pip = request.has_header(USER_AGENT, |agent| agent.starts_with("pip/"));
        let is_about_the_package = refusal.reason.is_denial() && refusal.reason != Reason::NameInvalid;
        (is_pip && is_about_the_package).then(|| render::stand_in(name, refusal.reason))
    }

    fn mark_of_hidden(&self, request: &PackageRequest<'_>, name: &str, reason: Reason) -> Option<ListedFile> {
        request
            .has_header(USER_AGENT, |agent| agent.starts_with("pip/"))
            .then(|| render::mark_of_hidden(name, reason))
    }

    fn finds_dependencies(&self) -> bool {
        true
    }

    /// Answers the request for a wheel's metadata.
    fn serve_custom<'a>(
        &self,
        broker: &'a PkgBroker,
        request: &'a PackageRequest<'a>,
        wheel: &'a str,
    ) -> BoxFuture<'a, ServeResult> {
        Box::pin(broker.wheel_metadata(request, wheel))
    }

    fn is_stand_in(&self, version: &str) -> bool {
        render::is_stand_in(version)
    }
}

fn links<'a>(request: &'a PackageRequest<'_>) -> render::Links<'a> {
    render::Links { base: &request.base, own_host: (!request.is_mirror).then_some(request.registry) }
}
