//! Known vulnerabilities and malware, from an export in the OSV format.

mod osv;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use outgate_policy::{Ecosystem, Packages, Reason, Refusal, Subject};
use serde::{Deserialize, Serialize};

use crate::Pins;
use crate::pins::name_key;

/// The most advisories that one note names.
const MAX_NAMED: usize = 10;

/// The versions that advisories affect, by ecosystem and canonical name.
#[derive(Default, Serialize, Deserialize)]
pub struct Advisories {
    by_name: HashMap<String, Vec<Affected>>,
    unusable: Vec<Unusable>,
}

/// An advisory, or a file among them, that can't be applied.
#[derive(Serialize, Deserialize)]
struct Unusable {
    /// The advisory's ID, or the file's name.
    name: String,
    why: Why,
    /// The package that it is about, as pins are keyed, if that is known.
    package: Option<String>,
}

/// Why an advisory can't be applied.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Why {
    NoVersions,
    NoPackage,
    UnknownFormat,
}

impl Why {
    fn explanation(self) -> &'static str {
        match self {
            Self::NoVersions => "they give commits and no versions, so deny those packages by hand",
            Self::NoPackage => "they name no package",
            Self::UnknownFormat => "these files are not OSV records in JSON, JSON Lines or YAML",
        }
    }
}

/// One advisory's word on one package.
#[derive(Serialize, Deserialize)]
struct Affected {
    /// Its own first, then its aliases.
    ids: Vec<String>,
    spans: Vec<Span>,
    /// Those that no span holds.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    versions: Vec<String>,
    /// The release of a distribution that this is about, such as `12`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    release: Option<String>,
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
    /// Reads exports, each of which is a zip of records, a folder of them or one file. What is read is kept in `cache`,
    /// since a whole export takes seconds.
    pub fn read(paths: &[PathBuf], cache: &Path) -> Result<Self, String> {
        let mut all = Self::default();
        for path in paths {
            let Self { by_name, unusable } = osv::read_cached(path, cache)?;
            for (key, affected) in by_name {
                all.by_name.entry(key).or_default().extend(affected);
            }
            all.unusable.extend(unusable);
        }
        Ok(all)
    }

    /// Drops the advisories about packages that have no pin, for a sandbox that can have nothing else.
    pub fn keep_only(&mut self, pins: &Pins) {
        // A distribution's advisories name source packages, which pins don't.
        let of_sources = pins.freeze_apt().then(|| name_key(Ecosystem::Apt, ""));
        self.by_name.retain(|key, _| {
            pins.mention(key) || of_sources.as_ref().is_some_and(|start| key.starts_with(start))
        });
        self.unusable.retain(|unusable| unusable.package.as_ref().is_none_or(|key| pins.mention(key)));
    }

    /// Takes out the advisories that can't be applied, and describes those that could matter under `policy`.
    pub fn take_notes(&mut self, policy: &Packages) -> Vec<String> {
        let mut by_cause: BTreeMap<Why, BTreeSet<String>> = BTreeMap::new();
        for Unusable { name, why, .. } in self.unusable.drain(..) {
            let is_excused =
                policy.advisory_exceptions.iter().any(|excused| excused.trim().eq_ignore_ascii_case(&name));
            if !is_excused {
                by_cause.entry(why).or_default().insert(name);
            }
        }
        let note = |(why, names): (Why, BTreeSet<String>)| {
            let mut shown = Vec::from_iter(names.iter().take(MAX_NAMED).map(String::as_str)).join(", ");
            if names.len() > MAX_NAMED {
                shown += &format!(" and {} more", names.len() - MAX_NAMED);
            }
            format!("some of packages.advisories are not applied ({shown}): {}", why.explanation())
        };
        by_cause.into_iter().map(note).collect()
    }

    /// Whether any advisory is about this package.
    pub(crate) fn mention(&self, ecosystem: Ecosystem, name: &str) -> bool {
        self.by_name.contains_key(&name_key(ecosystem, name))
    }

    /// `releases` are those of the distribution that the package is from. With none, every release's advisories hold.
    pub(crate) fn decide(
        &self,
        policy: &Packages,
        subject: Subject<'_>,
        releases: &[String],
    ) -> Result<(), Refusal> {
        let Subject { ecosystem, name, version } = subject;
        let is_excused = |id: &String| {
            policy.advisory_exceptions.iter().any(|excused| excused.trim().eq_ignore_ascii_case(id))
        };
        let is_it = |listed: &String| {
            listed == version
                || ecosystem.compare_versions(listed, version).is_some_and(|order| order.is_eq())
        };
        let affecting =
            self.by_name.get(&name_key(ecosystem, name)).into_iter().flatten().filter(|affected| {
                !affected.ids.iter().any(is_excused)
                    && affected
                        .release
                        .as_ref()
                        .is_none_or(|release| releases.is_empty() || releases.contains(release))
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
