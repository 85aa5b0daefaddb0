//! Makes the policy's secret detector from its patterns, its planted values and its gitleaks configurations.
//!
//! This crate reads no file. So whoever reads a policy appends the text of each configuration to it, with
//! [`Policy::text_with_file`]. The digest then covers those rules, and they go wherever the policy goes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use outgate_secrets::{CustomRule, read_gitleaks};

use crate::file::Spanned;
use crate::{Diagnostic, Policy};

/// The rules of the gitleaks configurations, and what is known of their files.
#[derive(Debug, Default)]
pub struct GitleaksFiles {
    /// Those that the policy names, and those that these extend.
    pub paths: Vec<PathBuf>,
    /// The first whose text has not been appended.
    pub missing: Option<PathBuf>,
}

impl Policy {
    /// `text` with a file's contents appended to it.
    pub fn text_with_file(text: &str, path: &Path, contents: &str) -> String {
        let [path, contents] = [&*path.to_string_lossy(), contents].map(toml::Value::from);
        format!("{text}\n[[included_files]]\npath = {path}\ntext = {contents}\n")
    }
}

pub(crate) fn gitleaks_rules(
    named: Vec<Spanned<PathBuf>>,
    texts: &BTreeMap<PathBuf, String>,
) -> Result<(Vec<CustomRule>, GitleaksFiles), Diagnostic> {
    let mut rules = Vec::new();
    let mut files = GitleaksFiles::default();
    for written in named {
        let span = written.span();
        let mut next = Some(written.into_inner());
        while let Some(path) = next.take().filter(|path| !files.paths.contains(path)) {
            files.paths.push(path.clone());
            let Some(text) = texts.get(&path) else {
                files.missing.get_or_insert(path);
                break;
            };
            let (own, extended) = read_gitleaks(text).map_err(|why| {
                let message = format!("{} can't be used: {why}", path.display());
                Diagnostic::error(span.clone(), message, "correct that file, or remove it from the list")
            })?;
            rules.extend(own);
            next = extended.map(PathBuf::from);
        }
    }
    Ok((rules, files))
}
