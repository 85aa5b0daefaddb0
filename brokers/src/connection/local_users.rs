//! Checks which local user a client of `up --sandbox` is, since the machine's other users can reach its listeners too.

use std::net::SocketAddr;

use outgate_fence::{SocketOwner, SocketOwners};
use outgate_policy::{Policy, Reason, Refusal};
use outgate_trace::LogError;
use parking_lot::Mutex;

pub(crate) struct LocalUsers {
    own: u32,
    /// `None` on a kernel that can't be asked.
    owners: Option<Mutex<SocketOwners>>,
}

/// A client on this machine that is neither the brokers' user nor root.
#[derive(Clone, Copy)]
pub(crate) enum OtherUser {
    Known(u32),
    Unknown,
}

impl LocalUsers {
    /// Call it before the broker is confined.
    pub(crate) fn open() -> Self {
        Self {
            own: rustix::process::geteuid().as_raw(),
            owners: SocketOwners::open()
                .or_log("this kernel can't say which user has a socket")
                .map(Mutex::new),
        }
    }

    /// `None` too for a client on another machine, or in a container with a network of its own.
    pub(crate) fn other_user(&self, client: SocketAddr, server: SocketAddr) -> Option<OtherUser> {
        match self.owners.as_ref().map(|owners| owners.lock().owner(client, server)) {
            Some(Ok(SocketOwner::User(user))) => {
                (user != self.own && user != 0).then_some(OtherUser::Known(user))
            }
            Some(Ok(SocketOwner::Closed)) => Some(OtherUser::Unknown),
            _ => (client.ip().is_loopback() || client.ip() == server.ip()).then_some(OtherUser::Unknown),
        }
    }
}

impl OtherUser {
    /// Whether it may be served by a broker that holds a credential.
    pub(crate) fn check(self, policy: &Policy) -> Result<(), Refusal> {
        let (who, fix) = match self {
            Self::Known(user) if policy.other_users.contains(&user) => return Ok(()),
            Self::Known(user) => {
                (format!("user {user}"), format!("if that is the sandbox's, add {user} to listen.users"))
            }
            Self::Unknown => ("a user who can't be told".to_owned(), "set listen.token_file".to_owned()),
        };
        let message = format!(
            "the client runs as {who}, and this broker's credentials are for the user who started it"
        );
        Err(Refusal::new(Reason::OtherUser, message, fix).by("listen.users"))
    }
}
