//! Tells from a setting's name whether its value may be a secret.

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
/// A "token" or a "key" that comes right after one of these opens nothing.
const NOT_SECRETS: [&str; 20] = [
    "cache",
    "continuation",
    "csrf",
    "csrfmiddleware",
    "cursor",
    "gpg",
    "idempotency",
    "next",
    "page",
    "pagination",
    "partition",
    "pgp",
    "project",
    "pub",
    "resume",
    "site",
    "sort",
    "sync",
    "verification",
    "xsrf",
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Label {
    Password,
    Key,
    /// A variable such as `MISTRAL_KEY`, whose name doesn't say what sort of key it is.
    OtherKey,
    AwsSecret,
    /// A user and a password in base64, as Docker and npm keep them.
    Auth,
}

/// Whether a command's next argument after this one is a secret, as after `--password`.
pub fn is_secret_option(argument: &str) -> bool {
    let is_name = argument.bytes().all(is_in_label) && !argument.starts_with("--no-");
    argument.starts_with('-')
        && is_name
        && matches!(classify(argument.as_bytes()), Some(Label::Password | Label::Key | Label::AwsSecret))
}

pub(super) fn classify(name: &[u8]) -> Option<Label> {
    let letters = name.iter().filter(|byte| byte.is_ascii_alphanumeric());
    let folded = String::from_iter(letters.map(|byte| char::from(byte.to_ascii_lowercase())));
    let ends_with_any = |text: &str, endings: &[&str]| endings.iter().any(|ending| text.ends_with(ending));
    let is_upper_case = !name.iter().any(u8::is_ascii_lowercase);
    let opens_nothing = folded.strip_suffix("token").or(folded.strip_suffix("key")).is_some_and(|start| {
        ends_with_any(start, &NOT_SECRETS) || start.contains("public") || start.contains("publishable")
    });
    if name == b"PWD" || name == b"OLDPWD" || folded.ends_with("bypass") || opens_nothing {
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
    } else if ends_with_any(&folded, &KEY_ENDINGS)
        || folded.strip_suffix("key").is_some_and(|start| ends_with_any(start, &SECRET_KEYS))
    {
        Some(Label::Key)
    } else {
        (is_upper_case && name.ends_with(b"_KEY")).then_some(Label::OtherKey)
    }
}

pub(super) fn is_in_label(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_-.".contains(&byte)
}
