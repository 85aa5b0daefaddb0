//! Finds a project's lockfiles, in its folder and in those below it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use outgate_launcher::lockfile_review::names::LOCKFILES;
use outgate_launcher::settings::{PINS_FILE, read_lockfiles};
use outgate_pkg_broker::{Listing, unsupported_lockfile};
use outgate_policy::decode_text;

use crate::output;

/// How many folders deep it looks.
const MAX_DEPTH: usize = 4;
/// The most examples that one note names.
const MAX_NAMED: usize = 10;
/// Folders of installed packages and of build output.
const GENERATED: &str = "node_modules target vendor third_party dist build site-packages __pycache__";
/// Folders whose lockfiles are seldom the project's own.
const EXAMPLES: &str =
    "test tests __tests__ testdata test-data fixtures __fixtures__ example examples samples templates";

/// The lockfiles that can be read, and their packages. Any other is named and left out, so that the policy works as written.
pub(super) fn usable() -> Result<(Vec<PathBuf>, Listing)> {
    let (examples, mut lockfiles): (Vec<_>, Vec<_>) =
        files().into_iter().filter(|path| is_lockfile(path)).partition(|path| is_example(path));
    if !examples.is_empty() {
        let mut shown =
            Vec::from_iter(examples.iter().take(MAX_NAMED).map(|path| path.display().to_string()));
        shown
            .extend((examples.len() > MAX_NAMED).then(|| format!("and {} more", examples.len() - MAX_NAMED)));
        output::note(format_args!(
            "left out as examples or test data: {}; add those that you need to packages.lockfiles",
            shown.join(", ")
        ));
    }
    lockfiles.retain(|path| {
        let read = read_lockfiles(std::slice::from_ref(path), None);
        read.map_err(|error| output::note(format_args!("left out {error}"))).is_ok()
    });
    let listing = read_lockfiles(&lockfiles, None)?;
    Ok((lockfiles, listing))
}

/// The project's own files that have one of these names, apart from examples.
pub(super) fn named(names: &[&str]) -> Vec<PathBuf> {
    files()
        .into_iter()
        .filter(|path| names.iter().any(|name| path.ends_with(name)) && !is_example(path))
        .collect()
}

/// The text of a file of the project, which is empty if it can't be read.
pub(super) fn text_of(path: impl AsRef<Path>) -> String {
    decode_text(&outgate_fence::read_lockfile(path.as_ref()).unwrap_or_default())
}

/// The files of this folder and of those below it, apart from hidden and generated ones, in order.
fn files() -> Vec<PathBuf> {
    static FILES: std::sync::LazyLock<Vec<PathBuf>> = std::sync::LazyLock::new(|| {
        let mut found = Vec::new();
        add_files(Path::new(""), MAX_DEPTH, &mut found);
        found.sort();
        found
    });
    FILES.clone()
}

fn add_files(folder: &Path, depth: usize, found: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(Path::new(".").join(folder)).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let path = folder.join(entry.file_name());
        if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            found.push(path);
            continue;
        }
        let is_environment = ["pyvenv.cfg", "conda-meta"].iter().any(|mark| path.join(mark).exists());
        let is_generated = name.starts_with('.') || GENERATED.split(' ').any(|known| known == name);
        if depth > 0 && !is_generated && !is_environment {
            add_files(&path, depth - 1, found);
        }
    }
}

fn is_example(path: &Path) -> bool {
    path.iter().any(|part| EXAMPLES.split(' ').any(|name| part == name))
}

fn is_lockfile(path: &Path) -> bool {
    let Some(name) = path.file_name().and_then(|name| name.to_str()) else { return false };
    let is_text = name.ends_with(".txt") || name.ends_with(".lock");
    let is_requirements =
        name.contains("requirements") || path.parent().is_some_and(|folder| folder.ends_with("requirements"));
    let may_be_explicit = ["conda", "explicit", "spec", "linux-"].iter().any(|word| name.contains(word));
    LOCKFILES.split_whitespace().any(|known| known == name)
        || path == Path::new(PINS_FILE)
        || (name.starts_with("pylock.") && name.ends_with(".toml"))
        || name.ends_with(".conda-lock.yml")
        || unsupported_lockfile(name).is_some()
        || (is_text && (is_requirements || (may_be_explicit && text_of(path).contains("@EXPLICIT"))))
}
