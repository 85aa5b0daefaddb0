//! Every checksum that an S3 client can send.

use std::collections::BTreeMap;

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256, SHA512};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use crc_fast::CrcAlgorithm::{Crc32Iscsi, Crc32IsoHdlc, Crc64Nvme};
use md5::{Digest, Md5};
use outgate_policy::{Reason, Refusal};
use xxhash_rust::xxh3::Xxh3Default;
use xxhash_rust::xxh64::Xxh64;

pub(crate) const HEADER_PREFIX: &str = "x-amz-checksum-";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Algorithm {
    Crc32,
    Crc32c,
    Crc64Nvme,
    Md5,
    Sha1,
    Sha256,
    Sha512,
    Xxhash3,
    Xxhash64,
    Xxhash128,
}

const NAMES: [(Algorithm, &str); 10] = [
    (Algorithm::Crc32, "crc32"),
    (Algorithm::Crc32c, "crc32c"),
    (Algorithm::Crc64Nvme, "crc64nvme"),
    (Algorithm::Md5, "md5"),
    (Algorithm::Sha1, "sha1"),
    (Algorithm::Sha256, "sha256"),
    (Algorithm::Sha512, "sha512"),
    (Algorithm::Xxhash3, "xxhash3"),
    (Algorithm::Xxhash64, "xxhash64"),
    (Algorithm::Xxhash128, "xxhash128"),
];

impl Algorithm {
    pub(crate) fn named(name: &str) -> Option<Self> {
        NAMES.iter().find(|(_, known)| known.eq_ignore_ascii_case(name)).map(|(algorithm, _)| *algorithm)
    }

    /// `None` for a header that carries no checksum. One that can't be checked is refused.
    pub(crate) fn of_header(header: &str) -> Result<Option<Self>, Refusal> {
        let header = header.trim().to_ascii_lowercase();
        let name =
            header.strip_prefix(HEADER_PREFIX).filter(|name| !matches!(*name, "algorithm" | "type" | "mode"));
        let unknown = || {
            let fix = format!("use one of {}", NAMES.map(|(_, name)| name).join(", "));
            Refusal::new(Reason::NotSupported, "the upload has a checksum of an unknown algorithm", fix)
        };
        name.map(|name| Self::named(name).ok_or_else(unknown)).transpose()
    }

    pub(crate) fn name(self) -> &'static str {
        NAMES.iter().find(|(known, _)| *known == self).map_or("", |(_, name)| name)
    }

    /// The name of its element in S3's documents.
    pub(crate) fn element(self) -> String {
        format!("Checksum{}", self.name().to_uppercase())
    }

    pub(crate) fn mismatch(self) -> Refusal {
        let message = format!("what arrived doesn't match its {} checksum, and was not kept", self.name());
        Refusal::new(Reason::ChecksumMismatch, message, "send it again")
    }
}

enum Hasher {
    /// With its width in bytes.
    Crc(Box<crc_fast::Digest>, usize),
    Md5(Md5),
    Sha(Box<Context>),
    Xxhash64(Xxh64),
    Xxhash3 {
        state: Box<Xxh3Default>,
        is_wide: bool,
    },
}

impl Hasher {
    fn new(algorithm: Algorithm) -> Self {
        let crc = |variant, width| Self::Crc(Box::new(crc_fast::Digest::new(variant)), width);
        let sha = |variant| Self::Sha(Box::new(Context::new(variant)));
        match algorithm {
            Algorithm::Crc32 => crc(Crc32IsoHdlc, 4),
            Algorithm::Crc32c => crc(Crc32Iscsi, 4),
            Algorithm::Crc64Nvme => crc(Crc64Nvme, 8),
            Algorithm::Md5 => Self::Md5(Md5::new()),
            Algorithm::Sha1 => sha(&SHA1_FOR_LEGACY_USE_ONLY),
            Algorithm::Sha256 => sha(&SHA256),
            Algorithm::Sha512 => sha(&SHA512),
            Algorithm::Xxhash64 => Self::Xxhash64(Xxh64::new(0)),
            Algorithm::Xxhash3 | Algorithm::Xxhash128 => {
                Self::Xxhash3 { state: Box::default(), is_wide: algorithm == Algorithm::Xxhash128 }
            }
        }
    }

    fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Crc(state, _) => state.update(bytes),
            Self::Md5(state) => state.update(bytes),
            Self::Sha(state) => state.update(bytes),
            Self::Xxhash64(state) => state.update(bytes),
            Self::Xxhash3 { state, .. } => state.update(bytes),
        }
    }

    fn finish(self) -> Vec<u8> {
        match self {
            Self::Crc(state, width) => state.finalize().to_be_bytes()[8 - width..].to_vec(),
            Self::Md5(state) => state.finalize().to_vec(),
            Self::Sha(state) => state.finish().as_ref().to_vec(),
            Self::Xxhash64(state) => state.digest().to_be_bytes().to_vec(),
            Self::Xxhash3 { state, is_wide: true } => state.digest128().to_be_bytes().to_vec(),
            Self::Xxhash3 { state, is_wide: false } => state.digest().to_be_bytes().to_vec(),
        }
    }
}

/// Several checksums of the same bytes.
#[derive(Default)]
pub(crate) struct Summing(BTreeMap<Algorithm, Hasher>);

#[derive(Debug, Clone, Default)]
pub(crate) struct Sums(Vec<(Algorithm, Vec<u8>)>);

impl Summing {
    pub(crate) fn add(&mut self, algorithm: Algorithm) {
        self.0.entry(algorithm).or_insert_with(|| Hasher::new(algorithm));
    }

    pub(crate) fn update(&mut self, bytes: &[u8]) {
        for hasher in self.0.values_mut() {
            hasher.update(bytes);
        }
    }

    pub(crate) fn finish(self) -> Sums {
        Sums(self.0.into_iter().map(|(algorithm, hasher)| (algorithm, hasher.finish())).collect())
    }
}

impl Sums {
    pub(crate) fn get(&self, algorithm: Algorithm) -> Option<&[u8]> {
        self.0.iter().find(|(known, _)| *known == algorithm).map(|(_, sum)| &sum[..])
    }

    pub(crate) fn algorithms(&self) -> impl Iterator<Item = Algorithm> {
        self.0.iter().map(|(algorithm, _)| *algorithm)
    }

    pub(crate) fn hex(&self, algorithm: Algorithm) -> Option<String> {
        self.get(algorithm).map(hex::encode)
    }

    pub(crate) fn base64(&self, algorithm: Algorithm) -> Option<String> {
        self.get(algorithm).map(|sum| STANDARD.encode(sum))
    }

    /// `claimed` is in base64 or in hex.
    pub(crate) fn matches(&self, algorithm: Algorithm, claimed: &str) -> bool {
        self.base64(algorithm).is_some_and(|sum| sum == claimed)
            || self.hex(algorithm).is_some_and(|sum| sum.eq_ignore_ascii_case(claimed))
    }

    pub(crate) fn to_detail(&self) -> serde_json::Value {
        self.0.iter().map(|(algorithm, sum)| (algorithm.name(), hex::encode(sum))).collect()
    }

    pub(crate) fn from_detail(detail: &serde_json::Value) -> Option<Self> {
        let read = |(name, sum): (&String, &serde_json::Value)| {
            Some((Algorithm::named(name)?, hex::decode(sum.as_str()?).ok()?))
        };
        detail.as_object()?.iter().map(read).collect::<Option<_>>().map(Self)
    }

    /// The checksum of several parts' checksums. `None` if a part lacks it.
    pub(crate) fn composite<'a>(algorithm: Algorithm, parts: impl Iterator<Item = &'a Self>) -> Option<Self> {
        let mut summing = Summing::default();
        summing.add(algorithm);
        for part in parts {
            summing.update(part.get(algorithm)?);
        }
        Some(summing.finish())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_crcs_have_their_published_check_values() {
        let mut summing = Summing::default();
        for (algorithm, _) in NAMES.iter() {
            summing.add(*algorithm);
        }
        summing.update(b"1234");
        summing.update(b"56789");
        let sums = summing.finish();
        assert_eq!(
            [Algorithm::Crc32, Algorithm::Crc32c, Algorithm::Crc64Nvme].map(|crc| sums.hex(crc).unwrap()),
            ["cbf43926", "e3069283", "ae8b14860a799888"]
        );
    }
}
