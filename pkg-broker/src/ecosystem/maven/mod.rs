//! Java libraries and plug-ins, from a Maven repository, for Maven and Gradle.
//!
//! A package's name is `GROUP/ARTIFACT`, and a pin's paths are the names of its version's files.

mod lockfile;
mod metadata;
mod module;
mod serve;

use std::future::ready;
use std::io;

use futures_util::future::BoxFuture;
use outgate_policy::{Refusal, Registry};
use url::Url;

use super::{Adapter, Listings, Pending, Properties};
use crate::PackageService;
use crate::archive::{PackageReader, Scripts};
use crate::fetcher::{CachingFetcher, Wanted};
use crate::lockfile::{Parser, Sample};
use crate::naming::{FileId, is_plain};
use crate::pins::Pin;
use crate::protocol::{Route, below};
use crate::serve::{PackageRequest, PkgBroker, ServeResult};
use crate::upstream::Source;

/// The adapter for Maven repositories.
pub(super) struct Maven;

impl Adapter for Maven {
    fn properties(&self) -> Properties {
        Properties {
            listings: Listings::None,
            has_many_files: true,
            freezes_listings: false,
            addresses_by_path: true,
            normalises_names: true,
            probes_prefixes: false,
            needs_plain_errors: false,
            self_updating_clients: &[],
            osv_name: Some("maven"),
        }
    }

    fn is_name(&self, name: &str) -> bool {
        name.split_once('/').is_some_and(|(group, artifact)| {
            group.split('.').all(|part| is_plain(part, "-_")) && is_plain(artifact, "-_.+")
        })
    }

    /// Finds nothing, since a library runs no code as it is fetched. A plug-in is code that the build asks for.
    fn find_install_scripts(&self, _: &FileId, _: &mut dyn PackageReader, _: &mut Scripts) -> io::Result<()> {
        Ok(())
    }

    fn lockfile_parser(&self, sample: &Sample<'_>) -> Option<Parser> {
        (sample.contains("<verification-metadata") || sample.name == "verification-metadata.xml")
            .then_some(lockfile::parse)
    }

    /// Takes the whole path, since a group has any number of segments.
    fn route(&self, segments: &[&str]) -> (Route, usize) {
        (Route::Custom { path: segments.join("/") }, segments.len())
    }

    fn alias_root_length(&self, segments: &[&str]) -> usize {
        const LONGEST_ROOT: usize = 3;
        let last = segments.iter().take(LONGEST_ROOT).position(|segment| matches!(*segment, "maven2" | "m2"));
        last.map_or(0, |position| position + 1)
    }

    fn download_url<'a>(
        &self,
        _: &'a CachingFetcher,
        source: Source<'a>,
        wanted: &'a Wanted,
    ) -> Pending<'a, Url> {
        let FileId { name, version, file, .. } = &wanted.id;
        Box::pin(ready(in_repository(source.registry, name, &format!("{version}/{file}"))))
    }

    fn real_file<'a>(
        &self,
        service: &'a PackageService,
        registry: &'a Registry,
        pin: &'a Pin,
        path: &'a str,
    ) -> BoxFuture<'a, Option<FileId>> {
        Box::pin(async move {
            module::files(service, registry, pin)
                .await
                .into_iter()
                .find(|(name, _)| name == path)
                .map(|(_, id)| id)
        })
    }

    /// Holds for a POM too, which would tell a sandbox of a version that is too new.
    fn has_age(&self, _: &FileId) -> bool {
        true
    }

    fn serve_custom<'a>(
        &self,
        broker: &'a PkgBroker,
        request: &'a PackageRequest<'a>,
        path: &'a str,
    ) -> BoxFuture<'a, ServeResult> {
        Box::pin(broker.in_repository(request, path))
    }
}

/// The URL of a path below a package's folder.
fn in_repository(registry: &Registry, name: &str, path: &str) -> Result<Url, Refusal> {
    let (group, artifact) = name.split_once('/').unwrap_or_default();
    below(&registry.url, &format!("{}/{artifact}/{path}", group.replace('.', "/")))
}
