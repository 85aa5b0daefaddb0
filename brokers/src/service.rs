//! The trait that each broker implements, and the context that the runtime gives it.

use std::any::Any;
use std::io;
use std::net::IpAddr;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;

use outgate_policy::Listen;
use outgate_trace::{Event, Role};
use serde::de::DeserializeOwned;

use crate::link::FetchListeners;
use crate::{Certificates, Client, Dialler, Rejection, SandboxView, Vault};

/// One broker's work for one sandbox, under one profile of one policy.
pub trait Service: Send + Sync + Sized + 'static {
    const ROLE: Role;
    /// Whether its job needs outgoing connections.
    const DIALS: bool;
    const MAX_MEMORY: Option<outgate_fence::MemoryLimit> = None;
    /// What it rebuilds from the trace after a restart.
    type History: Default;
    /// What comes with a policy, and serves every sandbox.
    type Stock: DeserializeOwned + Send + Sync;

    fn replay(history: &mut Self::History, event: &Event);

    fn open(context: Context, stock: &Self::Stock, history: Self::History) -> io::Result<Self>;

    /// Its successor after a switch or a reload, which goes on with all that the sandbox has used up.
    fn renew(&self, context: Context, stock: &Self::Stock) -> io::Result<Self>;

    fn sandbox(&self) -> &Arc<SandboxView>;

    /// The sandbox has gone quiet, so drop what can be had again.
    fn rest(&self) {}

    fn serve(self: Arc<Self>, client: Client) -> impl Future<Output = ()> + Send;

    fn answer_datagram(self: Arc<Self>, _packet: &[u8]) -> Datagram {
        Datagram::Now(None)
    }

    /// The sandbox tried to reach an address where nothing listens, and the kernel turned it away.
    fn note_rejection(&self, _rejection: Rejection) {}

    /// A connection outlives a switch, so each of its requests goes to this.
    fn latest(self: &Arc<Self>) -> Arc<Self> {
        let latest =
            self.sandbox().sandbox_state.latest().map(|service| service as Arc<dyn Any + Send + Sync>);
        latest.and_then(|service| service.downcast().ok()).unwrap_or_else(|| self.clone())
    }
}

/// The reply to a packet, if it gets one. Either way the packet has been recorded.
pub enum Datagram {
    Now(Option<Vec<u8>>),
    Later(Pin<Box<dyn Future<Output = Option<Vec<u8>>> + Send>>),
}

pub struct Context {
    pub sandbox: Arc<SandboxView>,
    pub dialler: Dialler,
    pub certificates: Arc<Certificates>,
    pub vault: Arc<Vault>,
    pub advertise: Listen<Vec<IpAddr>>,
    pub fetch_listeners: FetchListeners,
    pub folder: Option<PathBuf>,
    /// The digest and text of the pins that the sandbox was opened with.
    pub own_pins: Option<(String, Arc<str>)>,
    /// Whether the broker's confinement lets it connect.
    pub may_dial: bool,
    /// Whether the sandbox was opened with `--offline`.
    pub wants_offline: bool,
}
