//! The kinds of package, and how each compares names and versions.

use std::cmp::Ordering;
use std::fmt;

use serde::{Deserialize, Serialize};

/// What a policy's rules need to know of an ecosystem.
struct Conventions {
    name: &'static str,
    purl_type: &'static str,
    names: Names,
    versions: Versions,
    has_provenance: bool,
    has_checksum_database: bool,
    is_package_file: fn(&str) -> bool,
}

/// Which spellings a registry takes for the same name.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Names {
    Exact,
    /// Case is ignored, and `-` and `_` never tell two packages apart.
    Caseless,
    /// Case is ignored, and any run of `-`, `_` and `.` is one `-`.
    Pep503,
    /// `GROUP/ARTIFACT`, which is also written with a colon.
    Maven,
}

/// How versions are ordered.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Versions {
    Semantic,
    Pep440,
    Debian,
    Conda,
    Maven,
    /// A single file has no version.
    None,
}

/// Defines [`Ecosystem`], with one entry for each variant.
macro_rules! ecosystems {
    ($($(#[$doc:meta])* $variant:ident => $conventions:expr,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[derive(Serialize, Deserialize, schemars::JsonSchema)]
        #[serde(rename_all = "lowercase")]
        pub enum Ecosystem { $($(#[$doc])* $variant,)* }

        impl Ecosystem {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            fn conventions(self) -> Conventions {
                match self { $(Self::$variant => $conventions,)* }
            }
        }
    };
}

ecosystems! {
    Cargo => Conventions::new("cargo", "cargo", Names::Caseless, Versions::Semantic),
    Pypi => Conventions {
        has_provenance: true,
        is_package_file: |file| !file.ends_with(".metadata"),
        ..Conventions::new("pypi", "pypi", Names::Pep503, Versions::Pep440)
    },
    Npm => Conventions { has_provenance: true, ..Conventions::new("npm", "npm", Names::Exact, Versions::Semantic) },
    Go => Conventions {
        has_checksum_database: true,
        is_package_file: |file| file != "go.mod",
        ..Conventions::new("go", "golang", Names::Exact, Versions::Semantic)
    },
    Apt => Conventions {
        is_package_file: |file| [".deb", ".udeb", ".ddeb"].iter().any(|suffix| file.ends_with(suffix)),
        ..Conventions::new("apt", "deb", Names::Exact, Versions::Debian)
    },
    Conda => Conventions::new("conda", "conda", Names::Exact, Versions::Conda),
    Maven => Conventions {
        is_package_file: |file| ![".pom", ".module", ".asc"].iter().any(|suffix| file.ends_with(suffix)),
        ..Conventions::new("maven", "maven", Names::Maven, Versions::Maven)
    },
    /// A single file that the policy pins.
    File => Conventions::new("file", "generic", Names::Exact, Versions::None),
}

impl Conventions {
    fn new(name: &'static str, purl_type: &'static str, names: Names, versions: Versions) -> Self {
        Self {
            name,
            purl_type,
            names,
            versions,
            has_provenance: false,
            has_checksum_database: false,
            is_package_file: |_| true,
        }
    }
}

impl Ecosystem {
    /// Every ecosystem but that of single files.
    pub fn with_registries() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|ecosystem| *ecosystem != Self::File)
    }

    pub fn name(self) -> &'static str {
        self.conventions().name
    }

    /// The ecosystem's type in a package URL.
    pub fn purl_type(self) -> &'static str {
        self.conventions().purl_type
    }

    /// Finds an ecosystem by its name or by its type in a package URL.
    pub fn named(name: &str) -> Option<Self> {
        let is_it =
            |known: &Self| [known.name(), known.purl_type()].iter().any(|own| own.eq_ignore_ascii_case(name));
        Self::ALL.iter().copied().find(is_it)
    }

    /// Whether its registries publish attestations of how a package was built.
    pub fn has_provenance(self) -> bool {
        self.conventions().has_provenance
    }

    pub(crate) fn has_checksum_database(self) -> bool {
        self.conventions().has_checksum_database
    }

    /// Whether a file is a package's own contents, and not what a client reads in order to choose one.
    pub fn is_package_file(self, file: &str) -> bool {
        (self.conventions().is_package_file)(file)
    }

    /// The one spelling of all those that a registry takes for the same name.
    pub fn canonical_name(self, name: &str) -> String {
        match self.conventions().names {
            Names::Exact => name.to_owned(),
            Names::Maven => name.replace(':', "/"),
            Names::Caseless => name.to_ascii_lowercase(),
            Names::Pep503 => {
                let words: Vec<_> = name.split(['-', '_', '.']).filter(|word| !word.is_empty()).collect();
                words.join("-").to_ascii_lowercase()
            }
        }
    }

    /// The spelling in which a rule's pattern and a name are compared. Case never tells names apart
    /// here, since some registries serve a package under any.
    pub(crate) fn folded_name(self, name: &str) -> String {
        let name = self.canonical_name(name).to_ascii_lowercase();
        if self.conventions().names == Names::Caseless { name.replace('_', "-") } else { name }
    }

    /// Orders two versions. The result is `None` if either is not a version of this ecosystem.
    pub fn compare_versions(self, a: &str, b: &str) -> Option<Ordering> {
        fn by<T: std::str::FromStr + Ord>(a: &str, b: &str) -> Option<Ordering> {
            Some(a.parse::<T>().ok()?.cmp(&b.parse().ok()?))
        }
        match self.conventions().versions {
            Versions::Semantic => Some(semantic(a)?.cmp_precedence(&semantic(b)?)),
            Versions::Pep440 => by::<pep440_rs::Version>(a, b),
            Versions::Debian => by::<debversion::Version>(a, b),
            Versions::Conda => by::<rattler_conda_version::Version>(a, b),
            Versions::Maven => Some(super::maven_version::compare(a, b)),
            Versions::None => None,
        }
    }

    /// Whether two spellings are one version, as `1.0` and `1.0.0` are in Python.
    pub fn same_version(self, a: &str, b: &str) -> bool {
        a == b
            || (self.conventions().versions == Versions::Pep440
                && self.compare_versions(a, b).is_some_and(Ordering::is_eq))
    }

    /// Whether a version is no pre-release.
    pub fn is_final_version(self, version: &str) -> bool {
        match self.conventions().versions {
            Versions::Pep440 => {
                version.parse::<pep440_rs::Version>().is_ok_and(|version| version.is_stable())
            }
            Versions::Conda => !["a", "b", "rc", "dev"].iter().any(|mark| version.contains(mark)),
            Versions::Maven => super::maven_version::is_final(version),
            Versions::Semantic | Versions::Debian | Versions::None => {
                !version.split('+').next().unwrap_or_default().contains('-')
            }
        }
    }

    /// Whether a whole version may have fewer than three numbers.
    pub(crate) fn allows_short_versions(self) -> bool {
        !matches!(self.conventions().versions, Versions::Semantic | Versions::None)
    }

    /// Whether `2.1.0+cpu` is a build of `2.1.0` that sorts after it.
    pub(crate) fn has_local_versions(self) -> bool {
        self.conventions().versions == Versions::Pep440
    }
}

/// Parses a semantic version. It also takes Go's leading `v`, and `1.2` for `1.2.0`.
fn semantic(version: &str) -> Option<semver::Version> {
    let version = version.strip_prefix('v').unwrap_or(version);
    let (numbers, rest) = version.split_at(version.find(['-', '+']).unwrap_or(version.len()));
    let padding = ".0".repeat(2usize.saturating_sub(numbers.matches('.').count()));
    format!("{numbers}{padding}{rest}").parse().ok()
}

impl fmt::Display for Ecosystem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
