//! What a restarted broker rebuilds from the trace.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use outgate_trace::{Event, Outcome, SandboxId};

use crate::artifact::{END_EVENT, entries};
use crate::index::{Index, Stored, stand_in_etag};
use crate::payload::ObjectChecksum;
use crate::quota::Usage;
use crate::receive::Label;
use crate::unfinished::{BEGIN_EVENT, DROP_EVENT, PART_STORED, Part};
use crate::{Artifact, Quarantine};

pub(crate) const RELABEL_EVENT: &str = "upload.relabel";
/// A folder marker was made, or with the reason [`REMOVED`], deleted.
pub(crate) const FOLDER_EVENT: &str = "upload.folder";
pub(crate) const REMOVED: &str = "removed";

#[derive(Default)]
pub struct History {
    pub(crate) spent: Usage,
    pub(crate) index: Index,
    /// By upload ID.
    pub(crate) unfinished: HashMap<String, Begun>,
    digests: HashSet<String>,
}

pub(crate) struct Begun {
    pub(crate) label: Label,
    pub(crate) time: String,
    pub(crate) parts: BTreeMap<u16, Part>,
}

/// What the event took from `upload.max_total` for good.
pub fn charged_bytes(event: &Event) -> u64 {
    match Artifact::from_event(event) {
        Some(artifact) => artifact.size.saturating_add(Label::from_event(event).bytes()),
        None if event.event == RELABEL_EVENT && event.outcome == Outcome::Allow => {
            Label::from_event(event).metadata.bytes()
        }
        None if event.event == FOLDER_EVENT && event.outcome == Outcome::Allow && event.reason != REMOVED => {
            Label::from_event(event).bytes()
        }
        None => 0,
    }
}

impl History {
    pub(crate) fn replay(&mut self, event: &Event) {
        let (upload, is_allowed) = (event.text("upload"), event.outcome == Outcome::Allow);
        if let Some(Artifact { size, sha256, time, .. }) = Artifact::from_event(event) {
            let etag = event.text("etag").map_or_else(|| stand_in_etag(&sha256), str::to_owned);
            let label = Label::from_event(event);
            self.spent = self.spent.plus(Usage::file(charged_bytes(event)));
            self.digests.insert(sha256.clone());
            let checksum = event.detail.get("checksum").and_then(ObjectChecksum::from_detail);
            let stored = Stored { label, size, sha256, etag, time, checksum, is_folder_marker: false };
            self.index.insert(Arc::new(stored), upload);
            upload.map(|id| self.unfinished.remove(id));
        }
        match (event.event.as_str(), upload) {
            (RELABEL_EVENT, _) if is_allowed => {
                self.spent = self.spent.plus(Usage::bytes(charged_bytes(event)));
                self.index.relabel(Label::from_event(event));
            }
            (FOLDER_EVENT, _) if is_allowed && event.reason == REMOVED => {
                self.index.remove_folder_marker(&Label::from_event(event));
            }
            (FOLDER_EVENT, _) if is_allowed => {
                self.spent = self.spent.plus(Usage::bytes(charged_bytes(event)));
                let marker = Stored::folder_marker(Label::from_event(event), event.time.clone());
                self.index.insert(Arc::new(marker), None);
            }
            (BEGIN_EVENT, Some(id)) if is_allowed => {
                let (label, time) = (Label::from_event(event), event.time.clone());
                self.unfinished.insert(id.to_owned(), Begun { label, time, parts: BTreeMap::new() });
            }
            (END_EVENT, Some(id)) if is_allowed && event.reason == PART_STORED => {
                let begun = self.unfinished.get_mut(id);
                begun.into_iter().for_each(|begun| begun.parts.extend(Part::from_event(event)));
            }
            (DROP_EVENT, Some(id)) => drop(self.unfinished.remove(id)),
            _ => {}
        }
    }

    /// A crash between storing a file and recording it leaves one that was never acknowledged.
    pub(crate) fn remove_unrecorded(&self, quarantine: &Quarantine, sandbox: &SandboxId) {
        let parts = self.unfinished.values().flat_map(|begun| begun.parts.values());
        let recorded: HashSet<_> =
            parts.map(|part| &part.file).chain(&self.digests).map(String::as_str).collect();
        let is_unrecorded = |path: &PathBuf| {
            !path.file_name().and_then(|name| name.to_str()).is_some_and(|name| recorded.contains(name))
        };
        let found = entries(&quarantine.files(sandbox)).chain(entries(&quarantine.parts(sandbox)));
        // One that stays only takes up room, since no command lists it.
        found.filter(is_unrecorded).for_each(|path| _ = fs::remove_file(path));
    }
}
