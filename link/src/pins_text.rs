//! The text of a sandbox's own pins file. Thousands of sandboxes have nearly the same pins, so a process holds each
//! entry once.

use std::borrow::Borrow;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// An empty line ends each entry of a pins file.
const SEPARATOR: &str = "\n\n";

static ENTRIES: LazyLock<Mutex<HashSet<PinsEntry>>> = LazyLock::new(Mutex::default);

/// One interned entry of a pins file. It is a thin pointer, since a busy appliance has millions of them.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct PinsEntry(Arc<String>);

impl PinsEntry {
    fn intern(text: &str) -> Self {
        let mut entries = ENTRIES.lock();
        if let Some(known) = entries.get(text) {
            return known.clone();
        }
        if entries.len() == entries.capacity() {
            entries.retain(|entry| Arc::strong_count(&entry.0) > 1);
            let left = entries.len();
            entries.reserve(left);
        }
        let entry = Self(Arc::new(text.to_owned()));
        entries.insert(entry.clone());
        entry
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// A number that equal entries share, and that no other entry has while this one exists.
    pub fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

impl Borrow<str> for PinsEntry {
    fn borrow(&self) -> &str {
        &self.0
    }
}

/// A pins file, as its entries. The first is the file's header.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct PinsText(Arc<[PinsEntry]>);

impl PinsText {
    pub fn entries(&self) -> &[PinsEntry] {
        &self.0
    }
}

impl From<String> for PinsText {
    fn from(text: String) -> Self {
        Self(text.split(SEPARATOR).map(PinsEntry::intern).collect())
    }
}

impl From<PinsText> for String {
    fn from(text: PinsText) -> Self {
        Vec::from_iter(text.0.iter().map(PinsEntry::as_str)).join(SEPARATOR)
    }
}

/// Pins files by digest, in a form for sending that has each distinct entry once.
#[derive(Default, Serialize, Deserialize)]
pub struct PackedPins {
    entries: Vec<String>,
    /// Each file as runs of positions in `entries`.
    files: BTreeMap<String, Vec<Range<usize>>>,
}

impl PackedPins {
    pub fn pack<'a>(files: impl Iterator<Item = (&'a String, &'a PinsText)>) -> Self {
        let mut packed = Self::default();
        let mut positions = HashMap::new();
        for (digest, text) in files {
            let mut runs: Vec<Range<usize>> = Vec::new();
            for entry in text.entries() {
                // Most entries follow the same one as in an earlier file.
                let position = *positions.entry(entry.identity()).or_insert_with(|| {
                    packed.entries.push(entry.as_str().to_owned());
                    packed.entries.len() - 1
                });
                match runs.last_mut() {
                    Some(run) if run.end == position => run.end += 1,
                    _ => runs.push(position..position + 1),
                }
            }
            packed.files.insert(digest.clone(), runs);
        }
        packed
    }

    pub fn unpack(self) -> HashMap<String, PinsText> {
        let entries = Vec::from_iter(self.entries.iter().map(|text| PinsEntry::intern(text)));
        let text = |runs: Vec<Range<usize>>| {
            PinsText(runs.into_iter().filter_map(|run| entries.get(run)).flatten().cloned().collect())
        };
        self.files.into_iter().map(|(digest, runs)| (digest, text(runs))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_share_their_equal_entries_and_come_back_whole() {
        let texts = ["head\n\na\n\nb\n\nc\n", "head\n\nb\n\nx\n\n\n\nc\n", ""];
        let files = BTreeMap::from(texts.map(|text| (text.to_owned(), PinsText::from(text.to_owned()))));
        assert_eq!(files[texts[0]].entries()[2].identity(), files[texts[1]].entries()[1].identity());

        let packed = PackedPins::pack(files.iter());
        assert_eq!(packed.entries.len(), 6);
        let unpacked = packed.unpack();
        for text in texts {
            assert_eq!(String::from(unpacked[text].clone()), text);
        }
    }
}
