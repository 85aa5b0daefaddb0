//! Serves an apt archive along its chain of hashes: a Release file is pinned, it vouches for the
//! indexes, and they vouch for each .deb. All pass unchanged, so apt checks the signature as ever.

use std::collections::HashMap;
use std::io::Read;
use std::sync::Arc;

use outgate_brokers::Permit;
use outgate_brokers::storage_failed;
use outgate_policy::{Ecosystem, Reason, Refusal, Registry, Subject};
use outgate_trace::{Entry, EventKind};

use super::protocol as apt;
use super::protocol::{Deb, Suite};
use crate::cache::{self, Cached};
use crate::fetcher::{Slots, Wanted};
use crate::hash::Expected;
use crate::naming::{FileId, is_path, package_url};
use crate::serve::download::Basis;
use crate::serve::{PackageRequest, PkgBroker, ServeResult};
use crate::upstream::{self, Source};
use crate::{Hash, archive};

/// What has been read of a sandbox's archives.
#[derive(Default)]
pub(crate) struct Archives {
    /// `None` for one that the archive doesn't have.
    roots: Slots<Option<Wanted>>,
    suites: Slots<Arc<Suite>>,
}

impl Archives {
    pub(crate) fn forget(&self) {
        self.suites.forget_all();
    }
}

impl PkgBroker {
    pub(super) async fn in_archive(&self, request: &PackageRequest<'_>, path: &str) -> ServeResult {
        let registry = request.registry;
        let entry = |target: String| Entry::new(EventKind::PkgDownload, target).rule(&registry.id);
        let by_path = entry(package_url(Ecosystem::Apt, path, ""));
        if !is_path(path) {
            return Err(self.refuse_route(request));
        }
        if apt::is_source(path) {
            let fix = "install the binary package, or pin the file under [[packages.files]]";
            return Err(self.sandbox.refuse(
                request.context,
                by_path,
                Refusal::new(Reason::SourcePackage, "source packages are not served", fix),
            ));
        }
        if let Some(wanted) = self.pinned_paths(registry, |pinned| pinned == path).pop() {
            let entry = entry(wanted.id.url());
            self.screen(request, &entry, &wanted.id)?;
            let permit = self.permit(request, entry.reason("pinned")).await?;
            let wanted = self.without_advisory(request.source(&permit), wanted).await;
            return self.deliver(request, wanted, Basis::Pin, permit).await;
        }

        let is_above = |root: &str| path.starts_with(apt::folder_of(root));
        let has_pinned_root =
            !self.pinned_paths(registry, |root| apt::is_root(root) && is_above(root)).is_empty();
        if !self.records() && (apt::is_binary(path) || !has_pinned_root) {
            return Err(self.not_pinned(request, by_path, path, ""));
        }
        if apt::is_root(path) && !has_pinned_root {
            let permit = self.permit_unpinned(request, by_path, path, "").await?;
            return match self.root(request.unpinned_source(&permit), path).await.transpose() {
                Some(wanted) => self.deliver(request, wanted, Basis::FirstUse, permit).await,
                None => Ok(absent(&permit)),
            };
        }

        // Finding out what a path holds may take an index from the archive, so it has a decision of its own.
        let permit =
            self.permit(request, Entry { kind: EventKind::PkgMetadata, ..by_path }.reason("indexed")).await?;
        let wanted = match apt::is_binary(path) {
            true => self.deb(request.source(&permit), path).await.map(Some),
            false => self.index(request.source(&permit), path).await,
        };
        let Some(wanted) = wanted.map_err(|refusal| permit.fail(refusal))? else {
            return Ok(absent(&permit));
        };
        permit.succeed("served");
        drop(permit);
        let entry = entry(wanted.id.url());
        self.screen(request, &entry, &wanted.id)?;
        let permit = self.permit(request, entry.reason("indexed")).await?;
        let wanted = self.without_advisory(request.source(&permit), wanted).await;
        self.deliver(request, wanted, Basis::FirstUse, permit).await
    }

    /// Refuses a .deb if an advisory for the archive's release affects its source package.
    async fn without_advisory(&self, source: Source<'_>, wanted: Wanted) -> Result<Wanted, Refusal> {
        let service = &self.package_service;
        let subject = Subject { name: apt::source_package(&wanted.id), ..wanted.id.subject() };
        if wanted.id.is_package_file() && service.advisories.mention(Ecosystem::Apt, subject.name) {
            let suites = self.suites(source, |_| true).await?;
            let releases = Vec::from_iter(suites.iter().filter_map(|suite| suite.release.clone()));
            service.advisories.decide(service.rules(), subject, &releases)?;
        }
        Ok(wanted)
    }

    /// The latest comes last.
    fn pinned_paths(&self, registry: &Registry, is_wanted: impl Fn(&str) -> bool) -> Vec<Wanted> {
        let mut found = Vec::new();
        for pin in self.package_service.pins.starting_with(registry, "") {
            let paths = pin.paths.iter().filter(|path| is_wanted(path));
            found.extend(paths.filter_map(|path| Some(Wanted::new(pin.id(path), pin.expected(path)?))));
        }
        found.sort_by(|a, b| a.id.version.cmp(&b.id.version));
        found
    }

