//! Reads lockfiles. They come from the workspace, so they are data and never trusted: a name is
//! checked before it can become part of a URL, and no entry is dropped without a row.

mod effect;
mod format;
mod git;
pub(crate) mod package;
mod pins_file;
pub(crate) mod syntax;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

pub use format::unsupported_lockfile;
pub(crate) use format::{Parser, Sample};
pub use git::GitSource;
use outgate_fence::read_lockfile;
use outgate_policy::{Size, decode_text};
pub use package::{Package, Status};
pub use pins_file::PinsFile;
pub(crate) use pins_file::{FrozenListing, WrittenPin};

use self::format::Format;
use crate::ecosystem::pypi::requirements;

const MAX_IN_ALL: Size = Size::mib(1024);

/// What is wrong with a lockfile, and where.
#[derive(Debug, thiserror::Error)]
#[error("{}{}: {message}", file.display(), line.map(|line| format!(":{line}")).unwrap_or_default())]
pub struct LockfileError {
    file: PathBuf,
    line: Option<usize>,
    message: String,
}

/// What is wrong, and on which line if that is known.
pub(crate) type Fault = (Option<usize>, String);

/// The packages of some lockfiles: one for each ecosystem, name, version and source.
#[derive(Debug, Default)]
pub struct Listing {
    pub packages: Vec<Package>,
    /// Every file that was read, includes too, with the very bytes that the packages came from.
    pub files: BTreeMap<PathBuf, Vec<u8>>,
    pub(crate) frozen: Vec<FrozenListing>,
    /// Lines of pip's constraints files, which narrow a resolution and ask for nothing.
    pub(crate) constraints: Vec<String>,
    /// The indexes that requirements files name.
    pub indexes: Vec<String>,
    /// Real paths, and whether each was read as constraints.
    seen: BTreeSet<(PathBuf, bool)>,
    /// Every include, whether or not it could be read.
    pub(crate) includes: BTreeSet<PathBuf>,
    bytes_read: u64,
}

impl Listing {
    /// A file's includes must stay inside the innermost of `projects` that holds it, or else inside
    /// its own folder.
    pub fn read(paths: &[PathBuf], projects: &[PathBuf]) -> Result<Self, LockfileError> {
        let mut listing = Self::default();
        for path in paths {
            if let Some(text) = listing.load(path, false)? {
                listing.parse(path, &text, projects)?;
            }
        }
        package::merge(&mut listing.packages);
        Ok(listing)
    }

    /// What `path` would list if it held `bytes`.
    pub fn read_as(path: &Path, bytes: &[u8], projects: &[PathBuf]) -> Result<Self, LockfileError> {
        let mut listing = Self::default();
        listing.parse(path, &text_of(path, bytes)?, projects)?;
        package::merge(&mut listing.packages);
        Ok(listing)
    }

    /// `path` and its includes, as far as it can be read. Some of them may be missing or not valid.
    pub fn files_behind(path: &Path, projects: &[PathBuf]) -> Vec<PathBuf> {
        let mut listing = Self::default();
        if let Ok(Some(text)) = listing.load(path, false) {
            _ = listing.parse(path, &text, projects);
        }
        listing.includes.into_iter().chain([path.to_owned()]).collect()
    }

    pub fn count(&self, status: Status) -> usize {
        self.packages.iter().filter(|package| package.status == status).count()
    }

    /// The packages that come from git at a known commit.
    pub fn git_dependencies(&self) -> impl Iterator<Item = outgate_trace::GitDependency> {
        self.packages.iter().filter_map(|package| {
            let git = package.git.as_ref()?;
            let version = package.version.as_deref().unwrap_or_default();
            Some(outgate_trace::GitDependency {
                package: crate::naming::package_url(package.ecosystem, &package.name, version),
                repository: git.url(),
                commit: git.commit.clone()?,
            })
        })
    }

    fn parse(&mut self, path: &Path, text: &str, projects: &[PathBuf]) -> Result<(), LockfileError> {
        let packages = match Format::of(path, text).map_err(|message| at(path, (None, message)))? {
            Format::Requirements => return requirements::read(self, path, text, &project_of(path, projects)),
            Format::Lockfile(parse) => parse(text),
            Format::Pins => PinsFile::parse(text).map(|file| {
                self.frozen.extend(file.listings.iter().cloned());
                file.packages()
            }),
        };
        self.packages.extend(packages.map_err(|fault| at(path, fault))?);
        Ok(())
    }

    /// `None` for a file that has been read already, which also ends a cycle of includes.
    pub(crate) fn load(
        &mut self,
        path: &Path,
        as_constraints: bool,
    ) -> Result<Option<String>, LockfileError> {
        let unreadable = |error| at(path, (None, format!("it can't be read: {error}; check the path")));
        let real = path.canonicalize().map_err(unreadable)?;
        self.bytes_read = self.bytes_read.saturating_add(fs::metadata(&real).map_err(unreadable)?.len());
        if self.bytes_read > MAX_IN_ALL.0 {
            return Err(at(
                path,
                (None, format!("with it the lockfiles come to over {MAX_IN_ALL}; name fewer")),
            ));
        }
        let bytes = read_lockfile(&real).map_err(unreadable)?;
        // Each name is kept, since one that is a link today may be a file of its own tomorrow. One that
        // is read twice must be the same both times, or its digest would cover only one.
        let bytes = self.files.entry(std::path::absolute(path).map_err(unreadable)?).or_insert(bytes);
        self.seen.insert((real, as_constraints)).then(|| text_of(path, bytes)).transpose()
    }
}

fn text_of(path: &Path, bytes: &[u8]) -> Result<String, LockfileError> {
    let text = decode_text(bytes);
    let is_marker = |line: &str| ["<<<<<<<", ">>>>>>>"].iter().any(|marker| line.starts_with(marker));
    match text.lines().position(is_marker) {
        Some(index) => Err(at(
            path,
            (Some(index + 1), "this is a merge conflict marker; resolve the conflict".to_owned()),
        )),
        None => Ok(text),
    }
}

fn project_of(path: &Path, projects: &[PathBuf]) -> PathBuf {
    let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let holders = projects
        .iter()
        .filter_map(|project| project.canonicalize().ok())
        .filter(|project| real.starts_with(project));
    holders
        .max_by_key(|project| project.as_os_str().len())
        .unwrap_or_else(|| real.parent().unwrap_or(&real).to_owned())
}

pub(crate) fn at(file: &Path, (line, message): Fault) -> LockfileError {
    LockfileError { file: file.to_owned(), line, message }
}
