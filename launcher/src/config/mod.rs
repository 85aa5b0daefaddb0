//! Builds the configuration that `control` is given: what a policy names, and where the brokers listen for it.

pub mod launch_builder;
pub mod packages;
pub(crate) mod reader;
pub(crate) mod reloader;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::Result;
use outgate_control::{BadInput, ConfigSnapshot, Kind, State, credentials_of_all, is_hanging};
use outgate_fence::Socket;
use outgate_link::FetchListeners;
use outgate_net::{Identity, Secrets};
use outgate_pkg_broker::{Listing, PackageConfigs, PinsFile};
use outgate_policy::{Listen, Policy};
use outgate_trace::{Detail, GitDependency, Role, field, sha256_hex};

use crate::options::{PinChoice, ProfileChoice};
use crate::settings::{PolicyFile, Settings, read_input};
use crate::{console, lockfile_review};

/// What a policy names and the launcher has read: profiles, pins, secrets and lockfiles.
pub struct Contents {
    pub profiles: Vec<String>,
    pub package_configs: PackageConfigs,
    pub secrets: Secrets,
    /// Those that the pins came from.
    pub lockfiles: lockfile_review::Files,
    git_dependencies: BTreeSet<GitDependency>,
    is_replay: bool,
}

/// How much of what a policy names is needed.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    /// The one profile, or `None` for all.
    pub one: Option<&'a str>,
    pub is_replay: bool,
}

/// The sockets that the brokers are to listen on.
pub struct ListenerPlan {
    pub sockets: Listen<Vec<Socket>>,
    pub fetch: FetchListeners,
}

impl Contents {
    /// A sandbox's own pins are in files to be read now, or in a
    /// listing that was read before. `in_force` is the policy that this is to replace, with its secrets.
    pub fn read(
        settings: &Settings,
        file: &PolicyFile,
        state: &State,
        Scope { one, is_replay }: Scope<'_>,
        own_files: &[PathBuf],
        own: &Listing,
        in_force: Option<(&Policy, &Secrets)>,
    ) -> Result<Self> {
        let policy = &file.policy;
        let profiles =
            one.map_or_else(|| policy.profiles.keys().cloned().collect(), |name| vec![name.to_owned()]);
        let mut package_configs = PackageConfigs::default();
        let mut lockfiles = lockfile_review::Files::new();
        let mut git_dependencies = BTreeSet::from_iter(own.git_dependencies());
        for name in &profiles {
            let profile = policy.profile(name).map_err(BadInput)?;
            let choice =
                PinChoice { choice: ProfileChoice { profile: name.clone() }, lockfiles: own_files.to_vec() };
            let (listing, mut pins) = lockfile_review::trusted_pins(settings, state, file, &choice)?;
            pins.extend(own, &profile.packages);
            // On an appliance, each sandbox may bring pins of its own.
            let may_have_others = profile.packages.records_unpinned || one.is_none();
            package_configs
                .by_profile
                .insert(name.clone(), packages::gather(file, state, profile, pins, may_have_others)?);
            git_dependencies.extend(listing.git_dependencies());
            lockfiles.extend(listing.files);
        }
        let mut credentials = credentials_of_all(Role::Control, policy, &profiles, is_replay);
        // A mount or a secret manager that hangs must not keep a tighter policy out, so such a credential keeps its value.
        credentials.retain(|credential| {
            let Some((_, held)) = in_force.filter(|(policy, _)| policy.credentials.contains(credential))
            else {
                return true;
            };
            !held.renewals.contains_key(&credential.name) && !is_hanging(credential, file.folder())
        });
        let secrets = file.secrets(settings, state, &credentials)?;
        let scrubbed = profiles
            .iter()
            .filter_map(|name| policy.profiles.get(name))
            .flat_map(|profile| profile.fetch_credentials());
        for name in secrets.only(scrubbed).short_ones() {
            console::note(format_args!(
                "the credential `{name}` has under 8 characters, so ordinary text in responses will be masked too"
            ));
        }
        Ok(Self { profiles, package_configs, secrets, lockfiles, git_dependencies, is_replay })
    }

    /// `others` are further addresses of Outgate's own.
    pub fn config(
        &self,
        file: &PolicyFile,
        listeners: ListenerPlan,
        advertise: Listen<Vec<IpAddr>>,
        others: &[SocketAddr],
    ) -> Result<ConfigSnapshot> {
        let pins = self.package_configs.by_profile.values().map(|package_config| package_config.pins.count());
        let mut detail = Detail::default()
            .with(field::POLICY_FILE, &file.path)
            .with(field::LOCKFILES, digests_of(&self.lockfiles))
            .with(field::POLICY_SHA256, sha256_hex(&file.bytes))
            .with(field::PINS, pins.sum::<usize>());
        if !self.git_dependencies.is_empty() {
            detail.set(field::GIT_DEPENDENCIES, Vec::from_iter(self.git_dependencies.iter().cloned()));
        }
        let own = listeners.sockets.all().filter_map(Socket::address).chain(others.iter().copied());
        Ok(ConfigSnapshot {
            policy: file.text.clone(),
            policy_file: file.path.clone(),
            profiles: self.profiles.clone(),
            is_replay: self.is_replay,
            secrets: self.secrets.clone(),
            package_configs: serde_json::value::to_raw_value(&self.package_configs)?,
            detail,
            host_network: outgate_control::survey(&file.policy, file.folder(), own.collect())?,
            tls_identity: tls_identity(file, &listeners.sockets)?,
            sockets: listeners.sockets,
            fetch_listeners: listeners.fetch,
            advertise,
        })
    }
}

