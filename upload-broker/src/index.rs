//! What a sandbox may be told of its own uploads: the newest under each name, and nothing of its review.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::sync::Arc;

use outgate_trace::sha256_hex;
use serde::Serialize;

use crate::payload::ObjectChecksum;
use crate::receive::Label;

const MD5_OF_NOTHING: &str = "d41d8cd98f00b204e9800998ecf8427e";

#[derive(Debug, Clone)]
pub(crate) struct Stored {
    pub(crate) label: Label,
    pub(crate) size: u64,
    pub(crate) sha256: String,
    /// Without its quotes.
    pub(crate) etag: String,
    pub(crate) time: String,
    pub(crate) checksum: Option<ObjectChecksum>,
    /// Whether it is an S3 client's empty stand-in for a folder, which has no file and is no artifact.
    pub(crate) is_folder_marker: bool,
}

/// The same whether or not the bytes were here before.
#[derive(Serialize)]
pub(crate) struct Receipt {
    name: String,
    size: u64,
    sha256: String,
}

#[derive(Default)]
pub(crate) struct Index {
    by_kind: HashMap<String, BTreeMap<String, Arc<Stored>>>,
    /// By upload ID, for a client that didn't hear the answer and completes again.
    completed: HashMap<String, Arc<Stored>>,
    /// How many of those in `by_kind` are folder markers.
    pub(crate) folder_markers: usize,
}

impl Stored {
    pub(crate) fn folder_marker(label: Label, time: String) -> Self {
        let etag = MD5_OF_NOTHING.to_owned();
        Self { label, size: 0, sha256: sha256_hex(b""), etag, time, checksum: None, is_folder_marker: true }
    }

    pub(crate) fn receipt(&self) -> Receipt {
        Receipt { name: self.label.name.clone(), size: self.size, sha256: self.sha256.clone() }
    }

    pub(crate) fn quoted_etag(&self) -> String {
        format!("\"{}\"", self.etag)
    }
}

/// For an upload whose MD5 nobody asked for. The suffix tells a client that this isn't one.
pub(crate) fn stand_in_etag(sha256: &str) -> String {
    format!("{}-1", sha256.get(..32).unwrap_or(sha256))
}

impl Index {
    pub(crate) fn insert(&mut self, stored: Arc<Stored>, upload: Option<&str>) {
        self.completed.extend(upload.map(|id| (id.to_owned(), stored.clone())));
        self.remove_folder_marker(&stored.label);
        self.folder_markers += usize::from(stored.is_folder_marker);
        self.by_kind.entry(stored.label.kind.clone()).or_default().insert(stored.label.name.clone(), stored);
    }

    /// Leaves anything but a marker where it is.
    pub(crate) fn remove_folder_marker(&mut self, label: &Label) {
        if let Some(names) = self.by_kind.get_mut(&label.kind)
            && names.get(&label.name).is_some_and(|known| known.is_folder_marker)
        {
            names.remove(&label.name);
            self.folder_markers -= 1;
        }
    }

    /// Replaces the metadata of the upload that `label` names.
    pub(crate) fn relabel(&mut self, label: Label) {
        if let Some(known) = self.by_kind.get_mut(&label.kind).and_then(|names| names.get_mut(&label.name)) {
            Arc::make_mut(known).label = label;
        }
    }

    pub(crate) fn find(&self, kind: &str, name: &str) -> Option<Arc<Stored>> {
        self.by_kind.get(kind)?.get(name).cloned()
    }

    pub(crate) fn completed(&self, upload: &str) -> Option<Arc<Stored>> {
        self.completed.get(upload).cloned()
    }

    /// In order of name, from `first` on.
    pub(crate) fn from<'a>(&'a self, kind: &str, first: &'a str) -> impl Iterator<Item = &'a Stored> {
        let names = self.by_kind.get(kind).into_iter();
        names
            .flat_map(move |names| names.range::<str, _>((Bound::Included(first), Bound::Unbounded)))
            .map(|(_, stored)| &**stored)
    }
}
