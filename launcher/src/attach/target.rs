//! The sandbox that `attach` was pointed at.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use ipnet::IpNet;
use outgate_control::BadInput;
use outgate_fence::{Inside, Interfaces, Namespace, Socket};
use outgate_policy::{Listen, Policy};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::trust_store::TrustStoreEdit;
use crate::config::ListenerPlan;
use crate::console;
use crate::network::{self, Network};
use crate::options::Attach;
use crate::trust::Roots;

pub(super) struct Target {
    namespace: Namespace,
    pub(super) process: Option<Inside>,
    /// How the operator named it.
    pub(super) name: String,
    path: PathBuf,
    pidfd: Option<OwnedFd>,
    interfaces: Interfaces,
    is_linked: bool,
    trust_store: Option<TrustStoreEdit>,
}

/// The brokers' sockets for one sandbox, and the namespace in which more can be bound.
pub(super) struct Listeners {
    /// In the order of the [`ListenerPlan`] that they were bound for.
    pub(super) descriptors: Vec<OwnedFd>,
    pub(super) gateway: Arc<Namespace>,
}

impl Target {
    /// It refuses one that has another way out.
    pub(super) fn find(options: &Attach) -> Result<Self> {
        let pid = options.pid.and_then(Pid::from_raw);
        let path = options
            .netns
            .clone()
            .unwrap_or_else(|| format!("/proc/{}/ns/net", options.pid.unwrap_or(0)).into());
        let name = options.pid.map_or_else(|| path.display().to_string(), |pid| format!("process {pid}"));
        let explained = |error: io::Error| explain(&name, &error);
        // Before the namespace is opened, so that the number can't have gone to another process in between.
        let pidfd = pid
            .map(|pid| pidfd_open(pid, PidfdFlags::empty()))
            .transpose()
            .map_err(|error| explained(error.into()))?;
        let namespace = Namespace::at(&path).map_err(explained)?;
        if namespace.is_at(Path::new("/proc/self/ns/net")) {
            bail!(BadInput(format!(
                "{name} is in Outgate's own network; start it with none, as with `docker run --network none`"
            )));
        }
        let mut interfaces = namespace.interfaces().map_err(explained)?;
        if let found @ [_, ..] = &interfaces.ways_out()?[..] {
            bail!(BadInput(format!(
                "{name} has another way out, by {}; start it with only loopback, as with `docker run --network none`",
                found.join(", ")
            )));
        }
        let target = Self {
            namespace,
            process: pid.map(Inside),
            name,
            path,
            pidfd,
            interfaces,
            is_linked: false,
            trust_store: None,
        };
        if target.has_ended() {
            bail!(BadInput(format!("{} has ended", target.name)));
        }
        Ok(target)
    }

    /// Binds the sockets of `listeners`: the resolver's on the sandbox's own loopback, and the others in a gateway.
    ///
    /// The policy's `[listen]` addresses on loopback are added where they are free, so that the settings of a
    /// plain `env` work too.
    pub(super) fn listen(&mut self, listeners: &mut ListenerPlan, policy: &Policy) -> Result<Listeners> {
        let explained = |error: io::Error| explain(&self.name, &error);
        self.namespace.raise_loopback().map_err(explained)?;
        // First, since whoever has the resolver's port has the sandbox.
        let resolver = self.namespace.bind(&listeners.sockets.dns)?.into_iter().collect::<io::Result<_>>();
        let resolver = resolver.map_err(|error| {
            BadInput(format!(
                "{}: {error}; it is attached already, or has a name server of its own",
                self.name
            ))
        })?;
        let ranges = Network::default().broker_ranges();
        let gateway = self.namespace.make_gateway(ranges.clone(), false).map_err(explained)?;
        self.is_linked = true;

        let in_gateway = |sockets| gateway.bind(sockets)?.into_iter().collect::<io::Result<Vec<_>>>();
        let mut bound = Listen {
            dns: resolver,
            fetch: in_gateway(&listeners.sockets.fetch)?,
            packages: in_gateway(&listeners.sockets.packages)?,
            upload: in_gateway(&listeners.sockets.upload)?,
        };
        let is_on_own_loopback = |address: &&SocketAddr| {
            let is_routed =
                |(ip, prefix): &(IpAddr, u8)| IpNet::new_assert(*ip, *prefix).contains(&address.ip());
            address.ip().is_loopback() && address.port() != 0 && !ranges.iter().any(is_routed)
        };
        let usual = policy.listen.map(|all| Vec::from_iter(all.iter().filter(is_on_own_loopback).copied()));
        let mut wanted = usual.map(|addresses| Vec::from_iter(addresses.iter().copied().map(Socket::Tcp)));
        wanted.dns.extend(usual.dns.iter().copied().map(Socket::Udp));
        let brokers = listeners.sockets.each_mut().into_iter().zip(bound.each_mut()).zip(wanted.each());
        for ((sockets, descriptors), wanted) in brokers {
            for (socket, descriptor) in wanted.iter().zip(self.namespace.bind(wanted)?) {
                if let Ok(descriptor) = descriptor {
                    sockets.push(*socket);
                    descriptors.push(descriptor);
                }
            }
        }
        let descriptors = bound.each_mut().into_iter().flat_map(std::mem::take).collect();
        Ok(Listeners { descriptors, gateway: Arc::new(gateway) })
    }

