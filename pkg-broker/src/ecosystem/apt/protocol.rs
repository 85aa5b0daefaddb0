//! An apt archive: its Release files, the indexes that those vouch for, and the .deb files in them.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read};

use jiff::Timestamp;
use outgate_policy::{Ecosystem, Size};

use crate::Hash;
use crate::naming::{FileId, is_name, is_path, is_version};
use crate::protocol::mail_date;

const MAX_INDEX: Size = Size::mib(2048);
const MAX_LINE: Size = Size::mib(1);
/// The forms of a Packages index that are read, the preferred one first.
const PACKAGES: [&str; 4] = ["Packages.xz", "Packages.zst", "Packages.gz", "Packages"];

fn split_name(path: &str) -> (&str, &str) {
    path.split_at(path.rfind('/').map_or(0, |slash| slash + 1))
}

pub(crate) fn is_binary(path: &str) -> bool {
    Ecosystem::Apt.is_package_file(path)
}

pub(crate) fn is_source(path: &str) -> bool {
    let name = split_name(path).1;
    name.contains('_') && (name.ends_with(".dsc") || name.ends_with(".diff.gz") || name.contains(".tar."))
}

/// A Release file or its signature, which nothing else in the archive vouches for.
pub(crate) fn is_root(path: &str) -> bool {
    matches!(split_name(path).1, "InRelease" | "Release" | "Release.gpg")
}

/// With its final slash, or empty.
pub(crate) fn folder_of(path: &str) -> &str {
    split_name(path).0
}

/// An index has no version, so it is known by its hash, after its date if it has one.
pub(crate) fn index_id(name: &str, path: &str, hash: &Hash, date: Option<Timestamp>) -> FileId {
    let date = date.map(|date| date.strftime("%Y%m%dT%H%M%SZ-").to_string()).unwrap_or_default();
    FileId::new(Ecosystem::Apt, name, &format!("{date}{:.16}", hash.hex()), path)
}

/// The source package that a .deb was built from, after which its folder in the pool is named.
pub(crate) fn source_package(id: &FileId) -> &str {
    let folder = id
        .file
        .rsplit('/')
        .nth(1)
        .filter(|_| id.file.starts_with("pool/") && id.file.matches('/').count() >= 4);
    folder.unwrap_or(&id.name)
}

/// Reads Debian's `12.5` or `12-updates` as `12`, and keeps Ubuntu's `24.04`.
fn release_of(version: &str) -> Option<String> {
    let version = version.split('-').next()?;
    let is_ubuntus = version.split_once('.').is_some_and(|(year, month)| {
        ["04", "10"].contains(&month) && year.parse().is_ok_and(|year: u32| year >= 14)
    });
    Some(if is_ubuntus { version } else { version.split('.').next()? }.to_owned())
}

/// What one Release file says.
#[derive(Debug, Default)]
pub(crate) struct Suite {
    pub(crate) date: Option<Timestamp>,
    /// The distribution's release as advisories name it, such as `12` or `24.04`.
    pub(crate) release: Option<String>,
    pub(crate) is_by_hash: bool,
    /// By their paths in the archive.
    indexes: HashMap<String, Vec<Hash>>,
}

impl Suite {
    /// `path` is the Release file's own. Its signature is left to apt, which holds the keys.
    pub(crate) fn read(path: &str, text: &str) -> Self {
        let mut suite = Self::default();
        let mut field = "";
        for line in text.lines().take_while(|line| !line.starts_with("-----BEGIN PGP SIGNATURE")) {
            if !line.starts_with([' ', '\t']) {
                let value;
                (field, value) = line.split_once(':').unwrap_or_default();
                match field {
                    "Date" => suite.date = mail_date(value),
                    "Version" => suite.release = release_of(value.trim()),
                    "Acquire-By-Hash" => suite.is_by_hash = value.trim() == "yes",
                    _ => {}
                }
            } else if let [digits, _size, name] = line.split_whitespace().collect::<Vec<_>>()[..]
                && let Some(hash) = Hash::from_hex(field, digits).filter(is_strong)
                && is_path(name.trim_start_matches("./"))
            {
                let path = format!("{}{}", folder_of(path), name.trim_start_matches("./"));
                suite.indexes.entry(path).or_default().push(hash);
            }
        }
        suite
    }

