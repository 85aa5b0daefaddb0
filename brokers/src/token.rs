//! Makes a sandbox's token, and finds it in the parts of a request where clients can put one.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outgate_trace::{Role, TOKEN_PREFIX, random_hex};

const RANDOM_BYTES: usize = 20;
const LENGTH: usize = TOKEN_PREFIX.len() + 2 * RANDOM_BYTES;

pub fn new_token() -> std::io::Result<String> {
    Ok(format!("{TOKEN_PREFIX}{}", random_hex(RANDOM_BYTES)?))
}

pub fn is_token(text: &str) -> bool {
    text.len() == LENGTH
        && text
            .strip_prefix(TOKEN_PREFIX)
            .is_some_and(|rest| rest.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// A mirror's URL may begin with the token, since not every package tool will send a password in plain
/// HTTP. Returns it and the rest of the path.
pub fn token_in_path(path: &str) -> Option<(&str, &str)> {
    let (token, rest) = path.strip_prefix('/')?.split_at_checked(LENGTH)?;
    (is_token(token) && rest.starts_with('/')).then_some((token, rest))
}

/// What HTTP Basic has after the user's name.
pub fn basic_password(value: &[u8]) -> Option<Vec<u8>> {
    let (scheme, encoded) = str::from_utf8(value).ok()?.split_once(' ')?;
    let pair = STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    pair.splitn(2, |byte| *byte == b':').nth(1).map(<[u8]>::to_vec)
}

/// `header` gives a header's value by its name in lower case.
pub(crate) fn token_of<'a>(
    role: Role,
    target: &str,
    header: impl Fn(&str) -> Option<&'a [u8]>,
) -> Option<String> {
    // As a password, a bearer's token or an S3 access key.
    let within = |bytes: &[u8]| {
        let text = str::from_utf8(bytes).ok()?;
        let found = text.get(text.find(TOKEN_PREFIX)?..)?.get(..LENGTH)?;
        is_token(found).then(|| found.to_owned())
    };
    let from = |name| header(name).and_then(|value| within(&basic_password(value).unwrap_or(value.to_vec())));
    from("proxy-authorization").or_else(|| match role {
        Role::PkgBroker => {
            token_in_path(target).map(|(token, _)| token.to_owned()).or_else(|| from("authorization"))
        }
        Role::UploadBroker => from("authorization").or_else(|| within(target.split_once('?')?.1.as_bytes())),
        // Here `Authorization` is the origin's.
        _ => None,
    })
}
