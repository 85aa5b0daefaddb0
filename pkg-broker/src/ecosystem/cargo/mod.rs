//! Rust crates, from a sparse index.

mod dependencies;
mod lockfile;
mod protocol;
mod scripts;

use std::io;

use futures_util::future::BoxFuture;
use outgate_brokers::http;
use outgate_policy::{Refusal, Registry};
use url::Url;

use super::{Adapter, DocumentRequest, Listings, Pending, Properties};
use crate::Need;
use crate::archive::{PackageReader, Scripts};
use crate::fetcher::{CachingFetcher, Wanted};
use crate::lockfile::{Parser, Sample};
use crate::naming::{FileId, is_plain};
use crate::protocol::{Catalogue, ListedFile, Route, below};
use crate::serve::{PackageRequest, PkgBroker, ServeResult, typed};
use crate::upstream::{self, Document, Source};

/// The adapter for cargo.
pub(super) struct Cargo;

impl Adapter for Cargo {
    fn properties(&self) -> Properties {
        Properties {
            listings: Listings::Files,
            has_many_files: false,
            freezes_listings: true,
            addresses_by_path: false,
            normalises_names: false,
            probes_prefixes: false,
            needs_plain_errors: false,
            self_updating_clients: &[],
            osv_name: Some("crates"),
        }
    }

    fn is_name(&self, name: &str) -> bool {
        is_plain(name, "-_")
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
        (sample.name == "cargo.lock" || sample.has_line("[[package]]")).then_some(lockfile::parse)
    }

    fn route(&self, segments: &[&str]) -> (Route, usize) {
        protocol::route(segments)
    }

    fn download_url<'a>(
        &self,
        fetcher: &'a CachingFetcher,
        source: Source<'a>,
        wanted: &'a Wanted,
    ) -> Pending<'a, Url> {
        Box::pin(async move {
            let template = download_template(fetcher, source).await?;
            protocol::download_url(source.registry, &template, &wanted.id, wanted.expected.hashes())
        })
    }

    fn source_url(&self, source: &str) -> Option<Url> {
        sparse_index_of(source)
            .or_else(|| source.trim_start_matches("sparse+").trim_start_matches("registry+").parse().ok())
    }

    fn finds_dependencies(&self) -> bool {
        true
    }

    fn is_in_range(&self, range: &str, version: &str) -> bool {
        let parsed = range.parse::<semver::VersionReq>().ok().zip(version.parse::<semver::Version>().ok());
        parsed.is_some_and(|(range, version)| range.matches(&version))
    }

    fn dependencies(&self, listed: &ListedFile, features: &[String]) -> Vec<Need> {
        dependencies::of(listed, features)
    }

    fn listing_request(&self, registry: &Registry, name: &str) -> DocumentRequest {
        Ok((below(&registry.url, &protocol::index_path(name))?, "*/*"))
    }

    fn read_listing(&self, listing: &Document) -> Option<Catalogue> {
        protocol::files(listing).map(Catalogue::of)
    }

    fn render_listing(&self, _: &PackageRequest<'_>, _: &str, offer: &Catalogue) -> (&'static str, String) {
        ("text/plain", protocol::listing(&offer.files))
    }

    /// Answers the request for the index's `config.json`.
    fn serve_custom<'a>(
        &self,
        broker: &'a PkgBroker,
        request: &'a PackageRequest<'a>,
        _: &'a str,
    ) -> BoxFuture<'a, ServeResult> {
        Box::pin(async move {
            broker.sandbox.record(request.context, request.entry.clone())?;
            Ok(typed("application/json", http::full(protocol::config(&request.base).to_string())))
        })
    }
}

/// The pattern of a registry's download URLs, which its `config.json` gives.
async fn download_template(fetcher: &CachingFetcher, source: Source<'_>) -> Result<String, Refusal> {
    let url = below(&source.registry.url, protocol::CONFIG_FILE)?;
    let get = async {
        let config = fetcher.upstream.document(source, &url, "application/json").await?;
        protocol::download_template(&config.ok_or_else(|| upstream::failed(&url, "is not there"))?)
    };
    fetcher.download_templates.once(&source.registry.name, get).await
}

/// The sparse index that cargo uses for a lockfile's `source`, if that is cargo's default registry.
///
/// Cargo.lock names that registry by its git index, `HOST-index` in the Rust project's account,
/// though cargo reads it from `index.HOST`.
pub fn sparse_index_of(source: &str) -> Option<Url> {
    let git_index: Url = source.trim_start_matches("registry+").parse().ok()?;
    let host = git_index.path().strip_prefix("/rust-lang/")?.strip_suffix("-index")?;
    let is_default = git_index.host_str() == Some("github.com") && is_plain(host, ".");
    format!("https://index.{host}/").parse().ok().filter(|_| is_default)
}
