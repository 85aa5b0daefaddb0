//! The command's variables: a list of ordinary ones, Outgate's own, and those that were asked for.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, bail};
use outgate_control::BadInput;
use outgate_fence::OWN_FOLDER;
use outgate_link::BROKERS_VARIABLE;
use outgate_policy::{Policy, Profile, SecretSource};
use outgate_trace::SandboxId;

use super::own_folders::{self, Base, CACHE_VARIABLES};
use crate::client_settings::{self, APT_CONFIG_NAME, BUNDLE_NAME};
use crate::{console, network, trust};

/// Names in full, never by prefix: `CARGO_*` would let a registry's token through.
const ORDINARY: &str = "PATH HOME USER LOGNAME SHELL TZ CI EDITOR VISUAL PAGER \
    LANG LANGUAGE LC_ALL LC_COLLATE LC_CTYPE LC_MESSAGES LC_MONETARY LC_NUMERIC LC_TIME \
    TERM TERMINFO TERMINFO_DIRS COLORTERM COLUMNS LINES NO_COLOR CLICOLOR CLICOLOR_FORCE FORCE_COLOR \
    GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_COMMITTER_NAME GIT_COMMITTER_EMAIL CC CXX LD_LIBRARY_PATH PKG_CONFIG_PATH RUSTUP_TOOLCHAIN RUSTFLAGS RUST_BACKTRACE \
    PYTHONPATH PYTHONHOME PYTHONUNBUFFERED PYTHONDONTWRITEBYTECODE PYENV_VERSION VIRTUAL_ENV CONDA_PREFIX \
    CONDA_EXE CONDA_DEFAULT_ENV PYENV_ROOT UV_PYTHON_INSTALL_DIR NVM_DIR NODE_PATH GOROOT GOPRIVATE GONOPROXY JAVA_HOME";

pub(super) fn for_command(
    policy: &Policy,
    profile: &Profile,
    id: &SandboxId,
    folder: &Path,
    asked: &[OsString],
) -> Result<Vec<(OsString, OsString)>> {
    let is_credential = |name: &OsStr| is_credential(policy, name);
    let ordinary = ORDINARY
        .split_whitespace()
        .chain(CACHE_VARIABLES)
        .chain(Base::MOVABLE.map(|base| base.names().0))
        .map(OsString::from)
        .filter(|name| !is_credential(name));
    let mut variables: BTreeMap<_, _> =
        ordinary.filter_map(|name| std::env::var_os(&name).map(|value| (name, value))).collect();

    let mut own = client_settings::when_steered(
        &format!("{OWN_FOLDER}/{BUNDLE_NAME}"),
        profile,
        network::FENCED_RESOLVER,
    );
    // Its cache is on another mount than any environment, and it would warn of that at each install.
    own.push(("UV_LINK_MODE", "copy".to_owned()));
    own.push(("APT_CONFIG", format!("{OWN_FOLDER}/{APT_CONFIG_NAME}")));
    let java_store = format!("{OWN_FOLDER}/{}/{}", super::JAVA_STORE_FOLDER, trust::JAVA_STORE_NAME);
    let home = own_folders::home();
    // Java takes the home folder from /etc/passwd, and Maven and Gradle keep their caches there.
    let java_home = format!("-Duser.home=\"{}\"", home.display());
    own.push((trust::JAVA_VARIABLE, format!("{java_home} {}", trust::java_option(&java_store))));
    variables.extend(own.into_iter().map(|(name, value)| (name.into(), value.into())));
    variables.extend([("OUTGATE_SANDBOX".into(), id.as_str().into()), ("PWD".into(), folder.into())]);
    if variables
        .get(OsStr::new("HOME"))
        .is_none_or(|named| !crate::settings::is_same_file(Path::new(named), &home))
    {
        variables.insert("HOME".into(), home.into());
    }

    with_those_asked_for(variables, policy, asked)
}

/// The variables of `run --image`, beside the image's own. The host's ordinary ones would be wrong there.
pub(super) fn for_container(
    policy: &Policy,
    profile: &Profile,
    id: &SandboxId,
    asked: &[OsString],
) -> Result<Vec<(OsString, OsString)>> {
    let mut own = client_settings::for_steered_files(OWN_FOLDER);
    own.extend(profile.steered_variables());
    own.push((BROKERS_VARIABLE, network::brokers(network::FENCED_RESOLVER).to_string()));
    own.push(("OUTGATE_SANDBOX", id.to_string()));
    with_those_asked_for(
        own.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
        policy,
        asked,
    )
}

fn is_credential(policy: &Policy, name: &OsStr) -> bool {
    let mut sources = policy.credentials.iter().map(|credential| &credential.source);
    sources.any(|source| matches!(source, SecretSource::Variable(secret) if name == secret.as_str()))
}

/// Adds the variables of `--env`.
fn with_those_asked_for(
    mut variables: BTreeMap<OsString, OsString>,
    policy: &Policy,
    asked: &[OsString],
) -> Result<Vec<(OsString, OsString)>> {
    let mut java_options = variables.remove(OsStr::new(trust::JAVA_VARIABLE)).unwrap_or_default();
    for argument in asked {
        let mut parts = argument.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        match (parts.next().filter(|name| !name.is_empty()), parts.next()) {
            (None, _) => {
                bail!(BadInput("--env needs a name: write --env NAME or --env NAME=VALUE".to_owned()))
            }
            (Some(name), Some(value)) => drop(variables.insert(name.into(), value.into())),
            (Some(name), None) if is_credential(policy, name) => {
                bail!(BadInput(format!(
                    "{} is a credential of the policy, which the sandbox must not hold; remove that --env",
                    name.display()
                )))
            }
            (Some(name), None) => match std::env::var_os(name) {
                Some(value) => drop(variables.insert(name.into(), value)),
                None => console::note(format_args!(
                    "--env {}: it is not set, so the command doesn't get it",
                    name.display()
                )),
            },
        }
    }
    // The last of two options wins, so one that was asked for comes after ours.
    if let Some(asked) = variables.remove(OsStr::new(trust::JAVA_VARIABLE)) {
        java_options.extend([" ".into(), asked]);
    }
    variables.insert(trust::JAVA_VARIABLE.into(), java_options);
    Ok(variables.into_iter().collect())
}
