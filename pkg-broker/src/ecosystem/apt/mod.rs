//! Debian packages, from an apt archive.

pub(crate) mod protocol;
mod scripts;
mod serve;

use std::future::ready;
use std::io;

use futures_util::future::BoxFuture;
use outgate_policy::{Refusal, Registry};
use url::Url;

pub(crate) use self::serve::Archives;
use super::{Adapter, Listings, Pending, Properties};
use crate::archive::{PackageReader, Scripts};
use crate::fetcher::{CachingFetcher, Wanted};
use crate::lockfile::{Parser, Sample};
use crate::naming::{FileId, encode, is_path};
use crate::protocol::{Route, below};
use crate::serve::{PackageRequest, PkgBroker, ServeResult};
use crate::upstream::Source;

/// The adapter for apt.
pub(super) struct Apt;

impl Adapter for Apt {
    fn properties(&self) -> Properties {
        Properties {
            listings: Listings::None,
            has_many_files: true,
            freezes_listings: false,
            addresses_by_path: true,
            normalises_names: false,
            probes_prefixes: false,
            needs_plain_errors: false,
            self_updating_clients: &[],
            osv_name: Some("debian"),
        }
    }

    fn is_name(&self, name: &str) -> bool {
        is_path(name)
    }

    fn find_install_scripts(
        &self,
        id: &FileId,
        file: &mut dyn PackageReader,
        found: &mut Scripts,
    ) -> io::Result<()> {
        if id.is_package_file() { scripts::find(file, found) } else { Ok(()) }
    }

    fn lockfile_parser(&self, _: &Sample<'_>) -> Option<Parser> {
        None
    }

    /// Takes the whole path, since only the archive's indexes say what it holds.
    fn route(&self, segments: &[&str]) -> (Route, usize) {
        // A flat archive's paths start with `./`.
        let named: Vec<_> = segments.iter().copied().filter(|segment| *segment != ".").collect();
        (Route::Custom { path: named.join("/") }, segments.len())
    }

    fn download_url<'a>(
        &self,
        _: &'a CachingFetcher,
        source: Source<'a>,
        wanted: &'a Wanted,
    ) -> Pending<'a, Url> {
        Box::pin(ready(in_archive(source.registry, &wanted.id.file)))
    }

    /// Gives an index's plain path, since a mirror may leave out the by-hash copies.
    fn fallback_url<'a>(
        &self,
        _: &'a CachingFetcher,
        source: Source<'a>,
        id: &'a FileId,
    ) -> Pending<'a, Option<Url>> {
        let url = (!id.is_package_file()).then(|| in_archive(source.registry, &id.name));
        Box::pin(ready(url.transpose()))
    }

    /// Gives an index no name, so that it is one file whether it was asked for by its path or by its hash.
    fn stored_name<'a>(&self, id: &'a FileId) -> &'a str {
        if id.is_package_file() { &id.file } else { "" }
    }

    fn alias_root_length(&self, segments: &[&str]) -> usize {
        segments.iter().position(|segment| matches!(*segment, "dists" | "pool")).unwrap_or(0)
    }

    fn serve_custom<'a>(
        &self,
        broker: &'a PkgBroker,
        request: &'a PackageRequest<'a>,
        path: &'a str,
    ) -> BoxFuture<'a, ServeResult> {
        Box::pin(broker.in_archive(request, path))
    }
}

/// The URL of a path in an archive. It is encoded as apt does it, since some object stores read a `+` as a space.
fn in_archive(registry: &Registry, path: &str) -> Result<Url, Refusal> {
    let segments: Vec<_> = path.split('/').map(|segment| encode(segment).to_string()).collect();
    below(&registry.url, &segments.join("/"))
}
