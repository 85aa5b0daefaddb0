//! Gathers all that `control` needs to open a sandbox, before anything in that sandbox runs.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::Result;
use outgate_control::{Detail, Kind, Launch, State};
use outgate_fence::Socket;
use outgate_pkg_broker::Brief;
use outgate_policy::{Listen, Policy};
use outgate_trace::{SandboxId, sha256_hex};
use serde_json::json;

use crate::cli::SandboxOptions;
use crate::settings::{PolicyFile, Settings};
use crate::{brief, gate};

pub(crate) struct Opening<'a> {
    pub(crate) file: &'a PolicyFile,
    pub(crate) id: SandboxId,
    options: &'a SandboxOptions,
    pub(crate) brief: Brief,
    /// Those that the pins came from.
    pub(crate) lockfiles: gate::Files,
}

impl<'a> Opening<'a> {
    pub(crate) fn new(
        settings: &Settings,
        file: &'a PolicyFile,
        state: &State,
        id: SandboxId,
        options: &'a SandboxOptions,
    ) -> Result<Self> {
        let profile = file.profile(&options.pins.choice)?;
        let (listing, pins) = gate::trusted_pins(settings, state, file, &options.pins)?;
        let brief = brief::gather(file, state, profile, pins, profile.packages.records_unpinned)?;
        Ok(Self { file, id, options, brief, lockfiles: listing.files })
    }

    /// Gives the detail of the closing event, when that time comes.
    pub(crate) fn closing_digests(&self) -> impl FnOnce() -> Detail + Send + use<> {
        let (policy, lockfiles) = (self.file.path.clone(), Vec::from_iter(self.lockfiles.keys().cloned()));
        move || {
            let lockfiles: BTreeMap<_, _> = lockfiles.iter().map(|path| (path, gate::digest(path))).collect();
            let fields = [("lockfiles", json!(lockfiles)), ("policy_sha256", json!(gate::digest(&policy)))];
            fields.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
        }
    }

    pub(crate) fn launch(
        &self,
        kind: Kind,
        state: &State,
        instance: &str,
        sockets: Listen<Vec<Socket>>,
    ) -> Result<Launch> {
        let (file, policy) = (self.file, &self.file.policy);
        let listening =
            sockets.map(|sockets| sockets.iter().map(|socket| socket.address()).collect::<Vec<_>>());
        let stated = if kind == Kind::Up { policy.advertise.clone() } else { Listen::default() };
        let digests: BTreeMap<_, _> =
            self.lockfiles.iter().map(|(path, bytes)| (path, sha256_hex(bytes))).collect();
        let is_offline = self.options.offline || file.profile(&self.options.pins.choice)?.packages.offline;
        let detail = [
            ("policy_file", json!(file.path)),
            ("lockfiles", json!(digests)),
            ("policy_sha256", json!(sha256_hex(&file.bytes))),
            ("pins", json!(self.brief.pins.count())),
            ("offline", json!(is_offline)),
        ];
        Ok(Launch {
            kind,
            state: state.clone(),
            instance: instance.to_owned(),
            policy: file.text.clone(),
            signing_key: policy.signing_key.as_ref().map(|path| file.folder().join(path)),
            brief: serde_json::value::to_raw_value(&self.brief)?,
            is_offline,
            sandbox: self.id.clone(),
            profile: self.options.pins.choice.profile.clone(),
            labels: self.options.labels.iter().cloned().collect(),
            subject: self.id.to_string(),
            detail: Detail::from_iter(detail.map(|(key, value)| (key.to_owned(), value))),
            advertise: advertised(&stated, &listening),
            outside: outgate_control::survey(policy, file.folder(), listening.all().collect())?,
            sockets,
        })
    }
}

/// The sockets behind the policy's `[listen]` table.
pub(crate) fn listen_sockets(policy: &Policy) -> Listen<Vec<Socket>> {
    let mut sockets =
        policy.listen.map(|addresses| addresses.iter().copied().map(Socket::Tcp).collect::<Vec<_>>());
    sockets.dns =
        policy.listen.dns.iter().flat_map(|address| [Socket::Udp(*address), Socket::Tcp(*address)]).collect();
    sockets
}

/// What the policy states, or else where each broker listens.
pub(crate) fn advertised(
    stated: &Listen<Vec<IpAddr>>,
    listening: &Listen<Vec<SocketAddr>>,
) -> Listen<Vec<IpAddr>> {
    let choose = |stated: &Vec<IpAddr>, listening: &Vec<SocketAddr>| {
        let mut addresses = stated.clone();
        for ip in listening.iter().filter(|_| stated.is_empty()).map(|address| reachable(address.ip())) {
            addresses.extend(Some(ip).filter(|ip| !addresses.contains(ip)));
        }
        addresses
    };
    Listen {
        dns: choose(&stated.dns, &listening.dns),
        fetch: choose(&stated.fetch, &listening.fetch),
        packages: choose(&stated.packages, &listening.packages),
        upload: choose(&stated.upload, &listening.upload),
    }
}

/// No client can connect to `0.0.0.0`, so the host's first address stands in for it.
fn reachable(ip: IpAddr) -> IpAddr {
    if !ip.is_unspecified() {
        return ip;
    }
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter().map(|interface| interface.ip());
    interfaces.filter(IpAddr::is_ipv4).find(|ip| !ip.is_loopback()).unwrap_or(Ipv4Addr::LOCALHOST.into())
}
