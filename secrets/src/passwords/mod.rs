//! The rules for secrets that have no shape, and are known by their label or their place.

use std::ops::Range;

use crate::builtin::Pattern;
use crate::key_lines::is_base64;
use crate::randomness::{is_filler, is_words, looks_random};
use crate::tokens::{AWS_SECRET, AWS_SECRET_BYTES};
use crate::{Confidence, Finding, Source};

/// Looks for a secret at an anchor.
pub(crate) type Find = fn(&[u8], Range<usize>) -> Option<Finding>;

/// They match in any case.
pub(crate) const ANCHORS: &[(&str, Find)] = &[
    ("://", in_url),
    (" -u ", in_user_option),
    ("--user ", in_user_option),
    ("cookie", in_cookie_header),
    ("authorization", in_authorization_header),
    ("password", in_netrc),
    ("password", in_setting),
    ("passwd", in_setting),
    ("passphrase", in_setting),
    ("_pass", in_setting),
    ("pwd", in_setting),
    ("secret", in_setting),
    ("token", in_setting),
    ("key", in_setting),
    ("key_base", in_setting),
    ("key-data", in_setting),
    ("credential", in_setting),
    ("credentials", in_setting),
    ("auth", in_setting),
];

const LONGEST_LABEL: usize = 64;
const SHORTEST_PASSWORD: usize = 6;
const SHORTEST_KEY: usize = 16;
/// A value is judged by this much. If it is a secret, all of it is taken.
const JUDGED_BYTES: usize = 256;

/// These and the next three are compared in lower case, without punctuation.
const PASSWORD_ENDINGS: [&str; 5] = ["password", "passwd", "passphrase", "pass", "pwd"];
const KEY_ENDINGS: [&str; 6] = ["secret", "token", "credential", "credentials", "keybase", "clientkeydata"];
/// A "key" is a secret only after one of these.
const SECRET_KEYS: [&str; 17] = [
    "access",
    "account",
    "admin",
    "api",
    "app",
    "auth",
    "client",
    "deploy",
    "encryption",
    "hmac",
    "license",
    "master",
    "private",
    "secret",
    "service",
    "signing",
    "subscription",
];
/// Labels with these in them are for values that open nothing.
const NOT_SECRETS: [&str; 14] = [
    "continuation",
    "csrf",
    "cursor",
    "idempotency",
    "next",
    "oldpwd",
    "page",
    "pagination",
    "public",
    "publishable",
    "resume",
    "sync",
    "verificationtoken",
    "xsrf",
];
/// What manuals write in a password's place.
const STAND_INS: [&str; 12] = [
    "pass",
    "pwd",
    "secret",
    "example",
    "change",
    "placeholder",
    "your",
    "redacted",
    "dummy",
    "test",
    "token",
    "sample",
];

