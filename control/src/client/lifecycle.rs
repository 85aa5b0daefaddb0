//! Opening, marking and closing a sandbox, for the commands and the API alike.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail};
use outgate_link::{Liveness, OpenOptions, SandboxRules, Steering};
use outgate_trace::{Detail, SandboxId, random_hex, sha256_hex, timestamp};
use serde::{Deserialize, Serialize};

use super::reload::LauncherRequest;
use super::rpc::{ControlCommand, ControlRequest, LONG_TIMEOUT, RpcCall};
use crate::error::Conflict;
use crate::{Actor, BadInput, Database, Instance, Kind, Record, SandboxStatus, State};

const MAX_STEP_BYTES: usize = 256;
const MAX_ADDRESSES: usize = 16;
const MAX_LABEL_BYTES: usize = 64 << 10;
const MAX_TTL: Duration = Duration::from_secs(3650 * 24 * 3600);

/// A sandbox that an operator asks to open.
pub struct NewSandbox {
    pub id: Option<SandboxId>,
    pub rules: SandboxRules,
    pub labels: BTreeMap<String, String>,
    pub ttl: Option<Duration>,
    /// With none, it gets a token.
    pub addresses: Vec<IpAddr>,
    /// The text of a pins file made of its own lockfiles, which add to those of its profile.
    pub pins: Option<String>,
    /// The digest of each of those lockfiles.
    pub lockfiles: BTreeMap<PathBuf, String>,
    pub is_offline: bool,
    pub known_by: KnownBy,
    /// Further fields of its opening event.
    pub detail: Detail,
}

/// How a sandbox with no address is told from others.
pub enum KnownBy {
    Token,
    Claim,
    Sockets(Box<Steering>),
}

/// The same, as `control` is told it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct NewLease {
    pub(crate) id: SandboxId,
    pub(crate) nonce: String,
    pub(crate) rules: SandboxRules,
    pub(crate) detail: Detail,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) expires: Option<SystemTime>,
    pub(crate) open_options: OpenOptions,
    pub(crate) pins: Option<String>,
    /// Each one's digest.
    pub(crate) lockfiles: BTreeMap<PathBuf, String>,
}

/// A sandbox that has just been opened, with the means by which it is known.
#[derive(Debug, Serialize)]
pub struct Opened {
    pub id: SandboxId,
    pub profile: String,
    pub labels: BTreeMap<String, String>,
    pub addresses: Vec<IpAddr>,
    /// Only its digest is kept, so this is the one time that it is known.
    pub token: Option<String>,
    /// Likewise.
    pub claim: Option<String>,
    pub expires: Option<String>,
}

