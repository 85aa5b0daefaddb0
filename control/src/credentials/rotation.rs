//! Keeps the secrets current while Outgate runs. Each file, command and OAuth server has a thread of its own, so that
//! none of them can hold up `control`.

use std::borrow::Cow;
use std::fs;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use outgate_net::Secrets;
use outgate_policy::{Credential, Reason, SecretSource};
use outgate_trace::{Entry, EventKind, Outcome, field};
use parking_lot::Mutex;

use super::renewal::{self, Inputs};
use super::{READING_TIMEOUT, read_plain};
use crate::ConfigSnapshot;

/// A file must read the same twice in a row, so that half a write is never taken for a secret.
pub(crate) const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// The secrets as they are now.
pub(crate) struct Rotation {
    inputs: Arc<Inputs>,
    watched: Vec<(Credential, Arc<Mutex<Watch>>)>,
}

/// What one credential's thread shares with `control`. The thread ends when `control` lets go of it.
pub(super) struct Watch {
    /// The secret, or why there is none. `None` until the thread has found something.
    pub(super) found: Option<Result<String, String>>,
    /// Why a renewal has just failed, while the old value is still in use.
    pub(super) failure: Option<String>,
    /// Whether `control` waits for the first reading when it starts.
    is_awaited: bool,
    pub(super) inputs: Arc<Inputs>,
}

/// Reads one file again and again.
fn watch_file(path: &Path, watch: &Weak<Mutex<Watch>>) {
    let is_a_stream = path.starts_with("/dev/fd")
        || path.starts_with("/dev/stdin")
        || fs::metadata(path).is_ok_and(|found| !found.is_file());
    // A pipe can be read only once, and the launcher has done that.
    if is_a_stream {
        watch.upgrade().inspect(|watch| watch.lock().is_awaited = false);
        return;
    }
    let mut last = read_plain(path);
    while let Some(watch) = watch.upgrade() {
        let now = read_plain(path);
        if now == last {
            watch.lock().found = Some(now.clone());
        }
        last = now;
        drop(watch);
        std::thread::sleep(CHECK_INTERVAL);
    }
}

impl Rotation {
    /// The secrets of `config` are as the launcher read them, which may be long ago. A credential that the `earlier`
    /// rules renew in the same way keeps its thread and its value.
    pub(crate) fn new(
        config: &ConfigSnapshot,
        policy: &Arc<outgate_policy::Policy>,
        credentials: &[&Credential],
        earlier: Option<&Self>,
    ) -> std::io::Result<Self> {
        let mut inputs = Inputs {
            policy: policy.clone(),
            folder: config.folder().to_owned(),
            host_network: config.host_network.clone(),
            secrets: config.secrets.clone(),
        };
        let mut watched = Vec::new();
        let kept = earlier.iter().flat_map(|earlier| &earlier.watched);
        for (credential, watch) in
            kept.filter(|(known, _)| known.is_renewed() && credentials.contains(&known))
        {
            take_in(&mut inputs.secrets, credential, &watch.lock());
            watched.push((credential.clone(), watch.clone()));
        }
        let inputs = Arc::new(inputs);
        for &credential in credentials {
            let is_file = matches!(credential.source, SecretSource::File(_));
            if !(is_file || credential.is_renewed()) || watched.iter().any(|(known, _)| known == credential) {
                continue;
            }
            let watch = Arc::new(Mutex::new(Watch {
                found: None,
                failure: None,
                is_awaited: is_file,
                inputs: inputs.clone(),
            }));
            let shared = Arc::downgrade(&watch);
            watched.push((credential.clone(), watch));
            let credential = credential.clone();
            let folder = inputs.folder.clone();
            std::thread::Builder::new().spawn(move || match &credential.source {
                SecretSource::File(path) => watch_file(&folder.join(path), &shared),
                _ => renewal::keep_renewed(&credential, &shared),
            })?;
        }
        Ok(Self { inputs, watched })
    }

    pub(crate) fn secrets(&self) -> &Secrets {
        &self.inputs.secrets
    }

    /// Waits briefly until each file has been read, so that a restarted `control` hands out no old secret.
    pub(crate) fn await_first_readings(&self) {
        let deadline = Instant::now() + READING_TIMEOUT;
        let is_unread = |watch: &Watch| watch.is_awaited && watch.found.is_none();
        while self.watched.iter().any(|(_, watch)| is_unread(&watch.lock())) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub(crate) fn can_change(&self) -> bool {
        !self.watched.is_empty()
    }

    /// An event for each credential that has changed or failed. One that has no value any more is withdrawn.
    pub(crate) fn check(&mut self) -> Vec<Entry> {
        let mut changes = Vec::new();
        let mut secrets = Cow::Borrowed(self.secrets());
        for (credential, watch) in &self.watched {
            let mut watch = watch.lock();
            let found = watch.found.as_ref().map(|found| found.as_deref().ok().map(str::trim));
            if watch.failure.is_none() && found.is_none_or(|found| found == secrets.value(credential)) {
                continue;
            }
            let secrets = secrets.to_mut();
            let before = secrets.header_value(credential).ok();
            let withdrawn = take_in(secrets, credential, &watch).filter(|_| before.is_some());
            let entry = Entry::new(EventKind::CredentialRotate, &credential.name);
            let warning = watch.failure.take().map(|why| format!("{why}; the old value is used meanwhile"));
            match withdrawn.or(warning) {
                Some(why) => changes.push(self.failure(entry, credential, &why)),
                None if secrets.header_value(credential).ok() != before => changes.push(entry),
                None => {}
            }
        }
        if !changes.is_empty() {
            self.inputs = Arc::new(Inputs { secrets: secrets.into_owned(), ..Inputs::clone(&self.inputs) });
        }
        self.watched.iter().for_each(|(_, watch)| watch.lock().inputs = self.inputs.clone());
        changes
    }

    fn failure(&self, entry: Entry, credential: &Credential, why: &str) -> Entry {
        let (message, fix) = match &credential.source {
            SecretSource::File(path) => (
                format!("{} can't be read: {why}", self.inputs.folder.join(path).display()),
                "put the secret back",
            ),
            _ => (
                format!("it could not be renewed: {why}"),
                "check its command or its OAuth server; it is tried again until it works",
            ),
        };
        Entry { outcome: Outcome::Error, ..entry }
            .reason(Reason::CredentialUnavailable.code())
            .with(field::FAULT, "broker")
            .with(field::MESSAGE, message)
            .with(field::FIX, fix)
    }
}

/// Gives `secrets` what a thread has found. Returns why, if that leaves the credential with no value.
fn take_in(secrets: &mut Secrets, credential: &Credential, watch: &Watch) -> Option<String> {
    let why = watch.found.clone()?.and_then(|secret| Ok(secrets.add(credential, &secret)?)).err()?;
    secrets.remove(credential);
    Some(why)
}
