//! What the package broker is given beside the policy. It can read none of these files itself.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use base64::Engine;
use hyper::header::HeaderValue;
use outgate_policy::{Credential, Registry};
use regex::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use crate::{Advisories, Pins};

#[derive(Default, Serialize, Deserialize)]
pub struct Brief {
    pub pins: Pins,
    pub secrets: Secrets,
    pub advisories: Advisories,
    /// The text of `packages.trusted_root`.
    pub trusted_root: Option<String>,
}

/// By credential. It has no `Debug`, so that no secret can reach a message.
#[derive(Default, Serialize, Deserialize)]
pub struct Secrets {
    by_name: BTreeMap<String, Secret>,
    #[serde(skip)]
    spellings: OnceLock<Option<Regex>>,
}

#[derive(Serialize, Deserialize)]
struct Secret {
    header_value: String,
    /// As it was given, and as it is sent.
    forms: [String; 2],
}

impl Secrets {
    /// The error says what is wrong with `secret`, and never shows it.
    pub fn add(&mut self, credential: &Credential, secret: &str) -> Result<(), &'static str> {
        let given = Some(secret.trim()).filter(|secret| !secret.is_empty()).ok_or("it is empty")?;
        let sent = match &credential.username {
            Some(username) => base64::engine::general_purpose::STANDARD.encode(format!("{username}:{given}")),
            None => given.to_owned(),
        };
        let header_value = credential.format.replace("{}", &sent);
        HeaderValue::from_str(&header_value).map_err(|_| "it has several lines, or a control character")?;
        self.by_name
            .insert(credential.name.clone(), Secret { header_value, forms: [given.to_owned(), sent] });
        Ok(())
    }

    /// The header's name and value.
    pub(crate) fn header<'a>(&'a self, registry: &'a Registry) -> Option<(&'a str, &'a str)> {
        let credential = registry.credential.as_ref()?;
        Some((&credential.header, &self.by_name.get(&credential.name)?.header_value))
    }

    /// Some registries put the caller's token in the addresses that they list, escaped for a URL or for JSON.
    pub(crate) fn scrub(&self, text: String) -> String {
        // A shorter one would also match ordinary words and break the listing.
        const SHORTEST: usize = 8;
        let spellings = self.spellings.get_or_init(|| {
            let forms =
                self.by_name.values().flat_map(|secret| &secret.forms).filter(|form| form.len() >= SHORTEST);
            let patterns: Vec<String> = forms.map(|form| form.chars().map(any_spelling).collect()).collect();
            let pattern = Some(patterns.join("|")).filter(|pattern| !pattern.is_empty())?;
            RegexBuilder::new(&pattern).size_limit(usize::MAX).build().ok()
        });
        match spellings.as_ref().filter(|spellings| spellings.is_match(&text)) {
            Some(spellings) => spellings.replace_all(&text, "REDACTED").into_owned(),
            None => text,
        }
    }
}

fn any_spelling(c: char) -> String {
    if c.is_ascii_alphanumeric() {
        return c.to_string();
    }
    let in_url: String = c.to_string().bytes().map(|byte| format!("%(?:25)?{byte:02x}")).collect();
    let code = u32::from(c);
    format!(r"(?:\\?\x{{{code:x}}}|(?i-u:{in_url}|\\u{code:04x}))")
}
