//! A sandbox may edit the lockfiles in its folder. That changes nothing for it, and must not pass
//! unnoticed into the pins of the next, however the run ends and whichever profile comes next.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use outgate_control::{Registry, Standing, State, Watch};
use outgate_trace::{SandboxId, sha256_hex};

use crate::output;
use crate::settings::PolicyFile;

type Digests = BTreeMap<PathBuf, String>;

/// The files that decide what a later sandbox may do, and that this one can write.
pub(super) struct Watched<'a> {
    registry: Registry,
    sandbox: &'a SandboxId,
    before: Digests,
}

pub(super) fn digest(path: &Path) -> String {
    outgate_pkg_broker::read_lockfile(path).map_or("unreadable".to_owned(), |bytes| sha256_hex(&bytes))
}

impl<'a> Watched<'a> {
    /// First warns of each file that this run `trusts` and an earlier sandbox may have written.
    pub(super) fn begin(
        state: &State,
        sandbox: &'a SandboxId,
        file: &PolicyFile,
        trusts: &Digests,
        writable: &[PathBuf],
    ) -> Result<Self> {
        let registry = Registry::open(state)?;
        let mut before = trusts.clone();
        before.insert(file.path.clone(), digest(&file.path));
        warn_of_earlier_changes(&registry, &before)?;

        for profile in file.policy.profiles.values() {
            let named: Vec<_> =
                profile.packages.lockfiles.iter().map(|path| file.folder().join(path)).collect();
            if !named.iter().all(|path| before.contains_key(path)) {
                // Another profile's files need not be valid, or even there.
                let included = file.listing(profile, &[]).map(|listing| listing.files).unwrap_or_default();
                for path in named.into_iter().chain(included.into_keys()) {
                    before.entry(path).or_insert_with_key(|path| digest(path));
                }
            }
        }
        before.retain(|path, _| can_change(path, writable));
        before.iter().try_for_each(|(path, digest)| registry.watch(sandbox, path, digest))?;
        Ok(Self { registry, sandbox, before })
    }

    /// While the fence held, a change to the `frozen` policy can only have been the operator's.
    pub(super) fn end(self, frozen: Option<&Path>) -> Result<()> {
        for (path, before) in &self.before {
            let after = Some(digest(path)).filter(|after| after != before && Some(path.as_path()) != frozen);
            if after.is_some() {
                output::note(format_args!(
                    "warning: {} was changed while the sandbox ran; review it, since the next run trusts it",
                    path.display()
                ));
            }
            self.registry.settle(self.sandbox.as_str(), path, after.as_deref())?;
        }
        Ok(())
    }
}

fn can_change(path: &Path, writable: &[PathBuf]) -> bool {
    let real = path.ancestors().find_map(|part| part.canonicalize().ok());
    real.into_iter()
        .chain(outgate_fence::links_on_the_way(path))
        .any(|step| writable.iter().any(|root| step.starts_with(root)))
}

fn warn_of_earlier_changes(registry: &Registry, trusted: &Digests) -> Result<()> {
    let real = |(path, digest): (&PathBuf, &String)| Some((path.canonicalize().ok()?, digest.clone()));
    let mut trusted: Digests = trusted.iter().filter_map(real).collect();
    for Watch { sandbox, path, before, after } in registry.watches()? {
        // With no `after`, its sandbox is still running, or its `run` was killed.
        let has_ended = || {
            anyhow::Ok(
                registry
                    .find(&sandbox.parse().map_err(anyhow::Error::msg)?)?
                    .is_some_and(|record| record.status != Standing::Open),
            )
        };
        let Ok(real) = path.canonicalize() else {
            if after.is_some() || has_ended()? {
                registry.settle(&sandbox, &path, None)?;
            }
            continue;
        };
        let Some(now) = trusted.get(&real).cloned() else { continue };
        let is_its_doing = after.as_ref().map_or(now != before, |after| *after == now);
        if after.is_none() && has_ended()? {
            registry.settle(&sandbox, &path, is_its_doing.then_some(&now))?;
        }
        if is_its_doing {
            output::note(format_args!(
                "warning: {} was changed while sandbox {sandbox} could write it, and this run trusts it",
                real.display()
            ));
            trusted.remove(&real);
        }
    }
    Ok(())
}
