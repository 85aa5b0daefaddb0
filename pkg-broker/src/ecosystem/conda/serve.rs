//! Gives a client a channel's index, with only the records that it may install.

use std::io::{self, Write};
use std::sync::Arc;

use outgate_brokers::{Permit, storage_failed};
use outgate_net::Secrets;
use outgate_policy::{Ecosystem, Reason, Refusal};
use outgate_trace::{Entry, EventKind, field};
use tokio::task::block_in_place;

use super::index::Index;
use super::{is_in, own_platforms};
use crate::cache;
use crate::naming::{FileId, package_url};
use crate::protocol::ListedFile;
use crate::serve::{PackageRequest, PkgBroker, ServeResult};
use crate::spool::Spool;
use crate::upstream::Source;

impl PkgBroker {
    pub(super) async fn channel_index(&self, request: &PackageRequest<'_>, platform: &str) -> ServeResult {
        let target = package_url(Ecosystem::Conda, platform, "");
        let entry = Entry::new(EventKind::PkgMetadata, target).rule(&request.registry.id);
        let turn = self.large_responses.clone().acquire_owned().await.ok();
        let permit;
        let body = if self.records() {
            permit = self.permit_unpinned(request, entry, platform, "").await?;
            self.allowed_records(request.unpinned_source(&permit), platform, &permit).await
        } else {
            permit = self.permit(request, entry.reason("pinned")).await?;
            permit.note(field::HIDDEN, Reason::PackageNotPinned.code());
            self.pinned_records(request.source(&permit), platform).await
        };
        let body = body.map_err(|refusal| permit.fail(refusal))?;
        Ok(request.respond_with_document("application/json", body, turn, permit))
    }

    async fn pinned_records(&self, source: Source<'_>, platform: &str) -> Result<Arc<Spool>, Refusal> {
        let service = &self.package_service;
        let mut names =
            Vec::from_iter(service.pins.starting_with(source.registry, "").into_iter().map(|pin| &pin.name));
        names.sort();
        names.dedup();
        let mut writer = self.index_writer(platform);
        for name in names.into_iter().filter(|_| own_platforms().contains(&platform)) {
            let mut pins = service.pins.versions(source.registry, name);
            pins.retain(|pin| pin.paths.iter().any(|path| is_in(path, platform)));
            for file in &service.fetcher.releases(source, &pins).await?.files {
                if is_in(&file.name, platform) && pins.iter().any(|pin| pin.may_match(file)) {
                    writer.add(file).map_err(storage_failed)?;
                }
            }
        }
        writer.finish().map_err(storage_failed)
    }

    async fn allowed_records(
        &self,
        source: Source<'_>,
        platform: &str,
        permit: &Permit,
    ) -> Result<Arc<Spool>, Refusal> {
        let service = &self.package_service;
        let index = Index::current(&service.fetcher, source, platform).await?;
        let Some(index) = index.as_ref() else {
            return self.index_writer(platform).finish().map_err(storage_failed);
        };
        if service.needs_date(&FileId::new(Ecosystem::Conda, platform, "", "")) {
            permit.note(field::HIDDEN, Reason::PublishedTooLate.code());
        }
        let render = || {
            let mut writer = self.index_writer(platform);
            for name in index.names().filter(|name| !source.registry.excludes(name)) {
                for file in index.files_of(name)? {
                    let id = FileId::new(Ecosystem::Conda, name, &file.version, &file.name);
                    if service.screen(&id).and_then(|()| service.judge_age(&id, file.published)).is_ok() {
                        writer.add(&file)?;
                    }
                }
            }
            writer.finish()
        };
        let key =
            format!("conda offer {} {} {}", index.id(), self.sandbox.policy.digest, service.profile.name);
        let load = async |_| block_in_place(render).map_err(storage_failed);
        // What `min_age` allows changes with time.
        cache::get_or_load(&key, Some(service.fetcher.active_since()), load).await
    }

    fn index_writer<'a>(&self, platform: &'a str) -> IndexWriter<'a> {
        let upstream = &self.package_service.fetcher.upstream;
        let [older, newer] = [(); 2].map(|()| Spool::new(&upstream.folder));
        IndexWriter { platform, secrets: upstream.vault.current(), older, newer }
    }
}

/// Writes an index, in which each of the two package formats has an object of its own.
struct IndexWriter<'a> {
    platform: &'a str,
    secrets: Arc<Secrets>,
    /// The members for `.tar.bz2` files, each after a comma.
    older: Spool,
    /// The same for `.conda` files.
    newer: Spool,
}

impl IndexWriter<'_> {
    fn add(&mut self, file: &ListedFile) -> io::Result<()> {
        let Some(record) = file.metadata.as_ref().and_then(|metadata| metadata.text()) else { return Ok(()) };
        let name = file.name.rsplit('/').next().unwrap_or_default();
        let members = if name.ends_with(".conda") { &mut self.newer } else { &mut self.older };
        members.write_all(self.secrets.scrub(format!(",\"{name}\":{record}")).as_bytes())
    }

    fn finish(self) -> io::Result<Arc<Spool>> {
        let mut whole = self.older.another();
        write!(whole, "{{\"info\":{{\"subdir\":\"{}\"}},\"repodata_version\":1", self.platform)?;
        for (key, members) in [("packages", &self.older), ("packages.conda", &self.newer)] {
            write!(whole, ",\"{key}\":{{")?;
            let mut members = members.reader();
            io::BufRead::skip_until(&mut members, b',')?;
            io::copy(&mut members, &mut whole)?;
            write!(whole, "}}")?;
        }
        write!(whole, "}}")?;
        Ok(Arc::new(whole))
    }
}
