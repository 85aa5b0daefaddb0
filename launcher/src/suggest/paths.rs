//! Turns the paths that were asked for into patterns, where they plainly vary.

use std::collections::{BTreeMap, BTreeSet};

/// This many paths that differ in one segment alone show that it varies, for reading.
const MANY_SIBLINGS: usize = 4;
/// A longer list of paths for reading is cut back to its folders.
const MAX_READ_PATTERNS: usize = 12;

type Paths<'a> = BTreeSet<Vec<&'a str>>;

/// Patterns that match all of `paths`. Where they were written to, only numbers and random IDs become wildcards.
pub(super) fn generalise(paths: &BTreeSet<String>, only_reads: bool) -> BTreeSet<String> {
    let without_ids = |segment| if is_random_id(segment) { "*" } else { segment };
    let mut paths = Paths::from_iter(paths.iter().map(|path| path.split('/').map(without_ids).collect()));
    let depth = paths.iter().map(Vec::len).max().unwrap_or(0);
    // Numbers are judged together, since /users/1/posts/7 and /users/2/posts/9 differ in two places.
    paths = join_groups(paths, 2, |path| {
        Some(path.iter().map(|segment| if is_number(segment) { "*" } else { segment }).collect())
    });
    if only_reads {
        for position in (1..depth).rev() {
            paths = join_groups(paths, MANY_SIBLINGS, |path| {
                // A star doesn't match an encoded slash.
                path.get(position).filter(|segment| !segment.to_ascii_lowercase().contains("%2f"))?;
                Some([&path[..position], &["*"], &path[position + 1..]].concat())
            });
        }
        for kept in (1..depth).rev() {
            if paths.len() > MAX_READ_PATTERNS {
                paths = join_groups(paths, 2, |path| {
                    Some([path.get(..kept).filter(|_| path.len() > kept)?, &["**"]].concat())
                });
            }
        }
    }
    paths.iter().map(|path| path.join("/")).collect()
}

/// Where at least `least` paths have the same pattern, puts it in their place. A segment that they all share stays.
fn join_groups<'a>(
    paths: Paths<'a>,
    least: usize,
    pattern_of: impl Fn(&[&'a str]) -> Option<Vec<&'a str>>,
) -> Paths<'a> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for path in paths {
        groups.entry(pattern_of(&path)).or_default().push(path);
    }
    let mut joined = Paths::new();
    for (pattern, members) in groups {
        let Some(mut pattern) = pattern.filter(|_| members.len() >= least) else {
            joined.extend(members);
            continue;
        };
        for (position, segment) in pattern.iter_mut().enumerate().filter(|(_, segment)| **segment == "*") {
            if members.iter().all(|member| member[position] == members[0][position]) {
                *segment = members[0][position];
            }
        }
        joined.insert(pattern);
    }
    joined
}

/// A number, a version or a date.
fn is_number(segment: &str) -> bool {
    segment.starts_with(|c: char| c.is_ascii_digit())
        && segment.chars().all(|c| c.is_ascii_digit() || ".-".contains(c))
}

/// A UUID, a digest, or an ID such as `msg_01Xq7…`, which the next run won't have again.
fn is_random_id(segment: &str) -> bool {
    let digits = |text: &str| text.bytes().filter(u8::is_ascii_digit).count();
    let is_hex = segment.len() >= 16 && segment.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    let last_word = segment.rsplit(['_', '-', ':']).next().unwrap_or_default();
    let is_token = last_word.len() >= 16
        && last_word.bytes().all(|byte| byte.is_ascii_alphanumeric())
        && digits(last_word) >= 3;
    (is_hex && digits(segment) > 0) || is_token
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patterns(paths: &str, only_reads: bool) -> String {
        Vec::from_iter(generalise(&paths.split_whitespace().map(str::to_owned).collect(), only_reads))
            .join(" ")
    }

    #[test]
    fn only_what_plainly_varies_becomes_a_wildcard() {
        for (paths, only_reads, expected) in [
            ("/guide /api/v2/items/7", true, "/api/v2/items/7 /guide"),
            ("/users/1/posts/7 /users/2/posts/9", false, "/users/*/posts/*"),
            ("/teams/5/issues/1 /teams/5/issues/2", false, "/teams/5/issues/*"),
            ("/jobs/0b7e2c1a-93f4-4d55-a1c0-5e6f7a8b9c0d/log", false, "/jobs/*/log"),
            ("/files/msg_01Xq7Lw2Zv9Kc4Tb8Nd3", false, "/files/*"),
            ("/internationalization /v1/a /v2/a", true, "/internationalization /v1/a /v2/a"),
            ("/docs/a /docs/b /docs/c", true, "/docs/a /docs/b /docs/c"),
            ("/docs/a /docs/b /docs/c /docs/d /about", true, "/about /docs/*"),
            ("/do/a /do/b /do/c /do/d", false, "/do/a /do/b /do/c /do/d"),
            ("/p/a /p/b /p/c /p/d /p/x%2Fy", true, "/p/* /p/x%2Fy"),
        ] {
            assert_eq!(patterns(paths, only_reads), expected);
        }
    }

    #[test]
    fn a_long_list_for_reading_is_cut_back_to_its_folder() {
        let many =
            Vec::from_iter((b'a'..=b'z').map(|letter| format!("/wiki/{0}/{0}{0}", letter as char))).join(" ");
        assert_eq!(patterns(&format!("{many} /login"), true), "/login /wiki/**");
    }
}
