//! The kernel's side of Outgate: the namespaces around a sandbox, and the confinement of a broker.

mod capacity;
mod cgroup;
mod channel;
mod confine;
mod container_files;
mod guard;
mod helper;
mod init;
mod inside;
mod interfaces;
mod layout;
mod mounts;
mod namespace;
mod nesting;
mod netlink;
mod network;
mod paths;
mod plan;
mod privileges;
mod processes;
mod publish;
mod rejections;
mod root;
mod sandbox;
mod seccomp;
mod socket;
mod socket_owners;
mod streams;
mod supervise;
#[allow(unsafe_code)]
mod sys;
mod terminal;
mod throttle;
mod usage;

use std::fmt::Display;
use std::io;

pub use capacity::{Capacity, MemoryLimit};
pub use cgroup::ControlGroup;
pub use channel::{Channel, LOG_FORMAT_VARIABLE, LOG_VARIABLE};
pub use confine::{Confinement, Needs, confine, raise_open_file_limit};
pub use helper::{ENTER_COMMAND, HOLD_COMMAND, hold_network, work_inside};
pub use init::init;
pub use inside::{Inside, reopen_regular_file};
pub use interfaces::Interfaces;
pub use namespace::Namespace;
pub use network::{LOCAL_IPV6, SANDBOX_ADDRESSES, has_ipv6, is_link_to_brokers};
pub use paths::{host_sockets, links_on_the_way, read_lockfile};
pub use plan::{Files, Limits, Mount, OWN_FOLDER, Plan, Source, Start, TEMPORARY_FOLDERS};
pub use processes::{SandboxProcess, kill_processes_since, network_namespace_of, processes_in, uptime};
pub use publish::{Visit, receive_visit};
pub use rejections::{Rejection, RejectionKind};
pub use sandbox::{Ended, Handles, INIT_COMMAND, Observations, Report, Sandbox};
pub use socket::Socket;
pub use socket_owners::{SocketOwner, SocketOwners};
pub use sys::keep_descriptors_private;
pub use sys::return_large_blocks;
pub use throttle::{MAX_THROTTLED, THROTTLE_FACTOR, is_queue_half_full, throttle_senders};

/// Says which step failed, since an errno alone helps nobody.
trait Doing<T> {
    fn doing(self, step: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, step: impl Display) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), format!("could not {step}: {error}"))
        })
    }
}
