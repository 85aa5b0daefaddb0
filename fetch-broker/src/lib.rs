//! The allowlisting proxy.
//!
//! A client comes in by a proxy request, by CONNECT, by SOCKS5, or steered by the resolver with
//! plain HTTP, TLS or plain TCP. Each of these ends in `FetchBroker::admit`, which records its
//! decision before anything is looked up or dialled.

mod accounts;
mod admit;
mod answer;
mod api_request;
mod api_response;
mod attach;
mod block;
mod buffers;
mod cap;
mod change;
mod connection;
mod error_format;
mod forward;
mod frames;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod git;
mod headers;
mod hello;
mod host_ports;
mod json_check;
mod messages;
mod metered_socket;
mod no_route;
mod outgoing;
mod pool;
mod question;
mod range;
mod redirect;
mod relay;
mod replay;
mod respond;
mod screen;
mod scrubbing;
mod secret_check;
mod sigv4;
mod socks;
mod tickets;
mod token;
mod tunnel;

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use outgate_brokers::{
    BrokerSpec, Certificates, Client, ConnectionContext, Context, ControlSource, CurrentService, HttpOptions,
    Rejection, SandboxView, Service, TokenPlace, WildcardNames,
};
use outgate_link::HostPorts;
use outgate_net::{Dialler, Vault};
use outgate_policy::{Host, Scheme};
use outgate_trace::{Event, EventKind, Role};
use parking_lot::Mutex;

use crate::accounts::Accounts;
use crate::admit::Allowances;
use crate::buffers::Buffers;
use crate::json_check::JsonChecks;
use crate::no_route::Attempts;
use crate::redirect::Redirects;
use crate::tickets::Tickets;
use crate::token::Token;

/// Serves as the fetch broker, until `control` ends it.
pub fn run(source: ControlSource) -> io::Result<()> {
    outgate_brokers::run::<FetchBroker>(source)
}

/// The fetch broker's service for one sandbox.
struct FetchBroker {
    current: CurrentService<Self>,
    sandbox: Arc<SandboxView>,
    dialler: Dialler,
    certificates: Arc<Certificates>,
    vault: Arc<Vault>,
    token: Token,
    allowances: Arc<Mutex<Allowances>>,
    accounts: Accounts,
    redirects: Redirects,
    tickets: Tickets,
    buffers: Buffers,
    json_checks: JsonChecks,
    /// The ports that the policy names.
    ports: BTreeSet<u16>,
    /// By the address that each is steered to.
    tcp_hosts: HashMap<IpAddr, Host>,
    host_ports: HostPorts,
    no_route: Arc<Mutex<Attempts>>,
}

impl Service for FetchBroker {
    const SPEC: &BrokerSpec = &BrokerSpec {
        role: Role::FetchBroker,
        connection_event: EventKind::FetchConnection,
        end_event: EventKind::FetchEnd,
        dials: true,
        max_memory: None,
        http: Some(HttpOptions {
            is_proxy: true,
            title_case_headers: true,
            // Here `Authorization` is the origin's.
            token_places: &[TokenPlace::Header("proxy-authorization")],
        }),
        accepts_claims: false,
        sends_credential: Some(|profile| profile.fetch_credentials().next().is_some()),
    };
    type History = (WildcardNames, Accounts);
    type Config = ();

    fn replay((names, accounts): &mut Self::History, event: &Event) {
        names.replay(event);
        accounts.replay(event);
    }

    fn open(context: Context<Self>, (): &(), (names, accounts): Self::History) -> io::Result<Self> {
        let allowances = Arc::new(Mutex::new(Allowances::new(names)));
        Ok(Self::new(context, allowances, accounts))
    }

    fn renew(&self, context: Context<Self>, (): &()) -> io::Result<Self> {
        Ok(Self {
            redirects: self.redirects.clone(),
            tickets: self.tickets.clone(),
            buffers: self.buffers.clone(),
            no_route: self.no_route.clone(),
            json_checks: self.json_checks.clone(),
            ..Self::new(context, self.allowances.clone(), self.accounts.clone())
        })
    }

    fn current(&self) -> &CurrentService<Self> {
        &self.current
    }

    fn sandbox(&self) -> &Arc<SandboxView> {
        &self.sandbox
    }

    fn note_rejection(&self, context: &ConnectionContext, rejection: Rejection) {
        self.record_no_route(context, rejection);
    }

    /// Here and further in, each phase is boxed, so that a tunnel keeps no room for those that it is past.
    async fn serve(self: Arc<Self>, mut client: Client) {
        // Before any byte is awaited, since in many protocols the server speaks first.
        if let Some(visitor) = client.take_visitor() {
            return Box::pin(self.serve_published(client, visitor)).await;
        }
        if let Some(port) = self.forwarded_port(&client) {
            return Box::pin(self.serve_forwarded(client, port)).await;
        }
        if let Some(destination) = self.plain_tcp_destination(&client) {
            return Box::pin(self.serve_steered_tcp(client, destination)).await;
        }
        let first = self.sandbox.first_byte(&mut client).await;
        let broker = self.latest();
        match first {
            Some(Client::TLS_HANDSHAKE_RECORD) => Box::pin(broker.serve_steered_tls(client)).await,
            Some(socks::VERSION) => Box::pin(broker.serve_socks(client)).await,
            Some(_) => Box::pin(broker.serve_proxy(client, Scheme::Http)).await,
            None => {}
        }
    }
}

impl FetchBroker {
    fn new(context: Context<Self>, allowances: Arc<Mutex<Allowances>>, accounts: Accounts) -> Self {
        let Context { current, sandbox, dialler, certificates, vault, fetch_listeners, .. } = context;
        let tcp_hosts =
            fetch_listeners.tcp_hosts.iter().filter_map(|(name, ip)| Some((*ip, Host::parse(name)?)));
        Self {
            current,
            ports: sandbox.profile.fetch_ports(),
            tcp_hosts: tcp_hosts.collect(),
            host_ports: fetch_listeners.host_ports,
            no_route: Arc::default(),
            json_checks: JsonChecks::new(),
            token: Token::new(fetch_listeners.token_sha256),
            allowances,
            accounts,
            redirects: Redirects::default(),
            tickets: Tickets::default(),
            buffers: Buffers::new(),
            sandbox,
            dialler,
            certificates,
            vault,
        }
    }
}
