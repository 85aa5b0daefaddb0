//! What the package broker is given beside the policy. It can read none of these files itself.

use std::collections::BTreeMap;

use base64::Engine;
use hyper::header::HeaderValue;
use outgate_policy::{Credential, Registry};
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
pub struct Secrets(BTreeMap<String, Secret>);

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
        self.0.insert(credential.name.clone(), Secret { header_value, forms: [given.to_owned(), sent] });
        Ok(())
    }

    /// The header's name and value.
    pub(crate) fn header<'a>(&'a self, registry: &'a Registry) -> Option<(&'a str, &'a str)> {
        let credential = registry.credential.as_ref()?;
        Some((&credential.header, &self.0.get(&credential.name)?.header_value))
    }

    /// Some registries put the caller's token in the addresses that they list.
    pub(crate) fn scrub(&self, text: String) -> String {
        // A shorter one would also match ordinary words and break the listing.
        const SHORTEST: usize = 8;
        let forms = self.0.values().flat_map(|secret| &secret.forms).filter(|form| form.len() >= SHORTEST);
        forms.fold(text, |text, form| if text.contains(form) { text.replace(form, "REDACTED") } else { text })
    }
}
