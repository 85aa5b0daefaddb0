//! The format of a recording: the requests that a sandbox made, and the responses that it got.
//!
//! A recording is a folder beside a broker's chain, whose files are each named by their SHA-256. An event names an
//! [`Exchange`], and that names its bodies, so the signed trace covers every byte.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

use crate::{Evidence, Role, SandboxId, StagedFile, copy_hashed, is_sha256_hex};

/// The brokers that record.
pub const RECORDING_ROLES: [Role; 2] = [Role::FetchBroker, Role::PkgBroker];
/// The largest request body that is recorded, and the largest exchange or index that is read.
pub const MAX_REQUEST_BYTES: u64 = 64 << 20;

/// One request, and what became of it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Exchange {
    pub v: u32,
    pub started: String,
    pub duration_ms: u64,
    pub request: RecordedRequest,
    pub result: RecordedResult,
}

/// A request as the sandbox made it, with its secrets redacted.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RecordedRequest {
    pub method: String,
    pub url: String,
    pub headers: Headers,
    pub body: Option<Blob>,
    /// Whether the response ended before the body had been sent, which then isn't kept.
    pub is_cut: bool,
}

/// Each byte of a value is the character of that number.
pub type Headers = Vec<(String, String)>;

/// What the sandbox got.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RecordedResult {
    Response(RecordedResponse),
    /// A package's file, whole, whichever part of it was asked for.
    Package {
        id: serde_json::Value,
        file: Blob,
    },
    /// The origin or the registry could not be reached, or a rule refused what it sent.
    Refusal {
        reason: String,
        message: String,
        fix: String,
    },
}

/// A response, after scrubbing.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RecordedResponse {
    pub status: u16,
    pub headers: Headers,
    pub body: Option<Blob>,
    /// The length of each piece in which the body came.
    pub pieces: Vec<u32>,
    pub trailers: Headers,
    /// Whether either side broke the body off.
    pub is_cut: bool,
    /// Whether that was not the sandbox's doing.
    #[serde(default)]
    pub has_failed: bool,
    /// In a package listing: the registry's root as the listing's URLs have it.
    pub base: Option<String>,
}

/// A file of a recording.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Blob {
    pub sha256: String,
    pub bytes: u64,
}

/// What a sandbox replays, as the event that opens it has it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Replay {
    /// The sandbox that was recorded, and the key that signed its trace.
    pub sandbox: SandboxId,
    pub signed_by: String,
    /// The name of the folder, beside each broker's chain, that has its files.
    pub folder: String,
    /// The digest of each broker's list of [`IndexEntry`].
    pub indexes: Vec<(Role, String)>,
}

/// One exchange of a replay. They are listed in the order of their requests.
#[derive(Debug, Serialize, Deserialize)]
pub struct IndexEntry {
    pub method: String,
    pub url: String,
    pub exchange: String,
}

impl Exchange {
    pub const FORMAT_VERSION: u32 = 1;

    pub fn blobs(&self) -> impl Iterator<Item = &Blob> {
        let result = match &self.result {
            RecordedResult::Response(response) => response.body.as_ref(),
            RecordedResult::Package { file, .. } => Some(file),
            RecordedResult::Refusal { .. } => None,
        };
        self.request.body.iter().chain(result)
    }
}

impl Evidence {
    pub fn recording(&self, role: Role, sandbox: &SandboxId) -> BlobFolder {
        BlobFolder(self.folder(role).join(format!("{sandbox}.recording")))
    }

    pub fn replayed_files(&self, role: Role, replay: &Replay) -> BlobFolder {
        BlobFolder(self.folder(role).join(&replay.folder))
    }
}

/// A folder of files that are named by their SHA-256. Whatever is read from it has been checked.
#[derive(Debug, Clone)]
pub struct BlobFolder(PathBuf);

impl BlobFolder {
    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn begin(&self) -> io::Result<BlobWriter> {
        Ok(BlobWriter { file: StagedFile::create(&self.0)?, hash: Context::new(&SHA256), bytes: 0 })
    }

    pub fn put(&self, contents: &[u8]) -> io::Result<Blob> {
        let mut writer = self.begin()?;
        writer.write(contents)?;
        writer.finish()
    }

    /// Opens a file at its start, once all of it has matched its name.
    pub fn open(&self, sha256: &str) -> io::Result<File> {
        let mut file = self.open_unchecked(sha256)?;
        if copy_hashed(&mut file, &mut io::sink())?.1 != sha256 {
            return Err(differs());
        }
        file.rewind().map(|()| file)
    }

    /// For a file of up to [`MAX_REQUEST_BYTES`].
    pub fn read(&self, sha256: &str) -> io::Result<Vec<u8>> {
        let mut contents = Vec::new();
        let (_, found) =
            copy_hashed(&mut self.open_unchecked(sha256)?.take(MAX_REQUEST_BYTES), &mut contents)?;
        if found == sha256 { Ok(contents) } else { Err(differs()) }
    }

    pub fn exchange(&self, sha256: &str) -> io::Result<Exchange> {
        let read = serde_json::from_slice::<Exchange>(&self.read(sha256)?).ok();
        read.filter(|exchange| exchange.v == Exchange::FORMAT_VERSION)
            .ok_or_else(|| io::Error::other("this exchange has a newer format; upgrade Outgate"))
    }

    fn open_unchecked(&self, sha256: &str) -> io::Result<File> {
        if !is_sha256_hex(sha256) {
            return Err(io::Error::other("it is named by something that is no digest"));
        }
        File::open(self.0.join(sha256))
    }

    /// Checks an exchange, and those of its bodies that are not among the `checked`. The error names the file.
    pub(crate) fn check(
        &self,
        sha256: &str,
        checked: &mut HashSet<String>,
    ) -> Result<(), (PathBuf, io::Error)> {
        let exchange = self.exchange(sha256).map_err(|error| (self.0.join(sha256), error))?;
        for blob in exchange.blobs().filter(|blob| checked.insert(blob.sha256.clone())) {
            self.open(&blob.sha256).map_err(|error| (self.0.join(&blob.sha256), error))?;
        }
        Ok(())
    }

    /// Waits until its files are on the disk. There can be thousands, so it flushes their file system once.
    pub fn flush(&self) -> io::Result<()> {
        crate::ignore_missing(File::open(&self.0).and_then(|folder| Ok(rustix::fs::syncfs(folder)?)))
    }

    pub fn remove(&self) -> io::Result<()> {
        crate::ignore_missing(std::fs::remove_dir_all(&self.0))
    }
}

fn differs() -> io::Error {
    io::Error::other("its contents differ from those on record")
}

/// A file of a recording that has no name yet.
pub struct BlobWriter {
    file: StagedFile,
    hash: Context,
    bytes: u64,
}

impl BlobWriter {
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hash.update(bytes);
        self.bytes += bytes.len() as u64;
        self.file.write(bytes)
    }

    pub fn finish(self) -> io::Result<Blob> {
        let sha256 = hex::encode(self.hash.finish());
        self.file.commit(&sha256)?;
        Ok(Blob { sha256, bytes: self.bytes })
    }
}
