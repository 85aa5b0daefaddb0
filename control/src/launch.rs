//! The messages between `run` or `up` and the `control` process that it starts.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use outgate_fence::Socket;
use outgate_link::{FetchListeners, SandboxRules};
use outgate_net::{HostNetworkConfig, Identity, Secrets};
use outgate_policy::Listen;
use outgate_trace::{Detail, Role, SandboxId};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::State;
use crate::error::Failure;

/// The command that started an instance.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// The sandbox ends with its command.
    Run,
    /// The sandbox is someone else's, has only loopback, and ends when that one does.
    Attach,
    /// The sandbox is someone else's and may outlive us, so a later `up` can take it on.
    Up,
    /// It serves the sandboxes that are opened on it. Its own trace has the unknown clients.
    Appliance,
}

impl Kind {
    /// Whether the brokers listen inside the sandbox, which has no other network.
    pub fn is_inside(self) -> bool {
        matches!(self, Self::Run | Self::Attach)
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Run => "run",
            Self::Attach => "attach",
            Self::Up => "up",
            Self::Appliance => "appliance",
        }
    }
}

/// All that `control` is started with. A restarted `control` gets this again and never the files, which a
/// sandbox may have changed since. Only credentials' files are read again.
#[derive(Clone, Serialize, Deserialize)]
pub struct Launch {
    pub kind: Kind,
    pub state: State,
    pub instance: String,
    pub config: ConfigSnapshot,
    pub signing_key: Option<PathBuf>,
    /// Whether no registry is to be contacted, whatever the profile.
    pub is_offline: bool,
    pub sandbox: SandboxId,
    pub rules: SandboxRules,
    /// The profile that was asked for, which differs once the sandbox has been switched.
    pub first_profile: String,
    pub labels: BTreeMap<String, String>,
    /// The `target` and `detail` of the `sandbox.open` event.
    pub subject: String,
    pub detail: Detail,
    /// Whether each broker is given a socket on which it can look up the process behind a socket.
    pub has_process_lookups: bool,
}

/// The policy and all that was read with it, at the start or on an operator's command.
#[derive(Clone, Serialize, Deserialize)]
pub struct ConfigSnapshot {
    pub policy: String,
    pub policy_file: PathBuf,
    /// Those whose pins and credentials were read.
    pub profiles: Vec<String>,
    /// Whether its one sandbox replays a recording, so that only live rules need credentials or connections.
    pub is_replay: bool,
    pub secrets: Secrets,
    /// For the package broker.
    pub package_configs: Box<RawValue>,
    /// The digests of what was read, for the trace.
    pub detail: Detail,
    /// A later configuration only adds to each list.
    pub sockets: Listen<Vec<Socket>>,
    pub advertise: Listen<Vec<IpAddr>>,
    pub fetch_listeners: FetchListeners,
    pub host_network: HostNetworkConfig,
    /// The certificate of `listen.tls`, if the policy has one.
    pub tls_identity: Option<Identity>,
}

impl ConfigSnapshot {
    pub fn folder(&self) -> &Path {
        self.policy_file.parent().unwrap_or(Path::new("/"))
    }

    /// Gives each broker its share of descriptors that came in the order of [`Listen::each`].
    pub fn share_out(&self, descriptors: Vec<OwnedFd>) -> Listen<Vec<OwnedFd>> {
        let mut descriptors = descriptors.into_iter();
        self.sockets.map(|sockets| descriptors.by_ref().take(sockets.len()).collect())
    }
}

/// A message from the launcher to `control`.
#[derive(Serialize, Deserialize)]
pub enum ToControl {
    Started(Detail),
    Close(Detail),
}

/// A message from `control` to the launcher.
#[derive(Serialize, Deserialize)]
pub enum FromControl {
    /// Sent again whenever a process has been replaced.
    Ready(Ready),
    Alive,
    Ended(Result<(), Failure>),
}

/// What `control` reports once every broker is serving.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Ready {
    /// The root CA's certificate, in PEM.
    pub authority: String,
    /// Of the processes that `control` knows: itself, and the brokers that it started.
    pub pids: BTreeMap<Role, u32>,
}
