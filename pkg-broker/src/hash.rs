//! The hashes that lockfiles hold.

use std::fmt;

use aws_lc_rs::digest;
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Algorithm {
    Sha1,
    Sha256,
    Sha384,
    Sha512,
}

impl Algorithm {
    fn parse(name: &str) -> Option<Self> {
        [Self::Sha1, Self::Sha256, Self::Sha384, Self::Sha512]
            .into_iter()
            .find(|known| known.name().eq_ignore_ascii_case(name))
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Sha1 => "sha1",
            Self::Sha256 => "sha256",
            Self::Sha384 => "sha384",
            Self::Sha512 => "sha512",
        }
    }

    fn implementation(self) -> &'static digest::Algorithm {
        match self {
            Self::Sha1 => &digest::SHA1_FOR_LEGACY_USE_ONLY,
            Self::Sha256 => &digest::SHA256,
            Self::Sha384 => &digest::SHA384,
            Self::Sha512 => &digest::SHA512,
        }
    }
}

/// Written as `algorithm:hex`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Hash {
    pub(crate) algorithm: Algorithm,
    bytes: Vec<u8>,
}

impl Hash {
    fn new(algorithm: &str, bytes: Vec<u8>) -> Option<Self> {
        let algorithm =
            Algorithm::parse(algorithm).filter(|known| known.implementation().output_len() == bytes.len())?;
        Some(Self { algorithm, bytes })
    }

    pub(crate) fn from_hex(algorithm: &str, digits: &str) -> Option<Self> {
        Self::new(algorithm, hex::decode(digits.trim()).ok()?)
    }

    /// One Subresource Integrity token, as npm writes them: `sha512-BASE64`.
    pub(crate) fn from_integrity(token: &str) -> Option<Self> {
        let (algorithm, rest) = token.split_once('-')?;
        let encoded = rest.split('?').next()?.trim_end_matches('=');
        Self::new(algorithm, STANDARD_NO_PAD.decode(encoded).ok()?)
    }

    pub(crate) fn hex(&self) -> String {
        hex::encode(&self.bytes)
    }

    pub(crate) fn integrity(&self) -> String {
        format!("{}-{}", self.algorithm.name(), STANDARD.encode(&self.bytes))
    }

    pub(crate) fn is_weak(&self) -> bool {
        self.algorithm == Algorithm::Sha1
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.algorithm.name(), self.hex())
    }
}

impl From<Hash> for String {
    fn from(hash: Hash) -> Self {
        hash.to_string()
    }
}

impl TryFrom<String> for Hash {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let hash = text.split_once(':').and_then(|(algorithm, digits)| Self::from_hex(algorithm, digits));
        hash.ok_or("this is not a whole hash; write sha256: and 64 hex digits")
    }
}

/// Computes SHA-256, which names a stored file, and each other algorithm that a pin uses.
pub(crate) struct Hasher(Vec<(Algorithm, digest::Context)>);

impl Hasher {
    pub(crate) fn new(wanted: &[Hash]) -> Self {
        let others: std::collections::BTreeSet<_> = wanted
            .iter()
            .map(|hash| hash.algorithm)
            .filter(|algorithm| *algorithm != Algorithm::Sha256)
            .collect();
        let algorithms = [Algorithm::Sha256].into_iter().chain(others);
        Self(
            algorithms
                .map(|algorithm| (algorithm, digest::Context::new(algorithm.implementation())))
                .collect(),
        )
    }

    pub(crate) fn update(&mut self, bytes: &[u8]) {
        self.0.iter_mut().for_each(|(_, context)| context.update(bytes));
    }

    /// The SHA-256 comes first.
    pub(crate) fn finish(self) -> Vec<Hash> {
        self.0
            .into_iter()
            .map(|(algorithm, context)| Hash { algorithm, bytes: context.finish().as_ref().to_vec() })
            .collect()
    }
}
