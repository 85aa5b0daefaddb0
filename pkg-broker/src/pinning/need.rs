//! A package that is wanted with its dependencies, as `pkg add` or another package's manifest names it.

use std::fmt;

use outgate_policy::Ecosystem;

/// A package, and the versions of it that will do.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Need {
    pub ecosystem: Ecosystem,
    pub(crate) name: String,
    /// As the ecosystem's manifests write it. Empty for the latest version.
    pub(crate) range: String,
    /// cargo's features, or Python's extras.
    pub(crate) features: Vec<String>,
    /// Whether an install goes on without it.
    pub(crate) is_optional: bool,
}

impl Need {
    pub(crate) fn new(ecosystem: Ecosystem, name: &str, range: &str) -> Self {
        let name = name.trim().to_owned();
        Self { ecosystem, name, range: range.trim().to_owned(), features: Vec::new(), is_optional: false }
    }

    /// Reads `NAME[FEATURES]@RANGE`, of which only the name is required. A range may also start with its operator.
    pub fn of_spec(ecosystem: Ecosystem, spec: &str) -> Self {
        let mut marks = spec.match_indices(['@', '=', '<', '>', '~', '!']).map(|(at, _)| at);
        let (name, range) = spec.split_at(marks.find(|at| *at > 0).unwrap_or(spec.len()));
        let (name, features) = name.trim().trim_end_matches(']').split_once('[').unwrap_or((name, ""));
        let mut need = Self::new(ecosystem, name, range.trim_start_matches('@'));
        need.features
            .extend(features.split(',').map(str::trim).filter(|word| !word.is_empty()).map(str::to_owned));
        let is_bare_version = need.range.starts_with(|c: char| c.is_ascii_digit());
        match ecosystem {
            Ecosystem::Cargo => {
                need.features.push("default".to_owned());
                if is_bare_version && need.range.matches('.').count() >= 2 {
                    need.range.insert(0, '=');
                }
            }
            Ecosystem::Pypi if is_bare_version => need.range.insert_str(0, "=="),
            _ => {}
        }
        if need.range == "latest" {
            need.range.clear();
        }
        need
    }

    pub fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }

    /// The need as a line of a Python requirements file.
    pub(crate) fn requirement(&self) -> String {
        let extras =
            if self.features.is_empty() { String::new() } else { format!("[{}]", self.features.join(",")) };
        format!("{}{extras}{}", self.name, self.range)
    }
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.range.is_empty() { "" } else { "@" };
        write!(f, "{}:{}{separator}{}", self.ecosystem, self.name, self.range)
    }
}
