//! The runtime of a broker: its link to `control`, its listeners, each sandbox's state, permits and HTTP.
//!
//! A broker implements [`Service`] and calls [`run`]. Each module uses only those before it in this list:
//!
//! 1. `spec`, `refusals`, `concurrency_limit`, `access`, `token` and `shared`, which are small parts;
//! 2. `connection`, one client's connection;
//! 3. `sandbox`, the state of one sandbox and the permits that it gives, with `recording`, which is part of that state;
//! 4. `tls`, `splice` and `http`, which serve a connection;
//! 5. `service`, the trait that a broker implements;
//! 6. `table`, all the sandboxes that are served;
//! 7. `listen`, which hands each connection and packet to its sandbox;
//! 8. `process`, the main loop and `control`'s messages.

mod access;
mod concurrency_limit;
mod connection;
pub mod http;
mod listen;
mod process;
pub mod recording;
mod refusals;
mod sandbox;
mod service;
mod shared;
mod spec;
mod splice;
mod table;
mod tls;
mod token;

pub use concurrency_limit::LimitGuard;
pub use connection::client::Client;
pub use connection::context::ConnectionContext;
pub use connection::handle::ClientHandle;
pub use outgate_fence::{MemoryLimit, Rejection, THROTTLE_FACTOR};
pub use process::{ControlSource, run};
pub use refusals::{storage_failed, tightened};
pub use sandbox::approval::Granted;
pub use sandbox::budget::{Budget, Charge};
pub use sandbox::open_streams::{Recheck, StreamGuard};
pub use sandbox::permit::{PendingPermit, Permit};
pub use sandbox::view::SandboxView;
pub use sandbox::wildcard_names::WildcardNames;
pub use service::{Context, CurrentService, Datagram, Service};
pub use spec::{BrokerSpec, HttpOptions, TokenPlace};
pub use splice::{Pipe, Upstream};
pub use tls::Certificates;
pub use token::{basic_password, token_in_path};
