//! The hashes that lockfiles hold, and what a file must match.

use std::collections::BTreeSet;
use std::fmt;
use std::io::{self, Read};
use std::str::FromStr;

use aws_lc_rs::digest;
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use md5::{Digest, Md5};
use serde::{Deserialize, Serialize};

/// Those of a file's own bytes come last, the strongest at the end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Algorithm {
    /// yarn berry's checksum: the SHA-512 of a zip that yarn makes itself.
    YarnZip,
    /// Go's hash of the list of a module's files.
    GoModule,
    /// The same, of a list that holds only `go.mod`.
    GoMod,
    Md5,
    Sha1,
    Sha256,
    Sha384,
    Sha512,
}

/// Each with its name and its length in bytes.
const ALGORITHMS: [(Algorithm, &str, usize); 8] = [
    (Algorithm::YarnZip, "yarn-zip", 64),
    (Algorithm::GoModule, "h1", 32),
    (Algorithm::GoMod, "h1-mod", 32),
    (Algorithm::Md5, "md5", 16),
    (Algorithm::Sha1, "sha1", 20),
    (Algorithm::Sha256, "sha256", 32),
    (Algorithm::Sha384, "sha384", 48),
    (Algorithm::Sha512, "sha512", 64),
];

impl Algorithm {
    pub(crate) fn parse(name: &str) -> Option<Self> {
        ALGORITHMS
            .iter()
            .find(|(_, known, _)| known.eq_ignore_ascii_case(name.trim()))
            .map(|(algorithm, ..)| *algorithm)
    }

    pub(crate) fn name(self) -> &'static str {
        ALGORITHMS[self as usize].1
    }
}

/// A file's hash, which is written as `algorithm:hex`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Hash {
    pub(crate) algorithm: Algorithm,
    pub(crate) bytes: Vec<u8>,
}

impl Hash {
    fn new(algorithm: Algorithm, bytes: Vec<u8>) -> Option<Self> {
        (ALGORITHMS[algorithm as usize].2 == bytes.len()).then_some(Self { algorithm, bytes })
    }

    pub(crate) fn from_hex(algorithm: &str, digits: &str) -> Option<Self> {
        Self::new(Algorithm::parse(algorithm)?, hex::decode(digits.trim()).ok()?)
    }

    pub(crate) fn from_base64(algorithm: Algorithm, encoded: &str) -> Option<Self> {
        Self::new(algorithm, STANDARD_NO_PAD.decode(encoded.trim_end_matches('=')).ok()?)
    }

    /// One Subresource Integrity token, as npm writes them: `sha512-BASE64`.
    pub(crate) fn from_integrity(token: &str) -> Option<Self> {
        let (algorithm, rest) = token.split_once('-')?;
        Self::from_base64(Algorithm::parse(algorithm)?, rest.split('?').next()?).filter(Self::is_of_the_bytes)
    }

    pub(crate) fn sha256_of(bytes: &[u8]) -> Self {
        Self { algorithm: Algorithm::Sha256, bytes: digest::digest(&digest::SHA256, bytes).as_ref().to_vec() }
    }

    pub(crate) fn hex(&self) -> String {
        hex::encode(&self.bytes)
    }

    pub(crate) fn integrity(&self) -> String {
        format!("{}-{}", self.algorithm.name(), STANDARD.encode(&self.bytes))
    }

    pub(crate) fn is_weak(&self) -> bool {
        matches!(self.algorithm, Algorithm::Md5 | Algorithm::Sha1)
    }

    /// Whether a registry's file can be checked against it.
    pub(crate) fn is_of_a_download(&self) -> bool {
        self.algorithm != Algorithm::YarnZip
    }

