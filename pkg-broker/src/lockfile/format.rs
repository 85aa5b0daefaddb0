//! Tells a lockfile's format by its content where that is clear, since people rename these files.

use std::path::Path;

use outgate_policy::Ecosystem;

use super::pins_file::VERSION_KEY;
use super::{Fault, Package};
use crate::ecosystem::adapter;

const SUPPORTED: &str =
    "use the lockfile of cargo, uv, Poetry, npm, pnpm, yarn or go, a pylock.toml or a requirements file";

/// A function that reads one format of lockfile.
pub(crate) type Parser = fn(&str) -> Result<Vec<Package>, Fault>;

/// How a file is to be read.
pub(super) enum Format {
    /// As Outgate's own pins file.
    Pins,
    /// As a package manager's lockfile.
    Lockfile(Parser),
    /// As pip's requirements file, which has no mark of its own and may include other files.
    Requirements,
}

impl Format {
    pub(super) fn of(path: &Path, text: &str) -> Result<Self, String> {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let sample = Sample { name: &name, text };
        if sample.has_key(VERSION_KEY, '=') || sample.has_line("[[pin]]") {
            return Ok(Self::Pins);
        }
        if ["[project]", "[build-system]", "[package]"].iter().any(|table| sample.has_line(table)) {
            return Err(format!("this is a manifest, not a lockfile; {SUPPORTED}"));
        }
        // cargo is asked last, since other lockfiles have `[[package]]` tables too.
        let mut ecosystems = Ecosystem::ALL.iter().rev();
        if let Some(parser) = ecosystems.find_map(|ecosystem| adapter(*ecosystem).lockfile_parser(&sample)) {
            return Ok(Self::Lockfile(parser));
        }
        if name.ends_with(".toml") || name.ends_with(".yaml") || name == "go.mod" {
            return Err(format!("this is not a lockfile; {SUPPORTED}"));
        }
        Ok(Self::Requirements)
    }
}

/// A file whose format is not known yet.
pub(crate) struct Sample<'a> {
    /// The file's name, in lower case.
    pub(crate) name: &'a str,
    text: &'a str,
}

impl Sample<'_> {
    fn lines(&self) -> impl Iterator<Item = &str> {
        self.text.lines().map(str::trim)
    }

    /// The first line that is neither empty nor a comment.
    pub(crate) fn first_line(&self) -> &str {
        self.lines().find(|line| !line.is_empty() && !line.starts_with('#')).unwrap_or_default()
    }

    pub(crate) fn has_line(&self, start: &str) -> bool {
        self.lines().any(|line| line.starts_with(start))
    }

    /// Whether a line sets `key`. `KEY==` doesn't count, since a Python package can have any name.
    pub(crate) fn has_key(&self, key: &str, mark: char) -> bool {
        let mut values =
            self.lines().filter_map(|line| line.trim_start_matches(['"', '\'']).strip_prefix(key));
        values.any(|rest| {
            let value = rest.trim_start_matches(['"', '\'', ' ', '\t']).strip_prefix(mark);
            value.is_some_and(|value| !value.starts_with('='))
        })
    }
}
