//! The messages between `control` and a broker.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use outgate_fence::{Confinement, Socket};
use outgate_net::{HostNetworkConfig, Identity, Secrets};
use outgate_policy::{Hold, Listen, Policy, Profile, TaskRules};
use outgate_trace::recording::Replay;
use outgate_trace::{Head, Outcome, SandboxId};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

/// How often each end of a link says that it is alive, and after how many seconds of silence the other gives it up.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
pub const MAX_SILENT_SECONDS: u32 = 5;

/// A message from `control` to a broker.
#[derive(Serialize, Deserialize)]
pub enum ToBroker {
    /// Always first. Its descriptors are the sockets, unless the broker is to bind them itself, and
    /// then any socket for process look-ups.
    Snapshot(Box<Snapshot>),
    /// The answer to `Ready`. No client is served before it, so none is served past a stop that is on its way.
    /// Its descriptor, if it has one, is the pipe through which `stop` can reach the broker directly.
    Serve,
    Alive,
    /// With the sockets again, among which may be new ones. A sandbox may change its profile in the same step.
    Reload(Box<Rules>, Option<(SandboxId, SandboxRules)>),
    Renew(Identity),
    /// A credential's file has changed.
    Rotate(Secrets),
    /// A pins file by its digest, for the sandboxes that are opened with it. `None` once they have all gone.
    Pins(String, Option<crate::PinsText>),
    Open(Box<SandboxSpec>),
    /// With the sockets of an attached sandbox. Whoever reaches them is that sandbox.
    Listeners(SandboxId, Vec<Socket>),
    /// Its claim has been redeemed from this address, with the secret of this digest.
    Bind(SandboxId, IpAddr, String),
    Switch(SandboxId, SandboxRules),
    /// Later events carry this step.
    Mark(SandboxId, String),
    /// These replace those that it had.
    Grants(SandboxId, Vec<Grant>),
    /// Cut every stream, and refuse until `Resume`.
    Stop(Vec<SandboxId>),
    Resume(Vec<SandboxId>),
    /// Cut every stream, and refuse for good, since evidence is lost for this reason.
    Refuse(SandboxId, String),
    /// Answer with `CutConfirmed`, once the streams that were cut have ended. It waits for no other request.
    ConfirmCut(u64),
    /// Answer with `Confirmed`, once all that came before this is in force.
    Confirm(u64),
    /// Cut its streams, record their ends, forget it and answer with `Closed`.
    Close(SandboxId),
    /// Let open streams go on for this long, cut the rest, report every head and answer with `Ended`.
    End {
        grace: Duration,
        is_pause: bool,
    },
}

/// A message from a broker to `control`.
#[derive(Serialize, Deserialize)]
pub enum FromBroker {
    Ready(Confinement),
    /// It could not start, or can't go on.
    Failed(String),
    /// These chains are on the disk up to here.
    Flushed(Vec<(SandboxId, Head)>),
    Alive {
        is_flush_overdue: bool,
    },
    Confirmed(u64),
    CutConfirmed(u64),
    /// Its chain has been removed or changed, or could not be flushed.
    Lost(SandboxId, String),
    /// So many of its requests were refused, and their events could not be written.
    Unrecorded(SandboxId, u64),
    /// The sandbox ran into this tripwire, and the broker refuses it until `Resume`.
    Tripped(SandboxId, String),
    Asked(SandboxId, Question),
    /// A client at this address has its claim, and chose the secret of this digest.
    Claimed(SandboxId, IpAddr, String),
    /// Its keeper is still there, or with `false`, is leaving.
    Kept(SandboxId, bool),
    /// Where its chain ends, or why that is not known.
    Closed(SandboxId, Result<Head, String>),
    Report(Report),
    Ended,
}

/// The whole state that `control` gives a broker at its start. It reads no policy, lockfile or system file
/// itself.
#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub state: PathBuf,
    /// The store or the quarantine, for a broker that has one.
    pub folder: Option<PathBuf>,
    /// Whether this broker must make no connection at all.
    pub is_offline: bool,
    pub has_process_lookup: bool,
    /// Whether it serves one sandbox on listeners that the machine's other users can reach.
    pub is_for_one_user: bool,
    pub rules: Rules,
    /// Whoever reaches the sockets is this sandbox, unless there are `others`. Then it has no access,
    /// and its trace is where unknown clients are recorded.
    pub own: SandboxSpec,
    pub others: Option<Vec<SandboxSpec>>,
    pub pins: crate::PackedPins,
}

/// What a reload replaces.
#[derive(Serialize, Deserialize)]
pub struct Rules {
    pub policy: String,
    pub sockets: Vec<Socket>,
    pub advertise: Listen<Vec<IpAddr>>,
    pub fetch_listeners: FetchListeners,
    pub host_network: HostNetworkConfig,
    /// Only those that this broker sends.
    pub secrets: Secrets,
    pub identity: Option<Identity>,
    /// The operator's certificate, for a broker that has a TLS port.
    pub tls_identity: Option<Identity>,
    /// Each profile's pins and advisories. Only the package broker gets them, and only it can read them.
    pub package_configs: Option<Box<RawValue>>,
}

