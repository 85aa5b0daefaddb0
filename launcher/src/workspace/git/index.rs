//! Merges the index when the host and the sandbox have both changed it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::Git;
use super::side::{Side, Version};

/// The records that `git ls-files --stage` prints for each path: one, or one for each side of a conflict.
type Entries = BTreeMap<Vec<u8>, Vec<Vec<u8>>>;

/// The host's index, with each entry that the sandbox has changed since `common`.
pub(super) fn merge_indexes(
    git: &Git,
    host: &Side,
    common: &Version,
    hosts: &Version,
    sandboxes: &Version,
) -> io::Result<Version> {
    let before = entries(git, host, common)?;
    let after = entries(git, host, sandboxes)?;
    let mut changes = Vec::new();
    for path in BTreeSet::from_iter(before.keys().chain(after.keys())) {
        if before.get(path) == after.get(path) {
            continue;
        }
        // Mode 0 removes every record of the path. It takes any hash of the right length.
        let known = before.get(path).or(after.get(path)).and_then(|records| records.first());
        let hash = known.and_then(|record| record.split(|byte| *byte == b' ').nth(1)).unwrap_or_default();
        changes.extend([b"0 ", hash, b"\t", path, b"\0"].concat());
        for record in after.get(path).into_iter().flatten() {
            changes.extend(record);
            changes.push(0);
        }
    }
    let merged = host.stage(hosts)?;
    git.update_index(&host.path, &merged.name, &changes)?;
    Ok(Version { contents: host.folder.read(&merged.name)?, modified: hosts.modified })
}

fn entries(git: &Git, host: &Side, index: &Version) -> io::Result<Entries> {
    let file = host.stage(index)?;
    let mut entries = Entries::new();
    for record in git.list_index(&host.path, &file.name)?.split(|byte| *byte == 0) {
        if let Some(tab) = record.iter().position(|byte| *byte == b'\t') {
            entries.entry(record[tab + 1..].to_vec()).or_default().push(record.to_vec());
        }
    }
    Ok(entries)
}
