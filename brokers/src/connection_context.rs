//! The context of the connection or packet that a task is working for.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use outgate_policy::Refusal;
use outgate_trace::Entry;
use tokio_util::sync::CancellationToken;

use crate::ClientHandle;
use crate::local_users::OtherUser;
use crate::process_lookup::Process;

tokio::task_local! {
    static CURRENT: ConnectionContext;
}

/// The default one is for work that no connection waits on.
#[derive(Clone, Default)]
pub(crate) struct ConnectionContext(Arc<Known>);

#[derive(Default)]
struct Known {
    peer: Option<IpAddr>,
    process: Option<Process>,
    other_user: OnceLock<OtherUser>,
    connection: Option<ClientHandle>,
    cut: CancellationToken,
    cause: OnceLock<Refusal>,
}

impl ConnectionContext {
    /// `cut` is the sandbox's, which cuts all of its callers.
    pub(crate) fn new(
        peer: IpAddr,
        process: Option<Process>,
        connection: Option<ClientHandle>,
        cut: &CancellationToken,
    ) -> Self {
        let (peer, cut) = (Some(peer), cut.child_token());
        Self(Arc::new(Known { peer, process, connection, cut, ..Known::default() }))
    }

    pub(crate) fn current() -> Option<Self> {
        CURRENT.try_with(Self::clone).ok()
    }

    /// `None` if it was cut first.
    pub(crate) async fn attend<F: Future>(self, work: F) -> Option<F::Output> {
        let cut = self.0.cut.clone();
        tokio::select! {
            biased;
            () = cut.cancelled() => None,
            done = CURRENT.scope(self, work) => Some(done),
        }
    }

    /// For a task that something else ends.
    pub(crate) fn lend<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }

    pub(crate) fn attend_now<T>(&self, work: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope(self.clone(), work)
    }

    pub(crate) fn cut(&self, cause: Refusal) {
        _ = self.0.cause.set(cause);
        self.0.cut.cancel();
    }

    /// Why it alone was cut.
    pub(crate) fn cause(&self) -> Option<Refusal> {
        self.0.cause.get().cloned()
    }

    pub(crate) fn set_other_user(&self, user: OtherUser) {
        _ = self.0.other_user.set(user);
    }

    pub(crate) fn other_user(&self) -> Option<OtherUser> {
        self.0.other_user.get().copied()
    }

    pub(crate) fn peer(&self) -> Option<IpAddr> {
        self.0.peer
    }

    pub(crate) fn has_hung_up(&self) -> bool {
        self.0.connection.as_ref().is_some_and(ClientHandle::has_hung_up)
    }

    /// Adds the calling process, where that is being asked after.
    pub(crate) fn attribute(mut entry: Entry) -> Entry {
        _ = CURRENT.try_with(|caller| {
            if let Some(Process { pid, executable }) = &caller.0.process {
                entry.set("pid", *pid);
                entry.set("executable", outgate_trace::shorten(executable.clone()));
            }
        });
        entry
    }
}
