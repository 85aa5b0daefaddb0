//! Credentials' values. No type here has `Debug`, so that none can reach a message.

mod scrub;
mod spellings;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::header::HeaderValue;
use hyper::http::request::Builder;
use outgate_policy::{Credential, Reason, Refusal};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

pub use self::scrub::Scrubber;
use self::spellings::Spellings;
use crate::HeaderSpelling;

/// A shorter secret also turns up in ordinary text.
const SHORTEST_DISTINCTIVE: usize = 8;
/// How many replaced values are still scrubbed.
const MAX_RETIRED: usize = 16;

/// The values of credentials, by name.
#[derive(Default, Clone, Serialize, Deserialize)]
pub struct Secrets {
    by_name: BTreeMap<String, Secret>,
    /// By name, for the credentials that a command or an OAuth server makes.
    pub renewals: BTreeMap<String, Renewal>,
    #[serde(skip)]
    retired: Vec<Secret>,
    #[serde(skip)]
    spellings: OnceLock<Option<Arc<Spellings>>>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Secret {
    header_value: String,
    /// As it was given, and as it is sent.
    forms: [String; 2],
}

/// What `control` needs in order to make a value again in time. No broker is given it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Renewal {
    /// When the next value is to be made.
    pub due: SystemTime,
    /// When the value is withdrawn, if no other could be made by then.
    pub expires: SystemTime,
    /// The OAuth refresh token that has replaced the policy's, where that can't be written back.
    pub refresh_token: Option<String>,
    /// The variables that a command was first run with. `control` itself has none of the user's.
    pub environment: Vec<(OsString, OsString)>,
    /// The project's files that the command names, as they were then.
    pub files: Vec<CommandFile>,
}

/// A file that a credential's command names.
#[derive(Clone, Serialize, Deserialize)]
pub struct CommandFile {
    /// Its path, as the command has it.
    pub word: String,
    pub contents: Vec<u8>,
}

impl Secret {
    fn is_short(&self) -> bool {
        self.forms[0].len() < SHORTEST_DISTINCTIVE
    }
}

impl Secrets {
    /// The error says what is wrong with `secret`, and never shows it.
    pub fn add(&mut self, credential: &Credential, secret: &str) -> Result<(), &'static str> {
        let given = Some(secret.trim()).filter(|secret| !secret.is_empty()).ok_or("it is empty")?;
        let sent = match &credential.username {
            Some(username) => STANDARD.encode(format!("{username}:{given}")),
            None => given.to_owned(),
        };
        if given == credential.placeholder {
            return Err("it is the placeholder");
        }
        let header_value = credential.format.replace("{}", &sent);
        HeaderValue::from_str(&header_value).map_err(|_| "it has several lines, or a control character")?;
        self.spellings.take();
        self.by_name
            .insert(credential.name.clone(), Secret { header_value, forms: [given.to_owned(), sent] });
        Ok(())
    }

    pub fn remove(&mut self, credential: &Credential) {
        self.by_name.remove(&credential.name);
    }

    /// Takes those that it lacks.
    pub fn fill_from(&mut self, earlier: &Self) {
        for (name, secret) in &earlier.by_name {
            self.by_name.entry(name.clone()).or_insert_with(|| secret.clone());
        }
        for (name, renewal) in &earlier.renewals {
            self.renewals.entry(name.clone()).or_insert_with(|| renewal.clone());
        }
        self.spellings.take();
    }

    /// The share of one broker.
    pub fn only<'a>(&self, credentials: impl Iterator<Item = &'a Credential>) -> Self {
        let held = credentials.filter_map(|credential| self.by_name.get_key_value(&credential.name));
        Self {
            by_name: held.map(|(name, secret)| (name.clone(), secret.clone())).collect(),
            ..Self::default()
        }
    }

    /// The value that is sent, in the credential's format.
    pub fn formatted(&self, credential: &Credential) -> Result<&str, Refusal> {
        self.by_name
            .get(&credential.name)
            .map(|secret| secret.header_value.as_str())
            .ok_or_else(|| unavailable(credential))
    }

    pub fn header_value(&self, credential: &Credential) -> Result<HeaderValue, Refusal> {
        let mut value =
            HeaderValue::from_str(self.formatted(credential)?).map_err(|_| unavailable(credential))?;
        // Keeps it out of HTTP/2's compression table, whose hits can be measured.
        value.set_sensitive(true);
        Ok(value)
    }

    /// Adds the credential's header to a request, spelt as the policy spells it.
    pub fn add_header(&self, credential: &Credential, request: Builder) -> Result<Builder, Refusal> {
        let spelling = HeaderSpelling(credential.header.clone());
        Ok(request.header(&credential.header, self.header_value(credential)?).extension(spelling))
    }

    /// For a key that signs requests, and is not sent as it is.
    pub fn value(&self, credential: &Credential) -> Option<&str> {
        self.by_name.get(&credential.name).map(|secret| secret.forms[0].as_str())
    }

    /// The name of a credential whose secret stands in `text`.
    pub fn found_in(&self, text: &str) -> Option<&str> {
        let is_there = |form: &String| form.len() >= SHORTEST_DISTINCTIVE && text.contains(form);
        self.by_name
            .iter()
            .find(|(_, secret)| secret.forms.iter().any(is_there))
            .map(|(name, _)| name.as_str())
    }

    /// The names of those that are so short that scrubbing will also hit ordinary text.
    pub fn short_ones(&self) -> impl Iterator<Item = &str> {
        self.by_name.iter().filter(|(_, secret)| secret.is_short()).map(|(name, _)| name.as_str())
    }

    /// For a document or a message, which a match of a short secret would break for nothing.
    pub fn scrub(&self, text: String) -> String {
        match self.spellings() {
            Some(spellings) => spellings.replace_distinctive(text),
            None => text,
        }
    }

    /// `None` if there is no secret.
    pub fn scrubber(&self) -> Option<Scrubber> {
        self.spellings().cloned().map(Scrubber::new)
    }

    fn spellings(&self) -> Option<&Arc<Spellings>> {
        let forms = self.by_name.values().chain(&self.retired).map(|secret| &secret.forms);
        self.spellings.get_or_init(|| Spellings::of(forms).map(Arc::new)).as_ref()
    }
}

/// The refusal of a request whose credential has no value now.
pub fn unavailable(credential: &Credential) -> Refusal {
    let name = &credential.name;
    let (message, fix) = match credential.is_renewed() {
        true => {
            (format!("the credential `{name}` could not be renewed"), "`outgate trace why` has the cause")
        }
        false => (
            format!("the file of the credential `{name}` has gone, or holds no secret on one line"),
            "put the secret back",
        ),
    };
    Refusal::new(Reason::CredentialUnavailable, message, fix)
}

/// A broker's secrets as they are now. `control` replaces them when a file is rotated.
#[derive(Default)]
pub struct Vault(RwLock<Arc<Secrets>>);

impl Vault {
    pub fn new(secrets: Secrets) -> Self {
        Self(RwLock::new(Arc::new(secrets)))
    }

    pub fn current(&self) -> Arc<Secrets> {
        self.0.read().clone()
    }

    /// A replaced secret often stays valid for a while, and an origin may have stored it.
    pub fn replace(&self, mut secrets: Secrets) {
        let mut current = self.0.write();
        let replaced = current
            .by_name
            .values()
            .filter(|old| !old.is_short() && !secrets.by_name.values().any(|new| new == *old));
        secrets.retired = replaced.chain(&current.retired).take(MAX_RETIRED).cloned().collect();
        *current = Arc::new(secrets);
    }
}
