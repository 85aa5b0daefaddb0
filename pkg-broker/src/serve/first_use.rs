//! What a sandbox that may have unpinned packages has used up and has pinned. Both are in its trace,
//! from which a restarted broker reads them back.

use std::collections::{BTreeMap, HashSet, btree_map};

use outgate_brokers::SandboxView;
use outgate_policy::{Reason, Refusal, Registry};
use outgate_trace::{Entry, Event, EventKind, Outcome, field};
use parking_lot::Mutex;

use super::PackageRequest;
use crate::naming::FileId;
use crate::{Hash, used};

#[derive(Default)]
pub(crate) struct FirstUses {
    /// Kept here, since it outlives a reload as the rest does.
    pub(crate) installs: super::install::Installs,
    /// The records of the sandbox's checksum database for Go toolchains, in the order of their first look-up.
    pub(crate) toolchains: Mutex<Vec<String>>,
    names: Mutex<HashSet<String>>,
    /// By the registry's id.
    pins: Mutex<BTreeMap<(String, FileId), Vec<Hash>>>,
}

impl FirstUses {
    pub(crate) fn replay(&mut self, event: &Event) {
        self.names
            .get_mut()
            .extend(event.get(field::NAME).filter(|_| event.outcome == Outcome::Allow).map(str::to_owned));
        if event.kind() == EventKind::PkgPin
            && let (Some(rule), Some((id, hashes))) = (&event.rule, used::file_of(event))
        {
            self.pins.get_mut().insert((rule.clone(), id), hashes);
        }
    }

    /// Marks `entry` as the decision that sends `name` upstream, if the budget has room for it.
    pub(crate) fn count(
        &self,
        sandbox: &SandboxView,
        request: &PackageRequest<'_>,
        name: &str,
        entry: Entry,
    ) -> Result<Entry, Refusal> {
        let key = format!("{}/{name}", request.registry.name);
        let max_names = sandbox.profile.packages.max_names;
        let mut names = self.names.lock();
        if names.len() >= max_names && !names.contains(&key) {
            let rule = sandbox.profile.key("packages.max_names");
            let message = format!("this sandbox has already asked for {max_names} names that are not pinned");
            return Err(sandbox.refuse(
                request.context,
                entry,
                Refusal::new(Reason::TooManyNames, message, format!("raise {rule}")).by(rule),
            ));
        }
        names.insert(key.clone());
        Ok(entry.with(field::NAME, key))
    }

    pub(crate) fn pinned(&self, registry: &Registry, id: &FileId) -> Option<Vec<Hash>> {
        self.pins.lock().get(&(registry.id.clone(), id.clone())).cloned()
    }

    pub(crate) fn all(
        &self,
        registry: &Registry,
        is_wanted: impl Fn(&FileId) -> bool,
    ) -> Vec<(FileId, Vec<Hash>)> {
        let pins = self.pins.lock();
        let wanted = pins.iter().filter(|((under, id), _)| *under == registry.id && is_wanted(id));
        wanted.map(|((_, id), hashes)| (id.clone(), hashes.clone())).collect()
    }

    /// Does nothing for a file that is pinned already.
    pub(crate) fn pin(
        &self,
        sandbox: &SandboxView,
        request: &PackageRequest<'_>,
        id: &FileId,
        hashes: &[Hash],
    ) -> Result<(), Refusal> {
        let registry = request.registry;
        if let btree_map::Entry::Vacant(slot) = self.pins.lock().entry((registry.id.clone(), id.clone())) {
            let mut entry = Entry::new(EventKind::PkgPin, id.url()).reason("first-use").rule(&registry.id);
            entry.detail.merge(used::detail(registry, id, hashes));
            sandbox.record(request.context, entry)?;
            slot.insert(hashes.to_vec());
        }
        Ok(())
    }
}
