//! Removes artifacts' files. Their events, scans and decisions stay.

use std::collections::HashSet;
use std::fs;
use std::io::ErrorKind;

use anyhow::Result;
use outgate_trace::{LogError, SandboxId, ignore_missing};

use super::{Actor, Catalogue, Item, ItemStatus, now};
use crate::{Database, SandboxStatus, SignedDecision, State};

/// A sandbox, and those of its artifacts that have just been purged.
pub type Purged = (SandboxId, Vec<Item>);

impl Catalogue {
    /// Equal artifacts share a file, so with `needs_all` one goes only if all of them are chosen.
    /// Without, all go if one is. A stopped sandbox's are evidence, and stay.
    pub fn purge(
        &mut self,
        is_chosen: impl Fn(&Item) -> bool,
        needs_all: bool,
        by: &Actor,
    ) -> Result<Vec<Item>> {
        let quarantine = self.state.artifacts();
        if !quarantine.files(&self.id).exists() || self.state.is_stopped(&self.id) {
            return Ok(Vec::new());
        }
        let _alone = quarantine.lock(&self.id)?;
        let mut items = self.items()?;
        items.retain(|item| item.status() != ItemStatus::Purged);
        let digests_of = |chosen: bool| -> HashSet<_> {
            items
                .iter()
                .filter(|item| is_chosen(item) == chosen)
                .map(|item| item.artifact.sha256.clone())
                .collect()
        };
        let mut digests = if needs_all { &digests_of(true) - &digests_of(false) } else { digests_of(true) };
        let (mut purged, kept): (Vec<_>, Vec<_>) =
            items.into_iter().partition(|item| digests.contains(&item.artifact.sha256));

        for item in &mut purged {
            let is_first = digests.remove(&item.artifact.sha256);
            // On a full disk, the record fits only once the file has gone.
            let is_recorded = !is_first || self.record_purge(item, by).is_ok();
            match fs::remove_file(self.path(item)) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
                _ if !is_recorded => self.record_purge(item, by)?,
                _ => {}
            }
            self.refresh(item);
        }
        if kept.is_empty() && !self.is_open()? {
            ignore_missing(fs::remove_dir(quarantine.redacted(&self.id)))
                .or_log("a folder of the quarantine was not removed");
            ignore_missing(fs::remove_dir(quarantine.files(&self.id)))
                .or_log("a folder of the quarantine was not removed");
        }
        Ok(purged)
    }

    /// Retention holds even if the signing key has gone. Verification then says that the file is missing.
    fn record_purge(&mut self, item: &Item, by: &Actor) -> Result<()> {
        let about = item.about(by);
        if self.log.key().is_ok() {
            return self.record(&SignedDecision::Purge(about));
        }
        let time = now();
        self.database.add_unsigned_purge(&self.id, &about, &time)?;
        self.history.add_unsigned_purge(about, time);
        Ok(())
    }

    fn purge_expired(&mut self) -> Result<Vec<Item>> {
        let time = now();
        let is_open = self.is_open()? || self.state.is_stopped(&self.id);
        let by = Actor { operator: "policy (artifacts.retention)".to_owned(), note: None };
        let purged =
            self.purge(|item| item.expires.as_ref().is_some_and(|expires| *expires <= time), true, &by)?;
        let expiries =
            self.items()?.into_iter().filter_map(|item| item.expires).filter(|expires| *expires > time);
        // A sandbox that may upload more, or be resumed, is looked at again by every sweep.
        let next = if is_open { Some(time.clone()) } else { expiries.min() };
        self.database.set_next_artifact_purge(&self.id, next.as_deref())?;
        Ok(purged)
    }

    fn is_open(&self) -> Result<bool> {
        is_open(&self.database, &self.id)
    }
}

fn is_open(database: &Database, id: &SandboxId) -> Result<bool> {
    Ok(database.find(id)?.is_some_and(|record| record.status == SandboxStatus::Open))
}

/// Also removes the unfinished parts of sandboxes that have gone. One sandbox's failure spares no other.
pub fn purge_expired(state: &State) -> Result<Vec<Result<Purged>>> {
    let Some(database) = Database::existing(state)? else { return Ok(Vec::new()) };
    for id in state.artifacts().sandboxes_with_parts() {
        if !is_open(&database, &id)? {
            ignore_missing(fs::remove_dir_all(state.artifacts().parts(&id)))
                .or_log("a folder of the quarantine was not removed");
        }
    }
    let purge = |id: SandboxId| {
        let purged = Catalogue::open(state, &id).and_then(|mut catalogue| catalogue.purge_expired());
        purged
            .map(|items| (id.clone(), items))
            .map_err(|error| error.context(format!("could not purge {id}")))
    };
    Ok(database.with_artifacts_due()?.into_iter().map(purge).collect())
}