    /// The plain path and the hashes of the index at `path`, which may name it by its hash.
    pub(crate) fn index(&self, path: &str) -> Option<(&str, &[Hash])> {
        let found = match path.split_once("by-hash/") {
            Some((folder, hash)) => {
                let hash =
                    hash.split_once('/').and_then(|(algorithm, digits)| Hash::from_hex(algorithm, digits))?;
                let holders = self
                    .indexes
                    .iter()
                    .filter(|(name, all)| folder_of(name) == folder && all.contains(&hash));
                holders.min()
            }
            None => self.indexes.get_key_value(path),
        };
        found.map(|(name, hashes)| (name.as_str(), &hashes[..]))
    }

    /// For each Packages index that may list `deb`, the forms that it has. The likeliest comes first.
    pub(crate) fn indexes_for(&self, deb: &str) -> Vec<Vec<String>> {
        let own = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        // Not every archive names its files as Debian does.
        let is_known = |stated: &&str| {
            *stated != "all" && self.indexes.keys().any(|path| path.contains(&format!("binary-{stated}/")))
        };
        let architecture = deb.rsplit(['_', '-', '.']).nth(1).filter(is_known).unwrap_or(own);
        let is_for_it = |folder: &&str| {
            let fits = |wanted: &str| folder.ends_with(&format!("binary-{wanted}/"));
            (!folder.contains("binary-") || fits(architecture) || fits("all"))
                && folder.contains("debian-installer/") == deb.ends_with(".udeb")
        };
        let named =
            self.indexes.keys().map(|path| split_name(path)).filter(|(_, name)| PACKAGES.contains(name));
        let mut folders: Vec<_> = named.map(|(folder, _)| folder).filter(is_for_it).collect();
        let shares_component =
            |folder: &str| folder.split('/').any(|part| deb.contains(&format!("/{part}/")));
        folders.sort_by_key(|folder| (!shares_component(folder), folder.ends_with("binary-all/"), *folder));
        folders.dedup();
        let forms = |folder: &str| {
            PACKAGES
                .iter()
                .map(|name| format!("{folder}{name}"))
                .filter(|path| self.indexes.contains_key(path))
                .collect()
        };
        folders.into_iter().map(forms).collect()
    }
}

pub(crate) fn by_hash_path(path: &str, hash: &Hash) -> String {
    format!("{}by-hash/{}/{}", folder_of(path), hash.algorithm.name().to_ascii_uppercase(), hash.hex())
}

fn is_strong(hash: &Hash) -> bool {
    hash.is_of_the_bytes() && !hash.is_weak()
}

/// One entry of a Packages index.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Deb {
    pub(crate) name: String,
    pub(crate) version: String,
    pub(crate) hashes: Vec<Hash>,
}

/// By their paths in the archive. An entry with no strong hash is left out.
pub(crate) fn read_packages(index: impl Read) -> io::Result<HashMap<String, Deb>> {
    let mut index = BufReader::new(index.take(MAX_INDEX.0));
    let mut all = HashMap::new();
    let mut deb = Deb::default();
    let mut path = String::new();
    let mut bytes = Vec::new();
    loop {
        bytes.clear();
        let length = index.by_ref().take(MAX_LINE.0).read_until(b'\n', &mut bytes)?;
        if length as u64 == MAX_LINE.0 || index.get_ref().limit() == 0 {
            return Err(io::Error::other(format!("it is over {MAX_INDEX}, or has a line over {MAX_LINE}")));
        }
        let line = String::from_utf8_lossy(&bytes);
        match line.split_once(':').map(|(field, value)| (field, value.trim())) {
            Some(("Package", name)) => deb.name = name.to_owned(),
            Some(("Version", version)) => deb.version = version.to_owned(),
            Some(("Filename", name)) => path = name.trim_start_matches("./").to_owned(),
            Some((field @ ("SHA256" | "SHA512"), digits)) => deb.hashes.extend(Hash::from_hex(field, digits)),
            _ if line.trim().is_empty() => {
                let deb = std::mem::take(&mut deb);
                let path = std::mem::take(&mut path);
                if is_name(Ecosystem::Apt, &deb.name) && is_version(&deb.version) && !deb.hashes.is_empty() {
                    all.insert(path, deb);
                }
            }
            _ => {}
        }
        if length == 0 {
            return Ok(all);
        }
    }
}
