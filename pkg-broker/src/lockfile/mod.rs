//! Reads lockfiles. They come from the workspace, so they are data and never trusted: a name is
//! checked before it can become part of a URL, and no entry is dropped without a row.

mod cargo;
mod npm;
mod requirements;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use outgate_policy::{Ecosystem, Size, decode_text};
use serde::Serialize;

pub use cargo::DEFAULT_CARGO_INDEX;

use crate::Hash;

const MAX_LOCKFILE: Size = Size::mib(256);
const SUPPORTED: &str = "use a Cargo.lock, a package-lock.json, or a requirements file with hashes";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Pinned,
    Unpinned,
    /// Nothing is fetched for it.
    Local,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Package {
    pub ecosystem: Ecosystem,
    pub name: String,
    pub version: Option<String>,
    /// Where the lockfile says that it comes from, if it says.
    pub source: Option<String>,
    pub hashes: Vec<Hash>,
    pub status: Status,
    /// Why it is not pinned, and what to do.
    pub note: Option<&'static str>,
    #[serde(skip)]
    pub from_registry: bool,
}

impl Package {
    fn in_registry(
        ecosystem: Ecosystem,
        name: &str,
        version: Option<&str>,
        source: Option<&str>,
        hashes: Vec<Hash>,
    ) -> Self {
        let (name, version, source) =
            (name.to_owned(), version.map(str::to_owned), source.map(without_secrets));
        Self {
            ecosystem,
            name,
            version,
            source,
            hashes,
            status: Status::Unpinned,
            note: None,
            from_registry: true,
        }
    }

    /// Whether it becomes a pin, under a policy that does or doesn't accept weak hashes.
    pub fn is_usable(&self, weak_hashes: bool) -> bool {
        self.status == Status::Pinned || (weak_hashes && self.note == Some(ONLY_WEAK))
    }

    fn elsewhere(self, status: Status, note: &'static str) -> Self {
        Self { status, note: Some(note), from_registry: false, ..self }
    }

    fn judge(&mut self) {
        self.hashes.sort();
        self.hashes.dedup();
        if self.from_registry {
            self.note = match self.ecosystem {
                Ecosystem::Pypi if self.version.is_none() => {
                    Some("no exact version; pin one with == and --hash")
                }
                Ecosystem::Pypi if self.hashes.is_empty() => {
                    Some("no hash; write the file with pip-compile --generate-hashes")
                }
                _ if self.version.is_none() || self.hashes.is_empty() => {
                    Some("no hash; delete the lockfile and have its tool write it again")
                }
                _ if self.ecosystem != Ecosystem::Pypi
                    && self.hashes.windows(2).any(|pair| pair[0].algorithm == pair[1].algorithm) =>
                {
                    Some("its entries give different hashes for one file; find out which is right")
                }
                _ if self.hashes.iter().all(Hash::is_weak) => Some(ONLY_WEAK),
                _ => None,
            };
            self.status = if self.note.is_none() { Status::Pinned } else { Status::Unpinned };
        }
    }
}

const ONLY_WEAK: &str = "only SHA-1; write the lockfile again, or set packages.weak_hashes = true";
const IN_PROJECT: &str = "part of the project";
const FROM_GIT: &str = "from git, which has no file hash; allow its host under [[fetch.allow]], or vendor it";
const FROM_URL: &str = "from a URL outside any registry; allow its host under [[fetch.allow]], or vendor it";

#[derive(Debug, thiserror::Error)]
#[error("{}{}: {message}", file.display(), line.map(|line| format!(":{line}")).unwrap_or_default())]
pub struct LockfileError {
    file: PathBuf,
    line: Option<usize>,
    message: String,
}

/// What is wrong, and on which line if that is known.
type Fault = (Option<usize>, String);

/// The packages of some lockfiles: one for each ecosystem, name, version and source.
#[derive(Debug, Default)]
pub struct Listing {
    pub packages: Vec<Package>,
    /// Every file that was read, includes too, with its SHA-256.
    pub files: BTreeMap<PathBuf, String>,
    /// Their real paths, and whether each was read as constraints.
    seen: BTreeSet<(PathBuf, bool)>,
}

impl Listing {
    /// A file's includes must stay inside the innermost of `projects` that holds it, or else inside
    /// its own folder.
    pub fn read(paths: &[PathBuf], projects: &[PathBuf]) -> Result<Self, LockfileError> {
        let mut listing = Self::default();
        for path in paths {
            listing.read_one(path, projects)?;
        }
        listing.merge();
        Ok(listing)
    }

    pub fn count(&self, status: Status) -> usize {
        self.packages.iter().filter(|package| package.status == status).count()
    }

