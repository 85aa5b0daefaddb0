//! The trait that each broker implements, and the context that the runtime gives it.

use std::io;
use std::net::IpAddr;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::{Arc, Weak};

use outgate_link::{FetchListeners, PinsText};
use outgate_net::{Dialler, Vault};
use outgate_policy::{Listen, Refusal};
use outgate_trace::Event;
use parking_lot::RwLock;
use serde::de::DeserializeOwned;

use crate::refusals::closed;
use crate::{BrokerSpec, Certificates, Client, ConnectionContext, Recheck, Rejection, SandboxView};

/// One broker's work for one sandbox, under one profile of one policy.
pub trait Service: Send + Sync + Sized + 'static {
    const SPEC: &BrokerSpec;

    /// What it rebuilds from the trace after a restart.
    type History: Default;
    /// Its own configuration, which comes with a policy and serves every sandbox.
    type Config: DeserializeOwned + Send + Sync;

    fn replay(history: &mut Self::History, event: &Event);

    fn open(context: Context<Self>, config: &Self::Config, history: Self::History) -> io::Result<Self>;

    /// Its successor after a switch or a reload, which goes on with all that the sandbox has used up.
    fn renew(&self, context: Context<Self>, config: &Self::Config) -> io::Result<Self>;

    fn sandbox(&self) -> &Arc<SandboxView>;

    /// [`Context::current`].
    fn current(&self) -> &CurrentService<Self>;

    /// The sandbox has gone quiet, so drop what can be had again.
    fn rest(&self) {}

    fn serve(self: Arc<Self>, client: Client) -> impl Future<Output = ()> + Send;

    fn answer_datagram(self: Arc<Self>, _context: &ConnectionContext, _packet: &[u8]) -> Datagram {
        Datagram::Now(None)
    }

    /// The sandbox tried to reach an address where nothing listens, and the kernel turned it away.
    fn note_rejection(&self, _context: &ConnectionContext, _rejection: Rejection) {}

    /// The kernel now drops most of the packets from `sender`, which filled a shared socket's queue.
    fn note_flood(&self, _context: &ConnectionContext, _sender: IpAddr) {}

    /// The service that is in force now. A connection outlives a switch, so each of its requests goes to this.
    fn latest(self: &Arc<Self>) -> Arc<Self> {
        self.current().get().unwrap_or_else(|| self.clone())
    }
}

/// A reference to the service that is in force for a sandbox, which follows each switch and reload.
pub struct CurrentService<S>(Arc<RwLock<Weak<S>>>);

impl<S> Default for CurrentService<S> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<S> Clone for CurrentService<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S: Send + Sync + 'static> CurrentService<S> {
    /// `None` once the sandbox has been closed.
    pub(crate) fn get(&self) -> Option<Arc<S>> {
        self.0.read().upgrade()
    }

    pub(crate) fn set(&self, service: &Arc<S>) {
        *self.0.write() = Arc::downgrade(service);
    }

    /// Has `check` judge an open stream under the service that is then in force. It also gets the address that was dialled.
    pub fn recheck(
        &self,
        check: impl Fn(&S, Option<IpAddr>) -> Result<(), Refusal> + Send + Sync + 'static,
    ) -> Recheck {
        let current = self.clone();
        Recheck(Box::new(move |address| check(&*current.get().ok_or_else(closed)?, address)))
    }
}

/// The reply to a packet, if it gets one. Either way the packet has been recorded.
pub enum Datagram {
    Now(Option<Vec<u8>>),
    Later(Pin<Box<dyn Future<Output = Option<Vec<u8>>> + Send>>),
}

/// What the runtime gives a service.
pub struct Context<S> {
    pub current: CurrentService<S>,
    pub sandbox: Arc<SandboxView>,
    pub dialler: Dialler,
    pub certificates: Arc<Certificates>,
    pub vault: Arc<Vault>,
    pub advertise: Listen<Vec<IpAddr>>,
    pub fetch_listeners: FetchListeners,
    pub folder: Option<PathBuf>,
    /// The digest and text of the pins that the sandbox was opened with.
    pub own_pins: Option<(String, PinsText)>,
    /// Whether the broker's confinement lets it connect.
    pub may_dial: bool,
    /// Whether `attach` serves the sandbox, which then has no route to a real address.
    pub is_attached: bool,
    /// Whether the sandbox was opened with `--offline`.
    pub wants_offline: bool,
}
