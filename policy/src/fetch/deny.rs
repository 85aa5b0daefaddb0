//! Deny entries. A path is denied in every spelling that some origin might read as that path.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode;

use crate::path::{PathPattern, is_ambiguous};
use crate::{HostPattern, Reason};

/// Whether a refusal with this reason code and rule is one that `fetch.quiet` lists.
pub fn is_quiet(reason: &str, rule: &str) -> bool {
    is_quiet_entry(rule)
        && [Reason::HostDenied, Reason::PathDenied].iter().any(|denied| denied.code() == reason)
}

/// An entry is named by its key, a space and its text.
pub(super) fn is_quiet_entry(entry: &str) -> bool {
    entry.split_once('[').is_some_and(|(key, _)| key.ends_with("fetch.quiet"))
}

/// A host, or a path on one and everything below it.
#[derive(Debug, Clone)]
pub(crate) struct Denial {
    pub(crate) host: HostPattern,
    pub(crate) path: Option<DeniedPath>,
}

#[derive(Debug, Clone)]
pub(crate) struct DeniedPath {
    written: String,
    pattern: PathPattern,
}

impl FromStr for Denial {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bare = text.split_once("://").map_or(text, |(_, rest)| rest);
        let (host, path) = bare.find('/').map_or((bare, ""), |slash| bare.split_at(slash));
        let folded = fold(path).unwrap_or_default();
        if text.parse::<ipnet::IpNet>().is_ok() {
            let advice =
                "deny single addresses; a non-public range is refused unless a rule's `addresses` open it";
            return Err(format!("{text:?} is an address range, not a host\n{advice}"));
        }
        if path.trim_matches('/').is_empty() {
            return text.parse().map(|host| Self { host, path: None });
        }
        if bare != text {
            return Err(format!("a deny entry holds for every scheme\nwrite \"{bare}\""));
        }
        let loses_a_segment =
            folded.matches('/').count() != path.split('/').filter(|part| !part.is_empty()).count();
        if loses_a_segment || path.contains(['?', '#']) {
            let advice = "leave out queries, %2F, \"..\" and a bare \".git\", as in \"code.test/team/repo\"";
            return Err(format!("{path:?} is not a path that can be denied\n{advice}"));
        }
        let path = DeniedPath { written: path.to_owned(), pattern: PathPattern::unchecked(folded + "/**") };
        Ok(Self { host: host.parse()?, path: Some(path) })
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.host, self.path.as_ref().map_or("", |path| &path.written))
    }
}

impl DeniedPath {
    /// `folded` comes from [`fold`].
    pub(crate) fn covers(&self, folded: &str) -> bool {
        self.pattern.matches(folded)
    }
}

/// One spelling for all that differ in encoding, case, slashes, `;parameters`, or a segment's
/// trailing dots, spaces and `.git`. `None` if the path can climb, or hides behind more encoding
/// than any origin undoes.
pub(crate) fn fold(path: &str) -> Option<String> {
    const MAX_LAYERS: usize = 4;
    let mut decoded = path.as_bytes().to_vec();
    for layer in 0.. {
        let next: Vec<u8> = percent_decode(&decoded).collect();
        match next == decoded {
            true => break,
            false if layer == MAX_LAYERS => return None,
            false => decoded = next,
        }
    }
    let decoded = String::from_utf8_lossy(&decoded).to_uppercase().to_lowercase();
    if is_ambiguous(&decoded) || decoded.contains('\0') || decoded.contains("%u00") {
        return None;
    }
    let mut folded = String::new();
    for segment in decoded.split('/') {
        // A hop that decodes the path hands these to the next one as delimiters.
        let mut name = segment.split([';', '?', '#']).next().unwrap_or_default().trim();
        if name == ".." {
            return None;
        }
        loop {
            name = name.trim_end_matches(|c: char| c == '.' || c.is_whitespace() || c.is_control());
            let Some(shorter) = name.strip_suffix(".git") else { break };
            name = shorter;
        }
        if !name.is_empty() {
            folded.extend(["/", name]);
        }
    }
    Some(folded)
}
