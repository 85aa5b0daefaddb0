//! Serves a file: one that is pinned, or one that is pinned now at its first use.

use std::sync::Arc;

use hyper::Method;
use outgate_brokers::Permit;
use outgate_policy::{Ecosystem, Refusal};
use outgate_trace::Entry;

use super::{Ask, PkgBroker, ServeResult, file_body};
use crate::admit::Admitted;
use crate::fetcher::Wanted;
use crate::hash::Expected;
use crate::naming::FileId;
use crate::protocol::pypi;
use crate::used;

/// Where the hashes that a file must match come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Basis {
    Pin,
    FirstUse,
}

impl PkgBroker {
    pub(super) async fn download(&self, ask: &Ask<'_>, id: FileId) -> ServeResult {
        if id.ecosystem == Ecosystem::Pypi && pypi::is_stand_in(&id.version) {
            Box::pin(self.offer(ask, &id.name)).await?;
        }
        let pins = self.package_service.pins.versions(ask.registry, &id.name);
        let pin = pins.iter().find(|pin| pin.is_of(&id.version));
        let entry = Entry::new("pkg.download", id.url()).rule(&ask.registry.id);
        let Some(pin) = pin.filter(|pin| pin.expected(&id.file).is_some() || !self.records()) else {
            return Box::pin(self.download_unpinned(ask, id, entry)).await;
        };
        self.screen(&entry, &pin.id(&id.file))?;
        let permit = self.permit(entry.reason("pinned")).await?;
        let wanted = self.package_service.wanted(ask.source(&permit), pin, &id.file).await;
        self.deliver(ask, wanted, Basis::Pin, permit).await
    }

    async fn download_unpinned(&self, ask: &Ask<'_>, id: FileId, entry: Entry) -> ServeResult {
        if !self.records() {
            return Err(self.not_pinned(entry, ask.registry, &id.name, &id.version));
        }
        self.screen(&entry, &id)?;
        // Elsewhere a version is only looked for in the listing, but for go it goes upstream too.
        let version = if id.ecosystem == Ecosystem::Go { id.version.as_str() } else { "" };
        let permit = self.permit_unpinned(entry, ask.registry, &id.name, version).await?;
        let wanted = self.package_service.wanted_unpinned(ask.unpinned_source(&permit), &id).await;
        self.deliver(ask, wanted, Basis::FirstUse, permit).await
    }

    pub(super) fn screen(&self, entry: &Entry, id: &FileId) -> Result<(), Refusal> {
        self.package_service.screen(id).map_err(|refusal| self.sandbox.refuse(entry.clone(), refusal))
    }

    pub(super) async fn deliver(
        &self,
        ask: &Ask<'_>,
        wanted: Result<Wanted, Refusal>,
        basis: Basis,
        permit: Arc<Permit>,
    ) -> ServeResult {
        let admit = async {
            let mut wanted = wanted?;
            if let Some(hashes) =
                self.first_uses.pinned(ask.registry, &wanted.id).filter(|_| basis == Basis::FirstUse)
            {
                wanted.expected = Expected::AllOf(hashes);
            }
            let admitted = self.package_service.admit(ask.source(&permit), &wanted).await?;
            if basis == Basis::FirstUse {
                Box::pin(self.clear_file(ask, &wanted, &admitted, &permit)).await?;
                self.first_uses.pin(&self.sandbox, ask.registry, &wanted.id, &admitted.pin(&wanted.id))?;
            }
            Ok((wanted.id, admitted))
        };
        let (id, admitted) = admit.await.map_err(|refusal| permit.fail(refusal))?;
        if ask.head.method != Method::HEAD {
            note_delivery(&permit, ask, &id, &admitted);
        }
        Ok(file_body::respond(ask.head, admitted.file, permit))
    }
}

fn note_delivery(permit: &Permit, ask: &Ask<'_>, id: &FileId, admitted: &Admitted) {
    let record = &admitted.file.seen.record;
    permit.note("sha256", record.sha256.as_str());
    permit.note("from", if admitted.was_stored { "store" } else { "registry" });
    used::detail(ask.registry, id, &admitted.pin(id)).for_each(|(key, value)| permit.note(key, value));
    if !record.scripts.is_empty() {
        permit.note("scripts", record.scripts.clone());
    }
    if let Some(attested) = &admitted.attested {
        permit.note(
            "provenance",
            serde_json::json!({ "repository": attested.repository, "commit": attested.commit }),
        );
    }
}
