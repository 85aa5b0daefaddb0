//! conda's explicit lists, conda-lock's files and pixi.lock. The last two hold Python packages too.

use outgate_policy::Ecosystem;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde::de::IgnoredAny;
use url::Url;

use super::{is_platform, name_and_version};
use crate::Hash;
use crate::ecosystem::pypi::normalise;
use crate::lockfile::package::{FROM_GIT, FROM_URL, IN_PROJECT};
use crate::lockfile::syntax::{Text, too_new};
use crate::lockfile::{Fault, Package, Status};

/// The line that marks an explicit list.
pub(super) const EXPLICIT: &str = "@EXPLICIT";

pub(super) fn parse_explicit(text: &str) -> Result<Vec<Package>, Fault> {
    let advice = Text { text, writer: "conda list --explicit --sha256" };
    let row = |line: &str| {
        let (address, digits) = line.split_once('#').unwrap_or((line, ""));
        let digits = digits.trim().trim_start_matches("sha256:");
        let hash = Hash::from_hex("sha256", digits).or_else(|| Hash::from_hex("md5", digits));
        if hash.is_none() && !digits.is_empty() {
            return Err("what follows the # is not a whole SHA-256 or MD5".to_owned());
        }
        from_channel(address.trim(), Vec::from_iter(hash))
    };
    let lines = text.lines().map(str::trim).enumerate();
    let entries = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#') && *line != EXPLICIT);
    entries.map(|(index, line)| row(line).map_err(|what| advice.fault(Some(index + 1), &what))).collect()
}

#[derive(Deserialize)]
struct Lockfile {
    version: u32,
    /// `package` in conda-lock's files and in pixi's first three versions.
    #[serde(alias = "package")]
    packages: Vec<Locked>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Locked {
    /// The address of a conda package, from pixi's version 6 on.
    conda: Option<String>,
    /// The same for a Python package.
    pypi: Option<String>,
    /// Set for a package that pixi builds from source.
    conda_source: Option<String>,
    #[serde(alias = "manager")]
    kind: Option<String>,
    url: Option<String>,
    path: Option<String>,
    name: Option<String>,
    version: Option<String>,
    sha256: Option<String>,
    md5: Option<String>,
    hash: Hashes,
    /// Set by conda-lock for a Python package from a URL or from git.
    source: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
struct Hashes {
    sha256: Option<String>,
    md5: Option<String>,
}

pub(super) fn parse_pixi(text: &str) -> Result<Vec<Package>, Fault> {
    parse(Text { text, writer: "pixi lock" }, "pixi.lock", 7)
}

pub(super) fn parse_conda_lock(text: &str) -> Result<Vec<Package>, Fault> {
    parse(Text { text, writer: "conda-lock lock" }, "conda-lock.yml", 1)
}

fn parse(text: Text<'_>, format: &str, newest: u32) -> Result<Vec<Package>, Fault> {
    let Ok([lockfile]) = <[Lockfile; 1]>::try_from(text.yaml()?) else {
        return Err(text.fault(None, "it is not one YAML document"));
    };
    if lockfile.version > newest {
        return Err(too_new(format, &newest.to_string(), lockfile.version));
    }
    let row = |locked: &Locked| {
        let places = [&locked.conda, &locked.pypi, &locked.conda_source, &locked.url, &locked.path];
        let address = places.into_iter().find_map(|place| place.as_deref()).map(str::trim);
        let address = address.ok_or_else(|| text.fault(None, "a package has no address"))?;
        package(locked, address).map_err(|what| text.fault(text.line_of(address), &what))
    };
    lockfile.packages.iter().map(row).collect()
}

fn package(locked: &Locked, address: &str) -> Result<Package, String> {
    let is_from_git = address.starts_with("git+");
    let stated = [
        ("sha256", locked.sha256.as_ref().or(locked.hash.sha256.as_ref())),
        ("md5", locked.md5.as_ref().or(locked.hash.md5.as_ref())),
    ];
    // For a package from git, conda-lock writes the commit in the hash's place.
    let strongest = stated.into_iter().find_map(|(algorithm, digits)| Some((algorithm, digits?)));
    let hash = strongest.filter(|_| !is_from_git).map(|(algorithm, digits)| {
        Hash::from_hex(algorithm, digits).ok_or(format!("this package's {algorithm} is not a whole hash"))
    });
    let hashes = Vec::from_iter(hash.transpose()?);
    let is_python =
        locked.pypi.is_some() || matches!(locked.kind.as_deref().map(str::trim), Some("pip" | "pypi"));
    let is_remote = address.starts_with("http");
    if !is_python && is_remote && locked.conda_source.is_none() {
        return from_channel(address, hashes);
    }
    let name = locked.name.as_deref().unwrap_or(address);
    let (ecosystem, name) =
        if is_python { (Ecosystem::Pypi, normalise(name)) } else { (Ecosystem::Conda, name.into()) };
    let from = |source| Package::in_registry(ecosystem, &name, locked.version.as_deref(), source, hashes);
    match address.strip_prefix("direct+") {
        Some(url) => from(Some(url)).elsewhere(Status::Unpinned, FROM_URL),
        None if is_from_git => from(Some(address)).elsewhere(Status::Unpinned, FROM_GIT),
        None if !is_remote => from(Some(address)).elsewhere(Status::Local, IN_PROJECT),
        None if locked.source.is_some() || !is_python => {
            from(Some(address)).elsewhere(Status::Unpinned, FROM_URL)
        }
        None => from(None).with_file_at(Some(address)),
    }
    .checked()
}

/// A package at `CHANNEL/PLATFORM/FILE`.
fn from_channel(address: &str, hashes: Vec<Hash>) -> Result<Package, String> {
    let invalid = || "this is not the URL of one conda package".to_owned();
    let decoded = percent_decode_str(address.rsplit('/').next().unwrap_or_default()).decode_utf8_lossy();
    let (name, version) =
        name_and_version(&decoded).filter(|_| !address.contains(' ')).ok_or_else(invalid)?;
    let from =
        |source: &str| Package::in_registry(Ecosystem::Conda, name, Some(version), Some(source), hashes);
    if !address.contains("://") || address.starts_with("file:") {
        return Ok(from(address).elsewhere(Status::Local, IN_PROJECT));
    }
    let mut channel =
        Url::parse(address).ok().filter(|url| url.scheme().starts_with("http")).ok_or_else(invalid)?;
    let path = channel.path().to_owned();
    let segments: Vec<_> = path.split('/').skip(1).collect();
    // A private channel's token may stand before its name.
    let segments = if let ["t", _, rest @ ..] = &segments[..] { rest } else { &segments[..] };
    let [folders @ .., platform, _] = segments else { return Err(invalid()) };
    if !is_platform(platform) {
        return Ok(from(address).elsewhere(Status::Unpinned, FROM_URL));
    }
    channel.set_path(&folders.iter().map(|folder| format!("{folder}/")).collect::<String>());
    Package { paths: vec![format!("{platform}/{decoded}")], ..from(channel.as_str()) }.checked()
}
