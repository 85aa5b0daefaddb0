//! The runtime and the network code that the four brokers share.
//!
//! It has the link to `control`, the listeners, sandboxes' identities, permits, the one dialler, and TLS. A broker
//! supplies a [`Service`] and calls [`run`].

mod approvals;
mod broker_shared;
mod certificate;
pub mod claim;
mod client;
mod concurrency_limit;
mod connection_context;
mod control_handler;
mod datagrams;
mod dial;
mod floods;
mod handshake;
mod heartbeat;
pub mod http;
mod ledger;
pub mod link;
mod listen;
mod local_users;
mod names;
mod open_streams;
mod permit;
mod process_lookup;
mod runtime;
mod sandbox_entry;
mod sandbox_state;
mod sandbox_table;
mod sandbox_view;
mod secrets;
mod service;
mod shutdown_signal;
mod splice;
mod staged;
mod stop_pipe;
mod tasks;
mod thread_pool;
mod tls;
mod token;
mod unknown_clients;

pub use approvals::{Granted, USE_EVENT};
pub use certificate::Identity;
pub use client::{Client, ClientHandle, Stream};
pub use concurrency_limit::LimitGuard;
pub use dial::pool::{ConnectionPool, PooledConnection};
pub use dial::{Dialler, Family, Found, HttpConnection, HttpVersion, Route, upstream_failed};
pub use ledger::Budget;
pub use names::WildcardNames;
pub use open_streams::{StreamGuard, tightened};
pub use outgate_fence::Rejection;
pub use permit::{PendingPermit, Permit, Recorded};
pub use process_lookup::{Process, start_process_lookup};
pub use runtime::{ControlSource, run};
pub use sandbox_view::SandboxView;
pub use secrets::{Scrubber, Secrets, Vault};
pub use service::{Context, Datagram, Service};
pub use splice::{Pipe, Upstream};
pub use staged::{StagedFile, storage_failed};
pub use thread_pool::ThreadPool;
pub use tls::{Certificates, Offer};
pub use token::{basic_password, is_token, new_token, token_in_path};
