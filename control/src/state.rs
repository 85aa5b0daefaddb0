//! The paths in the state folder, and the version of that layout.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use outgate_trace::{Evidence, Quarantine, Role, StagedFile};
use serde::{Deserialize, Serialize};

use crate::BadInput;

/// Of the folder's layout, of the store, of the quarantine and of the homes. Each holds its own `FORMAT` file,
/// since a store may be copied or mounted by itself.
const FORMAT_VERSION: &str = "1";

/// A state folder.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct State {
    root: PathBuf,
}

impl State {
    /// For reading: nothing is created.
    pub fn at(root: &Path) -> Result<Self> {
        let state = Self { root: std::path::absolute(root)? };
        for folder in [state.root.clone(), state.store(), state.quarantine(), state.homes()] {
            match fs::read_to_string(folder.join("FORMAT")) {
                Ok(found) if !matches!(found.trim(), FORMAT_VERSION | "") => bail!(BadInput(format!(
                    "{} has format {:?}, and this Outgate reads {FORMAT_VERSION}; upgrade Outgate, or use another --state",
                    folder.display(),
                    found.trim()
                ))),
                _ => {}
            }
        }
        Ok(state)
    }

    pub fn create(root: &Path) -> Result<Self> {
        let state = Self::at(root)?;
        state.make_folders().with_context(|| {
            format!("the state folder {} can't be used; pick another with --state", root.display())
        })?;
        Ok(state)
    }

    fn make_folders(&self) -> io::Result<()> {
        let evidence = self.evidence();
        let versioned = [self.root.clone(), self.store(), self.quarantine()];
        private_folder(&self.root)?;
        let own = [
            self.keys(),
            self.stops(),
            evidence.heads_folder(),
            evidence.receipts_folder(),
            evidence.decisions_folder(),
        ];
        let for_brokers = [self.store(), self.quarantine(), self.instances(), self.root.join("trace")];
        for_brokers
            .into_iter()
            .chain(Role::BROKERS.map(|role| evidence.folder(role)))
            .try_for_each(|folder| common_folder(&folder))?;
        own.into_iter()
            .chain([evidence.folder(Role::Control)])
            .try_for_each(|folder| private_folder(&folder))?;
        let mut unmarked = versioned.iter().filter(|folder| !folder.join("FORMAT").exists());
        unmarked.try_for_each(|folder| {
            StagedFile::put(folder, "FORMAT", format!("{FORMAT_VERSION}\n").as_bytes())
        })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn evidence(&self) -> Evidence {
        Evidence::new(&self.root)
    }

    pub fn store(&self) -> PathBuf {
        self.root.join("store")
    }

    pub(crate) fn quarantine(&self) -> PathBuf {
        self.root.join("artifacts")
    }

    pub fn artifacts(&self) -> Quarantine {
        Quarantine::new(self.quarantine())
    }

    /// The home folders that `run` keeps for each project.
    pub fn homes(&self) -> PathBuf {
        self.root.join("homes")
    }

    pub fn create_homes(&self) -> io::Result<PathBuf> {
        let homes = self.homes();
        private_folder(&homes)?;
        if !homes.join("FORMAT").exists() {
            StagedFile::put(&homes, "FORMAT", format!("{FORMAT_VERSION}\n").as_bytes())?;
        }
        Ok(homes)
    }

    /// What `env` gives to clients. Nothing in it is secret.
    pub fn client_files(&self) -> PathBuf {
        self.root.join("client")
    }

    /// The same for a sandbox with a token, which some of them hold. They go when it closes.
    pub fn client_files_for(&self, token_sha256: &str) -> PathBuf {
        self.client_files().join(format!("token-{token_sha256:.16}"))
    }

    /// What can be made again from the operator's own files.
    pub fn cache(&self) -> PathBuf {
        self.root.join("cache")
    }

    /// A folder that goes when it is dropped. The root file system may be read-only.
    pub fn scratch(&self) -> io::Result<tempfile::TempDir> {
        private_folder(&self.cache())?;
        tempfile::tempdir_in(self.cache().canonicalize()?)
    }

    pub(crate) fn keys(&self) -> PathBuf {
        self.root.join("keys")
    }

    pub fn instances(&self) -> PathBuf {
        self.root.join("instances")
    }

    pub(crate) fn stops(&self) -> PathBuf {
        self.root.join("stops")
    }

    pub(crate) fn database(&self) -> PathBuf {
        self.root.join("control.db")
    }

    /// Held briefly, around the few steps that concurrent runs must not interleave.
    pub(crate) fn lock(&self) -> io::Result<File> {
        let folder = File::open(&self.root)?;
        folder.lock().map(|()| folder)
    }
}

pub(crate) fn private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// As private as its parent, since a broker may be another user of the same group.
pub(crate) fn common_folder(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    private_folder(path)?;
    let is_shared = path.parent().is_some_and(outgate_trace::is_shared);
    if is_shared { fs::set_permissions(path, fs::Permissions::from_mode(0o2770)) } else { Ok(()) }
}
