//! Turns a plan's mounts into the steps that build the sandbox's file system.
//!
//! A mount that covers a host's file goes away when the host replaces that file. So a read-only
//! folder with something to leave out or replace is not covered. It is made anew in memory, and
//! its other entries are mounted one by one.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::{Mount, Source};

/// A folder is split into this many entries at most, since each takes a mount.
const MAX_ENTRIES: usize = 20_000;

/// The mounts to make, outermost first. `hidden` are real paths on the host.
pub(crate) fn steps(mounts: &[Mount], hidden: &BTreeSet<PathBuf>) -> Result<Vec<Mount>, String> {
    let mut layout = Layout { wanted: BTreeMap::new(), hidden, steps: BTreeMap::new() };
    let mut sorted: Vec<_> = mounts.iter().collect();
    sorted.sort_by_key(|mount| (&mount.target, matches!(mount.source, Source::Writable(_))));
    for mount in sorted {
        if !layout.already_shows(mount) {
            layout.wanted.insert(&mount.target, mount);
        }
    }
    for mount in layout.wanted.clone().into_values() {
        match &mount.source {
            Source::ReadOnly(source) if hidden.contains(source) => {}
            Source::ReadOnly(source) if layout.must_split(source, &mount.target) => {
                layout.steps.insert(mount.target.clone(), Source::Empty);
                layout.split(source, &mount.target)?;
            }
            source => drop(layout.steps.insert(mount.target.clone(), source.clone())),
        }
    }
    Ok(layout.steps.into_iter().map(|(target, source)| Mount { target, source }).collect())
}

struct Layout<'a> {
    wanted: BTreeMap<&'a Path, &'a Mount>,
    hidden: &'a BTreeSet<PathBuf>,
    steps: BTreeMap<PathBuf, Source>,
}

impl Layout<'_> {
    /// Whether the mount around this one shows the same thing at the same path.
    fn already_shows(&self, mount: &Mount) -> bool {
        let outer = mount.target.ancestors().find_map(|folder| self.wanted.get(folder));
        let Some(outer) = outer.filter(|outer| outer.is_in_place()) else { return false };
        let mut between = mount.target.ancestors().take_while(|folder| *folder != outer.target);
        if between.any(|folder| self.hidden.contains(folder)) {
            return false;
        }
        match &mount.source {
            Source::ReadOnly(_) => mount.is_in_place(),
            Source::Writable(_) => mount.is_in_place() && matches!(outer.source, Source::Writable(_)),
            Source::Link(text) => fs::read_link(&mount.target).is_ok_and(|found| found == *text),
            Source::Empty | Source::Text(_) => false,
        }
    }

    /// Whether something below `source` must be left out, replaced or added.
    fn must_split(&self, source: &Path, target: &Path) -> bool {
        let mut hidden = self.hidden.range(source.to_owned()..).take_while(|path| path.starts_with(source));
        let mut below = self.wanted.range(target..).take_while(|(path, _)| path.starts_with(target));
        let needs_room = |mount: &Mount| match mount.source {
            Source::Link(_) | Source::Text(_) => true,
            _ => !mount.is_in_place(),
        };
        hidden.any(|path| path != source) || below.any(|(path, mount)| *path != target && needs_room(mount))
    }

    /// What can't be listed or examined is left out.
    fn split(&mut self, source: &Path, target: &Path) -> Result<(), String> {
        for (position, entry) in fs::read_dir(source).into_iter().flatten().flatten().enumerate() {
            if position == MAX_ENTRIES {
                return Err(format!(
                    "{} has a file to hide and over {MAX_ENTRIES} other entries; keep that file in a smaller folder",
                    source.display()
                ));
            }
            let source = entry.path();
            let target = target.join(entry.file_name());
            let Ok(kind) = entry.file_type() else { continue };
            if self.hidden.contains(&source) || self.wanted.contains_key(target.as_path()) {
                continue;
            }
            if kind.is_symlink() {
                self.steps.extend(fs::read_link(&source).map(|text| (target, Source::Link(text))));
            } else if kind.is_dir() && self.must_split(&source, &target) {
                self.steps.insert(target.clone(), Source::Empty);
                self.split(&source, &target)?;
            } else if kind.is_dir() || kind.is_file() {
                self.steps.insert(target, Source::ReadOnly(source));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_folder_with_something_to_hide_or_replace_is_split() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        for name in ["plain/file", "keys/secret", "keys/public", "hosts"] {
            fs::create_dir_all(at(name).parent().unwrap()).unwrap();
            fs::write(at(name), "").unwrap();
        }
        let hosts = Mount { target: at("hosts"), source: Source::Text("ours".into()) };
        let mounts = [Mount::read_only(&at("plain/file")), hosts.clone(), Mount::read_only(folder.path())];

        let empty = |target: PathBuf| Mount { target, source: Source::Empty };
        let expected = [
            empty(folder.path().into()),
            hosts,
            empty(at("keys")),
            Mount::read_only(&at("keys/public")),
            Mount::read_only(&at("plain")),
        ];
        assert_eq!(steps(&mounts, &[at("keys/secret")].into()).unwrap(), expected);
    }
}
