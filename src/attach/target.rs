//! The sandbox that `attach` was pointed at.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use outgate_control::BadInput;
use outgate_fence::{Inside, Interfaces, Namespace, Socket};
use outgate_policy::{Listen, Policy};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::cli::Attach;
use crate::edition::Doors;
use crate::{network, output};

pub(super) struct Target {
    pub(super) namespace: Arc<Namespace>,
    pub(super) process: Option<Inside>,
    /// How the operator named it.
    pub(super) name: String,
    path: PathBuf,
    pidfd: Option<OwnedFd>,
    interfaces: Interfaces,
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
        let target =
            Self { namespace: Arc::new(namespace), process: pid.map(Inside), name, path, pidfd, interfaces };
        if target.has_ended() {
            bail!(BadInput(format!("{} has ended", target.name)));
        }
        Ok(target)
    }

    /// The policy's `[listen]` addresses on loopback are added where they are free, so that the settings of a
    /// plain `env` work too.
    pub(super) fn listen(&self, doors: &mut Doors, policy: &Policy) -> Result<Vec<OwnedFd>> {
        self.namespace.raise_loopback().map_err(|error| explain(&self.name, &error))?;
        let usual: Listen<Vec<_>> = policy
            .listen
            .map(|all| all.iter().filter(|at| at.ip().is_loopback() && at.port() != 0).copied().collect());
        let mut wanted = usual.map(|addresses| Vec::from_iter(addresses.iter().copied().map(Socket::Tcp)));
        wanted.dns.extend(usual.dns.iter().copied().map(Socket::Udp));

        let mut descriptors = Vec::new();
        for (sockets, wanted) in doors.sockets.each_mut().into_iter().zip(wanted.each()) {
            let extra: Vec<_> = wanted.iter().filter(|socket| !sockets.contains(socket)).copied().collect();
            let all = [&sockets[..], &extra].concat();
            for (socket, bound) in all.iter().zip(self.namespace.bind(&all)?) {
                match (bound, extra.contains(socket)) {
                    (Ok(descriptor), is_extra) => {
                        descriptors.push(descriptor);
                        sockets.extend(is_extra.then_some(*socket));
                    }
                    (Err(_), true) => {}
                    (Err(error), false) => bail!(BadInput(format!(
                        "{}: {error}; it is attached already, or a server of its own must listen on 127.0.0.1 and not on 0.0.0.0",
                        self.name
                    ))),
                }
            }
        }
        Ok(descriptors)
    }

    /// Returns whether its resolver and its system's roots could be replaced.
    pub(super) fn give_settings(&self, roots: &str) -> bool {
        let files = vec![
            (vec!["/etc/resolv.conf".into()], network::resolv_conf(network::ATTACHED_RESOLVER)),
            (outgate_control::USUAL_BUNDLES.map(PathBuf::from).into(), roots.to_owned()),
        ];
        let covered = self.process.map_or(Err(io::Error::other("no process was named")), |process| {
            self.namespace.cover(process, files)
        });
        let note = |error: &io::Error| {
            output::note(format_args!(
                "not all of its files could be replaced, since {error}; it needs `nameserver {}` and the settings of `outgate env --attach`",
                network::ATTACHED_RESOLVER
            ))
        };
        covered.inspect_err(note).is_ok()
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