    fn read_one(&mut self, path: &Path, projects: &[PathBuf]) -> Result<(), LockfileError> {
        let Some((real, text)) = self.load(path, false)? else { return Ok(()) };
        let packages = match format_of(path, &text).map_err(|message| at(path, (None, message)))? {
            Ecosystem::Cargo => cargo::parse(&text),
            Ecosystem::Npm => npm::parse(&text),
            _ => {
                let holders = projects
                    .iter()
                    .filter_map(|project| project.canonicalize().ok())
                    .filter(|project| real.starts_with(project));
                let project = holders.max_by_key(|project| project.as_os_str().len());
                let project = project.as_deref().or(real.parent()).unwrap_or(&real);
                return requirements::read(self, path, &text, project);
            }
        };
        self.packages.extend(packages.map_err(|fault| at(path, fault))?);
        Ok(())
    }

    /// `None` for a file that has been read already, which also ends a cycle of includes.
    fn load(
        &mut self,
        path: &Path,
        as_constraints: bool,
    ) -> Result<Option<(PathBuf, String)>, LockfileError> {
        let unreadable = |error| at(path, (None, format!("it can't be read: {error}; check the path")));
        let real = path.canonicalize().map_err(unreadable)?;
        if !self.seen.insert((real.clone(), as_constraints)) {
            return Ok(None);
        }
        let bytes = read_lockfile(&real).map_err(unreadable)?;
        self.files.insert(std::path::absolute(path).map_err(unreadable)?, outgate_trace::sha256_hex(&bytes));
        let text = decode_text(&bytes);
        match text
            .lines()
            .position(|line| ["<<<<<<<", ">>>>>>>"].iter().any(|marker| line.starts_with(marker)))
        {
            Some(index) => Err(at(
                path,
                (Some(index + 1), "this is a merge conflict marker; resolve the conflict".to_owned()),
            )),
            None => Ok(Some((real, text))),
        }
    }

    fn merge(&mut self) {
        // An entry with no source sorts after its namesakes, and joins the registry one before it.
        let key = |p: &Package| {
            (
                p.ecosystem,
                p.name.clone(),
                p.version.clone(),
                p.from_registry,
                p.source.is_none(),
                p.source.clone(),
            )
        };
        self.packages.sort_by_cached_key(key);
        self.packages.dedup_by(|next, kept| {
            let is_same = (next.ecosystem, &next.name, &next.version, next.from_registry)
                == (kept.ecosystem, &kept.name, &kept.version, kept.from_registry)
                && (next.source == kept.source || (next.source.is_none() && next.from_registry));
            if is_same {
                kept.hashes.append(&mut next.hashes);
            }
            is_same
        });
        self.packages.iter_mut().for_each(Package::judge);
    }
}

/// A sandbox can put anything in a lockfile's place, and a named pipe would block for ever.
pub fn read_lockfile(path: &Path) -> std::io::Result<Vec<u8>> {
    let found = fs::metadata(path)?;
    if !found.is_file() || found.len() > MAX_LOCKFILE.0 {
        return Err(std::io::Error::other(format!("it is not a regular file of up to {MAX_LOCKFILE}")));
    }
    fs::read(path)
}

fn at(file: &Path, (line, message): Fault) -> LockfileError {
    LockfileError { file: file.to_owned(), line, message }
}

/// By content where that is clear, since people rename these files.
fn format_of(path: &Path, text: &str) -> Result<Ecosystem, String> {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let has_line = |start: &str| text.lines().any(|line| line.trim_start().starts_with(start));
    let other_tool = [
        ("uv", "requires-python ="),
        ("Poetry", "content-hash ="),
        ("pylock", "lock-version ="),
        ("pnpm", "lockfileVersion:"),
        ("yarn", "# yarn lockfile"),
        ("yarn", "__metadata:"),
    ];
    match other_tool.into_iter().find(|(_, mark)| has_line(mark)) {
        Some((tool, _)) => Err(format!("this version can't read {tool} files; {SUPPORTED}")),
        None if name == "go.sum" => Err(format!("this version can't read go.sum; {SUPPORTED}")),
        None if text.trim_start().starts_with('{') || name.ends_with(".json") => Ok(Ecosystem::Npm),
        None if name == "cargo.lock" || has_line("[[package]]") => Ok(Ecosystem::Cargo),
        None if name.ends_with(".toml") => Err(format!("this is not a lockfile; {SUPPORTED}")),
        None => Ok(Ecosystem::Pypi),
    }
}

/// A lockfile's URLs are printed and recorded, and some carry a token before the host.
fn without_secrets(source: &str) -> String {
    let Some((scheme, rest)) = source.split_once("://").filter(|(scheme, _)| scheme.contains("http")) else {
        return source.to_owned();
    };
    let authority = rest.split('/').next().unwrap_or_default();
    format!("{scheme}://{}", &rest[authority.rfind('@').map_or(0, |at| at + 1)..])
}

/// Safe in a URL's path, and never `.` or `..`.
fn is_plain(text: &str, extra: &str) -> bool {
    !text.starts_with('.')
        && (1..=256).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || extra.contains(c))
}

fn is_version(text: &str) -> bool {
    is_plain(text, ".+-_!")
}
