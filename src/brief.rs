//! Reads what the package broker needs beside the policy: credentials, advisories and the trusted root.

use std::fs;

use anyhow::Result;
use outgate_control::{BadInput, State};
use outgate_pkg_broker::{Advisories, Brief, Pins, Secrets, TrustedRoot};
use outgate_policy::{Credential, Profile, SecretSource, decode_text};

use crate::settings::PolicyFile;

/// `may_have_others` says whether packages beyond `pins` can be asked for.
pub(crate) fn gather(
    file: &PolicyFile,
    state: &State,
    profile: &Profile,
    pins: Pins,
    may_have_others: bool,
) -> Result<Brief> {
    let exports: Vec<_> = profile.packages.advisories.iter().map(|path| file.folder().join(path)).collect();
    let mut advisories = Advisories::read(&exports, &state.cache()).map_err(BadInput)?;
    if !may_have_others {
        advisories.keep_only(&pins);
    }
    Ok(Brief {
        pins,
        advisories,
        secrets: secrets(file, profile)?,
        trusted_root: trusted_root(file, profile)?,
    })
}

pub(crate) fn secrets(file: &PolicyFile, profile: &Profile) -> Result<Secrets> {
    let mut secrets = Secrets::default();
    for credential in credentials(profile) {
        let (place, found) = match &credential.source {
            SecretSource::Variable(name) => {
                (format!("${name}"), std::env::var(name).map_err(|_| "it is not set".to_owned()))
            }
            SecretSource::File(path) => {
                let path = file.folder().join(path);
                (
                    path.display().to_string(),
                    fs::read(&path).map(|bytes| decode_text(&bytes)).map_err(|error| error.to_string()),
                )
            }
        };
        found.and_then(|secret| Ok(secrets.add(credential, &secret)?)).map_err(|why| {
            BadInput(format!(
                "the credential `{}` can't be read from {place}: {why}; put the secret there",
                credential.name
            ))
        })?;
    }
    Ok(secrets)
}

pub(crate) fn credentials(profile: &Profile) -> impl Iterator<Item = &Credential> {
    profile.packages.sources().filter_map(|source| source.credential.as_ref())
}

pub(crate) fn trusted_root(file: &PolicyFile, profile: &Profile) -> Result<Option<String>> {
    let Some(path) = profile.packages.trusted_root.as_ref().map(|path| file.folder().join(path)) else {
        return Ok(None);
    };
    let text = fs::read(&path).map(|bytes| decode_text(&bytes)).map_err(|error| error.to_string());
    let checked = text.and_then(|text| TrustedRoot::new(Some(&text)).map(|_| text));
    Ok(Some(checked.map_err(|why| BadInput(format!("packages.trusted_root {}: {why}", path.display())))?))
}
