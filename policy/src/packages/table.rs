//! `[packages]` as it is written.

use std::collections::BTreeMap;
use std::path::PathBuf;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::Deserialize;

use super::Selector;
use crate::file::{Amount, Spanned, Text, Timeout, openable, value};
use crate::{Destination, Ecosystem, Host, HostPattern, Size};

pub(super) type Selectors = Option<Spanned<Vec<Text<Selector>>>>;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct PackagesTable {
    /// Where the pins come from.
    pub(super) lockfiles: Vec<PathBuf>,
    /// "record" pins a package at its first use, and "approve" does so once a person has agreed.
    pub(super) unpinned: Option<Unpinned>,
    /// What one approval covers: a "package" (its name, and then its file), or a whole "install".
    pub(super) approve: Option<ApprovalScope>,
    /// Serve from the store alone.
    pub(super) offline: Option<bool>,
    /// Whether SHA-1 or MD5 alone is a pin.
    pub(super) weak_hashes: Option<bool>,
    /// The largest package file. Default: 8 GiB.
    pub(super) max_file: Option<Amount<Size>>,
    /// The store's size, past which files are evicted. Default: two fifths of its volume, up to 50 GiB.
    pub(super) max_store: Option<Amount<Size>>,
    /// A budget, charged the length of each package URL. Default: 64 MiB.
    pub(super) max_bytes_out: Option<Amount<Size>>,
    /// Distinct unpinned names that may go upstream. Default: 5000.
    pub(super) max_names: Option<usize>,
    /// Packages that no pin lets in.
    pub(super) deny: Vec<Text<Selector>>,
    /// Refuse releases from this date on.
    #[schemars(with = "Option<String>")]
    pub(super) published_before: Option<Moment>,
    /// Refuse younger releases, such as "7d".
    pub(super) min_age: Option<Text<Age>>,
    /// Packages that the two age limits spare.
    pub(super) age_exceptions: Selectors,
    /// OSV exports. A package that one affects is refused.
    pub(super) advisories: Vec<PathBuf>,
    /// Advisories to pass over, by ID.
    pub(super) advisory_exceptions: Vec<String>,
    /// What to do with a package that runs code as it is installed.
    pub(super) install_scripts: Option<Scripts>,
    /// Packages whose install scripts are allowed.
    pub(super) script_exceptions: Selectors,
    /// Whether attestations are checked.
    pub(super) provenance: Option<Provenance>,
    /// Packages that need no provenance.
    pub(super) provenance_exceptions: Selectors,
    /// A Sigstore trusted root. Default: the public one.
    pub(super) trusted_root: Option<PathBuf>,
    /// The repository that each package must have been built from.
    pub(super) repositories: BTreeMap<Spanned<String>, Text<Repository>>,
    /// The registries, under any names.
    pub(super) registries: BTreeMap<Spanned<String>, RegistryTable>,
    /// Single files, each pinned by its hash.
    pub(super) files: Vec<FileTable>,
}

#[derive(Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum Unpinned {
    Deny,
    Record,
    Approve,
}

#[derive(Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum ApprovalScope {
    Package,
    Install,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Scripts {
    #[default]
    Record,
    Deny,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Provenance {
    #[default]
    Off,
    IfPresent,
    Required,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RegistryTable {
    pub(super) ecosystem: Option<Ecosystem>,
    pub(super) url: Text<RegistryUrl>,
    #[serde(default)]
    pub(super) aliases: Vec<Text<Host>>,
    pub(super) credential: Option<Spanned<String>>,
    /// The hosts to which a file's download may be redirected. By default, any public https host.
    pub(super) redirects: Option<Vec<Text<HostPattern>>>,
    /// The names that are never sent to this registry, as patterns of their first segments.
    #[serde(default)]
    pub(super) exclude: Vec<Spanned<String>>,
    pub(super) checksums: Option<Spanned<Text<RegistryUrl>>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a file's url and hash")]
pub(super) struct FileTable {
    pub(super) url: Spanned<Text<FileUrl>>,
    pub(super) hash: Spanned<Text<FileHash>>,
    pub(super) name: Option<Spanned<String>>,
    /// Whether a request for its own URL gets it too, as a lockfile that names that URL needs.
    #[serde(default)]
    pub(super) serve_at_url: bool,
    #[serde(default)]
    pub(super) aliases: Vec<Text<Host>>,
    pub(super) credential: Option<Spanned<String>>,
}

/// A date or a time, with or without quotes. With no offset it is in UTC.
pub(super) struct Moment(pub(super) Timestamp);

impl<'de> Deserialize<'de> for Moment {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => text.trim().to_owned(),
            other => other.to_string(),
        };
        let in_utc = || TimeZone::UTC.to_timestamp(text.parse().ok()?).ok();
        text.parse().ok().or_else(in_utc).map(Self).ok_or_else(|| {
            serde::de::Error::custom(format!(
                "{text:?} is not a date\nwrite the year first, as in 2026-03-01 or 2026-03-01T12:00:00Z"
            ))
        })
    }
}

value!(Age(std::time::Duration), |text| match text.parse::<u64>() {
    // Other tools count this in minutes or in days.
    Ok(number) => Err(format!("{number} has no unit\nwrite one, as in \"{number}d\" or \"{number}h\"")),
    Err(_) => text.parse().map(|Timeout(age)| age),
});
value!(RegistryUrl((url::Url, Destination)), |text| {
    let (mut url, destination) = web_url(text.strip_prefix("sparse+").unwrap_or(text))?;
    if !url.path().ends_with('/') {
        url.set_path(&format!("{}/", url.path()));
    }
    let has_query = || "a registry's URL can't have a query\nremove the part from the ?".to_owned();
    url.query().is_none().then_some((url, destination)).ok_or_else(has_query)
});
value!(FileUrl((url::Url, Destination)), |text| web_url(text));
value!(Repository(String), |text| {
    let url = url::Url::parse(text).ok().filter(|url| url.scheme() == "https" && url.path().len() > 1);
    url.map(String::from).ok_or(format!(
        "{text:?} is not a repository\nwrite its whole URL, such as \"https://code.test/team/name\""
    ))
});
value!(FileHash(String), |text| {
    const DIGITS: [(&str, usize); 5] =
        [("sha256", 64), ("sha384", 96), ("sha512", 128), ("sha1", 40), ("md5", 32)];
    let hash = text.to_ascii_lowercase();
    let is_whole = hash.split_once(':').is_some_and(|(algorithm, digits)| {
        DIGITS.contains(&(algorithm, digits.len())) && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
    });
    is_whole.then_some(hash).ok_or("this is not a whole hash\nwrite sha256: and 64 hex digits".to_owned())
});

fn web_url(text: &str) -> Result<(url::Url, Destination), String> {
    let invalid = || {
        "this is not an http or https URL\nwrite it whole, such as \"https://python.test/simple/\"".to_owned()
    };
    let url = url::Url::parse(text).map_err(|_| invalid())?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err("this URL can't hold a user name or password\nremove the part before the @, and name a `credential`".to_owned());
    }
    if !matches!(url.scheme(), "http" | "https") || url.fragment().is_some() {
        return Err(invalid());
    }
    let host = url.host_str().and_then(Host::parse).ok_or_else(invalid)?;
    host.address().map(|ip| openable(ip.into())).transpose()?;
    let port = url.port_or_known_default().ok_or_else(invalid)?;
    Ok((url, Destination { host, port }))
}
