//! What a restarted broker rebuilds from the trace.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use outgate_trace::{
    Artifact, Event, EventKind, LogError, Outcome, Quarantine, SandboxId, charged_bytes, field,
    ignore_missing, paths_in, reason,
};

use crate::index::{Index, Stored, stand_in_etag};
use crate::payload::ObjectChecksum;
use crate::quota::Usage;
use crate::receive::Label;
use crate::unfinished::Part;

#[derive(Default)]
pub(crate) struct History {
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

impl History {
    pub(crate) fn replay(&mut self, event: &Event) {
        let upload = event.get(field::UPLOAD);
        let is_allowed = event.outcome == Outcome::Allow;
        if let Some(Artifact { size, sha256, time, .. }) = Artifact::from_event(event) {
            let etag = event.get(field::ETAG).map_or_else(|| stand_in_etag(&sha256), str::to_owned);
            let label = Label::from_event(event);
            self.spent = self.spent.plus(Usage::file(charged_bytes(event)));
            self.digests.insert(sha256.clone());
            let checksum = event.get(field::CHECKSUM).as_ref().and_then(ObjectChecksum::from_detail);
            let stored = Stored { label, size, sha256, etag, time, checksum, is_folder_marker: false };
            self.index.insert(Arc::new(stored), upload);
            upload.map(|id| self.unfinished.remove(id));
        }
        match (event.kind(), upload) {
            (EventKind::UploadRelabel, _) if is_allowed => {
                self.spent = self.spent.plus(Usage::bytes(charged_bytes(event)));
                self.index.relabel(Label::from_event(event));
            }
            (EventKind::UploadFolder, _) if is_allowed && event.reason == reason::REMOVED => {
                self.index.remove_folder_marker(&Label::from_event(event));
            }
            (EventKind::UploadFolder, _) if is_allowed => {
                self.spent = self.spent.plus(Usage::bytes(charged_bytes(event)));
                let marker = Stored::folder_marker(Label::from_event(event), event.time.clone());
                self.index.insert(Arc::new(marker), None);
            }
            (EventKind::UploadBegin, Some(id)) if is_allowed => {
                let label = Label::from_event(event);
                let time = event.time.clone();
                self.unfinished.insert(id.to_owned(), Begun { label, time, parts: BTreeMap::new() });
            }
            (EventKind::UploadEnd, Some(id)) if is_allowed && event.reason == reason::PART_STORED => {
                let begun = self.unfinished.get_mut(id);
                if let Some(begun) = begun {
                    begun.parts.extend(Part::from_event(event));
                }
            }
            (EventKind::UploadDrop, Some(id)) => drop(self.unfinished.remove(id)),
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
        let found = paths_in(&quarantine.files(sandbox)).chain(paths_in(&quarantine.parts(sandbox)));
        // One that stays only takes up room, since no command lists it.
        for path in found.filter(is_unrecorded) {
            ignore_missing(fs::remove_file(path)).or_log("an unrecorded upload was not removed");
        }
    }
}
