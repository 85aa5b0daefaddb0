//! Tells a lockfile's format by its content where that is clear, since people rename these files.

use std::path::Path;

use outgate_policy::Ecosystem;

use super::pins_file::VERSION_KEY;
use super::{Fault, Package};
use crate::ecosystem::adapter;

const SUPPORTED: &str = "use the lockfile of cargo, uv, Poetry, PDM, Pipenv, npm, pnpm, yarn, bun, go, pixi or \
    conda-lock, an explicit conda list, Gradle's verification metadata, a pylock.toml or a requirements file";

const BY_FETCH: &str = "allow its registry's host under [[fetch.allow]], where no hash is checked";

/// The lockfiles that Outgate doesn't read: each one's name in lower case, whose it is, and what to do.
const UNSUPPORTED: [(&str, &str, &str); 12] = [
    ("bun.lockb", "bun's binary", "run `bun install --save-text-lockfile --lockfile-only`, and use bun.lock"),
    ("composer.lock", "Composer's", BY_FETCH),
    ("conan.lock", "Conan's", BY_FETCH),
    ("deno.lock", "Deno's", BY_FETCH),
    ("flake.lock", "Nix's", BY_FETCH),
    ("gemfile.lock", "Bundler's", BY_FETCH),
    (
        "gradle.lockfile",
        "Gradle's hashless",
        "run `gradle --write-verification-metadata sha256 build`, and use that file",
    ),
    ("mix.lock", "Mix's", BY_FETCH),
    ("package.resolved", "Swift's", BY_FETCH),
    ("packages.lock.json", "NuGet's", BY_FETCH),
    ("pubspec.lock", "Dart's", BY_FETCH),
    ("renv.lock", "renv's", BY_FETCH),
];

/// Says whose lockfile has this name, and what to do, if it is one that Outgate doesn't read.
pub fn unsupported_lockfile(name: &str) -> Option<String> {
    let (_, whose, fix) = UNSUPPORTED.iter().find(|(known, ..)| known.eq_ignore_ascii_case(name))?;
    Some(format!("this is {whose} lockfile, which Outgate doesn't read; {fix}"))
}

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
        if let Some(message) = unsupported_lockfile(&name) {
            return Err(message);
        }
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
        if [".toml", ".yaml", ".yml"].iter().any(|suffix| name.ends_with(suffix))
            || name == "go.mod"
            || name == "pom.xml"
        {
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

    /// The first few hundred characters, without white space.
    pub(crate) fn start_without_spaces(&self) -> String {
        self.text.chars().filter(|c| !c.is_whitespace()).take(256).collect()
    }

    pub(crate) fn contains(&self, text: &str) -> bool {
        self.text.contains(text)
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
