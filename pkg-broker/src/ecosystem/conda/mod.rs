//! conda packages, from a channel. Each channel is one registry.

mod index;
mod lockfile;
mod serve;

use std::future::ready;
use std::io::{self, BufReader, Read};

use futures_util::future::BoxFuture;
use outgate_policy::{Refusal, Registry};
use url::Url;

use super::{Adapter, Listings, Pending, Properties};
use crate::archive::{PackageReader, Scripts, decompressed, walk_tar, walk_zip};
use crate::fetcher::{CachingFetcher, Wanted};
use crate::lockfile::{Parser, Sample};
use crate::naming::{FileId, is_plain, is_version};
use crate::pins::Pin;
use crate::protocol::{Catalogue, ListedFile, Route, below};
use crate::serve::{PackageRequest, PkgBroker, ServeResult};
use crate::upstream::Source;

const INDEX_FILE: &str = "repodata.json";
/// The operating systems that a channel's folders are named for, as in `linux-64`.
const SYSTEMS: [&str; 7] = ["linux", "osx", "win", "freebsd", "zos", "emscripten", "wasi"];

/// The adapter for conda.
pub(super) struct Conda;

impl Adapter for Conda {
    fn properties(&self) -> Properties {
        Properties {
            listings: Listings::Files,
            has_many_files: true,
            freezes_listings: false,
            addresses_by_path: true,
            normalises_names: false,
            probes_prefixes: false,
            needs_plain_errors: false,
            self_updating_clients: &[],
            osv_name: None,
        }
    }

    fn is_name(&self, name: &str) -> bool {
        is_plain(name, "-_.")
    }

    fn find_install_scripts(
        &self,
        id: &FileId,
        file: &mut dyn PackageReader,
        found: &mut Scripts,
    ) -> io::Result<()> {
        if id.file.ends_with(".conda") {
            let is_payload = |name: &[u8]| name.ends_with(b".tar.zst");
            walk_zip(file, is_payload, |_, member| {
                find_link_scripts(decompressed(".zst", BufReader::new(member))?, found)
            })
        } else {
            find_link_scripts(decompressed(&id.file, file)?, found)
        }
    }

    fn lockfile_parser(&self, sample: &Sample<'_>) -> Option<Parser> {
        let is_pixi = sample.has_line("environments:") && sample.has_line("packages:");
        let is_conda_lock = sample.has_line("content_hash:") && sample.has_line("package:");
        if sample.has_line(lockfile::EXPLICIT) {
            Some(lockfile::parse_explicit)
        } else if is_pixi || sample.name == "pixi.lock" {
            Some(lockfile::parse_pixi)
        } else if is_conda_lock || sample.name.contains("conda-lock.y") {
            Some(lockfile::parse_conda_lock)
        } else {
            None
        }
    }

    fn route(&self, segments: &[&str]) -> (Route, usize) {
        match segments {
            [.., platform, INDEX_FILE] if is_platform(platform) => {
                (Route::Custom { path: (*platform).to_owned() }, 2)
            }
            [.., platform, file] if is_platform(platform) => match name_and_version(file) {
                Some((name, version)) => (Route::file(name, version, &format!("{platform}/{file}")), 2),
                // Clients try the compressed, sharded and trimmed forms of the index before the plain one.
                None => (Route::Aside, 2),
            },
            [.., "notices.json" | "channeldata.json" | "terms.json" | "tos.json"] => (Route::Aside, 1),
            _ => (Route::Unknown, 0),
        }
    }

    /// A host has many channels, so the path must name this one.
    fn may_come_by_alias(&self, registry: &Registry, segments: &[&str]) -> bool {
        let channel = registry.url.path().trim_matches('/').rsplit('/').next().unwrap_or_default();
        let prefix = &segments[..segments.len() - self.route(segments).1];
        prefix.last().is_some_and(|named| *named == channel || *named == registry.name)
    }

    fn download_url<'a>(
        &self,
        _: &'a CachingFetcher,
        source: Source<'a>,
        wanted: &'a Wanted,
    ) -> Pending<'a, Url> {
        Box::pin(ready(below(&source.registry.url, &wanted.id.file.replace('+', "%2B"))))
    }

    fn listed_file(
        &self,
        _: &Pin,
        file: &str,
        release: Vec<ListedFile>,
    ) -> Result<Option<ListedFile>, Refusal> {
        Ok(release.into_iter().find(|listed| listed.name == file))
    }

    fn for_this_platform<'a>(&self, files: &'a [ListedFile], _: Option<u64>) -> Vec<&'a ListedFile> {
        files.iter().filter(|file| own_platforms().iter().any(|own| is_in(&file.name, own))).collect()
    }

    fn listing_from_index<'a>(
        &self,
        fetcher: &'a CachingFetcher,
        source: Source<'a>,
        name: &'a str,
    ) -> Option<Pending<'a, Option<Catalogue>>> {
        Some(Box::pin(async move {
            let mut files = Vec::new();
            for platform in own_platforms() {
                if let Some(index) = index::Index::current(fetcher, source, platform).await?.as_ref() {
                    files.extend(index.files_of(name).map_err(outgate_brokers::storage_failed)?);
                }
            }
            Ok((!files.is_empty()).then(|| Catalogue::of(files)))
        }))
    }

    fn serve_custom<'a>(
        &self,
        broker: &'a PkgBroker,
        request: &'a PackageRequest<'a>,
        platform: &'a str,
    ) -> BoxFuture<'a, ServeResult> {
        Box::pin(broker.channel_index(request, platform))
    }
}

/// The folders of a channel from which Linux on this processor installs.
fn own_platforms() -> [&'static str; 2] {
    [if cfg!(target_arch = "aarch64") { "linux-aarch64" } else { "linux-64" }, "noarch"]
}

fn is_platform(folder: &str) -> bool {
    let is_system = |(system, processor): (&str, &str)| SYSTEMS.contains(&system) && is_plain(processor, "");
    folder == "noarch" || folder.split_once('-').is_some_and(is_system)
}

/// Whether a path is in a platform's folder.
fn is_in(path: &str, platform: &str) -> bool {
    path.split_once('/').is_some_and(|(folder, _)| folder == platform)
}

/// Reads `NAME-VERSION-BUILD.conda` or `NAME-VERSION-BUILD.tar.bz2`.
fn name_and_version(file_name: &str) -> Option<(&str, &str)> {
    let stem = file_name.strip_suffix(".conda").or_else(|| file_name.strip_suffix(".tar.bz2"))?;
    let (rest, build) = stem.rsplit_once('-')?;
    let (name, version) = rest.rsplit_once('-')?;
    (is_plain(name, "-_.") && is_version(version) && is_plain(build, "_.+")).then_some((name, version))
}

/// conda runs `bin/.NAME-pre-link.sh` and `bin/.NAME-post-link.sh` as it installs.
fn find_link_scripts(tar: impl Read, found: &mut Scripts) -> io::Result<()> {
    walk_tar(tar, |path, _| {
        if let [.., "bin", name] = path {
            found.extend(
                ["pre-link", "post-link"].into_iter().filter(|kind| name.ends_with(&format!("-{kind}.sh"))),
            );
        }
        Ok(())
    })
}
