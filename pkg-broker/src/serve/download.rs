//! Serves a file: one that is pinned, or one that is pinned now at its first use.

use std::sync::Arc;

use hyper::{Method, Response};
use outgate_brokers::Permit;
use outgate_brokers::http::Body;
use outgate_policy::Refusal;
use outgate_trace::{BuiltFrom, Entry, EventKind, field};

use super::replay::ServedFile;
use super::{PackageRequest, PkgBroker, ServeResult, file_body};
use crate::admit::Admitted;
use crate::ecosystem::{adapter, properties};
use crate::fetcher::Wanted;
use crate::hash::Expected;
use crate::naming::FileId;
use crate::spool::Spool;
use crate::used;
use outgate_trace::recording::Blob;

/// Where the hashes that a file must match come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Basis {
    Pin,
    FirstUse,
}

impl PkgBroker {
    pub(crate) async fn download(&self, request: &PackageRequest<'_>, id: FileId) -> ServeResult {
        if adapter(id.ecosystem).is_stand_in(&id.version) {
            Box::pin(self.offer(request, &id.name)).await?;
        }
        let pins = self.package_service.pins.versions(request.registry, &id.name);
        let pin = pins.iter().find(|pin| pin.is_of(&id.version));
        let entry = Entry::new(EventKind::PkgDownload, id.url()).rule(&request.registry.id);
        let Some(pin) = pin.filter(|pin| pin.expected(&id.file).is_some() || !self.records()) else {
            return Box::pin(self.download_unpinned(request, id, entry)).await;
        };
        self.screen(request, &entry, &pin.id(&id.file))?;
        let permit = self.permit(request, entry.reason("pinned")).await?;
        let wanted = self.package_service.wanted(request.source(&permit), pin, &id.file).await;
        self.deliver(request, wanted, Basis::Pin, permit).await
    }

    async fn download_unpinned(&self, request: &PackageRequest<'_>, id: FileId, entry: Entry) -> ServeResult {
        if !self.records() {
            return Err(self.not_pinned(request, entry, &id.name, &id.version));
        }
        self.screen(request, &entry, &id)?;
        // Where a listing has only versions, the version that the sandbox chose goes upstream too.
        let version =
            if properties(id.ecosystem).listings.has_only_versions() { id.version.as_str() } else { "" };
        let permit = self.permit_unpinned(request, entry, &id.name, version).await?;
        let wanted = self.package_service.wanted_unpinned(request.unpinned_source(&permit), &id).await;
        self.deliver(request, wanted, Basis::FirstUse, permit).await
    }

    pub(crate) fn screen(
        &self,
        request: &PackageRequest<'_>,
        entry: &Entry,
        id: &FileId,
    ) -> Result<(), Refusal> {
        self.package_service
            .screen(id)
            .map_err(|refusal| self.sandbox.refuse(request.context, entry.clone(), refusal))
    }

    pub(crate) async fn deliver(
        &self,
        request: &PackageRequest<'_>,
        wanted: Result<Wanted, Refusal>,
        basis: Basis,
        permit: Arc<Permit>,
    ) -> ServeResult {
        let (id, admitted) =
            self.admit(request, wanted, basis, &permit).await.map_err(|refusal| permit.fail(refusal))?;
        Ok(request.respond_with_file(&id, admitted, permit, false))
    }

    /// Gets a file through every rule, and pins it if this is its first use. The refusal has not been recorded.
    pub(crate) async fn admit(
        &self,
        request: &PackageRequest<'_>,
        wanted: Result<Wanted, Refusal>,
        basis: Basis,
        permit: &Permit,
    ) -> Result<(FileId, Admitted), Refusal> {
        let mut wanted = wanted?;
        if let Some(hashes) =
            self.first_uses.pinned(request.registry, &wanted.id).filter(|_| basis == Basis::FirstUse)
        {
            wanted.expected = Expected::AllOf(hashes);
        }
        let admitted = self.package_service.admit(request.source(permit), &wanted).await?;
        if basis == Basis::FirstUse {
            Box::pin(self.clear_file(request, &wanted, &admitted, permit)).await?;
            self.first_uses.pin(&self.sandbox, request, &wanted.id, &admitted.pin(&wanted.id))?;
        }
        Ok((wanted.id, admitted))
    }
}

impl PackageRequest<'_> {
    /// With `head_counts`, the trace has the file as used even if only its headers were asked for.
    pub(crate) fn respond_with_file(
        &self,
        id: &FileId,
        admitted: Admitted,
        permit: Arc<Permit>,
        head_counts: bool,
    ) -> Response<Body> {
        if head_counts || self.head.method != Method::HEAD {
            note_delivery(&permit, self, id, &admitted);
        }
        if self.is_recorded {
            let blob = Blob { sha256: admitted.file.seen.record.sha256.clone(), bytes: admitted.file.size };
            let contents = admitted.file.contents().clone();
            *self.served_file.lock() = Some(ServedFile { id: id.clone(), contents, blob });
        }
        file_body::respond(self.head, admitted.file, permit)
    }

    pub(crate) fn respond_with_document(
        &self,
        content_type: &'static str,
        document: Arc<Spool>,
        turn: Option<tokio::sync::OwnedSemaphorePermit>,
        permit: Arc<Permit>,
    ) -> Response<Body> {
        file_body::respond_with_document(self.head, content_type, document, turn, permit)
    }
}

fn note_delivery(permit: &Permit, request: &PackageRequest<'_>, id: &FileId, admitted: &Admitted) {
    let record = &admitted.file.seen.record;
    permit.note(field::SHA256, record.sha256.as_str());
    permit.note(field::FROM, if admitted.was_stored { "store" } else { "registry" });
    permit.note_all(used::detail(request.registry, id, &admitted.pin(id)));
    if !record.scripts.is_empty() {
        permit.note(field::SCRIPTS, record.scripts.clone());
    }
    if let Some(attested) = &admitted.attested {
        permit.note(
            field::PROVENANCE,
            BuiltFrom { repository: attested.repository.clone(), commit: attested.commit.clone() },
        );
    }
}
