//! Reads the package URLs (purls) by which events name packages.

use percent_encoding::percent_decode_str;

use super::Ecosystem;

/// The parts of a package URL, decoded. A part that the URL leaves out is empty.
#[derive(Debug, PartialEq, Eq)]
pub struct PackageUrl {
    pub ecosystem: Ecosystem,
    pub name: String,
    pub version: String,
    pub file_name: String,
}

impl PackageUrl {
    pub fn parse(url: &str) -> Option<Self> {
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let (release, file_name) = url.split_once("?file_name=").unwrap_or((url, ""));
        let (kind, rest) = release.strip_prefix("pkg:")?.split_once('/')?;
        let (name, version) = rest.split_once('@').unwrap_or((rest, ""));
        Some(Self {
            ecosystem: Ecosystem::named(kind)?,
            name: decode(name),
            version: decode(version),
            file_name: decode(file_name),
        })
    }
}
