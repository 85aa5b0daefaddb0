//! Known vulnerabilities and malware, from an export in the OSV format.

mod osv;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use outgate_policy::{Ecosystem, Packages, Reason, Refusal, Subject};
use serde::{Deserialize, Serialize};

use crate::Pins;
use crate::pins::name_key;

/// The versions that advisories affect, by ecosystem and canonical name.
#[derive(Default, Serialize, Deserialize)]
pub struct Advisories(HashMap<String, Vec<Affected>>);

/// One advisory's word on one package.
#[derive(Serialize, Deserialize)]
struct Affected {
    /// Its own first, then its aliases.
    ids: Vec<String>,
    spans: Vec<Span>,
    /// Those that no span holds.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    versions: Vec<String>,
}

/// With neither end, it is every version.
#[derive(Default, Serialize, Deserialize)]
struct Span {
    #[serde(skip_serializing_if = "Option::is_none")]
    introduced: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fixed: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_affected: Option<String>,
}

impl Span {
    /// A version that can't be compared with an end counts as inside it.
    fn holds(&self, ecosystem: Ecosystem, version: &str) -> bool {
        let against = |end: &Option<String>| ecosystem.compare_versions(version, end.as_ref()?);
        against(&self.introduced).is_none_or(|order| order.is_ge())
            && against(&self.fixed).is_none_or(|order| order.is_lt())
            && against(&self.last_affected).is_none_or(|order| order.is_le())
    }
}

impl Advisories {
    /// Each path is a zip of JSON files, a folder of them or one. What is read is kept in `cache`,
    /// since a whole export takes seconds.
    pub fn read(paths: &[PathBuf], cache: &Path) -> Result<Self, String> {
        let mut all = Self::default();
        for path in paths {
            for (key, affected) in osv::read_cached(path, cache)?.0 {
                all.0.entry(key).or_default().extend(affected);
            }
        }
        Ok(all)
    }

    /// For a sandbox that can have nothing else.
    pub fn keep_only(&mut self, pins: &Pins) {
        self.0.retain(|key, _| pins.mention(key));
    }

    pub(crate) fn decide(&self, policy: &Packages, subject: Subject<'_>) -> Result<(), Refusal> {
        let Subject { ecosystem, name, version } = subject;
        let is_excused = |id: &String| {
            policy.advisory_exceptions.iter().any(|excused| excused.trim().eq_ignore_ascii_case(id))
        };
        let is_it = |listed: &String| {
            listed == version
                || ecosystem.compare_versions(listed, version).is_some_and(|order| order.is_eq())
        };
        let affecting = self.0.get(&name_key(ecosystem, name)).into_iter().flatten().filter(|affected| {
            !affected.ids.iter().any(is_excused)
                && (affected.spans.iter().any(|span| span.holds(ecosystem, version))
                    || affected.versions.iter().any(is_it))
        });
        let mut ids: Vec<_> =
            affecting.filter_map(|affected| affected.ids.first().map(String::as_str)).collect();
        ids.sort_unstable();
        ids.dedup();
        if ids.is_empty() {
            return Ok(());
        }
        let message = format!("{subject} is affected by {}", ids.join(", "));
        let fix = "use a version that is not, or add each ID to packages.advisory_exceptions";
        Err(Refusal::new(Reason::Advisory, message, fix).by("packages.advisories"))
    }
}
