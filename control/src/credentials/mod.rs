//! Reads and makes the values of credentials, and says which process holds which.

mod command;
mod command_files;
mod oauth;
mod renewal;
mod rotation;

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use outgate_net::Secrets;
use outgate_policy::{
    Credential, DestinationKind, Policy, Profile, ReleaseDestination, SecretSource, decode_text,
};
use outgate_trace::Role;

pub use self::command::{command_code_paths, host_path};
pub use self::command_files::{NamedFile, named_files, read_command_files};
use self::renewal::Inputs;
pub(crate) use self::rotation::{CHECK_INTERVAL, Rotation};
use crate::BadInput;

const READING_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_SECRET_BYTES: u64 = 64 << 10;

/// Those that `role` sends.
pub fn credentials_of<'a>(role: Role, policy: &'a Policy, profile: &'a Profile) -> Vec<&'a Credential> {
    needed(role, policy, profile, false)
}

fn needed<'a>(role: Role, policy: &'a Policy, profile: &'a Profile, is_replay: bool) -> Vec<&'a Credential> {
    let for_parent = policy.upstream.parent.iter().flat_map(|parent| &parent.credential);
    match role {
        Role::FetchBroker if is_replay && !profile.has_live_rule() => Vec::new(),
        Role::FetchBroker => {
            let dialling = profile.rules.iter().filter(|rule| !is_replay || rule.replay.live);
            dialling
                .flat_map(|rule| &rule.credential)
                .flat_map(Credential::held_by_sender)
                .chain(for_parent)
                .collect()
        }
        Role::PkgBroker if is_replay => Vec::new(),
        Role::PkgBroker => profile.registry_credentials().chain(for_parent).collect(),
        Role::Control => {
            let mut all = Role::BROKERS.map(|broker| needed(broker, policy, profile, is_replay)).concat();
            let release_destinations = profile.upload.iter().flat_map(|uploads| uploads.auto_releases());
            all.extend(release_destinations.flat_map(|release_destination| {
                credentials_of_release_destination(policy, release_destination)
            }));
            let recipients = policy.approvals.webhook.iter().chain(&policy.collector);
            all.extend(recipients.flat_map(|recipient| &recipient.credential));
            all.extend(all.clone().into_iter().flat_map(Credential::parts));
            all.sort_by_key(|credential| &credential.name);
            all.dedup_by_key(|credential| &credential.name);
            all
        }
        Role::DnsResolver | Role::UploadBroker => Vec::new(),
    }
}

/// For all of these profiles together. A replay needs none of those that only recorded rules and registries have.
pub fn credentials_of_all<'a>(
    role: Role,
    policy: &'a Policy,
    profiles: &[String],
    is_replay: bool,
) -> Vec<&'a Credential> {
    let profiles = profiles.iter().filter_map(|name| policy.profiles.get(name));
    let mut all: Vec<_> = profiles.flat_map(|profile| needed(role, policy, profile, is_replay)).collect();
    all.sort_by_key(|credential| &credential.name);
    all.dedup_by_key(|credential| &credential.name);
    all
}

/// Those that a release to `release_destination` takes. No broker is given them.
pub fn credentials_of_release_destination<'a>(
    policy: &'a Policy,
    release_destination: &'a ReleaseDestination,
) -> Vec<&'a Credential> {
    let DestinationKind::Bucket(bucket) = &release_destination.place else { return Vec::new() };
    let parent = bucket.servers().into_iter().find_map(|server| policy.upstream.parent_for(server));
    bucket
        .login
        .credentials()
        .into_iter()
        .chain(parent.and_then(|parent| parent.credential.as_ref()))
        .collect()
}

/// Reads each credential, runs its command or asks its OAuth server. `folder` is the policy file's.
///
/// The caller must have made sure that the policy's commands may be run.
pub fn read_secrets(credentials: &[&Credential], policy: &Arc<Policy>, folder: &Path) -> Result<Secrets> {
    let (from_servers, mut direct): (Vec<&Credential>, Vec<_>) =
        credentials.iter().partition(|credential| matches!(credential.source, SecretSource::Oauth(_)));
    let mut inputs = Inputs {
        policy: policy.clone(),
        folder: folder.to_owned(),
        host_network: Default::default(),
        secrets: Secrets::default(),
    };
    if !from_servers.is_empty() {
        inputs.host_network = crate::survey(policy, folder, Vec::new())?;
        direct.extend(from_servers.iter().flat_map(|credential| credential.parts()));
        direct.extend(policy.upstream.parent.iter().flat_map(|parent| &parent.credential));
    }
    for credential in direct.into_iter().chain(from_servers) {
        if inputs.secrets.value(credential).is_none() {
            add_secret(credential, &mut inputs)?;
        }
    }
    Ok(inputs.secrets)
}

fn add_secret(credential: &Credential, inputs: &mut Inputs) -> Result<(), BadInput> {
    let name = &credential.name;
    let (place, found) = match &credential.source {
        // It may be the secret itself, pasted in.
        SecretSource::Variable(name) if name.contains('-') && std::env::var_os(name).is_none() => {
            ("its `from_env`".to_owned(), Err("that is not the name of a variable that is set".to_owned()))
        }
        SecretSource::Variable(name) => {
            (format!("${name}"), std::env::var(name).map_err(|_| "it is not set".to_owned()))
        }
        SecretSource::File(path) => {
            (inputs.folder.join(path).display().to_string(), read(&inputs.folder.join(path)))
        }
        SecretSource::Command(_) | SecretSource::Oauth(_) => {
            let unavailable = |why: String| {
                BadInput(format!("credential-unavailable: the credential `{name}` can't be made: {why}"))
            };
            let (secret, renewal) = renewal::make(credential, inputs, None)
                .map_err(|failure| unavailable(failure.for_operator()))?;
            inputs.secrets.renewals.insert(name.clone(), renewal);
            return inputs.secrets.add(credential, &secret).map_err(|why| unavailable(why.to_owned()));
        }
        SecretSource::Aws(_) => return Ok(()),
    };
    found.and_then(|secret| Ok(inputs.secrets.add(credential, &secret)?)).map_err(|why| {
        BadInput(format!("the credential `{name}` can't be read from {place}: {why}; put the secret there"))
    })
}

/// Whether reading the credential's file hangs, as on a mount whose server has gone.
pub fn is_hanging(credential: &Credential, folder: &Path) -> bool {
    let SecretSource::File(path) = &credential.source else { return false };
    let path = folder.join(path);
    let (done, is_done) = std::sync::mpsc::channel();
    let reading = std::thread::Builder::new().spawn(move || _ = done.send(read_plain(&path)));
    reading.is_ok() && is_done.recv_timeout(READING_TIMEOUT).is_err()
}

fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_SECRET_BYTES + 1).read_to_end(&mut bytes));
    match read.map_err(|error| error.to_string())? as u64 {
        ..=MAX_SECRET_BYTES => Ok(decode_text(&bytes)),
        _ => Err("it is over 64 KiB".to_owned()),
    }
}

/// Opening a pipe that was put in the file's place would block its thread for good.
fn read_plain(path: &Path) -> Result<String, String> {
    match fs::metadata(path).map_err(|error| error.to_string())?.is_file() {
        true => read(path),
        false => Err("it is not a file".to_owned()),
    }
}