impl ListenerPlan {
    /// Those behind the policy's `[listen]` table.
    pub(crate) fn of_listen(file: &PolicyFile, profiles: &[String]) -> Result<Self> {
        let policy = &file.policy;
        let token_sha256 = file.token()?.map(|token| sha256_hex(token.as_bytes()));
        let mut listen = policy.listen.clone();
        let mut listeners = FetchListeners { token_sha256, ..FetchListeners::default() };
        let mut tcp_hosts = BTreeMap::<_, BTreeSet<_>>::new();
        for (host, ports) in profiles
            .iter()
            .filter_map(|name| policy.profiles.get(name))
            .flat_map(|profile| profile.tcp_hosts())
        {
            tcp_hosts.entry(host).or_default().extend(ports);
        }
        for (host, ip) in &policy.tcp_addresses {
            let Some(ports) = tcp_hosts.get(host) else { continue };
            listeners.tcp_hosts.push((host.to_string(), *ip));
            // The host's other rules are reached at this address too.
            for port in ports.iter().copied().chain(policy.listen.fetch.iter().map(SocketAddr::port)) {
                let takes_it = |known: &SocketAddr| {
                    known.port() == port
                        && (known.ip() == *ip
                            || known.ip().is_unspecified() && (known.is_ipv6() || ip.is_ipv4()))
                };
                if port != 0 && !listen.fetch.iter().any(takes_it) {
                    listen.fetch.push(SocketAddr::new(*ip, port));
                }
            }
        }
        let mut sockets =
            listen.map(|addresses| addresses.iter().copied().map(Socket::Tcp).collect::<Vec<_>>());
        sockets.dns =
            listen.dns.iter().flat_map(|address| [Socket::Udp(*address), Socket::Tcp(*address)]).collect();
        for (own, address) in sockets
            .each_mut()
            .into_iter()
            .zip(policy.tls_listeners.iter().flat_map(|tls| tls.addresses.each()))
        {
            own.extend(address.map(Socket::Tls));
        }
        Ok(Self { sockets, fetch: listeners })
    }

    pub fn advertised(&self, policy: &Policy, kind: Kind) -> Listen<Vec<IpAddr>> {
        let mut shared = self.sockets.map(|sockets| {
            sockets
                .iter()
                .filter(|socket| !matches!(socket, Socket::Tls(_)))
                .filter_map(|socket| socket.address())
                .collect::<Vec<_>>()
        });
        let is_for_one_host = |ip| {
            self.fetch.tcp_hosts.iter().any(|(_, own)| *own == ip)
                && !policy.listen.fetch.iter().any(|address| !kind.is_inside() && address.ip() == ip)
        };
        shared.fetch.retain(|address| !is_for_one_host(address.ip()));
        advertised(&if kind.is_inside() { Listen::default() } else { policy.advertise.clone() }, &shared)
    }
}

/// The operator's certificate, if there is a TLS port to use it on.
fn tls_identity(file: &PolicyFile, sockets: &Listen<Vec<Socket>>) -> Result<Option<Identity>> {
    let files = file.policy.tls_listeners.as_ref().and_then(|tls| tls.files.as_ref());
    let Some((certificate, key)) =
        files.filter(|_| sockets.all().any(|socket| matches!(socket, Socket::Tls(_))))
    else {
        return Ok(None);
    };
    let read = |name, path| read_input(name, &file.folder().join(path));
    let identity =
        Identity::from_pem(read("listen.tls.certificate", certificate)?, read("listen.tls.key", key)?);
    let unusable = |error| {
        BadInput(format!("listen.tls can't use its certificate and key: {error}; give a pair in PEM"))
    };
    Ok(Some(identity.map_err(unusable)?))
}

/// What the policy states, or else where each broker listens.
pub fn advertised(stated: &Listen<Vec<IpAddr>>, listening: &Listen<Vec<SocketAddr>>) -> Listen<Vec<IpAddr>> {
    let choose = |stated: &Vec<IpAddr>, listening: &Vec<SocketAddr>| {
        let mut addresses = stated.clone();
        for ip in listening.iter().filter(|_| stated.is_empty()).flat_map(|address| reachable(address.ip())) {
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

/// No client can connect to `0.0.0.0` or `::`, so the host's first address of each family that the
/// listener takes stands in for it.
fn reachable(ip: IpAddr) -> Vec<IpAddr> {
    if !ip.is_unspecified() {
        return vec![ip];
    }
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let usable = || {
        interfaces
            .iter()
            .filter(|known| !known.is_loopback() && !known.is_link_local())
            .map(|known| known.ip())
    };
    let ipv6 = usable().find(|known| known.is_ipv6() && ip.is_ipv6());
    let ipv4 = usable().find(IpAddr::is_ipv4).or(ipv6.is_none().then_some(Ipv4Addr::LOCALHOST.into()));
    ipv4.into_iter().chain(ipv6).collect()
}

fn digests_of(files: &lockfile_review::Files) -> BTreeMap<PathBuf, String> {
    files.iter().map(|(path, bytes)| (path.clone(), sha256_hex(bytes))).collect()
}

/// What `control` is given of a sandbox's own lockfiles: a pins file made of them, and each one's digest.
pub(crate) fn own_pins(listing: &Listing) -> (Option<String>, BTreeMap<PathBuf, String>) {
    let pins = (!listing.files.is_empty()).then(|| PinsFile::of(listing).to_string());
    (pins, digests_of(&listing.files))
}
