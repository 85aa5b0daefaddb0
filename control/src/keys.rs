//! The trace's signing key and the root CA. No broker is given either, or can read their folder.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, anyhow};
use outgate_net::Identity;
use outgate_trace::{PublicKey, SigningKey, StagedFile};

use crate::{BadInput, Instance, Kind, Launch, State};

const AUTHORITY_FILE: &str = "authority.json";

pub fn signing_key(state: &State, supplied: Option<&Path>) -> Result<SigningKey> {
    if let Some(path) = supplied {
        let bad =
            |why: &dyn std::fmt::Display| BadInput(format!("trace.signing_key, {}: {why}", path.display()));
        return Ok(SigningKey::from_pem(&fs::read_to_string(path).map_err(|error| bad(&error))?)
            .map_err(|why| bad(&why))?);
    }
    let folder = state.keys();
    let pem = read_or_make(state, &folder, "trace.key", || {
        let pem = SigningKey::generate_pem().map_err(io::Error::other)?;
        let public = SigningKey::from_pem(&pem).map_err(io::Error::other)?.public();
        StagedFile::put(&folder, "trace.pub", public.to_pem().as_bytes()).map(|()| pem)
    })?;
    SigningKey::from_pem(&pem).map_err(|why| anyhow!("{}: {why}", folder.join("trace.key").display()))
}

/// The public half of the key that the state folder made for itself.
pub fn own_public_key(state: &State) -> Option<PublicKey> {
    fs::read_to_string(state.keys().join("trace.pub")).ok()?.parse().ok()
}

/// The private half of `public`: the state folder's own, or else one that the operator supplied.
pub(crate) fn signing_key_of(state: &State, public: &PublicKey, supplied: &[PathBuf]) -> Option<SigningKey> {
    // Opening a pipe, which a key may have come through, would wait for good.
    let read = |path: &PathBuf| {
        let pem = path.is_file().then(|| fs::read_to_string(path).ok())??;
        SigningKey::from_pem(&pem).ok().filter(|key| key.public() == *public)
    };
    [state.keys().join("trace.key")].iter().chain(supplied).find_map(read)
}

/// A run's own lies in its instance folder, so that it outlasts a restart of `control` but not the run.
pub(crate) fn authority(launch: &Launch) -> Result<Identity> {
    if launch.kind != Kind::Run {
        return lasting_authority(&launch.state);
    }
    let folder = Instance::folder(&launch.state, &launch.instance);
    if let Ok(kept) = fs::read(folder.join(AUTHORITY_FILE)) {
        return Ok(serde_json::from_slice(&kept)?);
    }
    let fresh = Identity::root("Outgate CA")?;
    StagedFile::put(&folder, AUTHORITY_FILE, &serde_json::to_vec(&fresh)?)?;
    Ok(fresh)
}

/// The CA of `up`, which clients are set up to trust before it starts.
pub fn lasting_authority(state: &State) -> Result<Identity> {
    let json = read_or_make(state, &state.keys(), AUTHORITY_FILE, || {
        Ok(serde_json::to_string(&Identity::root("Outgate CA")?)?)
    })?;
    serde_json::from_str(&json)
        .with_context(|| format!("{} is damaged", state.keys().join(AUTHORITY_FILE).display()))
}

fn read_or_make(
    state: &State,
    folder: &Path,
    name: &str,
    make: impl FnOnce() -> io::Result<String>,
) -> io::Result<String> {
    let _alone = state.lock()?;
    match fs::read_to_string(folder.join(name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let contents = make()?;
            let mut file = StagedFile::create(folder)?;
            file.write(contents.as_bytes())?;
            file.sync()?;
            file.commit(name).map(|_| contents)
        }
        found => found,
    }
}
