//! Path rules. A path goes out as it was spelt, so one that an origin could read in a second way
//! is refused instead of tidied.

use std::str::FromStr;

/// `*` matches within one segment, and a `**` segment matches any number of them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct PathPattern(String);

impl FromStr for PathPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !text.starts_with('/') || text.contains(['?', '#']) || !text.is_ascii() || is_ambiguous(text) {
            return Err(format!(
                "{text:?} is not a path pattern\n\
                 start with \"/\", leave out queries and \"..\", and percent-encode other letters, as in \"/v1/models/**\""
            ));
        }
        Ok(Self(text.to_owned()))
    }
}

impl PathPattern {
    pub(crate) fn unchecked(pattern: String) -> Self {
        Self(pattern)
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether it matches every path that `other` does. A star of `other` is matched only by a star.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        let deep = "/*".repeat(self.0.matches('/').count() + 1);
        self.matches(&other.0.replace("/**", &deep)) && self.matches(&other.0.replace("/**", ""))
    }

    pub(crate) fn matches(&self, path: &str) -> bool {
        let pattern: Vec<_> = self.0.split('/').collect();
        let path: Vec<_> = path.split('/').collect();
        glob(
            &pattern,
            &path,
            |part| *part == "**",
            |part, segment| {
                // An origin may decode `%2F` into a separator, so only `**` or the same spelling admits it.
                if segment.to_ascii_lowercase().contains("%2f") {
                    return part.eq_ignore_ascii_case(segment);
                }
                glob(part.as_bytes(), segment.as_bytes(), |byte| *byte == b'*', |a, b| a == b)
            },
        )
    }
}

/// Wildcard matching that backtracks only to the last star, so hostile input can't blow it up.
pub(crate) fn glob<T>(
    pattern: &[T],
    items: &[T],
    is_star: impl Fn(&T) -> bool,
    same: impl Fn(&T, &T) -> bool,
) -> bool {
    let mut at_pattern = 0;
    let mut at_item = 0;
    let mut retry = None;
    while let Some(item) = items.get(at_item) {
        match (pattern.get(at_pattern), retry) {
            (Some(part), _) if is_star(part) => {
                at_pattern += 1;
                retry = Some((at_pattern, at_item));
            }
            (Some(part), _) if same(part, item) => (at_pattern, at_item) = (at_pattern + 1, at_item + 1),
            (_, Some((after_star, consumed))) => {
                (at_pattern, at_item) = (after_star, consumed + 1);
                retry = Some((at_pattern, at_item));
            }
            (_, None) => return false,
        }
    }
    pattern[at_pattern..].iter().all(is_star)
}

/// Dot segments in any encoding, backslashes, NUL and double encoding.
pub(crate) fn is_ambiguous(path: &str) -> bool {
    let decoded = path.to_ascii_lowercase().replace("%2e", ".").replace("%2f", "/").replace("%3b", ";");
    let is_dots = |segment: &str| matches!(segment.split(';').next(), Some("." | ".."));
    ["\\", "%5c", "%00", "%252e", "%252f", "%255c"].iter().any(|mark| decoded.contains(mark))
        || decoded.split('/').any(is_dots)
}