    /// The number by which the sandbox's processes are found.
    pub(super) fn namespace_number(&self) -> Option<u64> {
        self.path.metadata().ok().map(|found| found.ino())
    }

    /// Returns whether it could be given both the resolver and the roots.
    pub(super) fn give_settings(&mut self, roots: Roots) -> bool {
        let note = |error: &dyn std::fmt::Display| {
            console::note(format_args!(
                "not all of its files could be replaced: {error}; it needs `nameserver {}` and the settings of `outgate env --attach`",
                network::ATTACHED_RESOLVER
            ))
        };
        let Some(process) = self.process else {
            note(&"no process was named");
            return false;
        };
        let resolv_conf = network::resolv_conf(network::ATTACHED_RESOLVER);
        let covered = self.namespace.cover(process, Path::new("/etc/resolv.conf"), resolv_conf);
        let edited = TrustStoreEdit::apply(&self.namespace, process, roots);
        let edited = edited.map(|edit| self.trust_store = Some(edit));
        covered.and(edited).inspect_err(|error| note(error)).is_ok()
    }

    /// Takes Outgate's CA out of its trust store.
    pub(super) fn restore_trust_store(&mut self) {
        if let Some(Err(error)) = self.trust_store.take().map(TrustStoreEdit::undo) {
            console::note(format_args!(
                "Outgate's CA may still be in the trust store of {}: {error}",
                self.name
            ));
        }
    }

    fn has_ended(&self) -> bool {
        match &self.pidfd {
            Some(pidfd) => {
                rustix::event::poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default()))
                    .is_ok_and(|ready| ready > 0)
            }
            None => !self.namespace.is_at(&self.path),
        }
    }

    pub(super) fn ending(&mut self) -> Option<Ending> {
        match self.interfaces.ways_out() {
            _ if self.has_ended() => Some(Ending::Ended),
            Ok(found) if found.is_empty() => None,
            found => {
                Some(Ending::Exposed(found.map_or_else(|error| error.to_string(), |found| found.join(", "))))
            }
        }
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        self.restore_trust_store();
        if self.is_linked
            && let Err(error) = self.namespace.remove_gateway()
        {
            console::note(format_args!("{} keeps a link that leads nowhere: {error}", self.name));
        }
    }
}

pub(super) enum Ending {
    Ended,
    Exposed(String),
    Expired,
    Signalled,
    Closed,
}

fn explain(name: &str, error: &io::Error) -> BadInput {
    BadInput(match error.kind() {
        io::ErrorKind::PermissionDenied => format!(
            "{name}: {error}\nthis takes CAP_SYS_ADMIN and CAP_NET_ADMIN over its namespace, and for --pid CAP_SYS_PTRACE; \
             run it as root, or as the user who started a rootless container"
        ),
        _ => format!("{name}: {error}; name a process or a network namespace of a sandbox that is running"),
    })
}
