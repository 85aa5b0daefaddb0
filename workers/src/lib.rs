//! The short-lived, confined processes that scan and release artifacts. No other process reads an
//! artifact's bytes. A worker is handed one open file at a time, and can't open the quarantine.

#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod inside;
mod outside;
mod release;
mod scan;
mod verified;

use std::path::PathBuf;

use outgate_net::{HostNetworkConfig, Secrets};
use serde::{Deserialize, Serialize};

pub use crate::inside::serve;
pub use crate::outside::{Releaser, Scanner, UploadPolicy};
pub use crate::scan::{Category, Finding, Gap, Preview, Redacted, Report, Verdict};

/// The hidden subcommand that calls [`serve`].
pub const COMMAND: &str = "artifact-worker";

/// What is known of a file that is to be scanned.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Subject {
    pub name: String,
    pub profile: String,
    pub kind: String,
    pub sha256: Option<String>,
}

/// A file that is to be released.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReleaseFile {
    /// Below the destination. None is the sandbox's choice.
    pub folders: Vec<String>,
    pub name: String,
    pub sha256: String,
    /// Names that are kept for folders.
    pub reserved: Vec<String>,
}

/// A worker's first message, which fixes its confinement.
#[derive(Serialize, Deserialize)]
enum WorkerSetup {
    Scan {
        policy: String,
    },
    ReleaseToFolder(PathBuf),
    ReleaseToBucket {
        policy: String,
        release_destination: String,
        host_network: Box<HostNetworkConfig>,
        secrets: Secrets,
    },
}

/// Each comes with the file's descriptor.
#[derive(Serialize, Deserialize)]
enum ScanJob {
    /// A second descriptor is a connection to clamd.
    Scan(Subject),
    Preview,
    /// The second descriptor takes the copy.
    Redact(Subject),
}

/// A worker's answer to its set-up and to each job.
type WorkerResult<T> = Result<T, String>;
