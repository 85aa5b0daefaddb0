//! Reads what the package broker needs beside the policy: advisories and the trusted root.

use std::fs;

use anyhow::Result;
use outgate_control::{BadInput, State};
use outgate_pkg_broker::{Advisories, PackageConfig, Pins, TrustedRoot};
use outgate_policy::{Profile, decode_text};

use crate::settings::PolicyFile;

/// `may_have_others` says whether packages beyond `pins` can be asked for.
pub fn gather(
    file: &PolicyFile,
    state: &State,
    profile: &Profile,
    pins: Pins,
    may_have_others: bool,
) -> Result<PackageConfig> {
    let exports: Vec<_> = profile.packages.advisories.iter().map(|path| file.folder().join(path)).collect();
    let mut advisories = Advisories::read(&exports, &state.cache()).map_err(BadInput)?;
    if !may_have_others {
        advisories.keep_only(&pins);
    }
    for note in advisories.take_notes(&profile.packages) {
        crate::console::note(note);
    }
    Ok(PackageConfig {
        pins: pins.into(),
        advisories: advisories.into(),
        trusted_root: trusted_root(file, profile)?,
    })
}

pub fn trusted_root(file: &PolicyFile, profile: &Profile) -> Result<Option<String>> {
    let Some(path) = profile.packages.trusted_root.as_ref().map(|path| file.folder().join(path)) else {
        return Ok(None);
    };
    let text = fs::read(&path).map(|bytes| decode_text(&bytes)).map_err(|error| error.to_string());
    let checked = text.and_then(|text| TrustedRoot::new(Some(&text)).map(|_| text));
    Ok(Some(checked.map_err(|why| BadInput(format!("packages.trusted_root {}: {why}", path.display())))?))
}
