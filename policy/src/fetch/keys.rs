//! On a host that has a credential, a key that the sandbox brings would open another account.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::{Credential, Policy, Reason, Refusal, Rule};

/// Headers and query parameters, by their endings, with `-` and `_` left out.
const KEY_ENDINGS: [&str; 10] = [
    "authorization",
    "apikey",
    "apitoken",
    "accesstoken",
    "authtoken",
    "privatetoken",
    "jobtoken",
    "deploytoken",
    "securitytoken",
    "subscriptionkey",
];

/// These have everyday meanings too, so they count only with a value that is shaped like a key.
const VAGUE_NAMES: [&str; 2] = ["key", "token"];
const SHORTEST_KEY: usize = 20;
const SHORTEST_PLACEHOLDER: usize = 12;

/// The credentials of one host, each with its rule.
pub struct Keys<'a>(pub(super) Vec<(&'a Rule, &'a Credential)>);

impl Keys<'_> {
    /// Whether the header is one that takes a key. It is then never sent on as it came.
    pub fn is_in_header(&self, name: &str) -> bool {
        let name = fold(name);
        let mut named = self
            .0
            .iter()
            .flat_map(|(_, known)| known.other_keys.iter().chain([&known.header]).chain(&known.query));
        KEY_ENDINGS.iter().any(|ending| name.ends_with(ending)) || named.any(|known| fold(known) == name)
    }

    pub fn check_header(&self, name: &str, value: &[u8]) -> Result<(), Refusal> {
        // That one is for this hop, and is never sent on.
        if name != "proxy-authorization"
            && self.is_in_header(name)
            && !str::from_utf8(value).is_ok_and(|value| self.holds_no_key(value))
        {
            return Err(self.refusal(&format!("its {name} header")));
        }
        Ok(())
    }

    /// `added` is the credential that goes with the request. Its own parameter may hold the placeholder, and is replaced.
    pub fn check_query(&self, query: &str, added: Option<&Credential>) -> Result<(), Refusal> {
        let pairs = query.split(';').flat_map(|part| url::form_urlencoded::parse(part.as_bytes()));
        for (name, value) in pairs.filter(|(_, value)| !value.is_empty()) {
            let is_replaced = added.is_some_and(|added| added.query.as_deref() == Some(&name));
            let is_token = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
            let name = name.split('[').next().unwrap_or_default().trim();
            let looks_like_one = VAGUE_NAMES.contains(&fold(name).as_str())
                && value.len() >= SHORTEST_KEY
                && value.trim().bytes().all(is_token);
            if !looks_like_one && !self.is_in_header(name) {
                continue;
            }
            let is_formatted =
                added.is_some_and(|added| added.format.replace("{}", &added.placeholder) == value);
            match is_formatted || (!value.contains(' ') && self.holds_no_key(&value)) {
                true if is_replaced => {}
                true => return Err(misplaced("its query")),
                false => return Err(self.refusal("its query")),
            }
        }
        Ok(())
    }

    /// Clients wrap the placeholder in their own ways, or send the wrapping with nothing in it.
    fn holds_no_key(&self, value: &str) -> bool {
        let value = value.trim();
        let held = || self.0.iter().flat_map(|(_, known)| known.held_by_sender());
        let is_placeholder = |text: &str| held().any(|known| known.placeholder == text);
        let (scheme, rest) = value.split_once(' ').unwrap_or(("", value));
        let basic = STANDARD.decode(rest).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"));
        // A forge may tell its client to send the credential again, and the sandbox has seen that masked.
        let is_masked = rest.starts_with('*') && rest.bytes().all(|byte| b"*=".contains(&byte));
        let signer = rest.trim_start().strip_prefix("Credential=").and_then(|scope| scope.split('/').next());
        ["", "bearer", "token"].iter().any(|empty| value.eq_ignore_ascii_case(empty))
            || is_masked
            || (scheme.starts_with("AWS4-") && signer.is_some_and(is_placeholder))
            || is_placeholder(rest.trim())
            || self.0.iter().any(|(_, known)| known.format.replace("{}", &known.placeholder) == value)
            || basic.is_some_and(|pair| String::from_utf8_lossy(&pair).splitn(2, ':').any(is_placeholder))
    }

    fn refusal(&self, place: &str) -> Refusal {
        let message =
            format!("the request brings a key of its own in {place}, and this host has the policy's");
        let first = self.0.first();
        let fix = match first.and_then(|(_, known)| known.sandbox_env.as_ref()) {
            Some(variable) => format!("send no key, or the placeholder in ${variable}"),
            None => "send no key: the broker adds it".to_owned(),
        };
        Refusal { rule: first.map(|(rule, _)| rule.id.clone()), ..Refusal::new(Reason::OwnKey, message, fix) }
    }
}

/// The refusal of a request whose placeholder is where the broker puts no key.
fn misplaced(place: &str) -> Refusal {
    let message = format!("the request has a placeholder in {place}, where no key is put");
    let fix =
        "leave it out; if the API takes its key in a query parameter, name that as the credential's `query`";
    Refusal::new(Reason::PlaceholderMisplaced, message, fix)
}

/// The placeholders that are long enough to be told from ordinary text, wherever they stand.
pub struct Placeholders<'a>(&'a [Credential]);

impl Policy {
    pub fn distinctive_placeholders(&self) -> Placeholders<'_> {
        Placeholders(&self.credentials)
    }
}

impl Placeholders<'_> {
    fn is_in(&self, text: &str) -> bool {
        self.0
            .iter()
            .any(|known| known.placeholder.len() >= SHORTEST_PLACEHOLDER && text.contains(&known.placeholder))
    }

    pub fn is_in_header(&self, value: &[u8]) -> bool {
        let Some(value) = str::from_utf8(value).ok().filter(|_| !self.0.is_empty()) else { return false };
        let login = value.strip_prefix("Basic ").and_then(|pair| STANDARD.decode(pair).ok());
        self.is_in(value) || login.is_some_and(|pair| self.is_in(&String::from_utf8_lossy(&pair)))
    }

    /// Refuses a placeholder in a URL, except in the parameter that `added` replaces.
    pub fn check_url(&self, path: &str, query: &str, added: Option<&Credential>) -> Result<(), Refusal> {
        if self.0.is_empty() {
            return Ok(());
        }
        if self.is_in(&percent_encoding::percent_decode_str(path).decode_utf8_lossy()) {
            return Err(misplaced("its path"));
        }
        let replaced = added.and_then(|added| added.query.as_deref());
        let mut pairs =
            url::form_urlencoded::parse(query.as_bytes()).filter(|(name, _)| Some(&**name) != replaced);
        if pairs.any(|(name, value)| self.is_in(&name) || self.is_in(&value)) {
            Err(misplaced("its query"))
        } else {
            Ok(())
        }
    }
}

/// Servers that pass headers on as variables read `-` and `_` alike.
fn fold(name: &str) -> String {
    name.to_ascii_lowercase().replace(['-', '_'], "")
}
