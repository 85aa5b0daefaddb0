//! The checksum that S3 keeps with an object, and shows in its answers.

use hyper::header::HeaderMap;
use serde_json::{Value, json};

use super::{Algorithm, HEADER_PREFIX, Sums, text};

const FULL_OBJECT: &str = "FULL_OBJECT";
const COMPOSITE: &str = "COMPOSITE";

/// Which checksum an upload is to have.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ChecksumChoice {
    pub(crate) algorithm: Algorithm,
    /// Whether it is of the parts' checksums, and not of the contents.
    pub(crate) is_composite: bool,
}

#[derive(Debug, Clone)]
pub(crate) struct ObjectChecksum {
    pub(crate) choice: ChecksumChoice,
    /// In base64. A composite one ends in a hyphen and the number of parts.
    pub(crate) value: String,
}

impl ChecksumChoice {
    pub(crate) fn of_contents(algorithm: Algorithm) -> Self {
        Self { algorithm, is_composite: false }
    }

    /// What S3 takes for a multipart upload that names only the algorithm.
    pub(crate) fn usual_for_parts(algorithm: Algorithm) -> Self {
        Self { algorithm, is_composite: algorithm != Algorithm::Crc64Nvme }
    }

    /// From the headers that begin a multipart upload.
    pub(crate) fn from_headers(headers: &HeaderMap) -> Option<Self> {
        Self::named(text(headers, "x-amz-checksum-algorithm")?, text(headers, "x-amz-checksum-type"))
    }

    pub(crate) fn from_detail(detail: &Value) -> Option<Self> {
        Self::named(detail["algorithm"].as_str()?, detail["type"].as_str())
    }

    fn named(algorithm: &str, kind: Option<&str>) -> Option<Self> {
        let usual = Self::usual_for_parts(Algorithm::named(algorithm)?);
        Some(Self { is_composite: kind.map_or(usual.is_composite, |kind| kind != FULL_OBJECT), ..usual })
    }

    pub(crate) fn to_detail(self) -> Value {
        json!({ "algorithm": self.algorithm.name(), "type": self.kind() })
    }

    /// S3's name for its type.
    pub(crate) fn kind(self) -> &'static str {
        if self.is_composite { COMPOSITE } else { FULL_OBJECT }
    }

    /// `None` if the contents or a part were not summed with its algorithm.
    pub(crate) fn compute(self, contents: &Sums, parts: &[&Sums]) -> Option<ObjectChecksum> {
        let value = match self.is_composite {
            true => {
                let composite = Sums::composite(self.algorithm, parts.iter().copied())?;
                format!("{}-{}", composite.base64(self.algorithm)?, parts.len())
            }
            false => contents.base64(self.algorithm)?,
        };
        Some(ObjectChecksum { choice: self, value })
    }
}

impl ObjectChecksum {
    pub(crate) fn from_detail(detail: &Value) -> Option<Self> {
        Some(Self {
            choice: ChecksumChoice::from_detail(detail)?,
            value: detail["value"].as_str()?.to_owned(),
        })
    }

    pub(crate) fn to_detail(&self) -> Value {
        let mut detail = self.choice.to_detail();
        detail["value"] = self.value.as_str().into();
        detail
    }

    pub(crate) fn headers(&self) -> [(String, &str); 2] {
        let name = format!("{HEADER_PREFIX}{}", self.choice.algorithm.name());
        [(name, &self.value), (format!("{HEADER_PREFIX}type"), self.choice.kind())]
    }
}