    pub(crate) fn is_of_the_bytes(&self) -> bool {
        self.algorithm >= Algorithm::Md5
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

impl FromStr for Hash {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let hash = text.split_once(':').and_then(|(algorithm, digits)| Self::from_hex(algorithm, digits));
        hash.or_else(|| Self::from_integrity(text))
            .ok_or("this is not a whole hash; write sha256: and 64 hex digits")
    }
}

impl TryFrom<String> for Hash {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

/// What a file's hashes must be.
#[derive(Debug, Clone)]
pub(crate) enum Expected {
    /// One file, which must match every hash that is known for it.
    AllOf(Vec<Hash>),
    /// One of a version's files, each of which has a hash here.
    AnyOf(Vec<Hash>),
    /// Nobody has stated a hash, so the first download sets one of this kind.
    FirstUse(Algorithm),
}

impl Expected {
    pub(crate) fn accepts(&self, computed: &[Hash]) -> bool {
        match self {
            Self::AllOf(hashes) => !hashes.is_empty() && hashes.iter().all(|hash| computed.contains(hash)),
            Self::AnyOf(hashes) => hashes.iter().any(|hash| computed.contains(hash)),
            Self::FirstUse(algorithm) => computed.iter().any(|hash| hash.algorithm == *algorithm),
        }
    }

    /// Whether a registry's word about a file already rules it out.
    pub(crate) fn contradicts(&self, claimed: &Hash) -> bool {
        let is_comparable = |hash: &Hash| hash.algorithm == claimed.algorithm;
        match self {
            Self::AllOf(hashes) => hashes.iter().any(is_comparable) && !hashes.contains(claimed),
            Self::AnyOf(hashes) => hashes.iter().all(is_comparable) && !hashes.contains(claimed),
            Self::FirstUse(_) => false,
        }
    }

    pub(crate) fn hashes(&self) -> &[Hash] {
        match self {
            Self::AllOf(hashes) | Self::AnyOf(hashes) => hashes,
            Self::FirstUse(_) => &[],
        }
    }

    /// With SHA-256, which names a stored file.
    pub(crate) fn algorithms(&self) -> BTreeSet<Algorithm> {
        let first_use = if let Self::FirstUse(algorithm) = self { Some(*algorithm) } else { None };
        self.hashes().iter().map(|hash| hash.algorithm).chain(first_use).chain([Algorithm::Sha256]).collect()
    }
}

/// Computes several hashes of one stream of bytes.
pub(crate) struct Hasher {
    contexts: Vec<(Algorithm, digest::Context)>,
    md5: Option<Md5>,
}

impl Hasher {
    /// Passes over those that are not of a file's own bytes.
    pub(crate) fn new(algorithms: impl IntoIterator<Item = Algorithm>) -> Self {
        let mut hasher = Self { contexts: Vec::new(), md5: None };
        for algorithm in algorithms {
            let implementation = match algorithm {
                Algorithm::Sha1 => &digest::SHA1_FOR_LEGACY_USE_ONLY,
                Algorithm::Sha256 => &digest::SHA256,
                Algorithm::Sha384 => &digest::SHA384,
                Algorithm::Sha512 => &digest::SHA512,
                Algorithm::Md5 => {
                    hasher.md5 = Some(Md5::new());
                    continue;
                }
                Algorithm::YarnZip | Algorithm::GoModule | Algorithm::GoMod => continue,
            };
            hasher.contexts.push((algorithm, digest::Context::new(implementation)));
        }
        hasher
    }

    pub(crate) fn update(&mut self, bytes: &[u8]) {
        for (_, context) in self.contexts.iter_mut() {
            context.update(bytes);
        }
        for md5 in self.md5.iter_mut() {
            md5.update(bytes);
        }
    }

    pub(crate) fn finish(self) -> Vec<Hash> {
        let md5 = self.md5.map(|md5| Hash { algorithm: Algorithm::Md5, bytes: md5.finalize().to_vec() });
        let others = self
            .contexts
            .into_iter()
            .map(|(algorithm, context)| Hash { algorithm, bytes: context.finish().as_ref().to_vec() });
        md5.into_iter().chain(others).collect()
    }

    pub(crate) fn read(mut self, mut reader: impl Read) -> io::Result<Vec<Hash>> {
        let mut block = vec![0; 64 << 10];
        loop {
            match reader.read(&mut block)? {
                0 => return Ok(self.finish()),
                length => self.update(&block[..length]),
            }
        }
    }
}
