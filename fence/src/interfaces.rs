//! The interfaces of a network namespace, and which of them could lead out of it.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, OwnedFd};

use crate::{network, sys};

/// A kernel with these modules puts one of each in every namespace. They lead nowhere while they are down.
const IDLE_TUNNELS: [&str; 9] =
    ["tunl0", "sit0", "gre0", "gretap0", "erspan0", "ip_vti0", "ip6_vti0", "ip6tnl0", "ip6gre0"];

/// A namespace's list of interfaces, which stays up to date.
pub struct Interfaces {
    pub(crate) list: File,
    /// For questions about one of them.
    pub(crate) socket: OwnedFd,
}

impl Interfaces {
    pub fn here() -> io::Result<Self> {
        Ok(Self { list: File::open("/proc/self/net/dev")?, socket: network::query_socket()? })
    }

    /// All but loopback and the link to the brokers, whether or not they are up.
    pub fn ways_out(&mut self) -> io::Result<Vec<String>> {
        let mut table = String::new();
        self.list.rewind().and_then(|()| self.list.read_to_string(&mut table))?;
        let names = table.lines().filter_map(|line| Some(line.split_once(':')?.0.trim()));
        let socket = self.socket.as_fd();
        let leads_nowhere = |name: &str| {
            name == "lo"
                || network::leads_to_gateway(socket, name)
                || (IDLE_TUNNELS.contains(&name) && sys::is_down(socket, name))
        };
        Ok(names.filter(|name| !leads_nowhere(name)).map(str::to_owned).collect())
    }
}
