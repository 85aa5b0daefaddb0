//! Serves a Maven repository. A client goes on to its next repository only after a 404, so that is the answer for
//! whatever is known to be elsewhere or nowhere.

use std::sync::Arc;

use hyper::header::USER_AGENT;
use outgate_brokers::{Permit, http, storage_failed};
use outgate_policy::{Ecosystem, Reason, Refusal};
use outgate_trace::{Entry, EventKind, field};
use tokio::task::block_in_place;

use super::metadata::{self, Folder};
use super::{in_repository, module};
use crate::Hash;
use crate::fetcher::Wanted;
use crate::hash::{Algorithm, Expected, Hasher};
use crate::naming::{FileId, is_name, is_plain, is_version, package_url};
use crate::pins::name_key;
use crate::serve::download::Basis;
use crate::serve::{PackageRequest, PkgBroker, SIDE_REQUEST, ServeResult, nothing_here, typed};
use crate::upstream::{self, Source, shown};

impl PkgBroker {
    pub(super) async fn in_repository(&self, request: &PackageRequest<'_>, path: &str) -> ServeResult {
        // A checksum file is computed here, from the file that it is about.
        let with_checksum =
            path.rsplit_once('.').and_then(|(path, suffix)| Some((path, Algorithm::parse(suffix)?)));
        let (path, checksum) =
            with_checksum.map_or((path, None), |(path, algorithm)| (path, Some(algorithm)));
        let segments: Vec<_> = path.split('/').collect();
        let name_of = |group: &[&str], artifact: &str| format!("{}/{artifact}", group.join("."));
        match &segments[..] {
            [.., version, _] if version.ends_with("-SNAPSHOT") => self.side_request(request),
            [group @ .., artifact, metadata::FILE_NAME]
                if is_name(Ecosystem::Maven, &name_of(group, artifact)) =>
            {
                self.folder(request, &name_of(group, artifact), checksum).await
            }
            [group @ .., artifact, version, file] if is_version(version) && is_plain(file, "-_.+~") => {
                let id = FileId::new(Ecosystem::Maven, &name_of(group, artifact), version, file);
                if is_name(Ecosystem::Maven, &id.name) {
                    return self.artifact(request, id, checksum).await;
                }
                Err(self.refuse_route(request))
            }
            // Maven 4 asks which groups a repository has.
            [".meta", ..] => self.side_request(request),
            _ => Err(self.refuse_route(request)),
        }
    }

    async fn artifact(
        &self,
        request: &PackageRequest<'_>,
        id: FileId,
        checksum: Option<Algorithm>,
    ) -> ServeResult {
        let registry = request.registry;
        let service = &self.package_service;
        let entry = Entry::new(EventKind::PkgDownload, id.url()).rule(&registry.id);
        let pins = service.pins.versions(registry, &id.name);
        let is_known_absent =
            service.pins.frozen(registry, &id.name).is_some_and(|frozen| frozen.absent.contains(&id.file));
        let of_version = pins.iter().find(|pin| pin.is_of(&id.version));
        let mut expected = of_version.and_then(|pin| pin.expected(&id.file));
        for pin in &pins {
            if expected.is_none() {
                let mut files = module::files(service, registry, pin).await.into_iter();
                expected = files.find_map(|(name, found)| pin.expected(&name).filter(|_| found == id));
            }
        }
        let is_elsewhere = || {
            let mut others =
                service.rules().registries_of(Ecosystem::Maven).filter(|other| other.name != registry.name);
            others.any(|other| match &expected {
                Some(_) => service.fetcher.has_noted(other, &id) && !service.fetcher.has_noted(registry, &id),
                None => {
                    service.pins.versions(other, &id.name).iter().any(|pin| pin.expected(&id.file).is_some())
                }
            })
        };
        let is_optional = is_known_absent || (id.file.ends_with(".asc") && !self.records());
        if registry.excludes(&id.name) || (expected.is_none() && (is_optional || is_elsewhere())) {
            return self.side_request(request);
        }
        // Offline, the store shows which repository a pin without a source came from.
        if service.fetcher.upstream.is_offline() && is_elsewhere() {
            return self.side_request(request);
        }
        if expected.is_none() && !self.records() {
            // Maven would take the made POM for one that has no dependencies.
            let is_gradle = request.has_header(USER_AGENT, |agent| agent.starts_with("Gradle/"));
            if let Some(pom) = of_version.and_then(|pin| module::pom_for(pin, &id)).filter(|_| is_gradle) {
                self.screen(request, &entry, &id)?;
                let entry = Entry::new(EventKind::PkgMetadata, id.url()).rule(&registry.id).reason("pinned");
                return Ok(document_or_checksum(pom, checksum, &self.permit(request, entry).await?));
            }
            return Err(self.not_pinned(request, entry, &id.name, &id.version));
        }
        self.screen(request, &entry, &id)?;
        let (permit, wanted, basis) = match expected {
            Some(expected) => {
                let may_be_absent = of_version.is_some_and(|pin| pin.registries.len() > 1);
                let wanted = Wanted { may_be_absent, ..Wanted::new(id.clone(), expected) };
                (self.permit(request, entry.reason("pinned")).await?, Ok(wanted), Basis::Pin)
            }
            None => {
                let permit = self.permit_unpinned(request, entry, &id.name, &counted_part(&id)).await?;
                let wanted = self.as_stated(request.unpinned_source(&permit), &id).await;
                (permit, wanted, Basis::FirstUse)
            }
        };
        let (id, admitted) = match self.admit(request, wanted, basis, &permit).await {
            Ok(admitted) => admitted,
            Err(refusal) if refusal.reason == Reason::PackageNotFound => {
                permit.note(field::SOURCE, shown(&registry.url));
                permit.note(field::ABSENT, vec![id.file]);
                permit.succeed(SIDE_REQUEST);
                return Ok(nothing_here());
            }
            Err(refusal) => return Err(permit.fail(refusal)),
        };
        let Some(algorithm) = checksum else {
            // Gradle decides by HEAD that a file is there, so a frozen run needs its pin.
            return Ok(request.respond_with_file(&id, admitted, permit, true));
        };
        let hashes = block_in_place(|| Hasher::new([algorithm]).read(admitted.file.reader()?));
        let hashes = hashes.map_err(|error| permit.fail(storage_failed(error)))?;
        Ok(plain("text/plain", hashes.iter().map(Hash::hex).collect(), &permit))
    }