/// Returns once every broker serves it.
pub fn open(state: &State, appliance: &str, new: NewSandbox, by: &Actor) -> Result<Opened> {
    let NewSandbox { id, rules, detail, labels, ttl, addresses, pins, lockfiles, is_offline, known_by } = new;
    let mut addresses: Vec<_> = addresses.iter().map(IpAddr::to_canonical).collect();
    addresses.sort_unstable();
    addresses.dedup();
    if addresses.len() > MAX_ADDRESSES || addresses.iter().any(|ip| ip.is_unspecified() || ip.is_multicast())
    {
        bail!(BadInput(format!(
            "give up to {MAX_ADDRESSES} addresses, each one that the sandbox's packets come from"
        )));
    }
    if labels.keys().any(|key| key.is_empty() || key.contains('='))
        || labels.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > MAX_LABEL_BYTES
    {
        bail!(BadInput("each label needs a key with no `=`, and together they may have 64 KiB".to_owned()));
    }
    if !matches!(known_by, KnownBy::Token) && !addresses.is_empty() {
        bail!(BadInput("a claim gives the sandbox its address; leave one of the two out".to_owned()));
    }
    if ttl.is_some_and(|ttl| ttl > MAX_TTL) {
        bail!(BadInput("a lifetime is ten years at most; leave it out for none".to_owned()));
    }
    if !Instance::is_alive(state, appliance) {
        bail!(Conflict(format!(
            "the instance {appliance} is not running in {}; start it with `outgate up`, without --sandbox",
            state.root().display()
        )));
    }
    let id = id.map_or_else(SandboxId::generate, Ok)?;
    let token = (addresses.is_empty() && matches!(known_by, KnownBy::Token))
        .then(outgate_link::new_token)
        .transpose()?;
    let expires = ttl.map(|ttl| SystemTime::now() + ttl);
    let digest = |text: &String| sha256_hex(text.as_bytes());
    let claim = matches!(known_by, KnownBy::Claim).then(outgate_link::claim::new_claim).transpose()?;
    let liveness = match known_by {
        KnownBy::Sockets(steering) => Some(Liveness::Attach(steering)),
        _ => claim.as_ref().map(|claim| Liveness::Claim { token_sha256: digest(claim), secret_sha256: None }),
    };
    let profile = rules.profile.clone();
    let lease = NewLease {
        id: id.clone(),
        nonce: random_hex(8)?,
        rules,
        detail,
        labels: labels.clone(),
        expires,
        open_options: OpenOptions {
            addresses: addresses.clone(),
            token_sha256: token.as_ref().map(digest),
            pins: pins.as_ref().map(digest),
            is_offline,
            liveness,
        },
        pins,
        lockfiles,
    };
    ControlRequest::new(ControlCommand::Open(Box::new(lease)), by).give::<()>(state, appliance)?;
    Ok(Opened { id, profile, labels, addresses, token, claim, expires: expires.map(timestamp) })
}

/// Keeps an attached sandbox open for another `limits.lease_timeout`.
pub fn hold_attached(state: &State, appliance: &str, id: &SandboxId, sockets: &[OwnedFd]) -> Result<()> {
    let order = ControlRequest::anonymous(ControlCommand::HoldAttached(id.clone()));
    let descriptors = Vec::from_iter(sockets.iter().map(AsFd::as_fd));
    RpcCall { descriptors: &descriptors, ..order.rpc_call() }.to_one(state, appliance)
}

/// Returns once every broker stamps its events with `step`.
pub fn mark(state: &State, id: &SandboxId, step: &str, by: &Actor) -> Result<()> {
    if step.is_empty() || step.len() > MAX_STEP_BYTES {
        bail!(BadInput(format!("a step is 1 to {MAX_STEP_BYTES} bytes of text; give it a short name")));
    }
    ControlRequest::new(ControlCommand::Mark(id.clone(), step.to_owned()), by)
        .give(state, Database::require(state, id)?.owner()?)
}

/// Returns the receipt, also of one that had closed or expired already.
pub fn close(state: &State, id: &SandboxId, by: &Actor) -> Result<String> {
    let record = Database::require(state, id)?;
    if record.status != SandboxStatus::Closed {
        let closed = close_open(state, id, &record, by);
        // It may have expired, or been closed by another, in the meantime.
        if closed.is_err() && Database::require(state, id)?.status != SandboxStatus::Closed {
            closed?;
        }
    }
    let receipt = std::fs::read_to_string(state.evidence().receipt_file(id));
    receipt.with_context(|| format!("{id} is closed, but has no receipt"))
}

fn close_open(state: &State, id: &SandboxId, record: &Record, by: &Actor) -> Result<()> {
    let owner = record.owner()?;
    // `run` kills its command, and then ends as it always does, so that the receipt has the files that were changed.
    let has_launcher = [Kind::Run, Kind::Attach].iter().any(|kind| kind.name() == record.kind);
    if !(has_launcher && LauncherRequest::EndCommand(by.clone()).rpc_call().to_one(state, owner)?) {
        return ControlRequest::new(ControlCommand::Close(id.clone()), by).give(state, owner);
    }
    let deadline = Instant::now() + LONG_TIMEOUT;
    loop {
        match Database::require(state, id)?.status {
            SandboxStatus::Closed => return Ok(()),
            SandboxStatus::Open if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(10)),
            _ => bail!("the command of {id} was killed, but its `run` did not seal the trace"),
        }
    }
}
