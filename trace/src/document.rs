//! A signed JSON document on one line: `{"KIND":{…},"signature":"…"}`.
//!
//! The signature covers the inner object's exact bytes, so no canonical form is needed.

use std::collections::BTreeMap;
use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::{PublicKey, SigningKey, to_json};

/// The kinds of document that are signed, each under its own prefix.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Document {
    Receipt,
    /// The first line of an export.
    Bundle,
    Review,
    /// A line of a sandbox's decisions.
    Decision,
    /// A running `control`'s answer to whether a sandbox is open.
    Attestation,
}

impl Document {
    fn name(self) -> &'static str {
        match self {
            Self::Receipt => "receipt",
            Self::Bundle => "bundle",
            Self::Review => "review",
            Self::Decision => "decision",
            Self::Attestation => "attestation",
        }
    }

    pub fn sign(self, contents: &impl Serialize, key: &SigningKey) -> io::Result<String> {
        let name = self.name();
        let contents = to_json(contents)?;
        Ok(format!("{{\"{name}\":{contents},\"signature\":\"{}\"}}\n", key.sign(name, contents.as_bytes())))
    }

    /// For a page that people read. Its last line signs all that comes before, and is a comment in HTML and Markdown.
    pub fn sign_page(self, page: &str, key: &SigningKey) -> String {
        format!("{page}{}{} -->\n", self.trailer(), key.sign(&self.page_name(), page.as_bytes()))
    }

    pub fn is_signed_page(self, text: &str, key: &PublicKey) -> bool {
        let parts = text.trim_end().strip_suffix(" -->").and_then(|text| text.rsplit_once(&self.trailer()));
        parts.is_some_and(|(page, signature)| key.signed(&self.page_name(), page.as_bytes(), signature))
    }

    fn page_name(self) -> String {
        format!("{} page", self.name())
    }

    fn trailer(self) -> String {
        format!("<!-- outgate {} signature: ", self.name())
    }

    pub fn open<T: DeserializeOwned>(self, text: &[u8], key: &PublicKey) -> Result<T, String> {
        let name = self.name();
        let unreadable = || format!("this is not a signed {}", self.name());
        let fields: BTreeMap<String, &RawValue> = serde_json::from_slice(text).map_err(|_| unreadable())?;
        let (contents, signature) = fields.get(name).zip(fields.get("signature")).ok_or_else(unreadable)?;
        // A second copy of the field could show one reader what another didn't verify.
        let exact = format!("{{\"{name}\":{},\"signature\":{}}}", contents.get(), signature.get());
        if text.trim_ascii() != exact.as_bytes()
            || !key.signed(name, contents.get().as_bytes(), signature.get().trim_matches('"'))
        {
            return Err(format!(
                "the signature is wrong: the {name} was edited or reformatted, or signed with another key"
            ));
        }
        serde_json::from_str(contents.get())
            .map_err(|_| format!("this {name} has a newer format; upgrade Outgate"))
    }
}