    /// A file with no pin, to be checked against the SHA-1 that the repository has beside it, if it has one.
    async fn as_stated(&self, source: Source<'_>, id: &FileId) -> Result<Wanted, Refusal> {
        if let Some(hashes) = self.first_uses.pinned(source.registry, id) {
            return Ok(Wanted::new(id.clone(), Expected::AllOf(hashes)));
        }
        let url = in_repository(source.registry, &id.name, &format!("{}/{}.sha1", id.version, id.file))?;
        let source = Source { may_leave_registry: true, ..source };
        let document = match self.package_service.fetcher.upstream.document(source, &url, "*/*").await {
            // A bucket answers 403 for a file that it lacks. If it means the artifact too, the download says so.
            Err(refusal) if refusal.reason == Reason::PackageWithheld => None,
            answer => answer?,
        };
        let stated = document.and_then(|document| {
            document.text.split_whitespace().find_map(|word| Hash::from_hex("sha1", word))
        });
        let expected =
            stated.map_or(Expected::FirstUse(Algorithm::Sha256), |hash| Expected::AllOf(vec![hash]));
        Ok(Wanted::new(id.clone(), expected))
    }

    async fn folder(
        &self,
        request: &PackageRequest<'_>,
        name: &str,
        checksum: Option<Algorithm>,
    ) -> ServeResult {
        let registry = request.registry;
        let pins = &self.package_service.pins;
        let entry =
            Entry::new(EventKind::PkgMetadata, package_url(Ecosystem::Maven, name, "")).rule(&registry.id);
        let versions = Vec::from_iter(pins.versions(registry, name).iter().map(|pin| pin.version.clone()));
        let frozen = pins.frozen(registry, name);
        let mut folder =
            Folder { versions, plugins: frozen.map(|frozen| frozen.tags.clone()).unwrap_or_default() };
        let is_empty = |folder: &Folder| folder.versions.is_empty() && folder.plugins.is_empty();
        let permit = if registry.excludes(name) {
            return self.side_request(request);
        } else if self.records() {
            let permit = self.permit_unpinned(request, entry, name, "").await?;
            let current = self.current_folder(request.unpinned_source(&permit), name).await;
            folder = current.map_err(|refusal| permit.fail(refusal))?;
            permit.note(field::SOURCE, shown(&registry.url));
            permit.note(field::TAGS, folder.plugins.clone());
            permit
        } else if !is_empty(&folder) {
            self.permit(request, entry.reason("pinned")).await?
        } else if frozen.is_some() || pins.has_supplier(&name_key(Ecosystem::Maven, name)) {
            return self.side_request(request);
        } else {
            return Err(self.not_pinned(request, entry, name, ""));
        };
        if is_empty(&folder) {
            permit.succeed(SIDE_REQUEST);
            return Ok(nothing_here());
        }
        Ok(document_or_checksum(folder.render(name), checksum, &permit))
    }

    /// What the repository lists, without the versions that a deny entry or an advisory stops.
    async fn current_folder(&self, source: Source<'_>, name: &str) -> Result<Folder, Refusal> {
        let service = &self.package_service;
        let url = in_repository(source.registry, name, metadata::FILE_NAME)?;
        // Gradle's plug-in repository sends whatever it lacks on to another.
        let source = Source { may_leave_registry: true, ..source };
        let Some(document) = service.fetcher.upstream.document(source, &url, "*/*").await? else {
            return Ok(Folder::default());
        };
        let mut folder =
            Folder::read(&document.text).ok_or_else(|| upstream::failed(&url, "is not Maven's metadata"))?;
        folder
            .versions
            .retain(|version| service.screen(&FileId::new(Ecosystem::Maven, name, version, "")).is_ok());
        Ok(folder)
    }
}

/// What a request tells the registry beside the name: the version, and the file's name unless that follows from it.
fn counted_part(FileId { name, version, file, .. }: &FileId) -> String {
    let stem = format!("{}-{version}.", name.rsplit('/').next().unwrap_or_default());
    match file.strip_prefix(&stem) {
        Some("pom" | "jar" | "module" | "aar") => version.clone(),
        _ => format!("{version}:{file}"),
    }
}

fn document_or_checksum(
    xml: String,
    checksum: Option<Algorithm>,
    permit: &Arc<Permit>,
) -> hyper::Response<http::Body> {
    let Some(algorithm) = checksum else { return plain("text/xml", xml, permit) };
    let mut hasher = Hasher::new([algorithm]);
    hasher.update(xml.as_bytes());
    plain("text/plain", hasher.finish().iter().map(Hash::hex).collect(), permit)
}

fn plain(content_type: &'static str, body: String, permit: &Arc<Permit>) -> hyper::Response<http::Body> {
    permit.count_in(body.len() as u64);
    permit.succeed("served");
    typed(content_type, http::full(body))
}