    /// The archive is asked once in a sandbox's life, so that all it installs is from one moment.
    async fn root(&self, source: Source<'_>, path: &str) -> Result<Option<Wanted>, Refusal> {
        let registry = source.registry;
        let fetcher = &self.package_service.fetcher;
        let get = async {
            if let Some((id, hashes)) = self.first_uses.all(registry, |id| id.file == path).pop() {
                return Ok(Some(Wanted::new(id, Expected::AllOf(hashes))));
            }
            let url = super::in_archive(registry, path)?;
            let Some(fetched) = fetcher.upstream.raw_document(source, &url, None).await? else {
                return Ok(None);
            };
            let bytes = fetched.body.read(0..fetched.body.size()).map_err(storage_failed)?;
            let hash = Hash::sha256_of(&bytes);
            let date = Suite::read(path, &String::from_utf8_lossy(&bytes)).date;
            let wanted = Wanted::new(
                apt::index_id(path, path, &hash, date.or(fetched.modified)),
                Expected::AllOf(vec![hash]),
            );
            fetcher.keep(registry, &wanted, &bytes).map(|()| Some(wanted))
        };
        self.archives.roots.once(&format!("{} {path}", registry.name), get).await
    }

    /// Of the Release files that the sandbox has, the latest in each folder that is wanted.
    async fn suites(
        &self,
        source: Source<'_>,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<Arc<Suite>>, Refusal> {
        let is_release =
            |path: &str| apt::is_root(path) && !path.ends_with(".gpg") && is_wanted(apt::folder_of(path));
        let recorded = self.first_uses.all(source.registry, |id| is_release(&id.file));
        let recorded = recorded.into_iter().map(|(id, hashes)| Wanted::new(id, Expected::AllOf(hashes)));
        let roots = recorded.chain(self.pinned_paths(source.registry, is_release));
        let latest: std::collections::BTreeMap<_, _> =
            roots.map(|root| (apt::folder_of(&root.id.file).to_owned(), root)).collect();

        let mut suites = Vec::new();
        for root in latest.into_values() {
            let read = async {
                let stored = self.package_service.fetcher.file(source, &root).await?;
                let mut bytes = Vec::new();
                stored
                    .file
                    .reader()
                    .and_then(|mut reader| reader.read_to_end(&mut bytes))
                    .map_err(storage_failed)?;
                Ok(Arc::new(Suite::read(&root.id.file, &String::from_utf8_lossy(&bytes))))
            };
            suites.push(
                self.archives
                    .suites
                    .once(&format!("{} {}", source.registry.name, root.id.url()), read)
                    .await?,
            );
        }
        Ok(suites)
    }

    async fn index(&self, source: Source<'_>, path: &str) -> Result<Option<Wanted>, Refusal> {
        let suites = self.suites(source, |folder| path.starts_with(folder)).await?;
        Ok(suites.iter().find_map(|suite| vouched(suite, path)))
    }

    /// The indexes that apt has fetched come first. A mirror may not carry the others at all.
    async fn deb(&self, source: Source<'_>, path: &str) -> Result<Wanted, Refusal> {
        let suites = self.suites(source, |_| true).await?;
        let fetched = self.first_uses.all(source.registry, |id| !apt::is_binary(&id.file));
        let mut indexes = Vec::new();
        for suite in &suites {
            for forms in suite.indexes_for(path) {
                let known = forms.iter().find(|form| fetched.iter().any(|(id, _)| id.name == **form));
                indexes.extend(known.or(forms.first()).map(|form| (known.is_none(), suite, form.clone())));
            }
        }
        indexes.sort_by_key(|(is_new, ..)| *is_new);
        let mut first_failure = None;
        for (_, suite, index) in indexes {
            match self.packages(source, suite, &index).await.as_ref().map(|packages| packages.get(path)) {
                Ok(Some(Deb { name, version, hashes })) => {
                    let wanted = Wanted::new(
                        FileId::new(Ecosystem::Apt, name, version, path),
                        Expected::AllOf(hashes.clone()),
                    );
                    return Ok(Wanted { dated: suite.date, ..wanted });
                }
                Ok(None) => {}
                Err(refusal) => _ = first_failure.get_or_insert(refusal.clone()),
            }
        }
        let message = format!("{path} is in none of the indexes that this sandbox has fetched");
        Err(first_failure.unwrap_or(Refusal::new(
            Reason::PackageNotPinned,
            message,
            "run `apt-get update` in the sandbox first",
        )))
    }

    async fn packages(
        &self,
        source: Source<'_>,
        suite: &Suite,
        index: &str,
    ) -> Result<Arc<HashMap<String, Deb>>, Refusal> {
        let Some(mut wanted) = vouched(suite, index) else { return Ok(Arc::default()) };
        if let Some(hash) = wanted.expected.hashes().iter().max().filter(|_| suite.is_by_hash) {
            wanted.id.file = apt::by_hash_path(&wanted.id.name, hash);
        }
        let read = async {
            let stored = self.package_service.fetcher.file(source, &wanted).await?;
            let parse = || apt::read_packages(archive::decompressed(&wanted.id.name, stored.file.reader()?)?);
            let unreadable = |error| {
                upstream::failed(
                    &source.registry.url,
                    &format!("has an unreadable {}: {error}", wanted.id.name),
                )
            };
            cache::work_on(stored.file.size, parse).await.map(Arc::new).map_err(unreadable)
        };
        let key = format!("apt index {}", self.package_service.fetcher.file_key(source.registry, &wanted));
        cache::get_or_load(&key, None, |_| read).await
    }
}

impl Cached for HashMap<String, Deb> {
    fn weight(&self) -> u64 {
        const BYTES_FOR_A_PACKAGE: u64 = 512;
        BYTES_FOR_A_PACKAGE * self.len() as u64
    }
}

fn vouched(suite: &Suite, path: &str) -> Option<Wanted> {
    let (name, hashes) = suite.index(path)?;
    Some(Wanted::new(apt::index_id(name, path, hashes.first()?, None), Expected::AllOf(hashes.to_vec())))
}

/// apt tries several names for one thing, and goes on to the next at a 404.
fn absent(permit: &Permit) -> hyper::Response<outgate_brokers::http::Body> {
    permit.succeed(crate::serve::SIDE_REQUEST);
    crate::serve::nothing_here()
}
