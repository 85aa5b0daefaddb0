//! The rules that a package must pass at every download, whether or not it is stored.

use jiff::Timestamp;

use super::table::{Provenance, Scripts};
use super::{AgeLimit, Packages, Restriction, Subject};
use crate::{Ecosystem, Reason, Refusal};

const DAY: u64 = 24 * 3600;

/// What the policy asks of one package's provenance.
#[derive(Debug, Clone, Copy)]
pub struct ProvenanceNeed<'a> {
    pub rule: &'a str,
    pub is_required: bool,
    /// The repository that it must have been built from.
    pub repository: Option<&'a str>,
}

impl<T> Restriction<T> {
    fn holds_for(&self, subject: Subject<'_>) -> bool {
        !self.exceptions.iter().any(|exception| exception.covers(subject))
    }

    /// `key` is that of its exceptions.
    fn refusal(&self, reason: Reason, message: String, subject: Subject<'_>, key: &str) -> Refusal {
        let table = self.id.rsplit_once('.').map_or("", |(table, _)| table);
        Refusal::new(reason, message, format!("to allow it, add \"{subject}\" to {table}.{key}")).by(&self.id)
    }
}

impl Packages {
    /// Whether every version of a name is denied, so that not even the name need go upstream.
    pub fn decide_name(&self, ecosystem: Ecosystem, name: &str) -> Result<(), Refusal> {
        let mut whole = self.denied.iter().filter(|(selector, _)| !selector.has_versions());
        match whole.find(|(selector, _)| selector.names(ecosystem, name)) {
            Some((_, id)) => Err(denied(Subject { ecosystem, name, version: "" }, id)),
            None => Ok(()),
        }
    }

    pub fn decide_version(&self, subject: Subject<'_>) -> Result<(), Refusal> {
        let entry = self.denied.iter().find(|(selector, _)| selector.catches(subject));
        entry.map_or(Ok(()), |(_, id)| Err(denied(subject, id)))
    }

    pub fn needs_date(&self, subject: Subject<'_>) -> bool {
        self.age_limits_for(subject).next().is_some()
    }

    /// A package whose date is unknown is refused, since it may be the newest of all.
    pub fn decide_age(
        &self,
        subject: Subject<'_>,
        published: Option<Timestamp>,
        now: Timestamp,
    ) -> Result<(), Refusal> {
        for limit in self.age_limits_for(subject) {
            let (reason, message) = match (published, limit.setting) {
                (None, _) => (
                    Reason::ReleaseDateUnknown,
                    format!("the registry doesn't say when {subject} was published"),
                ),
                (Some(published), AgeLimit::PublishedBefore(cutoff)) if published >= cutoff => {
                    (Reason::PublishedTooLate, format!("{subject} was not published before {cutoff}"))
                }
                (Some(published), AgeLimit::MinAge(age))
                    if published.checked_add(age).ok().is_none_or(|of_age| of_age > now) =>
                {
                    let age = match age.as_secs() {
                        seconds if seconds % DAY == 0 && seconds > 0 => format!("{}d", seconds / DAY),
                        _ => humantime::format_duration(age).to_string(),
                    };
                    (
                        Reason::ReleaseTooNew,
                        format!("{subject} was published at {published:.0}, less than {age} ago"),
                    )
                }
                _ => continue,
            };
            return Err(limit.refusal(reason, message, subject, "age_exceptions"));
        }
        Ok(())
    }

    /// A single file is no release: the operator who pinned it chose that very one.
    fn age_limits_for(&self, subject: Subject<'_>) -> impl Iterator<Item = &Restriction<AgeLimit>> {
        self.age_limits
            .iter()
            .filter(move |limit| subject.ecosystem != Ecosystem::File && limit.holds_for(subject))
    }

    /// `found` is what in the package would run while it is installed.
    pub fn decide_scripts(&self, subject: Subject<'_>, found: &[String]) -> Result<(), Refusal> {
        if self.scripts.setting == Scripts::Record || found.is_empty() || !self.scripts.holds_for(subject) {
            return Ok(());
        }
        let message = format!("installing {subject} may run its code ({})", found.join(", "));
        Err(self.scripts.refusal(Reason::InstallScript, message, subject, "script_exceptions"))
    }

    pub fn denies_scripts(&self) -> bool {
        self.scripts.setting == Scripts::Deny
    }

    /// Whether a download that began under the `earlier` rules is put through all that these ask of it.
    pub fn asks_no_more(&self, earlier: &Self, subject: Subject<'_>) -> bool {
        let denies_scripts =
            |rules: &Self| rules.scripts.setting == Scripts::Deny && rules.scripts.holds_for(subject);
        let is_as_before = |need: ProvenanceNeed<'_>| {
            let old = earlier.provenance_need(subject);
            old.is_some_and(|old| (old.is_required, old.repository) == (need.is_required, need.repository))
        };
        self.age_limits_for(subject)
            .all(|limit| earlier.age_limits_for(subject).any(|old| old.setting == limit.setting))
            && (denies_scripts(earlier) || !denies_scripts(self))
            && self.provenance_need(subject).is_none_or(is_as_before)
            && self.max_file >= earlier.max_file
            && (earlier.weak_hashes <= self.weak_hashes)
    }

    /// `None` if it is not to be checked. Naming a repository requires provenance whatever the setting.
    pub fn provenance_need(&self, subject: Subject<'_>) -> Option<ProvenanceNeed<'_>> {
        if !subject.ecosystem.has_provenance() {
            return None;
        }
        let expected = self.repositories.iter().filter(|(selector, ..)| selector.catches(subject));
        let specificity = |selector: &super::Selector| {
            (!selector.name.contains('*'), selector.name.len(), selector.has_versions())
        };
        if let Some((_, repository, rule)) = expected.max_by_key(|(selector, ..)| specificity(selector)) {
            return Some(ProvenanceNeed { rule, is_required: true, repository: Some(repository) });
        }
        let Restriction { id, setting, .. } = &self.provenance;
        (*setting != Provenance::Off && self.provenance.holds_for(subject)).then_some(ProvenanceNeed {
            rule: id,
            is_required: *setting == Provenance::Required,
            repository: None,
        })
    }
}

fn denied(subject: Subject<'_>, id: &str) -> Refusal {
    let fix = "remove it from the deny list, which beats every pin";
    Refusal::new(Reason::PackageDenied, format!("{subject} is denied"), fix).by(id)
}
