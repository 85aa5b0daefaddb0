//! Finds what in a package would run while it is installed or built.

use std::collections::BTreeSet;
use std::io::{BufRead, Seek};

use crate::ecosystem::adapter;
use crate::naming::FileId;

/// Stands for whatever an archive holds that couldn't be read to its end within the bounds.
const UNINSPECTED: &str = "uninspected";

/// A package's file, open for reading.
pub(crate) trait PackageReader: BufRead + Seek {}

impl<T: BufRead + Seek> PackageReader for T {}

/// The names of the install scripts that a package has.
pub(crate) type Scripts = BTreeSet<&'static str>;

pub(crate) fn install_scripts(package: &FileId, mut reader: impl PackageReader) -> Vec<String> {
    let mut found = Scripts::new();
    if let Err(error) = adapter(package.ecosystem).find_install_scripts(package, &mut reader, &mut found) {
        tracing::debug!(package = package.url(), %error, "a package could not be inspected to its end");
        found.insert(UNINSPECTED);
    }
    found.into_iter().map(str::to_owned).collect()
}
