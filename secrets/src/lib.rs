//! The one secret detector, for requests, artifacts and the trace's redaction. It does no I/O.
//!
//! [`Detector::find`] searches bytes that are all at hand. [`Search`] does the same for a file that is read in
//! pieces, and [`StreamScan`] for a stream whose pieces must be judged as they come.

mod anchors;
mod builtin;
mod custom;
mod decode;
mod detector;
mod finding;
mod gitleaks;
mod inflate;
mod key_lines;
mod login;
mod passwords;
mod private_keys;
mod randomness;
mod redact;
mod search;
mod stream;
#[cfg(test)]
mod tests;
mod tokens;

pub use crate::custom::CustomRule;
pub use crate::detector::Detector;
pub use crate::finding::{Confidence, Finding, Source, fingerprint_of};
pub use crate::gitleaks::read_gitleaks;
pub use crate::inflate::Inflater;
pub use crate::login::{LoginField, LoginPlaces};
pub use crate::passwords::is_secret_option;
pub use crate::randomness::looks_random;
pub use crate::redact::{MARKER, RedactedSecret, is_redaction_of, redacted_secrets};
pub use crate::search::{Hit, Search, WINDOW_OVERLAP};
pub use crate::stream::StreamScan;
