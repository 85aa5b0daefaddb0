//! Judges a listing or a download that is under way again, after a switch or a reload.

use outgate_brokers::{Recheck, tightened};
use outgate_policy::Registry;
use outgate_trace::Entry;

use super::PkgBroker;
use crate::Hash;
use crate::naming::FileId;
use crate::pins::PinSet;

impl PkgBroker {
    /// `decision` names the registry as its rule, and the package as its target.
    pub(crate) fn recheck(&self, decision: &Entry) -> Recheck {
        let before = self.sandbox.profile.clone();
        let pins = self.package_service.pins.clone();
        let rule = decision.rule.clone();
        let target = decision.target.clone();
        let was_offline = self.package_service.fetcher.upstream.is_offline();
        self.current.recheck(move |now, _| {
            let old = &before.packages;
            let new = now.package_service.rules();
            let was = old.sources().find(|source| Some(&source.id) == rule.as_ref()).ok_or_else(tightened)?;
            let is_same = |source: &&Registry| source.url == was.url && source.credential == was.credential;
            let registry = now.package_service.registry(&was.name).filter(is_same).ok_or_else(tightened)?;
            now.sandbox.profile.check_not_denied(&registry.destination.host)?;
            let id = FileId::from_url(&target).ok_or_else(tightened)?;
            new.decide_name(id.ecosystem, &id.name)?;
            if !id.version.is_empty() {
                now.package_service.screen(&id)?;
            }
            let pinned = hashes(&pins, was, &id);
            let still_pinned = hashes(&now.package_service.pins, registry, &id);
            let may_be_unpinned = old.records_unpinned <= new.records_unpinned
                && old.holds_unpinned >= new.holds_unpinned
                && old.approves_installs <= new.approves_installs;
            let is_upheld = pinned.iter().all(|hash| still_pinned.contains(hash))
                && (may_be_unpinned || !pinned.is_empty())
                && new.asks_no_more(old, id.subject())
                && was_offline >= now.package_service.fetcher.upstream.is_offline();
            if is_upheld { Ok(()) } else { Err(tightened()) }
        })
    }
}

/// Of every version, if `id` names none.
fn hashes<'a>(pins: &'a PinSet, registry: &Registry, id: &FileId) -> Vec<&'a Hash> {
    let versions = pins.versions(registry, &id.name).into_iter();
    versions
        .filter(|pin| id.version.is_empty() || pin.is_of(&id.version))
        .flat_map(|pin| &pin.hashes)
        .collect()
}
