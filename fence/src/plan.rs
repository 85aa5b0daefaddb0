//! What the launcher asks of the fence: the files, the network and the limits of one sandbox.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Socket;

/// Where the sandbox finds the files that Outgate gives it.
pub const OWN_FOLDER: &str = "/run/outgate";

/// The folders that are in memory, private to one sandbox, and gone when it ends.
pub const TEMPORARY_FOLDERS: [&str; 4] = ["/tmp", "/var/tmp", "/dev/shm", "/run"];

/// Everything that is known before the brokers have started.
#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    /// The command's working folder.
    pub folder: PathBuf,
    pub files: Files,
    /// The loopback ranges that lead to the brokers, each as an address and a prefix length.
    pub broker_ranges: Vec<(IpAddr, u8)>,
    /// These are opened inside, and handed to the launcher in this order.
    pub sockets: Vec<Socket>,
    pub limits: Limits,
}

/// The sandbox's file system. It starts empty and read-only, and has only what is listed here.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Files {
    pub mounts: Vec<Mount>,
    /// Host paths that no mount shows, whatever the host later puts there.
    pub hidden: Vec<PathBuf>,
    /// The host's Unix sockets. They are hidden too, but may come and go.
    pub host_sockets: Vec<PathBuf>,
    /// Paths in writable folders that can be read, but not changed, moved or replaced.
    pub frozen: Vec<PathBuf>,
    /// Hidden or frozen paths. If the host replaces one, its protection is lost and the sandbox is killed.
    pub guarded: Vec<PathBuf>,
}

/// One entry of the sandbox's file system. `target` is absolute and passes through no link.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub target: PathBuf,
    pub source: Source,
}

/// What a [`Mount`] shows. A host path is absolute and passes through no link.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Source {
    ReadOnly(PathBuf),
    Writable(PathBuf),
    /// A read-only folder that has only the mounts below it.
    Empty,
    /// A symbolic link with this text.
    Link(PathBuf),
    /// A read-only file with this text, owned by the sandbox's user.
    Text(String),
}

impl Mount {
    /// A host path, read-only, in its own place.
    pub fn read_only(path: &Path) -> Self {
        Self { target: path.to_owned(), source: Source::ReadOnly(path.to_owned()) }
    }

    /// A host path, writable, in its own place.
    pub fn writable(path: &Path) -> Self {
        Self { target: path.to_owned(), source: Source::Writable(path.to_owned()) }
    }

    /// Whether it shows the host's own files at their own path.
    pub fn is_in_place(&self) -> bool {
        matches!(&self.source, Source::ReadOnly(path) | Source::Writable(path) if *path == self.target)
    }
}

/// The limits that need no control group.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Limits {
    /// Processes and threads together.
    pub processes: u64,
    /// The size of all the [`TEMPORARY_FOLDERS`] together.
    pub folder_bytes: u64,
}

/// The rest of the plan, which has to wait for the brokers.
#[derive(Debug, Serialize, Deserialize)]
pub struct Start {
    pub command: Vec<OsString>,
    pub variables: Vec<(OsString, OsString)>,
    /// Read-only files in [`OWN_FOLDER`], by their paths within it.
    #[serde(with = "in_base64")]
    pub own_files: Vec<(PathBuf, Vec<u8>)>,
    pub ttl: Option<Duration>,
}

/// Sends files' contents as base64. JSON would otherwise have a number for each byte of the trust stores.
mod in_base64 {
    use std::path::PathBuf;

    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    type Files = Vec<(PathBuf, Vec<u8>)>;

    pub(super) fn serialize<S: Serializer>(files: &Files, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(files.iter().map(|(path, bytes)| (path, BASE64_STANDARD.encode(bytes))))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Files, D::Error> {
        let decode = |(path, text): (PathBuf, String)| {
            Ok((path, BASE64_STANDARD.decode(text).map_err(D::Error::custom)?))
        };
        Vec::deserialize(deserializer)?.into_iter().map(decode).collect()
    }
}