/// What one sandbox runs under: a profile of the policy, and rules of its own.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SandboxRules {
    pub profile: String,
    pub task: TaskRules,
}

impl SandboxRules {
    /// The profile with the sandbox's own rules added, as far as its ceiling admits them.
    pub fn under(&self, policy: &Policy) -> Result<Arc<Profile>, String> {
        Ok(policy.profile(&self.profile)?.with_task_rules(&self.task))
    }
}

/// One sandbox, as it stands.
#[derive(Clone, Serialize, Deserialize)]
pub struct SandboxSpec {
    pub id: SandboxId,
    pub rules: SandboxRules,
    pub step: Option<String>,
    pub is_stopped: bool,
    /// The time of the last `resume`, or empty.
    pub last_resumed: String,
    /// When its lifetime ends.
    pub expires: Option<SystemTime>,
    /// What has been lost of its evidence.
    pub loss: Option<String>,
    pub signed: Head,
    pub grants: Vec<Grant>,
    pub open_options: OpenOptions,
    pub is_recorded: bool,
    pub replay: Option<Box<Replay>>,
}

/// What a sandbox was opened with, on an `up` that serves many.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct OpenOptions {
    pub addresses: Vec<IpAddr>,
    pub token_sha256: Option<String>,
    /// The digest of its own pins.
    pub pins: Option<String>,
    /// Whether its packages come from the store alone.
    pub is_offline: bool,
    pub liveness: Option<Liveness>,
}

impl OpenOptions {
    pub fn bind(&mut self, address: IpAddr, secret: String) {
        if let Some(Liveness::Claim { secret_sha256, .. }) = &mut self.liveness {
            (self.addresses, *secret_sha256) = (vec![address], Some(secret));
        }
    }
}

/// How a sandbox's lease is renewed. Without renewals, the sandbox is closed.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Liveness {
    /// Whoever first shows the token gives the sandbox its address, and is known by a secret from then on.
    Claim { token_sha256: String, secret_sha256: Option<String> },
    /// An `attach`, which holds the sandbox's sockets.
    Attach(Box<Steering>),
}

/// The sockets and addresses of an attached sandbox. `control.db` stores this as JSON, so its keys can't change.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Steering {
    pub sockets: Listen<Vec<Socket>>,
    pub advertise: Listen<Vec<IpAddr>>,
    #[serde(rename = "fetch_doors")]
    pub fetch_listeners: FetchListeners,
}

/// An operator's answer, for as long as it holds.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Grant {
    pub id: String,
    pub hold: Hold,
    pub answer: GrantStatus,
    pub expires: SystemTime,
}

/// What an operator answered.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum GrantStatus {
    /// For so many uses, or for any number.
    Approved(Option<u32>),
    Denied,
    Revoked,
}

/// What a broker saw of the requests that wait for one thing.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Question {
    pub hold: Hold,
    pub rule: String,
    pub facts: Map<String, Value>,
    /// How many have come since it was last sent.
    pub requests: u32,
    pub is_repeat: bool,
}

/// A broker's report on one sandbox. The counts are since the last report.
#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    /// By outcome and reason.
    pub events: Vec<(Outcome, String, u64)>,
    pub bytes_out: u64,
    pub bytes_in: u64,
    /// By the fetch rule's ID.
    #[serde(default)]
    pub rules: std::collections::BTreeMap<String, outgate_trace::RuleUsage>,
    pub unrecorded_unknown_clients: u64,
    pub connections: u64,
    /// What keeps it from serving.
    pub trouble: Option<String>,
}

/// How clients reach the fetch broker, beyond its advertised addresses.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct FetchListeners {
    /// Plain TCP carries no name, so each host that has such a rule is steered to addresses of its own.
    pub tcp_hosts: Vec<(String, IpAddr)>,
    /// Of the token that every client must give.
    pub token_sha256: Option<String>,
    #[serde(default)]
    pub host_ports: HostPorts,
}

/// The ports that `run` joins to the host's loopback.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct HostPorts {
    pub published: BTreeSet<u16>,
    pub forwarded: BTreeSet<u16>,
    /// Those that have a listener. A reload can take a port out of `forwarded`, but closes no socket.
    pub ever_forwarded: BTreeSet<u16>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_attached_sandboxs_lease_is_read_as_control_db_4_stored_it() {
        let stored = r#"{"attach": {
            "sockets": {"dns": [{"Udp": "127.0.0.1:53"}], "fetch": [], "packages": [], "upload": []},
            "advertise": {"dns": ["127.0.0.1"], "fetch": [], "packages": [], "upload": []},
            "fetch_doors": {"tcp_hosts": [["db.test", "127.0.2.1"]], "token_sha256": null}
        }}"#;
        let Liveness::Attach(steering) = serde_json::from_str(stored).unwrap() else {
            panic!("it is no claim")
        };
        assert_eq!(steering.fetch_listeners.tcp_hosts[0].0, "db.test");
    }
}
