//! The token by which a sandbox with no address of its own is known.

use outgate_trace::{TOKEN_PREFIX, random_hex};

const RANDOM_BYTES: usize = 20;

pub const TOKEN_LENGTH: usize = TOKEN_PREFIX.len() + 2 * RANDOM_BYTES;

pub fn new_token() -> std::io::Result<String> {
    Ok(format!("{TOKEN_PREFIX}{}", random_hex(RANDOM_BYTES)?))
}

pub fn is_token(text: &str) -> bool {
    text.len() == TOKEN_LENGTH
        && text
            .strip_prefix(TOKEN_PREFIX)
            .is_some_and(|rest| rest.bytes().all(|byte| byte.is_ascii_hexdigit()))
}
