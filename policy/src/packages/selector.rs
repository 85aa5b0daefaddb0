//! How a rule or a command names packages: `[ECOSYSTEM:]NAME[@VERSIONS]`, or a package URL.

use std::cmp::Ordering::{self, Equal, Greater, Less};
use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

use crate::Ecosystem;
use crate::path::glob;

/// One version of one package, as a rule judges it.
#[derive(Debug, Clone, Copy)]
pub struct Subject<'a> {
    pub ecosystem: Ecosystem,
    pub name: &'a str,
    pub version: &'a str,
}

/// A pattern of packages and versions, such as `npm:left-pad@<2`.
#[derive(Debug, Clone)]
pub struct Selector {
    pub ecosystem: Option<Ecosystem>,
    /// `*` stands for any characters.
    pub name: String,
    /// A version must compare with each bound in one of that bound's ways.
    bounds: Vec<(&'static [Ordering], String)>,
    text: String,
}

const OPERATORS: [(&str, &[Ordering]); 7] = [
    ("<=", &[Less, Equal]),
    (">=", &[Greater, Equal]),
    ("!=", &[Less, Greater]),
    ("==", &[Equal]),
    ("<", &[Less]),
    (">", &[Greater]),
    ("=", &[Equal]),
];

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = |why: &str| {
            format!(
                "{text:?} {why}\nwrite it like \"npm:left-pad\", \"npm:@corp/*\", \"pypi:six@1.16.0\" or \"cargo:time@>=0.2, <0.3\""
            )
        };
        let plain = match text.strip_prefix("pkg:") {
            Some(purl) => {
                let purl = purl.split('?').next().unwrap_or_default().replacen('/', ":", 1);
                percent_decode_str(&purl).decode_utf8_lossy().into_owned()
            }
            None => text.to_owned(),
        };
        // A Debian version may hold a colon too.
        let (ecosystem, rest) = match plain.split_once(':').filter(|(before, _)| !before.contains('@')) {
            Some((name, rest)) => {
                let unknown =
                    || invalid("doesn't start with cargo, pypi, npm, go, apt, conda, maven or file");
                (Some(Ecosystem::named(name.trim()).ok_or_else(unknown)?), rest.trim())
            }
            None => (None, &*plain),
        };
        let (name, versions) = match rest.rsplit_once('@').filter(|(name, _)| !name.is_empty()) {
            Some((name, versions)) => (name.trim(), Some(versions)),
            None => (rest, None),
        };
        let name =
            &*if ecosystem == Some(Ecosystem::Maven) { name.replace(':', "/") } else { name.to_owned() };
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "*@/-_.+~".contains(c)) {
            return Err(invalid("doesn't name a package"));
        }
        let bound = |clause: &str| {
            let clause = clause.trim();
            let stated = OPERATORS.iter().find_map(|(sign, ways)| Some((*ways, clause.strip_prefix(sign)?)));
            let (ways, version) = stated.map_or((&[Equal][..], clause), |(ways, rest)| (ways, rest.trim()));
            let is_known = |kind: Ecosystem| {
                ecosystem.is_none_or(|named| named == kind)
                    && kind.compare_versions(version, version).is_some()
            };
            // Debian would take `1.x` for a version, and the rule would then match nothing.
            let is_version = Ecosystem::with_registries().any(is_known)
                && version.trim_start_matches('v').starts_with(|c: char| c.is_ascii_digit())
                && !version.ends_with(".x");
            if !is_version {
                return Err(invalid(
                    "has something after its @ that is not a version or a comparison with one",
                ));
            }
            // To npm and cargo `4` means every 4.x, where here it would be 4.0.0 alone.
            let is_partial =
                version.matches('.').count() < 2 && !ecosystem.is_some_and(Ecosystem::allows_short_versions);
            if is_partial && !matches!(ways, [Less] | [Greater, Equal]) {
                return Err(invalid(
                    "has only part of a version; give all three numbers, or a range with >= and <",
                ));
            }
            Ok((ways, version.to_owned()))
        };
        let bounds =
            versions.into_iter().flat_map(|all| all.split(',')).map(bound).collect::<Result<_, _>>()?;
        Ok(Self { ecosystem, name: name.to_owned(), bounds, text: text.to_owned() })
    }
}

impl Selector {
    /// For a rule that restricts: a version that can't be compared is caught too.
    pub fn catches(&self, subject: Subject<'_>) -> bool {
        self.names(subject.ecosystem, subject.name) && self.spans(subject).unwrap_or(true)
    }

    /// For a rule that excuses: a version that can't be compared is not.
    pub fn covers(&self, subject: Subject<'_>) -> bool {
        self.names(subject.ecosystem, subject.name) && self.spans(subject).unwrap_or(false)
    }

    pub fn has_versions(&self) -> bool {
        !self.bounds.is_empty()
    }

    /// The version, if it selects just one.
    pub fn exact_version(&self) -> Option<&str> {
        if let [([Equal], version)] = &self.bounds[..] { Some(version) } else { None }
    }

    /// Whether the selector's pattern matches a package's name.
    pub fn names(&self, ecosystem: Ecosystem, name: &str) -> bool {
        let fold = |name: &str| ecosystem.folded_name(name);
        self.ecosystem.is_none_or(|own| own == ecosystem)
            && glob(fold(&self.name).as_bytes(), fold(name).as_bytes(), |byte| *byte == b'*', u8::eq)
    }

    fn spans(&self, Subject { ecosystem, version, .. }: Subject<'_>) -> Option<bool> {
        self.bounds.iter().try_fold(true, |so_far, (ways, bound)| {
            // `2.1.0+cpu` is a build of `2.1.0`.
            let is_build = ecosystem.has_local_versions() && !bound.contains('+');
            let version = if is_build { version.split('+').next()? } else { version };
            Some(so_far && ways.contains(&ecosystem.compare_versions(version, bound)?))
        })
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

/// As a selector that names just this version.
impl fmt::Display for Subject<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.version.is_empty() { "" } else { "@" };
        write!(f, "{}:{}{separator}{}", self.ecosystem, self.name, self.version)
    }
}
