//! TOML and YAML, with faults that name their line and the way to write the file again.

use serde::de::DeserializeOwned;
use toml::Spanned;

use super::{Fault, Package};

/// A lockfile's text, and the command that writes such a file.
#[derive(Clone, Copy)]
pub(crate) struct Text<'a> {
    pub(crate) text: &'a str,
    pub(crate) writer: &'static str,
}

impl Text<'_> {
    pub(crate) fn fault(&self, line: Option<usize>, what: &str) -> Fault {
        (line, format!("{what}; restore the file, or run {}", self.writer))
    }

    pub(crate) fn toml<T: DeserializeOwned>(&self) -> Result<T, Fault> {
        toml::from_str(self.text)
            .map_err(|error| self.fault(error.span().map(|span| self.line_at(span.start)), error.message()))
    }

    /// Reads each table of a TOML array into a row.
    pub(crate) fn rows<'e, T: 'e>(
        &self,
        entries: impl IntoIterator<Item = &'e Spanned<T>>,
        read: impl Fn(&T) -> Result<Package, String>,
    ) -> Result<Vec<Package>, Fault> {
        let row = |entry: &Spanned<T>| {
            let package = read(entry.get_ref()).and_then(Package::checked);
            package.map_err(|what| self.fault(Some(self.line_at(entry.span().start)), &what))
        };
        entries.into_iter().map(row).collect()
    }

    /// One value for each document.
    pub(crate) fn yaml<T: DeserializeOwned>(&self) -> Result<Vec<T>, Fault> {
        // The file's size is bounded already. The limits on aliases and depth stay.
        let budget = serde_saphyr::budget! {
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            max_total_scalar_bytes: usize::MAX,
        };
        let options = serde_saphyr::options! { budget: budget, with_snippet: false };
        serde_saphyr::from_multiple_with_options(self.text, options).map_err(|error| {
            let line = error.location().map(|location| location.line() as usize);
            self.fault(line, error.to_string().lines().next().unwrap_or_default())
        })
    }

    /// For YAML, whose entries have no span. This runs only once, for a fault.
    pub(crate) fn line_of(&self, key: &str) -> Option<usize> {
        self.text.find(key).map(|offset| self.line_at(offset))
    }

    fn line_at(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
    }
}

pub(crate) fn too_new(format: &str, known: &str, found: impl std::fmt::Display) -> Fault {
    (None, format!("this Outgate reads {format} up to version {known}, not {found}; upgrade Outgate"))
}

/// The number before the first dot.
pub(crate) fn major(version: &str) -> Option<u32> {
    version.trim().split('.').next()?.parse().ok()
}
