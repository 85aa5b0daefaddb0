//! Go modules, from a module proxy.

mod go_mod;
mod h1;
mod lockfile;
pub(super) mod protocol;
mod toolchains;

use std::future::ready;
use std::io;

use futures_util::future::BoxFuture;
use outgate_policy::{Refusal, Registry};
use url::Url;

pub use self::go_mod::GoMod;
pub(crate) use self::h1::{go_mod_hash, go_module_hash};
pub(crate) use self::protocol::MOD_FILE;
use super::{Adapter, DocumentRequest, Listings, Pending, Properties};
use crate::archive::{PackageReader, Scripts};
use crate::fetcher::{CachingFetcher, Wanted};
use crate::hash::{Algorithm, Expected};
use crate::lockfile::{Parser, Sample};
use crate::naming::{FileId, is_path};
use crate::protocol::{Catalogue, ListedFile, Route, below};
use crate::serve::{PackageRequest, PkgBroker, ServeResult};
use crate::upstream::{self, Document, Source};
use crate::{Hash, PackageService};

/// The adapter for Go.
pub(super) struct Go;

impl Adapter for Go {
    fn properties(&self) -> Properties {
        Properties {
            listings: Listings::Versions { files: &[MOD_FILE, ""] },
            has_many_files: false,
            freezes_listings: false,
            addresses_by_path: false,
            normalises_names: false,
            probes_prefixes: true,
            needs_plain_errors: true,
            self_updating_clients: &[],
            osv_name: Some("go"),
        }
    }

    fn is_name(&self, name: &str) -> bool {
        is_path(name)
    }

    /// Finds nothing, since go runs none of a module's code to fetch or build it.
    fn find_install_scripts(&self, _: &FileId, _: &mut dyn PackageReader, _: &mut Scripts) -> io::Result<()> {
        Ok(())
    }

    fn lockfile_parser(&self, sample: &Sample<'_>) -> Option<Parser> {
        let is_sum_line =
            sample.first_line().split_whitespace().nth(2).is_some_and(|hash| hash.starts_with("h1:"));
        (is_sum_line || sample.name.ends_with(".sum")).then_some(lockfile::parse)
    }

    fn route(&self, segments: &[&str]) -> (Route, usize) {
        (protocol::route(segments), segments.len())
    }

    fn download_url<'a>(
        &self,
        _: &'a CachingFetcher,
        source: Source<'a>,
        wanted: &'a Wanted,
    ) -> Pending<'a, Url> {
        Box::pin(ready(below(&source.registry.url, &protocol::file_path(&wanted.id))))
    }

    fn pin_algorithm(&self, file: &str) -> Algorithm {
        protocol::algorithm_of(file)
    }

    /// Holds for a `go.mod` too, which would tell a sandbox of a version that is too new.
    fn has_age(&self, _: &FileId) -> bool {
        true
    }

    fn expected_unpinned<'a>(
        &self,
        service: &'a PackageService,
        source: Source<'a>,
        id: &'a FileId,
        _: &'a ListedFile,
    ) -> Pending<'a, Expected> {
        Box::pin(async move {
            Ok(match checksum(&service.fetcher, source, id).await? {
                Some(hash) => Expected::AllOf(vec![hash]),
                None => Expected::FirstUse(protocol::algorithm_of(&id.file)),
            })
        })
    }

    fn finds_dependencies(&self) -> bool {
        true
    }

    /// Answers a request to the checksum database.
    fn serve_custom<'a>(
        &self,
        broker: &'a PkgBroker,
        request: &'a PackageRequest<'a>,
        path: &'a str,
    ) -> BoxFuture<'a, ServeResult> {
        Box::pin(ready(broker.toolchain_checksums(request, path)))
    }

    fn spell_version(&self, version: &str) -> String {
        format!("v{}", version.trim_start_matches('v'))
    }

    fn listing_request(&self, registry: &Registry, name: &str) -> DocumentRequest {
        Ok((below(&registry.url, &format!("{}/@v/list", protocol::escape(name)))?, "*/*"))
    }

    fn read_listing(&self, listing: &Document) -> Option<Catalogue> {
        Some(Catalogue::of(protocol::versions(&listing.text)))
    }

    fn version_request(&self, registry: &Registry, name: &str, query: Option<&str>) -> DocumentRequest {
        Ok((below(&registry.url, &protocol::info_path(name, query))?, "application/json"))
    }

    fn read_version(&self, info: &Document) -> Option<ListedFile> {
        protocol::read_info(&info.text)
    }

    fn render_version(
        &self,
        _: &PackageRequest<'_>,
        _: &str,
        _: &str,
        release: &[ListedFile],
    ) -> Option<String> {
        release.first().map(protocol::info)
    }
}

/// What the registry's checksum database says of a file. `None` if there is no such database.
async fn checksum(
    fetcher: &CachingFetcher,
    source: Source<'_>,
    id: &FileId,
) -> Result<Option<Hash>, Refusal> {
    let Some(database) = &source.registry.checksums else { return Ok(None) };
    let url = below(database, &protocol::lookup_path(id))?;
    let answer = fetcher.upstream.document(source, &url, "*/*").await?;
    let lines = answer.iter().flat_map(|answer| answer.text.lines()).filter_map(protocol::parse_sum_line);
    let mut hashes = lines
        .filter(|(name, version, _)| (*name, *version) == (&id.name, &id.version))
        .map(|(.., hash)| hash);
    let hash = hashes.find(|hash| hash.algorithm == protocol::algorithm_of(&id.file));
    hash.map(Some).ok_or_else(|| upstream::failed(&url, "has no checksum for this version"))
}