/// From a label to its value: an assignment, a member of JSON or YAML, an XML element, or a `name` with its `value`.
static ASSIGNMENT: Pattern = Pattern::new(
    r#"(?x) [\\"'\]]{0,4} (?:
        ,? (?:\s|\\n){1,40} [\\"']{0,2} [Vv]alue [\\"']{0,2} [:=]
      | , [\\"']{1,2} [Vv]alue [\\"']{1,2} :
      | [\ \t]{0,24} (?: := | => | [=:] )
      | >
    ) [\ \t]{0,24}"#,
);
static SPACES: Pattern = Pattern::new(r"[ \t]{1,24}");
static OPENING_QUOTE: Pattern = Pattern::new(r#"\\{0,3}["']"#);
static URL_USER: Pattern = Pattern::new(r#"[^\x00-\x20:/"'<>\[\\?#]{0,128}:"#);
static URL_PASSWORD: Pattern = Pattern::new(r#"[^\x00-\x20/"'<>\\?]+@[\w\[]"#);
static OPTION_USER: Pattern = Pattern::new(r#"["']?[\w.@+-]{1,64}:"#);
static SCHEME: Pattern =
    Pattern::new(r"(?i)(?:bearer|basic|token|apikey|api-key|key|bot|ssws|splunk|oauth)[ +]{1,4}");
static NETRC_BEFORE: Pattern = Pattern::new(
    r"\b(?:machine(?:\s|\\n)+\S+|default)(?:\s|\\n)+login(?:\s|\\n)+\S+(?:\s|\\n)+(?:account\s+\S+\s+)?$",
);
static NETRC_MACHINE: Pattern = Pattern::new(r"\bmachine\s+\S+\s+$");
static NETRC_LOGIN: Pattern = Pattern::new(r"\s{1,24}login\s");

#[derive(Clone, Copy, PartialEq)]
enum Label {
    Password,
    Key,
    AwsSecret,
    /// A user and a password in base64, as Docker and npm keep them.
    Auth,
}

/// A value after its label.
struct Value {
    /// As far as it is judged.
    range: Range<usize>,
    is_part: fn(u8) -> bool,
}

impl Value {
    fn at(bytes: &[u8], start: usize, is_part: fn(u8) -> bool) -> Self {
        let length = bytes[start..].iter().take(JUDGED_BYTES).take_while(|byte| is_part(**byte)).count();
        Self { range: start..start + length, is_part }
    }

    fn into_finding(self, kind: &'static str, confidence: Confidence, bytes: &[u8]) -> Finding {
        let rest = bytes[self.range.end..].iter().take_while(|byte| (self.is_part)(**byte)).count();
        let range = self.range.start..self.range.end + rest;
        Finding { confidence, ..Finding::new(kind, Source::Password, bytes, range) }
    }
}

/// Whether a command's next argument after this one is a secret, as after `--password`.
pub fn is_secret_option(argument: &str) -> bool {
    let is_name = argument.bytes().all(is_in_label) && !argument.starts_with("--no-");
    argument.starts_with('-')
        && is_name
        && classify(argument.as_bytes()).is_some_and(|label| label != Label::Auth)
}

fn in_setting(bytes: &[u8], anchor: Range<usize>) -> Option<Finding> {
    if !bytes.get(anchor.end).is_some_and(|next| b"\\\"'] \t:=>\r\n".contains(next)) {
        return None;
    }
    let length =
        bytes[..anchor.end].iter().rev().take(LONGEST_LABEL).take_while(|byte| is_in_label(**byte)).count();
    let mut name_start = anchor.end - length;
    if bytes[..name_start].ends_with(b"\\") {
        name_start += 1;
    }
    let name = &bytes[name_start..anchor.end];
    let assigned = ASSIGNMENT.end_from(bytes, anchor.end);
    let is_option = name.starts_with(b"--");
    let may_follow_a_space = is_option || name.contains(&b'_');
    let after = assigned.or_else(|| SPACES.end_from(bytes, anchor.end).filter(|_| may_follow_a_space))?;
    let label = classify(name)?;

    let quoted = OPENING_QUOTE.end_from(bytes, after);
    let is_variable = bytes[anchor.end..after] == *b"=" && is_variable_at(bytes, name_start..anchor.end);
    let is_part = match label {
        Label::Password if quoted.is_some() || is_variable || is_option => is_in_quoted_password,
        Label::Password => is_in_password,
        Label::Key if quoted.is_some() => is_in_quoted_password,
        Label::Key | Label::AwsSecret | Label::Auth => is_in_key,
    };
    let value = Value::at(bytes, quoted.unwrap_or(after), is_part);
    let text = &bytes[value.range.clone()];
    let next = bytes.get(value.range.end);
    let is_sentence = quoted.is_some() && next == Some(&b' ');
    let is_call = next.is_some_and(|next| b"([<".contains(next) && bytes[after - 1] != b'>');
    let is_type = bytes[anchor.end] == b':'
        && [&b" = "[..], b",\n", b",\r"].iter().any(|end| bytes[value.range.end..].starts_with(end));
    let is_code = quoted.is_none() && (is_call || is_type);
    if is_sentence || is_code || (is_stand_in(text) && label != Label::AwsSecret) {
        return None;
    }
    let is_key = text.len() >= SHORTEST_KEY && looks_random(text);
    let is_literal = assigned.is_some() && (is_variable || is_option || quoted.is_some());
    let (kind, is_secret) = match label {
        Label::AwsSecret
            if text.len() == AWS_SECRET_BYTES && text.iter().all(is_base64) && !is_filler(text) =>
        {
            return Some(value.into_finding(AWS_SECRET, Confidence::High, bytes));
        }
        Label::Password if is_literal => ("password", !is_plain_word(text) || is_variable),
        Label::Password if assigned.is_some() || is_option => {
            ("password", is_strong(text) || is_option && is_words(text))
        }
        Label::Password => ("password", is_key),
        Label::Key | Label::AwsSecret => ("labelled-secret", is_key),
        Label::Auth => ("registry-login", is_key),
    };
    // A form's field is often a login, and a line of a `.env` file or a connection string's key never is.
    let is_sure = (is_variable && is_key && !text.contains(&b'&') && next != Some(&b'&'))
        || (is_key && (name.ends_with(b"AccountKey") || name.ends_with(b"SharedAccessKey")));
    let kind = if is_sure && name.ends_with(b"AccountKey") { "azure-storage-key" } else { kind };
    is_secret.then(|| value.into_finding(kind, confidence(is_sure), bytes))
}

fn classify(name: &[u8]) -> Option<Label> {
    let letters = name.iter().filter(|byte| byte.is_ascii_alphanumeric());
    let folded = String::from_iter(letters.map(|byte| char::from(byte.to_ascii_lowercase())));
    let ends_with_any = |text: &str, endings: &[&str]| endings.iter().any(|ending| text.ends_with(ending));
    let is_upper_case = !name.iter().any(u8::is_ascii_lowercase);
    if name == b"PWD" || folded.ends_with("bypass") || NOT_SECRETS.iter().any(|word| folded.contains(word)) {
        None
    } else if folded.ends_with("secretaccesskey") || folded.ends_with("awssecretkey") {
        Some(Label::AwsSecret)
    } else if folded.ends_with("pass") && !is_upper_case && !name.starts_with(b"--") {
        // A compiler's or a renderer's pass, more often than not.
        Some(Label::Key)
    } else if ends_with_any(&folded, &PASSWORD_ENDINGS) {
        Some(Label::Password)
    } else if folded == "auth" || name.ends_with(b"_auth") {
        Some(Label::Auth)
    } else {
        let is_key = folded.strip_suffix("key").is_some_and(|start| ends_with_any(start, &SECRET_KEYS));
        (is_key || ends_with_any(&folded, &KEY_ENDINGS)).then_some(Label::Key)
    }
}

/// Whether `name` is that of an environment variable, at the start of a line.
fn is_variable_at(bytes: &[u8], name: Range<usize>) -> bool {
    let before = &bytes[..name.start];
    let line_starts: [&[u8]; 5] = [b"\n", b"\\n", b"\0", b"export ", b"ENV "];
    let name = &bytes[name];
    (before.is_empty() || line_starts.iter().any(|start| before.ends_with(start)))
        && name.contains(&b'_')
        && !name.iter().any(u8::is_ascii_lowercase)
}

fn in_url(bytes: &[u8], anchor: Range<usize>) -> Option<Finding> {
    let start = URL_USER.end_from(bytes, anchor.end)?;
    let end = URL_PASSWORD.end_from(bytes, start)? - "@x".len();
    let password = &bytes[start..end];
    // A port, and then an address in a list.
    let is_port = password.split(|byte| b",;".contains(byte)).next()?.iter().all(u8::is_ascii_digit)
        && password.iter().any(|byte| b",;".contains(byte));
    (!is_stand_in(password) && !is_port).then(|| Finding {
        confidence: confidence(is_strong(password)),
        ..Finding::new("url-password", Source::Password, bytes, start..end)
    })
}

/// As in `curl -u user:password`.
fn in_user_option(bytes: &[u8], anchor: Range<usize>) -> Option<Finding> {
    let value = Value::at(bytes, OPTION_USER.end_from(bytes, anchor.end)?, is_in_quoted_password);
    let text = &bytes[value.range.clone()];
    (!is_stand_in(text) && is_strong(text)).then(|| value.into_finding("password", Confidence::Low, bytes))
}

fn in_netrc(bytes: &[u8], anchor: Range<usize>) -> Option<Finding> {
    let value = Value::at(bytes, SPACES.end_from(bytes, anchor.end)?, is_in_quoted_password);
    let text = &bytes[value.range.clone()];
    let before = anchor.start.saturating_sub(JUDGED_BYTES)..anchor.start;
    let is_entry = NETRC_BEFORE.find_in(bytes, before.clone()).is_some()
        || (NETRC_LOGIN.end_from(bytes, value.range.end).is_some()
            && NETRC_MACHINE.find_in(bytes, before).is_some());
    (is_entry && !is_stand_in(text))
        .then(|| value.into_finding("netrc-password", confidence(is_strong(text)), bytes))
}

fn in_authorization_header(bytes: &[u8], anchor: Range<usize>) -> Option<Finding> {
    let start = header_value_start(bytes, anchor)?;
    let after_scheme = SCHEME.end_from(bytes, start);
    let value = Value::at(bytes, after_scheme.unwrap_or(start), is_in_key);
    let text = &bytes[value.range.clone()];
    let shortest = if after_scheme.is_some() { 12 } else { 20 };
    (text.len() >= shortest && looks_random(text))
        .then(|| value.into_finding("authorization-header", Confidence::Low, bytes))
}

fn in_cookie_header(bytes: &[u8], anchor: Range<usize>) -> Option<Finding> {
    let is_in_line = |byte: u8| matches!(byte, b' '..=b'~') && !b"\"'\\".contains(&byte);
    let value = Value::at(bytes, header_value_start(bytes, anchor)?, is_in_line);
    let mut pairs = bytes[value.range.clone()].split(|byte| *byte == b';');
    let has_session = pairs.any(|pair| {
        let text = pair.splitn(2, |byte| *byte == b'=').nth(1).unwrap_or_default();
        text.len() >= 20 && !text.contains(&b' ') && looks_random(text)
    });
    has_session.then(|| value.into_finding("cookie-header", Confidence::Low, bytes))
}

fn header_value_start(bytes: &[u8], name: Range<usize>) -> Option<usize> {
    let after = ASSIGNMENT.end_from(bytes, name.end)?;
    Some(OPENING_QUOTE.end_from(bytes, after).unwrap_or(after))
}

fn confidence(is_sure: bool) -> Confidence {
    if is_sure { Confidence::High } else { Confidence::Low }
}

/// Whether it stands where a secret would: a variable, a template's field, a path, or a word such as "changeme".
fn is_stand_in(value: &[u8]) -> bool {
    let has = |text: &str| value.windows(text.len()).any(|part| part.eq_ignore_ascii_case(text.as_bytes()));
    let is_prose = is_words(value) || !looks_random(value) || value.len() < SHORTEST_KEY;
    let has_digit = value.iter().any(u8::is_ascii_digit);
    value.len() < SHORTEST_PASSWORD
        || is_filler(value)
        || ["${", "{{", "$(", "://", "%s", "{}", "%(", "[redacted"].into_iter().any(has)
        || (is_prose && b"${<[%(*/~.@-".contains(&value[0]))
        || (is_prose && !has_digit && STAND_INS.into_iter().any(has))
}

/// Whether it is more than words, as a password that someone chose under the usual demands is.
fn is_strong(value: &[u8]) -> bool {
    let has_digit_or_symbol = value.iter().any(|byte| byte.is_ascii_digit() || b"!@#$%^+".contains(byte));
    let is_chosen = has_digit_or_symbol && value.iter().any(u8::is_ascii_alphabetic) && !is_words(value);
    value.len() >= 8 && (is_chosen || (value.len() >= SHORTEST_KEY && looks_random(value)))
}

/// A single word is more often a caption or a type's name than a password.
fn is_plain_word(value: &[u8]) -> bool {
    value.iter().all(|byte| byte.is_ascii_alphabetic() || !byte.is_ascii())
        && (value.len() < SHORTEST_KEY || !looks_random(value))
}

fn is_in_label(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_-.".contains(&byte)
}

fn is_in_key(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"+/=_-.~".contains(&byte)
}

fn is_in_quoted_password(byte: u8) -> bool {
    byte > b' ' && !b"\"'\\`\x7f".contains(&byte)
}

fn is_in_password(byte: u8) -> bool {
    is_in_quoted_password(byte) && !b",;&<>()[]{}".contains(&byte)
}
