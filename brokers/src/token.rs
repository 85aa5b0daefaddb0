//! Finds a sandbox's token in the parts of a request where clients can put one.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outgate_link::{TOKEN_LENGTH, is_token};
use outgate_trace::TOKEN_PREFIX;

use crate::TokenPlace;

/// A mirror's URL may begin with the token, since not every package tool will send a password in plain
/// HTTP. Returns it and the rest of the path.
pub fn token_in_path(path: &str) -> Option<(&str, &str)> {
    let (token, rest) = path.strip_prefix('/')?.split_at_checked(TOKEN_LENGTH)?;
    (is_token(token) && rest.starts_with('/')).then_some((token, rest))
}

/// What HTTP Basic has after the user's name.
pub fn basic_password(value: &[u8]) -> Option<Vec<u8>> {
    let (scheme, encoded) = str::from_utf8(value).ok()?.split_once(' ')?;
    let pair = STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    pair.splitn(2, |byte| *byte == b':').nth(1).map(<[u8]>::to_vec)
}

/// The first token in one of `places`. `header` gives a header's value by its name in lower case.
pub(crate) fn token_of<'a>(
    places: &[TokenPlace],
    target: &str,
    header: impl Fn(&str) -> Option<&'a [u8]>,
) -> Option<String> {
    places.iter().find_map(|place| match place {
        TokenPlace::Header(name) => {
            let value = header(name)?;
            token_within(&basic_password(value).unwrap_or(value.to_vec()))
        }
        TokenPlace::FirstPathSegment => token_in_path(target).map(|(token, _)| token.to_owned()),
        TokenPlace::Query => token_within(target.split_once('?')?.1.as_bytes()),
    })
}

fn token_within(bytes: &[u8]) -> Option<String> {
    let text = str::from_utf8(bytes).ok()?;
    let found = text.get(text.find(TOKEN_PREFIX)?..)?.get(..TOKEN_LENGTH)?;
    is_token(found).then(|| found.to_owned())
}
