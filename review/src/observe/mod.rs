//! What can be seen from inside a sandbox by reading alone. Nothing is sent, written or executed, and
//! no secret's value is kept.

mod boundary;
mod files;
mod limits;
mod search;
mod secrets;

use std::path::Path;

use serde::{Deserialize, Serialize};

pub(crate) use self::boundary::{Boundary, Kernel};
pub(crate) use self::files::{Files, Folder, GivenFor};
pub(crate) use self::limits::{Limit, Limits};
pub(crate) use self::search::Search;
pub(crate) use self::secrets::Secrets;
use crate::FORMAT_VERSION;

/// What `review` observed from inside a sandbox.
#[derive(Serialize, Deserialize)]
pub struct Observations {
    pub outgate_observations: u32,
    pub sandbox: Option<String>,
    pub(crate) boundary: Boundary,
    pub(crate) files: Files,
    pub(crate) limits: Limits,
    pub(crate) secrets: Secrets,
    /// Observations that lack it count as a search that was not finished.
    #[serde(default)]
    pub(crate) search: Search,
}

impl Observations {
    pub fn collect() -> Self {
        Self {
            outgate_observations: FORMAT_VERSION,
            sandbox: variable("OUTGATE_SANDBOX"),
            boundary: Boundary::here(),
            limits: Limits::here(),
            secrets: Secrets::here(),
            files: Files::here(),
            search: Search::here(&Vec::from_iter(
                std::env::current_dir().into_iter().chain(variable("HOME").map(Into::into)),
            )),
        }
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The start of a regular file. Opening a pipe would wait for ever.
fn read(path: impl AsRef<Path>) -> Option<String> {
    use std::io::Read;
    const MAX_BYTES: u64 = 8 << 20;
    let path = path.as_ref();
    let mut bytes = Vec::new();
    std::fs::File::open(Some(path).filter(|path| path.is_file())?)
        .ok()?
        .take(MAX_BYTES)
        .read_to_end(&mut bytes)
        .ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = std::fs::DirEntry> {
    std::fs::read_dir(folder).into_iter().flatten().flatten()
}

fn shown(path: impl AsRef<Path>) -> String {
    outgate_trace::redact(&path.as_ref().to_string_lossy()).into_owned()
}
