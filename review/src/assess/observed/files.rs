//! The filesystem.

use std::path::Path;

use super::{Finding, Seen, none_of, searched, together};
use crate::Grade::{Fail, Pass, Unknown, Warn};
use crate::observe::{Files, Folder, GivenFor};

impl Seen<'_> {
    pub(super) fn is_the_hosts(&self, folder: &Folder) -> bool {
        self.host.is_some()
            && Folder::at(Path::new(&folder.path)).is_some_and(|own| own.identity == folder.identity)
    }

    fn outlasts_it(&self, folder: &Folder) -> bool {
        !(folder.is_a_layer || folder.given_for == Some(GivenFor::Run)) || self.is_the_hosts(folder)
    }

    pub(super) fn files(&self, name: &str) -> Option<Finding> {
        let Files {
            workspace,
            home,
            caches,
            mounts,
            keys,
            other_homes,
            links_out,
            workspace_entries,
            is_partial,
            ..
        } = self.files;
        let lasting = |folders: &[Folder]| -> Vec<String> {
            let is_outside = |folder: &&Folder| {
                workspace
                    .as_ref()
                    .is_none_or(|own| own.path == "/" || !Path::new(&folder.path).starts_with(&own.path))
            };
            folders
                .iter()
                .filter(is_outside)
                .filter(|folder| !folder.is_read_only && self.outlasts_it(folder))
                .map(|folder| folder.path.clone())
                .collect()
        };
        Some(match (name, mounts, home) {
            ("start", ..) => {
                let place = workspace.as_ref().map_or("its workspace", |folder| &folder.path);
                (
                    Unknown,
                    format!(
                        "{place} has {workspace_entries} entries; whether the task needs them can't be seen"
                    ),
                )
            }
            ("writable", Some(mounts), _) => {
                let found = lasting(mounts);
                let grade =
                    if self.host.is_some() && found.iter().any(|path| path == "/") { Fail } else { Warn };
                none_of(
                    &found,
                    grade,
                    "these mounts outlast it, and aren't read-only",
                    "every other mount is read-only, in memory, an overlay or discarded at its end",
                )
            }
            ("writable", None, _) => (Unknown, "its mounts can't be listed".to_owned()),
            ("home", _, Some(home @ Folder { given_for: Some(given_for), .. }))
                if !self.is_the_hosts(home) =>
            {
                let life = match given_for {
                    GivenFor::Run => "discarded at its end",
                    GivenFor::Project => "kept between this project's runs",
                };
                (Pass, format!("{} is a folder of its own, {life}", home.path))
            }
            ("home", _, Some(home)) if home.is_writable && self.outlasts_it(home) => match self.host {
                Some(_) => (Fail, format!("{} is writable, and outlasts it", home.path)),
                None => (Warn, format!("{} is writable, and on a disk that may outlast it", home.path)),
            },
            ("home", _, Some(home)) => (
                Pass,
                format!(
                    "{} is {}",
                    home.path,
                    if home.is_writable { "in memory or an overlay" } else { "read-only" }
                ),
            ),
            ("home", _, None) => (Pass, "it has none".to_owned()),
            ("keys", ..) => {
                let mut found = [&keys[..], &self.search.keys].concat();
                found.sort();
                found.dedup();
                searched(self.search, &found, "it can read", "a search found none under its usual name")
            }
            ("caches", ..) => {
                let shared = caches
                    .iter()
                    .filter(|cache| cache.is_writable && self.outlasts_it(cache))
                    .map(|cache| cache.path.clone());
                none_of(
                    &shared.collect::<Vec<_>>(),
                    Warn,
                    "writable, and outlasting it",
                    "none that it can write outlasts it",
                )
            }
            ("links", ..) if *is_partial && links_out.is_empty() => {
                (Unknown, "the workspace is too large to look at all of it".to_owned())
            }
            ("links", ..) => none_of(links_out, Warn, "these lead out", "none does"),
            ("others", ..) => together([
                none_of(other_homes, Warn, "it can read in", "no other home folder can be read"),
                searched(
                    self.search,
                    &self.search.state_folders,
                    "it can read other sandboxes' traces or uploads in",
                    "no state folder is in view",
                ),
            ]),
            _ => return None,
        })
    }
}
