//! Makes a credential's value with its command or its OAuth server, and makes it again ahead of its expiry.

use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use outgate_net::{HostNetworkConfig, Renewal, Secrets};
use outgate_policy::{Credential, Policy, SecretSource};
use parking_lot::Mutex;

use super::rotation::{CHECK_INTERVAL, Watch};
use super::{command, oauth, read_command_files};

/// A value with no stated lifetime is kept for as long again as its period while renewal fails, but no longer than this.
const MAX_GRACE: Duration = Duration::from_secs(300);
/// The pause after a failure doubles between these.
const MIN_PAUSE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(30);
/// A lifetime beyond this is taken for this.
const MAX_PERIOD: Duration = Duration::from_secs(365 * 24 * 3600);

/// All that making a value can need.
#[derive(Clone)]
pub(super) struct Inputs {
    pub(super) policy: Arc<Policy>,
    pub(super) folder: PathBuf,
    pub(super) host_network: HostNetworkConfig,
    pub(super) secrets: Secrets,
}

/// Why no value was made.
pub(super) struct Failure {
    /// It has nothing that a command or a server wrote, so it can go into the trace.
    pub(super) why: String,
    /// The end of a command's standard error.
    pub(super) printed: String,
}

impl From<String> for Failure {
    fn from(why: String) -> Self {
        Self { why, printed: String::new() }
    }
}

impl Failure {
    pub(super) fn for_operator(self) -> String {
        match self.printed.trim() {
            "" => self.why,
            printed => format!(
                "{}, and printed: {}",
                self.why,
                outgate_trace::escape(&outgate_trace::redact(printed))
            ),
        }
    }
}

/// A new value, and when to renew it. `last` goes with the value before it.
pub(super) fn make(
    credential: &Credential,
    inputs: &Inputs,
    mut last: Option<&mut Renewal>,
) -> Result<(String, Renewal), Failure> {
    let started = SystemTime::now();
    let environment =
        last.as_ref().map_or_else(|| command::environment(&inputs.folder), |last| last.environment.clone());
    let files = match &last {
        Some(last) => last.files.clone(),
        None => read_command_files(credential, &inputs.folder)?,
    };
    let mut first_refresh_token = None;
    let refresh_token = last.as_mut().map_or(&mut first_refresh_token, |last| &mut last.refresh_token);
    let oauth::Token { secret, lifetime } = match &credential.source {
        SecretSource::Oauth(client) => oauth::fetch_token(client, inputs, refresh_token)?,
        _ => oauth::Token {
            secret: command::run(credential, &inputs.folder, &environment, &files)?,
            lifetime: None,
        },
    };
    Secrets::default()
        .add(credential, &secret)
        .map_err(|why| format!("what came back is no secret: {why}"))?;
    let period = credential.renewal_period(lifetime).clamp(MIN_PAUSE, MAX_PERIOD);
    let due = if lifetime.is_some() { started } else { SystemTime::now() } + period;
    let expires = lifetime.map_or(due + period.min(MAX_GRACE), |lifetime| started + lifetime.min(MAX_PERIOD));
    Ok((secret, Renewal { due, expires, refresh_token: refresh_token.clone(), environment, files }))
}

/// Renews one credential until `control` no longer wants it. It goes by the wall clock, which runs on while a laptop sleeps.
pub(super) fn keep_renewed(credential: &Credential, watch: &Weak<Mutex<Watch>>) {
    let inputs = || watch.upgrade().map(|watch| watch.lock().inputs.clone());
    let mut last = inputs().and_then(|inputs| inputs.secrets.renewals.get(&credential.name).cloned());
    let mut due = last.as_ref().map_or(SystemTime::UNIX_EPOCH, |last| last.due);
    let mut pause = MIN_PAUSE;
    while let Some(inputs) = inputs() {
        if SystemTime::now() < due {
            std::thread::sleep(CHECK_INTERVAL);
            continue;
        }
        let made = make(credential, &inputs, last.as_mut());
        let Some(watch) = watch.upgrade() else { return };
        let mut watch = watch.lock();
        match made {
            Ok((secret, renewal)) => {
                due = renewal.due;
                pause = MIN_PAUSE;
                last = Some(renewal);
                watch.found = Some(Ok(secret));
            }
            Err(Failure { why, .. }) => {
                let now = SystemTime::now();
                due = now + pause;
                match last.as_ref().map(|last| last.expires).filter(|expires| *expires > now) {
                    Some(expires) => {
                        due = due.min(expires);
                        watch.failure = (pause == MIN_PAUSE).then_some(why).or(watch.failure.take());
                    }
                    None => watch.found = Some(Err(why)),
                }
                pause = (pause * 2).min(MAX_PAUSE);
            }
        }
    }
}
