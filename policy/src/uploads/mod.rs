//! What a sandbox may hand back, how it is scanned, and where it may be released to.

mod compile;
mod file_type;
mod table;

use std::path::PathBuf;
use std::time::Duration;

pub(crate) use self::compile::{artifacts, scan, uploads};
pub use self::file_type::FileType;
pub(crate) use self::table::{Age, ArtifactsTable, ScanTable, UploadTable};
use crate::{Credential, Destination, Scheme, Size, Target};

/// The kind of an upload that names none, unless the policy lists its own.
pub const DEFAULT_KIND: &str = "artifacts";

/// The `[upload]` table, checked.
#[derive(Debug)]
pub struct Uploads {
    pub max_file: Size,
    pub max_total: Size,
    pub max_files: u64,
    /// Never empty. An upload that names no kind is of the first.
    pub kinds: Vec<Kind>,
    /// How long an unfinished multipart upload may go without a new part.
    pub part_timeout: Duration,
    pub sets_aws_variables: bool,
}

/// A kind of upload. An S3 client sees it as a bucket.
#[derive(Debug)]
pub struct Kind {
    pub name: String,
    /// `None` allows every type.
    pub types: Option<Vec<FileType>>,
    /// Where clean artifacts go without review.
    pub auto_release: Option<ReleaseDestination>,
    /// Whether a person must first agree to that.
    pub needs_approval: bool,
}

/// The settings for scanning uploads. They hold in every profile, so that none can scan less.
#[derive(Debug)]
pub struct Scan {
    pub clamd: Option<Clamd>,
    pub max_depth: u32,
    pub timeout: Duration,
    max_expanded: Option<Size>,
}

/// The address of a ClamAV daemon.
#[derive(Debug)]
pub enum Clamd {
    Socket(PathBuf),
    Tcp(Destination),
}

/// The `[artifacts]` table, checked.
#[derive(Debug)]
pub struct Artifacts {
    /// For every sandbox of the state folder together. `None` leaves it to the size of the disk.
    pub max_disk: Option<Size>,
    /// `None` keeps them until they are purged.
    pub retention: Option<Duration>,
    pub release_destinations: Vec<ReleaseDestination>,
}

/// One of the policy's `destinations`.
#[derive(Debug, Clone)]
pub struct ReleaseDestination {
    pub name: String,
    pub place: DestinationKind,
}

/// Where a destination keeps what is released to it.
#[derive(Debug, Clone)]
pub enum DestinationKind {
    Folder(PathBuf),
    Bucket(Box<Bucket>),
}

/// An S3 bucket that artifacts are released to.
#[derive(Debug, Clone)]
pub struct Bucket {
    pub scheme: Scheme,
    pub endpoint: Destination,
    pub name: String,
    /// Empty, or ending in a slash.
    pub prefix: String,
    pub region: String,
    pub login: BucketLogin,
}

/// How a release proves who it is to a bucket.
#[derive(Debug, Clone)]
pub enum BucketLogin {
    Keys { access_key: Credential, secret_key: Box<Credential>, session_token: Option<Box<Credential>> },
    WebIdentity(WebIdentity),
}

/// A token that STS exchanges for keys that expire.
#[derive(Debug, Clone)]
pub struct WebIdentity {
    pub token: Credential,
    pub role_arn: String,
    pub sts: Target,
}

impl BucketLogin {
    pub fn credentials(&self) -> Vec<&Credential> {
        match self {
            Self::Keys { access_key, secret_key, session_token } => {
                [access_key, secret_key].into_iter().chain(session_token.as_deref()).collect()
            }
            Self::WebIdentity(identity) => vec![&identity.token],
        }
    }
}

impl Bucket {
    /// The servers that a release connects to.
    pub fn servers(&self) -> Vec<&Destination> {
        match &self.login {
            BucketLogin::Keys { .. } => vec![&self.endpoint],
            BucketLogin::WebIdentity(identity) => vec![&self.endpoint, &identity.sts.destination],
        }
    }
}

impl Uploads {
    pub const MAX_NAME_BYTES: usize = 1024;
    /// The names and values of an upload's metadata together. S3 itself takes 2 KiB.
    pub const MAX_METADATA_BYTES: usize = 4096;

    pub fn kind(&self, name: &str) -> Option<&Kind> {
        self.kinds.iter().find(|kind| kind.name == name)
    }

    pub fn default_kind(&self) -> &str {
        self.kinds.first().map_or(DEFAULT_KIND, |kind| &kind.name)
    }

    pub fn auto_releases(&self) -> impl Iterator<Item = &ReleaseDestination> {
        self.kinds.iter().filter_map(|kind| kind.auto_release.as_ref())
    }
}

impl Scan {
    /// How much may be decompressed from a file of this size.
    pub fn max_expanded(&self, file_size: u64) -> Size {
        self.max_expanded.unwrap_or(Size::mib(1024).max(Size(file_size.saturating_mul(10))))
    }
}

impl Artifacts {
    /// The error names the destinations that exist.
    pub fn release_destination(&self, name: &str) -> Result<&ReleaseDestination, String> {
        self.release_destinations
            .iter()
            .find(|release_destination| release_destination.name == name)
            .ok_or_else(|| {
                format!(
                    "the policy has no destination {name:?}; {}",
                    compile::no_such_release_destination(name, &self.release_destinations)
                )
            })
    }
}
