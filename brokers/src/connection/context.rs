//! Who sent a request, and the signal that cancels the work for it.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use outgate_link::Process;
use outgate_net::AbortCondition;
use outgate_policy::{Reason, Refusal};
use outgate_trace::{Entry, field};
use tokio_util::sync::CancellationToken;

use super::handle::ClientHandle;
use super::local_users::OtherUser;
use crate::access::Access;

/// Who sent a request, and the means to cancel the work for it. Every permit and refusal takes one.
#[derive(Clone)]
pub struct ConnectionContext(Arc<Shared>);

/// What is known of a client.
pub(crate) struct Peer {
    pub(crate) address: IpAddr,
    /// Known only under `--processes`.
    pub(crate) process: Option<Process>,
    pub(crate) other_user: Option<OtherUser>,
    /// `None` for a packet.
    pub(crate) connection: Option<ClientHandle>,
}

impl Peer {
    pub(crate) fn at(address: IpAddr) -> Self {
        Self { address, process: None, other_user: None, connection: None }
    }
}

struct Shared {
    peer: Peer,
    access: Arc<Access>,
    cancellation: CancellationToken,
    /// Why this connection alone was cut.
    cause: OnceLock<Refusal>,
}

impl ConnectionContext {
    /// It is cut by the next withdrawal of `access`.
    pub(crate) fn new(peer: Peer, access: &Arc<Access>) -> Self {
        let cancellation = access.child_token();
        Self(Arc::new(Shared { peer, access: access.clone(), cancellation, cause: OnceLock::new() }))
    }

    pub(crate) fn peer(&self) -> &Peer {
        &self.0.peer
    }

    /// Runs `work`, and drops it if the connection is cut first.
    pub(crate) async fn run_until_cut<F: Future>(self, work: F) -> Option<F::Output> {
        tokio::select! {
            biased;
            () = self.0.cancellation.cancelled() => None,
            done = work => Some(done),
        }
    }

    /// Cuts this connection alone.
    pub(crate) fn cut(&self, cause: Refusal) {
        self.0.cause.get_or_init(|| cause);
        self.0.cancellation.cancel();
    }

    /// Why this connection alone was cut, if it was.
    pub(crate) fn cause(&self) -> Option<Refusal> {
        self.0.cause.get().cloned()
    }

    pub(crate) fn has_hung_up(&self) -> bool {
        self.0.peer.connection.as_ref().is_some_and(ClientHandle::has_hung_up)
    }

    /// Adds the calling process to an event, if that is known.
    pub(crate) fn attribute(&self, mut entry: Entry) -> Entry {
        if let Some(Process { pid, executable }) = &self.0.peer.process {
            entry.set(field::PID, *pid);
            entry.set(field::EXECUTABLE, outgate_trace::shorten(executable.clone()));
        }
        entry
    }

    pub(crate) fn abort_condition(&self) -> Arc<dyn AbortCondition> {
        self.0.clone()
    }
}

impl AbortCondition for Shared {
    fn must_abort(&self) -> bool {
        let cause = self.cause.get().cloned().or_else(|| self.access.withdrawal());
        // A command may well exit as soon as it has sent its last byte.
        cause.is_some_and(|cause| cause.reason != Reason::SandboxClosed)
    }
}
