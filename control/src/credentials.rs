//! Reads credentials, and notices when a file's has been rotated.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use outgate_net::Secrets;
use outgate_policy::{
    Credential, DestinationKind, Policy, Profile, ReleaseDestination, SecretSource, decode_text,
};
use outgate_trace::{Entry, EventKind, Outcome, Role, field};
use parking_lot::Mutex;

use crate::BadInput;

/// A file must read the same twice in a row, so that half a write is never taken for a secret.
pub(crate) const CHECK_INTERVAL: Duration = Duration::from_millis(100);
const READING_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_SECRET_BYTES: u64 = 64 << 10;

/// Those that `role` sends.
pub fn credentials_of<'a>(role: Role, policy: &'a Policy, profile: &'a Profile) -> Vec<&'a Credential> {
    let for_parent = policy.upstream.parent.iter().flat_map(|parent| &parent.credential);
    match role {
        Role::FetchBroker => profile.fetch_credentials().chain(for_parent).collect(),
        Role::PkgBroker => profile.registry_credentials().chain(for_parent).collect(),
        Role::Control => {
            let mut all = Role::BROKERS.map(|broker| credentials_of(broker, policy, profile)).concat();
            let release_destinations = profile.upload.iter().flat_map(|uploads| uploads.auto_releases());
            all.extend(release_destinations.flat_map(|release_destination| {
                credentials_of_release_destination(policy, release_destination)
            }));
            let recipients = policy.approvals.webhook.iter().chain(&policy.collector);
            all.extend(recipients.flat_map(|recipient| &recipient.credential));
            all.sort_by_key(|credential| &credential.name);
            all.dedup_by_key(|credential| &credential.name);
            all
        }
        Role::DnsResolver | Role::UploadBroker => Vec::new(),
    }
}

/// For all of these profiles together.
pub fn credentials_of_all<'a>(role: Role, policy: &'a Policy, profiles: &[String]) -> Vec<&'a Credential> {
    let profiles = profiles.iter().filter_map(|name| policy.profiles.get(name));
    let mut all: Vec<_> = profiles.flat_map(|profile| credentials_of(role, policy, profile)).collect();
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

/// `folder` is the policy file's.
pub fn read_secrets(credentials: &[&Credential], folder: &Path) -> Result<Secrets> {
    let mut secrets = Secrets::default();
    for credential in credentials {
        let (place, found) = match &credential.source {
            // It may be the secret itself, pasted in.
            SecretSource::Variable(name) if name.contains('-') && std::env::var_os(name).is_none() => (
                "its `from_env`".to_owned(),
                Err("that is not the name of a variable that is set".to_owned()),
            ),
            SecretSource::Variable(name) => {
                (format!("${name}"), std::env::var(name).map_err(|_| "it is not set".to_owned()))
            }
            SecretSource::File(path) => (folder.join(path).display().to_string(), read(&folder.join(path))),
        };
        found.and_then(|secret| Ok(secrets.add(credential, &secret)?)).map_err(|why| {
            let name = &credential.name;
            BadInput(format!(
                "the credential `{name}` can't be read from {place}: {why}; put the secret there"
            ))
        })?;
    }
    Ok(secrets)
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

/// The secrets as they are now.
pub(crate) struct Rotation {
    pub(crate) secrets: Secrets,
    files: Vec<Watched>,
}

struct Watched {
    credential: Credential,
    path: PathBuf,
    reading: Arc<Mutex<CredentialRead>>,
}

/// What a file's thread last found.
enum CredentialRead {
    NotYet,
    /// The secret, or why there is none.
    Found(Result<String, String>),
    /// A pipe can be read only once, and the launcher has done that.
    Stream,
}

/// Reads one file again and again, until nobody wants it. A mount that hangs then holds up nothing else.
fn watch(path: &Path, reading: &Weak<Mutex<CredentialRead>>) {
    let is_a_stream = path.starts_with("/dev/fd")
        || path.starts_with("/dev/stdin")
        || fs::metadata(path).is_ok_and(|found| !found.is_file());
    if is_a_stream {
        reading.upgrade().inspect(|reading| *reading.lock() = CredentialRead::Stream);
        return;
    }
    let mut last = read_plain(path);
    while let Some(reading) = reading.upgrade() {
        let now = read_plain(path);
        if now == last {
            *reading.lock() = CredentialRead::Found(now.clone());
        }
        last = now;
        drop(reading);
        std::thread::sleep(CHECK_INTERVAL);
    }
}

impl Rotation {
    /// `secrets` are as the launcher read them, which may be long ago.
    pub(crate) fn new(secrets: Secrets, credentials: &[&Credential], folder: &Path) -> std::io::Result<Self> {
        let mut files = Vec::new();
        for credential in credentials {
            let SecretSource::File(path) = &credential.source else { continue };
            let path = folder.join(path);
            let reading = Arc::new(Mutex::new(CredentialRead::NotYet));
            let shared = Arc::downgrade(&reading);
            files.push(Watched { credential: (*credential).clone(), path: path.clone(), reading });
            std::thread::Builder::new().spawn(move || watch(&path, &shared))?;
        }
        Ok(Self { secrets, files })
    }

    /// Waits briefly until each file has been read, so that a restarted `control` hands out no old secret.
    pub(crate) fn await_first_readings(&self) {
        let deadline = Instant::now() + READING_TIMEOUT;
        let is_unread = |file: &Watched| matches!(*file.reading.lock(), CredentialRead::NotYet);
        while self.files.iter().any(is_unread) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub(crate) fn has_files(&self) -> bool {
        !self.files.is_empty()
    }

    /// An event for each credential that has changed. One whose file has gone is withdrawn.
    pub(crate) fn check(&mut self) -> Vec<Entry> {
        let mut changes = Vec::new();
        for Watched { credential, path, reading } in &self.files {
            let CredentialRead::Found(found) = &*reading.lock() else { continue };
            let before = self.secrets.header_value(credential).ok();
            let added = found.clone().and_then(|secret| Ok(self.secrets.add(credential, &secret)?));
            let entry = Entry::new(EventKind::CredentialRotate, &credential.name);
            match added {
                Ok(()) if self.secrets.header_value(credential).ok() != before => changes.push(entry),
                Err(why) if before.is_some() => {
                    self.secrets.remove(credential);
                    let entry = entry
                        .reason("credential-unavailable")
                        .with(field::FAULT, "broker")
                        .with(field::MESSAGE, format!("{} can't be read: {why}", path.display()))
                        .with(field::FIX, "put the secret back");
                    changes.push(Entry { outcome: Outcome::Error, ..entry });
                }
                _ => {}
            }
        }
        changes
    }
}

/// Opening a pipe that was put in the file's place would block its thread for good.
fn read_plain(path: &Path) -> Result<String, String> {
    match fs::metadata(path).map_err(|error| error.to_string())?.is_file() {
        true => read(path),
        false => Err("it is not a file".to_owned()),
    }
}
