//! The container that owns a sandbox's network namespace, as a pod's pause container does.
//!
//! It runs this very program in an empty image, and binds the brokers' sockets on request. So whoever
//! may use Docker can use `run --image`, without being root, and no code of the user's image is privileged.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use outgate_control::BadInput;
use outgate_fence::{HOLD_COMMAND, Namespace, Socket};
use outgate_trace::SandboxId;
use rustix::event::{PollFd, PollFlags, Timespec};
use tempfile::TempDir;

use super::docker::{self, Container};
use super::files::bind_mount;
use crate::config::ListenerPlan;
use crate::handover::publish;
use crate::network::{self, Network};

const EMPTY_IMAGE: &str = "outgate-empty:1";
/// Two blocks of zeros are a tar archive with nothing in it.
const EMPTY_ARCHIVE: [u8; 1024] = [0; 1024];
const START_TIMEOUT_SECONDS: u32 = 30;
/// What a binary that isn't static needs of the host's.
const LIBRARIES: [&str; 6] = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/nix/store", "/etc/ld.so.cache"];
const FLAGS: [&str; 10] = [
    "--network=none",
    "--read-only",
    "--cap-drop=ALL",
    // To make the gateway namespace and its link, and to open the brokers' sockets there.
    "--cap-add=SYS_ADMIN",
    "--cap-add=NET_ADMIN",
    "--cap-add=NET_BIND_SERVICE",
    "--cap-add=NET_RAW",
    "--security-opt=no-new-privileges",
    // SELinux would keep it from the host's files and from the launcher's socket.
    "--security-opt=label=disable",
    "--entrypoint=/outgate",
];

pub(super) struct PauseContainer {
    namespace: Namespace,
    container: Container,
    /// It has the socket, and the sandbox's `resolv.conf`.
    folder: TempDir,
}

impl PauseContainer {
    pub(super) fn start(id: &SandboxId) -> Result<Self> {
        if docker::image_id(EMPTY_IMAGE).is_err() {
            docker::call(&["import", "-", EMPTY_IMAGE], &EMPTY_ARCHIVE)?;
        }
        let folder = tempfile::Builder::new()
            .prefix("outgate-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir()?;
        publish(folder.path(), "resolv.conf", network::resolv_conf(network::FENCED_RESOLVER))?;
        let socket = folder.path().join("socket");
        let listener = UnixListener::bind(&socket)?;
        // The folder keeps others out. The holder's root may be any user of the host.
        fs::set_permissions(&socket, Permissions::from_mode(0o666))?;

        let mut flags = Vec::from(FLAGS.map(OsString::from));
        flags.push(bind_mount(&std::env::current_exe()?, Path::new("/outgate"), true)?);
        flags.push(bind_mount(&socket, Path::new("/socket"), true)?);
        if !cfg!(target_feature = "crt-static") {
            for path in LIBRARIES.map(Path::new).into_iter().filter(|path| path.exists()) {
                flags.push(bind_mount(path, path, true)?);
            }
        }
        let start = || {
            let container =
                Container::create(id, flags, EMPTY_IMAGE, &[HOLD_COMMAND.into(), "/socket".into()])?;
            docker::call(&["start", &container.name], &[])?;
            let namespace = Namespace::of_holder(accept(&listener, &container)?)?;
            anyhow::Ok((container, namespace))
        };
        let (container, namespace) = start().map_err(|error| {
            BadInput(format!(
                "the container's network can't be made: {error}\n--image needs an engine on this machine's own kernel and files, \
                 so not Docker Desktop or a remote one; with those, use deploy/compose"
            ))
        })?;
        Ok(Self { namespace, container, folder })
    }

    pub(super) fn name(&self) -> &str {
        &self.container.name
    }

    /// `None` unless this user may look at the holder, as root may.
    pub(super) fn namespace_number(&self) -> Option<u64> {
        let pid = docker::call(&["inspect", "--format={{.State.Pid}}", self.name()], &[]).ok()?;
        outgate_fence::network_namespace_of(rustix::process::Pid::from_raw(
            String::from_utf8_lossy(&pid).trim().parse().ok()?,
        )?)
        .ok()
    }

    /// A file on the host that names the brokers' resolver.
    pub(super) fn resolv_conf(&self) -> PathBuf {
        self.folder.path().join("resolv.conf")
    }

    /// Opens the sockets of `listeners`, in their order. Also returns the gateway, where a reload can bind more.
    pub(super) fn listen(
        &self,
        network: &Network,
        listeners: &ListenerPlan,
        published: &[OwnedFd],
    ) -> Result<(Vec<OwnedFd>, Arc<Namespace>)> {
        let gateway = self.namespace.make_gateway(network.broker_ranges(), true)?;
        let mut descriptors = Vec::new();
        for socket in listeners.sockets.all() {
            let opened = match socket {
                Socket::Visits => vec![self.namespace.publish(published)],
                Socket::Forwarded(_) | Socket::Rejections(_) => self.namespace.bind(&[socket])?,
                Socket::Tcp(_) | Socket::Udp(_) | Socket::Tls(_) => gateway.bind(&[socket])?,
            };
            descriptors.extend(opened.into_iter().collect::<std::io::Result<Vec<_>>>()?);
        }
        Ok((descriptors, Arc::new(gateway)))
    }
}

/// Waits for the holder to connect, or to die.
fn accept(listener: &UnixListener, container: &Container) -> Result<UnixStream> {
    let second = Timespec { tv_sec: 1, tv_nsec: 0 };
    for _ in 0..START_TIMEOUT_SECONDS {
        if rustix::event::poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&second))? > 0 {
            return Ok(listener.accept()?.0);
        }
        if !container.state()?.is_running {
            break;
        }
    }
    bail!("its holder exited with {}", container.stop()?.code)
}
