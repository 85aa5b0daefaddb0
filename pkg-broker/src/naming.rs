//! What a package may be called, and how events name it. Every name and version passes here before
//! it becomes part of a URL, whether it came from a lockfile, a sandbox or a registry.

use outgate_policy::{Ecosystem, PackageUrl, Subject};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::ecosystem::adapter;

/// One file of one version of a package.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct FileId {
    pub(crate) ecosystem: Ecosystem,
    pub(crate) name: String,
    pub(crate) version: String,
    /// Empty where a version has one file. For apt, its path in the archive.
    pub(crate) file: String,
}

impl FileId {
    pub(crate) fn new(ecosystem: Ecosystem, name: &str, version: &str, file: &str) -> Self {
        Self { ecosystem, name: name.to_owned(), version: version.to_owned(), file: file.to_owned() }
    }

    /// Reads what [`FileId::url`] writes.
    pub(crate) fn from_url(url: &str) -> Option<Self> {
        let PackageUrl { ecosystem, name, version, file_name } = PackageUrl::parse(url)?;
        Some(Self { ecosystem, name, version, file: file_name })
    }

    /// Whether the file is a package's own contents, and not what a client reads in order to choose one.
    pub(crate) fn is_package_file(&self) -> bool {
        self.ecosystem.is_package_file(&self.file)
    }

    pub(crate) fn subject(&self) -> Subject<'_> {
        Subject { ecosystem: self.ecosystem, name: &self.name, version: &self.version }
    }

    /// Of the version as a whole.
    pub(crate) fn release_url(&self) -> String {
        package_url(self.ecosystem, &self.name, &self.version)
    }

    pub(crate) fn url(&self) -> String {
        match self.file.rsplit('/').next().unwrap_or_default() {
            "" => self.release_url(),
            file_name => format!("{}?file_name={}", self.release_url(), encode(file_name)),
        }
    }
}

/// The package URL (purl). An empty `version` is left out.
pub(crate) fn package_url(ecosystem: Ecosystem, name: &str, version: &str) -> String {
    let mut url = String::with_capacity(name.len() + version.len() + 16);
    url.extend(["pkg:", ecosystem.purl_type()]);
    url.extend(name.split('/').flat_map(|segment| std::iter::once("/").chain(encode(segment))));
    url.extend((!version.is_empty()).then_some("@").into_iter().chain(encode(version)));
    url
}

pub(crate) fn encode(segment: &str) -> PercentEncode<'_> {
    const RESERVED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~').remove(b':');
    utf8_percent_encode(segment, RESERVED)
}

pub(crate) fn is_name(ecosystem: Ecosystem, name: &str) -> bool {
    adapter(ecosystem).is_name(name)
}

pub(crate) fn is_version(text: &str) -> bool {
    is_plain(text, ".+-_!~:")
}

pub(crate) fn is_path(text: &str) -> bool {
    // apt saves a version's colon as `%3a`, and some archives keep such names.
    text.len() <= 512 && text.replace("%3a", ":").split('/').all(|segment| is_plain(segment, "-_.+~@:!"))
}

/// Whether text is safe as a segment of a URL's path once it is encoded. It is never `.` or `..`.
pub(crate) fn is_plain(text: &str, extra: &str) -> bool {
    !text.starts_with('.')
        && (1..=256).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || extra.contains(c))
}
