//! A wheel's metadata as a file of its own (PEP 658), which lets a client resolve without fetching every wheel.

use outgate_brokers::{Permit, http};
use outgate_policy::{Ecosystem, Refusal};
use outgate_trace::{Entry, EventKind, LogError};
use tokio::task::block_in_place;

use super::protocol::CORE_METADATA;
use super::{metadata, name_and_version, normalise};
use crate::fetcher::Wanted;
use crate::hash::{Algorithm, Expected};
use crate::naming::FileId;
use crate::serve::download::Basis;
use crate::serve::{PackageRequest, PkgBroker, ServeResult, typed};
use crate::upstream::{self, Source};
use crate::{Hash, archive, used};

impl PkgBroker {
    /// Answers under the rules of the wheel itself.
    pub(super) async fn wheel_metadata(&self, request: &PackageRequest<'_>, wheel: &str) -> ServeResult {
        let Some((name, version)) = name_and_version(wheel) else { return Err(self.refuse_route(request)) };
        let service = &self.package_service;
        let id = FileId::new(Ecosystem::Pypi, &normalise(name), version, wheel);
        let entry = Entry::new(EventKind::PkgMetadata, metadata_file(&id).url()).rule(&request.registry.id);
        let pins = service.pins.versions(request.registry, &id.name);
        let pin = pins.iter().find(|pin| pin.is_of(version));
        if pin.is_none() && !self.records() {
            return Err(self.not_pinned(request, entry, &id.name, version));
        }
        self.screen(request, &entry, &id)?;
        let permit;
        let (wanted, basis) = if let Some(pin) = pin {
            permit = self.permit(request, entry.reason("pinned")).await?;
            (service.wanted(request.source(&permit), pin, wheel).await, Basis::Pin)
        } else {
            permit = self.permit_unpinned(request, entry, &id.name, "").await?;
            (service.wanted_unpinned(request.unpinned_source(&permit), &id).await, Basis::FirstUse)
        };
        let read = async { self.read_metadata(request, wanted?, basis, &permit).await };
        let text = read.await.map_err(|refusal| permit.fail(refusal))?;
        permit.count_in(text.len() as u64);
        permit.succeed("served");
        Ok(typed("application/octet-stream", http::full(text)))
    }

    async fn read_metadata(
        &self,
        request: &PackageRequest<'_>,
        wheel: Wanted,
        basis: Basis,
        permit: &Permit,
    ) -> Result<String, Refusal> {
        let service = &self.package_service;
        if service.needs_date(&wheel.id) {
            service.judge_age(&wheel.id, wheel.listed.as_ref().and_then(|listed| listed.published))?;
        }
        if let Some(text) = self.stated_metadata(request.source(permit), &wheel).await {
            // A frozen run resolves as this one did only if the wheel is pinned there. Where a person decides
            // on each file, reading about one must not pin it.
            let is_frozen = basis == Basis::FirstUse && !service.rules().holds_unpinned;
            let hashes = wheel.expected.hashes().get(..1).filter(|_| is_frozen).unwrap_or_default();
            permit.note_all(used::detail(request.registry, &wheel.id, hashes));
            return Ok(text);
        }
        let (id, admitted) = self.admit(request, Ok(wheel), basis, permit).await?;
        let hashes = Vec::from_iter(Hash::from_hex("sha256", &admitted.file.seen.record.sha256));
        permit.note_all(used::detail(request.registry, &id, &hashes));
        let unreadable = |error| {
            upstream::failed(&request.registry.url, &format!("has an unreadable {}: {error}", id.file))
        };
        block_in_place(|| metadata::of_wheel(&id.file, &admitted.file)).map_err(unreadable)
    }

    /// The registry's own file, checked against the hash that its listing gives. `None` if that can't be had.
    async fn stated_metadata(&self, source: Source<'_>, wheel: &Wanted) -> Option<String> {
        let mut listed = wheel.listed.clone()?;
        let attributes: serde_json::Value = listed.read_metadata();
        let stated = attributes.get(CORE_METADATA)?["sha256"]
            .as_str()
            .and_then(|digits| Hash::from_hex("sha256", digits));
        let url = listed.url.as_mut()?;
        url.set_path(&format!("{}.metadata", url.path()));
        let id = metadata_file(&wheel.id);
        let expected =
            stated.map_or(Expected::FirstUse(Algorithm::Sha256), |hash| Expected::AllOf(vec![hash]));
        let wanted = Wanted { listed: Some(listed), ..Wanted::new(id, expected) };
        let fetched = self.package_service.fetcher.file(source, &wanted).await;
        let file = fetched
            .map_err(|refusal| refusal.message)
            .or_log("a wheel's metadata is read from the wheel")?
            .file;
        file.reader().and_then(archive::manifest).ok()
    }
}

fn metadata_file(wheel: &FileId) -> FileId {
    FileId { file: format!("{}.metadata", wheel.file), ..wheel.clone() }
}
