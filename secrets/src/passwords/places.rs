//! Finds the passwords that are known by where they stand: in a URL, a header, a `.netrc` or a `.pgpass`.

use std::ops::Range;

use super::values::{self, JUDGED_BYTES, SHORTEST_KEY, end_of_run, is_stand_in, is_strong};
use super::{ASSIGNMENT, OPENING_QUOTE, SPACES, finding};
use crate::Finding;
use crate::builtin::Pattern;
use crate::randomness::{is_mixed_case, looks_random};

static URL_USER: Pattern = Pattern::new(r#"[^\x00-\x20:/"'<>\[\\?#]{0,128}:"#);
static URL_PASSWORD: Pattern = Pattern::new(r#"[^\x00-\x20/"'<>\\?]+@[\w\[]"#);
/// A password in base64 that was pasted with its slashes. Digits before the first one would be a port.
static URL_BASE64_PASSWORD: Pattern = Pattern::new(r"\d{0,8}[A-Za-z+][A-Za-z0-9+/]{14,256}={0,2}@[\w\[]");
static MYSQL_COMMAND: Pattern = Pattern::new(r"\b(?:mysql|mariadb)[\w-]*(?: [^\n;|&]*)?$");
static OPTION_USER: Pattern = Pattern::new(r#"["']?[\w.@+-]{1,64}:"#);
static SCHEME: Pattern =
    Pattern::new(r"(?i)(?:bearer|basic|token|apikey|api-key|key|bot|ssws|splunk|oauth)[ +]{1,4}");
static NETRC_BEFORE: Pattern = Pattern::new(
    r"\b(?:machine(?:\s|\\n)+\S+|default)(?:\s|\\n)+login(?:\s|\\n)+\S+(?:\s|\\n)+(?:account\s+\S+\s+)?$",
);
static NETRC_MACHINE: Pattern = Pattern::new(r"\bmachine\s+\S+\s+$");
static NETRC_LOGIN: Pattern = Pattern::new(r"\s{1,24}login\s");
/// A host of a developer's own machine, or of their Compose file.
static LOCAL_HOST: Pattern = Pattern::new(r"(?:127\.0\.0\.1|[\w-]+)(?:[^\w.-]|$)");
static PGPASS_BEFORE: Pattern = Pattern::new(r"(?:^|\n|\\n)[\w.*-]+$");
static PGPASS_NAMES: Pattern = Pattern::new(r"[\w*-]{1,64}:[\w.@*-]{1,64}:");

/// The start of the value at `start`, which is as much as is judged.
fn judged(bytes: &[u8], start: usize, is_part: fn(u8) -> bool) -> &[u8] {
    &bytes[start..end_of_run(&bytes[..bytes.len().min(start + JUDGED_BYTES)], start, is_part)]
}

pub(super) fn in_url(bytes: &[u8], anchor: Range<usize>) -> Option<Finding> {
    // Most URLs have no colon before their path, and are told from the others without an expression.
    bytes[anchor.end..].iter().find(|byte| matches!(byte, b':' | b'/')).filter(|byte| **byte == b':')?;
    let start = URL_USER.end_from(bytes, anchor.end)?;
    let with_slashes =
        || URL_BASE64_PASSWORD.end_from(bytes, start).filter(|end| is_mixed_case(&bytes[start..*end]));
    let end = URL_PASSWORD.end_from(bytes, start).or_else(with_slashes)? - "@x".len();
    let password = &bytes[start..end];
    // A port, and then an address in a list.
    let is_port = password.split(|byte| b",;".contains(byte)).next()?.iter().all(u8::is_ascii_digit)
        && password.iter().any(|byte| b",;".contains(byte));
    let is_image_tag = bytes[end..].starts_with(b"@sha256:");
    if is_port || is_image_tag || is_stand_in(password) {
        return None;
    }
    let is_generated = password.len() >= SHORTEST_KEY && looks_random(password);
    let is_for_development =
        values::has_stand_in_word(password) || LOCAL_HOST.end_from(bytes, end + 1).is_some();
    Some(finding(
        "url-password",
        is_generated || is_strong(password) && !is_for_development,
        bytes,
        start..end,
    ))
}

/// As in `curl -u user:password`.
pub(super) fn in_user_option(bytes: &[u8], anchor: Range<usize>) -> Option<Finding> {
    let start = OPTION_USER.end_from(bytes, anchor.end)?;
    let text = judged(bytes, start, values::is_in_word);
    (is_strong(text) && !is_stand_in(text))
        .then(|| finding("password", false, bytes, start..end_of_run(bytes, start, values::is_in_word)))
}

/// As in `mysql -pPASSWORD`. In upper case, the option is a port's.
pub(super) fn in_mysql_option(bytes: &[u8], anchor: Range<usize>) -> Option<Finding> {
    let start = anchor.end + usize::from(matches!(bytes.get(anchor.end)?, b'"' | b'\''));
    let text = judged(bytes, start, values::is_in_word);
    if bytes[anchor.end - 1] != b'p' || is_stand_in(text) {
        return None;
    }
    MYSQL_COMMAND.find_in(bytes, anchor.start.saturating_sub(JUDGED_BYTES)..anchor.start)?;
    Some(finding("password", false, bytes, start..end_of_run(bytes, start, values::is_in_word)))
}

pub(super) fn in_netrc(bytes: &[u8], anchor: Range<usize>) -> Option<Finding> {
    let after = SPACES.end_from(bytes, anchor.end)?;
    let start = after + usize::from(bytes.get(after) == Some(&b'"'));
    let text = judged(bytes, start, values::is_in_word);
    let before = anchor.start.saturating_sub(JUDGED_BYTES)..anchor.start;
    let is_entry = NETRC_BEFORE.find_in(bytes, before.clone()).is_some()
        || ((is_strong(text) || NETRC_LOGIN.end_from(bytes, start + text.len()).is_some())
            && NETRC_MACHINE.find_in(bytes, before).is_some());
    if !is_entry || is_stand_in(text) {
        return None;
    }
    let quoted_end = (start > after).then(|| values::closing_quote(bytes, start, b"\"")).flatten();
    let end = quoted_end.unwrap_or_else(|| end_of_run(bytes, start, values::is_in_word));
    Some(finding("netrc-password", is_strong(text), bytes, start..end))
}

/// `anchor` is PostgreSQL's port.
pub(super) fn in_pgpass(bytes: &[u8], anchor: Range<usize>) -> Option<Finding> {
    let start = PGPASS_NAMES.end_from(bytes, anchor.end)?;
    PGPASS_BEFORE.find_in(bytes, anchor.start.saturating_sub(JUDGED_BYTES)..anchor.start)?;
    let text = judged(bytes, start, values::is_in_word);
    (!is_stand_in(text)).then(|| {
        finding("password", is_strong(text), bytes, start..end_of_run(bytes, start, values::is_in_word))
    })
}

pub(super) fn in_authorization_header(bytes: &[u8], anchor: Range<usize>) -> Option<Finding> {
    let value_start = header_value_start(bytes, anchor)?;
    let after_scheme = SCHEME.end_from(bytes, value_start);
    let start = after_scheme.unwrap_or(value_start);
    let text = judged(bytes, start, values::is_in_key);
    let shortest = if after_scheme.is_some() { 12 } else { 20 };
    (text.len() >= shortest && looks_random(text)).then(|| {
        finding("authorization-header", false, bytes, start..end_of_run(bytes, start, values::is_in_key))
    })
}

pub(super) fn in_cookie_header(bytes: &[u8], anchor: Range<usize>) -> Option<Finding> {
    let is_in_line = |byte: u8| matches!(byte, b' '..=b'~') && !b"\"'\\".contains(&byte);
    let start = header_value_start(bytes, anchor)?;
    let has_session = judged(bytes, start, is_in_line).split(|byte| *byte == b';').any(|pair| {
        let text = pair.splitn(2, |byte| *byte == b'=').nth(1).unwrap_or_default();
        text.len() >= 20 && !text.contains(&b' ') && looks_random(text)
    });
    has_session.then(|| finding("cookie-header", false, bytes, start..end_of_run(bytes, start, is_in_line)))
}

fn header_value_start(bytes: &[u8], name: Range<usize>) -> Option<usize> {
    let after = ASSIGNMENT.end_from(bytes, name.end)?;
    Some(OPENING_QUOTE.end_from(bytes, after).unwrap_or(after))
}
