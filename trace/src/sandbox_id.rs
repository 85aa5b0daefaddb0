//! A sandbox's ID.

use std::fmt;
use std::str::FromStr;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::timestamp;

/// A sandbox's ID. It is safe as a file name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct SandboxId(String);

impl SandboxId {
    /// The time of day, which sorts, and 32 random bits.
    pub fn generate() -> std::io::Result<Self> {
        let digits: String =
            timestamp(SystemTime::now()).chars().filter(char::is_ascii_digit).take(14).collect();
        let (date, time) = digits.split_at(8);
        Ok(Self(format!("{date}-{time}-{}", crate::random_hex(4)?)))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for SandboxId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let valid = text.len() <= 64
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-'));
        valid
            .then_some(Self(text))
            .ok_or("an ID is up to 64 letters, digits, `.`, `_` and `-`, and starts with a letter or digit")
    }
}

impl FromStr for SandboxId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for SandboxId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
