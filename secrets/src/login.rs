//! What tells a client's login from a secret that is merely sent along.

use std::ops::Range;

use crate::builtin::Pattern;

/// How far before a token its field's name is looked for.
const LOOKED_AT: usize = 96;

/// The name of a field that carries a login, as a client writes it: in JSON on one line, in a form or a query, or
/// in a multipart body. A settings file has each member on a line of its own, or its names in upper case.
static LOGIN_FIELD: Pattern = Pattern::expanded_by(
    r#"(?:[{,] ?"NAME": ?"(?:Bearer )?|(?:^|[&?])NAME=|; name="NAME"\r\n\r\n)$"#,
    |text| {
        let name =
            r"[\w-]{0,32}(?:[Tt]oken|[Jj]wt|refresh|[Aa]ssertion|[Ss]ecret|[Aa]uthorization|[Kk]ey|password)";
        text.replace("NAME", name).into()
    },
);

/// How a token relates to a login. The first three say where its provider takes this kind, beside `Authorization`
/// and cookies.
#[derive(Debug, Clone, Copy, Default)]
pub struct LoginPlaces {
    pub key_header: bool,
    pub url: bool,
    pub oauth_grant: bool,
    /// The field that this very token is the value of.
    pub field: Option<LoginField>,
}

/// A field whose name says that it carries a login.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LoginField {
    Password,
    Other,
}

impl LoginField {
    pub(crate) fn of(bytes: &[u8], token: &Range<usize>) -> Option<Self> {
        let name = LOGIN_FIELD.find_in(bytes, token.start.saturating_sub(LOOKED_AT)..token.start)?;
        Some(if memchr::memmem::find(&bytes[name], b"password").is_some() {
            Self::Password
        } else {
            Self::Other
        })
    }
}
