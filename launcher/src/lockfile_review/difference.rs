//! How a file has changed: in packages for a lockfile, and otherwise in lines.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use outgate_pkg_broker::{Listing, Package, PinsFile, Status};
use outgate_policy::decode_text;
use serde::Serialize;
use similar::{ChangeTag, TextDiff};

/// How a policy or a lockfile has changed.
#[derive(Default, Serialize)]
pub struct Difference {
    added: Vec<Package>,
    removed: Vec<Package>,
    /// The same version, with other hashes.
    changed: Vec<Package>,
    /// Where the packages may not show all of the change.
    lines: Vec<String>,
}

impl Difference {
    /// `None` stands for a file that is missing.
    pub fn between(path: &Path, before: Option<&[u8]>, after: Option<&[u8]>) -> Self {
        let projects = crate::settings::projects(None);
        let read = |bytes: Option<&[u8]>| {
            bytes.map_or(Some(Listing::default()), |bytes| Listing::read_as(path, bytes, &projects).ok())
        };
        let mut difference =
            read(before).zip(read(after)).map(|(before, after)| Self::of(before, after)).unwrap_or_default();
        // Options of a requirements file, and a pins file's listings and paths, are in no package's row.
        let shows_all =
            difference.lines().is_empty() || after.is_some_and(|bytes| PinsFile::read(path, bytes).is_ok());
        let text = |bytes: Option<&[u8]>| decode_text(bytes.unwrap_or_default());
        let before = text(before);
        let after = text(after);
        difference.lines = if shows_all {
            changed_lines(&before, &after)
        } else {
            changed_lines(&options(&before), &options(&after))
        };
        difference
    }

    fn of(before: Listing, after: Listing) -> Self {
        let identity = |package: &Package| {
            (package.ecosystem, package.name.clone(), package.version.clone(), package.source.clone())
        };
        let mut old: BTreeMap<_, _> =
            before.packages.into_iter().map(|package| (identity(&package), package)).collect();
        let mut difference = Self::default();
        for package in after.packages {
            match old.remove(&identity(&package)) {
                None => difference.added.push(package),
                Some(old) if old.hashes != package.hashes => difference.changed.push(package),
                Some(_) => {}
            }
        }
        Self { removed: old.into_values().collect(), ..difference }
    }

    /// The most suspect come first, since a long list is cut.
    pub fn lines(&self) -> Vec<String> {
        let describe = |mark: char, package: &Package| {
            let words = [Some(package.ecosystem.name()), Some(&package.name), package.version.as_deref()];
            let source = package.source.as_ref().map(|source| format!(" from {source}")).unwrap_or_default();
            let remark = match package.status {
                _ if mark == '!' => " (other hashes)",
                Status::Pinned => "",
                Status::Unpinned => " (unpinned)",
                Status::Local => " (local)",
            };
            format!("{mark} {}{source}{remark}", words.into_iter().flatten().collect::<Vec<_>>().join(" "))
        };
        let groups = [('!', &self.changed), ('+', &self.added), ('-', &self.removed)];
        let packages = groups
            .into_iter()
            .flat_map(|(mark, packages)| packages.iter().map(move |package| describe(mark, package)));
        packages.chain(self.lines.iter().cloned()).collect()
    }
}

fn options(text: &str) -> String {
    let is_option = |line: &&str| {
        line.starts_with('-') && !["- ", "---", "--hash"].iter().any(|other| line.starts_with(other))
    };
    text.lines().map(str::trim).filter(is_option).map(|line| format!("{line}\n")).collect()
}

fn changed_lines(before: &str, after: &str) -> Vec<String> {
    const LONGEST: usize = 400;
    let diff = TextDiff::configure().timeout(Duration::from_secs(2)).diff_lines(before, after);
    let changed = diff.iter_all_changes().filter(|change| change.tag() != ChangeTag::Equal);
    let line = |change: similar::Change<&str>| {
        let text = change.value().trim_end();
        format!("{} {text:.LONGEST$}{}", change.tag(), if text.chars().count() > LONGEST { "…" } else { "" })
    };
    changed.map(line).collect()
}
