//! What the four brokers share: the link to `control`, listeners, decide-record-permit, the one
//! dialler, and TLS. A broker supplies a [`Service`] and calls [`run`].

mod certificate;
mod client;
mod dial;
pub mod http;
mod ledger;
pub mod link;
mod listen;
mod permit;
mod runtime;
mod sandbox;
mod staged;
mod tls;

pub use certificate::Identity;
pub use client::{Client, Origin};
pub use dial::{Dialler, HttpConnection, upstream_failed};
pub use ledger::Budget;
pub use permit::{Permit, Recorded};
pub use runtime::{Context, ControlSource, Service, run};
pub use sandbox::Sandbox;
pub use staged::{StagedFile, storage_failed};
pub use tls::Certificates;
