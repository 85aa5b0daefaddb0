//! The allowlisting proxy.
//!
//! A client comes in by a proxy request, by CONNECT, or steered by the resolver with plain HTTP or
//! TLS. Every entrance ends in [`FetchBroker::admit`], which decides and records before anything is
//! looked up or dialled.

mod admit;
mod connection;
mod forward;
mod headers;
mod hello;
mod relay;
mod tunnel;

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::sync::Arc;

use outgate_brokers::{Certificates, Client, Context, Dialler, Sandbox, Service};
use outgate_policy::Scheme;
use outgate_trace::{Event, Role};
use parking_lot::Mutex;

use crate::admit::Allowances;

pub struct FetchBroker {
    sandbox: Arc<Sandbox>,
    dialler: Dialler,
    certificates: Arc<Certificates>,
    allowances: Mutex<Allowances>,
    /// The ports that the policy names.
    ports: BTreeSet<u16>,
}

impl Service for FetchBroker {
    const ROLE: Role = Role::FetchBroker;
    const DIALS: bool = true;
    /// The names that wildcards have let through.
    type History = HashSet<String>;

    fn replay(names: &mut HashSet<String>, event: &Event) {
        names.extend(admit::wildcard_name(event));
    }

    fn open(context: Context, names: HashSet<String>) -> io::Result<Self> {
        let Context { sandbox, dialler, certificates, .. } = context;
        let ports = sandbox.profile.fetch_ports();
        Ok(Self { sandbox, dialler, certificates, allowances: Mutex::new(Allowances::new(names)), ports })
    }

    async fn serve(self: Arc<Self>, mut client: Client) {
        match client.starts_tls(&self.sandbox).await {
            Some(true) => self.serve_steered_tls(client).await,
            Some(false) => self.serve_proxy(client, Scheme::Http).await,
            None => {}
        }
    }
}
