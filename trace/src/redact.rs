//! Keeps secrets out of events: a URL's user name and query, and whatever the detector finds.

use std::borrow::Cow;

use outgate_secrets::{Detector, MARKER, is_secret_option};
use serde_json::Value;

use crate::Entry;

/// What a sandbox's own token starts with.
pub const TOKEN_PREFIX: &str = "ogt_";

/// A token keeps its prefix and gains a fingerprint, which tells tokens apart and shows which one leaked.
pub fn redact(text: &str) -> Cow<'_, str> {
    match without_url_secrets(text) {
        Cow::Borrowed(text) => Detector::builtin().redact(text),
        Cow::Owned(text) => Cow::Owned(Detector::builtin().redact(&text).into_owned()),
    }
}

/// Whether `recorded` is what an event has for `text`, under these rules or those of an earlier release.
pub fn is_recorded_as(text: &str, recorded: &str) -> bool {
    text == recorded || redact(text) == recorded || outgate_secrets::is_redaction_of(recorded, text)
}

pub(crate) fn redact_entry(entry: &mut Entry) {
    redact_in_place(&mut entry.target);
    for (_, value) in entry.detail.0.iter_mut() {
        redact_value(value);
    }
}

fn redact_value(value: &mut Value) {
    match value {
        Value::String(text) => redact_in_place(text),
        Value::Array(items) => redact_arguments(items),
        Value::Object(members) => members.values_mut().for_each(redact_value),
        _ => {}
    }
}

/// A list may be a command, in which only the argument before a password says that it is one.
fn redact_arguments(items: &mut [Value]) {
    let mut previous = String::new();
    let mut is_after_mysql = false;
    for item in items {
        let Value::String(text) = item else {
            redact_value(item);
            continue;
        };
        let option = std::mem::replace(&mut previous, text.clone());
        let program = option.rsplit('/').next().unwrap_or_default();
        is_after_mysql |= program.starts_with("mysql") || program.starts_with("mariadb");
        redact_in_place(text);
        let secret_start = match text.split_once('=') {
            _ if text.contains(MARKER) && !is_secret_option(&option) => None,
            _ if is_secret_option(&option) && !text.starts_with("--") => Some(0),
            _ if is_after_mysql && text.starts_with("-p") && text != "-p" => Some("-p".len()),
            Some((name, _)) if is_secret_option(name) => Some(name.len() + 1),
            _ if matches!(option.as_str(), "-u" | "--user") => password_of_login(text),
            _ => None,
        };
        let is_one_token = text.ends_with(']') && text.contains(MARKER);
        if let Some(start) = secret_start.filter(|_| !is_one_token) {
            text.replace_range(start.., "[redacted:argument]");
        }
    }
}

/// Where the password starts in `user:password`. A container's `1000:1000` has none.
fn password_of_login(login: &str) -> Option<usize> {
    let (user, password) = login.split_once(':')?;
    (password != user && !password.bytes().all(|byte| byte.is_ascii_digit())).then_some(user.len() + 1)
}

fn redact_in_place(text: &mut String) {
    if let Cow::Owned(redacted) = redact(text) {
        *text = redacted;
    }
}

fn without_url_secrets(text: &str) -> Cow<'_, str> {
    if !text.bytes().any(|byte| matches!(byte, b'?' | b'@')) || !text.contains("://") {
        return Cow::Borrowed(text);
    }
    let mut redacted = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("://") {
        let end = after.find(|c: char| c.is_whitespace() || matches!(c, '"' | '\'')).unwrap_or(after.len());
        let (url, query) =
            after[..end].split_once('?').map_or((&after[..end], ""), |(url, _)| (url, "?[redacted]"));
        let user_end = url[..url.find('/').unwrap_or(url.len())].rfind('@');
        let (user, url) = user_end.map_or(("", url), |at| ("[redacted]", &url[at..]));
        redacted.extend([before, "://", user, url, query]);
        rest = &after[end..];
    }
    Cow::Owned(redacted + rest)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::sha256_hex;

    #[test]
    fn keys_are_replaced_by_a_fingerprint_wherever_they_stand() {
        let body = "a1B2c3D4e5".repeat(4);
        let keys =
            [format!("ghp_{body}"), format!("sk-ant-api03-{body}"), format!("eyJ{body}.eyJ{body}.{body}")];
        for key in keys.into_iter().chain([format!("AKIA{}", "Q7".repeat(8))]) {
            for (before, after) in [("", ""), ("https://a.test/é/", "/x"), ("Bearer%20", " é"), ("key_", "/")]
            {
                let text = format!("{before}{key}{after}");
                let fingerprint = sha256_hex(key.as_bytes());
                let redacted = redact(&text);
                assert!(redacted.starts_with(before), "{redacted}");
                assert!(
                    redacted.ends_with(&format!("[redacted:{}]{after}", &fingerprint[..12])),
                    "{redacted}"
                );
                assert_eq!(redact(&redacted), redacted);
            }
        }
    }

    #[test]
    fn a_url_loses_its_user_and_query() {
        assert_eq!(
            redact("curl 'https://me:pw@a.test/@x?t=1&u=2' http://b.test?q -o x?"),
            "curl 'https://[redacted]@a.test/@x?[redacted]' http://b.test?[redacted] -o x?"
        );
    }

    #[test]
    fn a_password_among_a_commands_arguments_is_replaced() {
        let token = format!("ghp_{}", "a1B2c3D4e5".repeat(4));
        let mut command = json!([
            "tool",
            "--password",
            "hunter",
            "--api-key=short",
            "--token",
            token,
            "-u",
            "me:open sesame",
            "--user",
            "1000:1000",
            "--password-stdin",
            "file",
            "--no-password",
            "--max-tokens",
            "5",
            "DB_PASSWORD=plain-words",
        ]);
        redact_value(&mut command);
        let expected = json!([
            "tool",
            "--password",
            "[redacted:argument]",
            "--api-key=[redacted:argument]",
            "--token",
            redact(&token),
            "-u",
            "me:[redacted:argument]",
            "--user",
            "1000:1000",
            "--password-stdin",
            "file",
            "--no-password",
            "--max-tokens",
            "5",
            "DB_PASSWORD=[redacted:password]",
        ]);
        assert_eq!(command, expected);
    }

    #[test]
    fn the_password_that_is_joined_to_mysqls_option_is_replaced() {
        let mut command = json!(["env", "-pa", "/usr/bin/mysql", "-P3306", "-p", "-phunter"]);
        redact_value(&mut command);
        assert_eq!(command, json!(["env", "-pa", "/usr/bin/mysql", "-P3306", "-p", "-p[redacted:argument]"]));
    }

    #[test]
    fn what_an_earlier_release_recorded_still_matches_its_text_and_no_other() {
        let key = "eyJ".to_owned() + &"a1B2c3D4e5".repeat(5);
        let recorded =
            format!("see eyJ[redacted:{}] at https://a.test/?[redacted]", &sha256_hex(key.as_bytes())[..12]);
        let text = format!("see {key} at https://a.test/?q=1");
        assert_ne!(redact(&text), recorded);
        assert!(is_recorded_as(&text, &recorded));
        for edited in [text.replace("a1B2", "a1B3"), text.replace("a.test", "b.test"), format!("x{text}")] {
            assert!(!is_recorded_as(&edited, &recorded), "{edited}");
        }
    }

    #[test]
    fn ordinary_names_stay() {
        for text in [
            "https://a.test/sk-learn-tutorial-for-people-who-know-no-statistics",
            "https://a.test/task-0123456789abcdef0123456789abcdef0123",
            "asianfoodrecipesbook.test",
            "https://npm.test/@scope/name",
            "pkg:pypi/a@1.0?file_name=a-1.0-py3-none-any.whl",
        ] {
            assert_eq!(redact(text), text);
        }
    }
}
