//! Reads the token of a connection from an unknown address, to find the sandbox that it belongs to.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use outgate_link::claim::CLAIM_MARK;
use outgate_net::Offer;
use outgate_policy::Refusal;
use outgate_trace::{escape_bytes, sha256_hex};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::connection::context::Peer;
use crate::http::{self, MAX_HEAD_BYTES, MAX_HEADERS};
use crate::refusals::unknown_client;
use crate::table::SandboxTable;
use crate::table::entry::SandboxEntry;
use crate::token::token_of;
use crate::{Client, ClientHandle, ConnectionContext, SandboxView, Service, TokenPlace};

/// Past this the oldest is dropped. A real client shows its token at once, so idle ones can't keep it out.
const MAX_WAITING: usize = 1024;
/// git sends its password only once it has been asked, on the same connection.
const MAX_CHALLENGES: usize = 3;
const SOCKS_VERSION: u8 = 5;

#[derive(Default)]
pub(crate) struct TokenHandshake(Mutex<Waiting>);

#[derive(Default)]
struct Waiting {
    by_turn: BTreeMap<u64, ConnectionContext>,
    next_turn: u64,
}

struct HandshakeSlot<'a>(&'a TokenHandshake, u64);

struct UnknownClient<'a, S: Service> {
    table: &'a SandboxTable<S>,
    /// The one that stands for unknown clients.
    unknown_clients: &'a SandboxView,
    context: &'a ConnectionContext,
}

type Identified<S> = Option<(Arc<SandboxEntry<S>>, Client)>;

impl TokenHandshake {
    /// `None` if it was refused, which has then been recorded within the bound.
    pub(crate) async fn identify<S: Service>(
        &self,
        table: &SandboxTable<S>,
        handle: ClientHandle,
        peer: IpAddr,
        is_tls: bool,
    ) -> Identified<S> {
        let service = table.service(&table.own).ok()?;
        let context = ConnectionContext::new(Peer::at(peer), &table.own.access);
        let unknown = UnknownClient { table, unknown_clients: service.sandbox(), context: &context };
        let _turn = self.join(context.clone());
        let timeout = unknown.unknown_clients.limits().header_timeout;
        let identified =
            tokio::time::timeout(timeout, unknown.identify(Client::new(handle, context.clone()), is_tls));
        context.clone().run_until_cut(identified).await?.ok()?
    }

    fn join(&self, context: ConnectionContext) -> HandshakeSlot<'_> {
        let mut waiting = self.0.lock();
        if waiting.by_turn.len() == MAX_WAITING
            && let Some((_, oldest)) = waiting.by_turn.pop_first()
        {
            oldest.cut(unknown_client(None));
        }
        let turn = waiting.next_turn;
        waiting.next_turn += 1;
        waiting.by_turn.insert(turn, context);
        HandshakeSlot(self, turn)
    }
}

impl Drop for HandshakeSlot<'_> {
    fn drop(&mut self) {
        self.0.0.lock().by_turn.remove(&self.1);
    }
}

/// As much of a request's head as matters here.
struct Head {
    length: usize,
    token: Option<String>,
    shown: String,
    is_for_a_proxy: bool,
    asks_health: bool,
    has_body: bool,
}

impl<S: Service> UnknownClient<'_, S> {
    async fn identify(&self, mut client: Client, is_tls: bool) -> Identified<S> {
        if is_tls {
            client = self.table.certificates.accept_on_tls_port(self.unknown_clients, client).await?;
        }
        match self.unknown_clients.first_byte(&mut client).await? {
            SOCKS_VERSION if S::SPEC.is_proxy() => return self.by_socks(client).await,
            CLAIM_MARK if S::SPEC.accepts_claims => {
                super::claim::answer(self.table, self.unknown_clients, client).await;
                return None;
            }
            // A steered connection has no place for a token.
            Client::TLS_HANDSHAKE_RECORD if S::SPEC.is_proxy() => {
                self.refuse(String::new());
                return None;
            }
            Client::TLS_HANDSHAKE_RECORD => {
                client =
                    self.table.certificates.accept(self.unknown_clients, client, None, Offer::Http1).await?;
                client.is_inside_own_tls = true;
            }
            _ => {}
        }
        for challenges in 0..MAX_CHALLENGES {
            let Some((head, mut bytes)) = read_head(&mut client, S::SPEC.token_places()).await else {
                // One that leaves after a challenge is on record already.
                if challenges == 0 {
                    self.refuse(String::new());
                }
                return None;
            };
            if let Some(entry) = head.token.as_deref().and_then(|token| self.entry(token.as_bytes())) {
                client.put_back(bytes);
                client.token = head.token;
                return Some((entry, client));
            }
            if head.asks_health {
                return client.write_all(&http::raw_health(self.unknown_clients)).await.ok().and(None);
            }
            let refusal = self.refuse(head.shown);
            let may_retry = head.is_for_a_proxy && head.token.is_none();
            let keeps_open = may_retry && !head.has_body;
            let answer = if may_retry {
                http::raw_challenge(&refusal, keeps_open)
            } else {
                http::raw_refusal(&refusal)
            };
            client.write_all(&answer).await.ok()?;
            client.flush().await.ok().filter(|()| keeps_open)?;
            client.put_back(bytes.split_off(head.length));
        }
        None
    }

    /// RFC 1928 and 1929, as far as the password. The fetch broker reads the request that follows.
    async fn by_socks(&self, mut client: Client) -> Identified<S> {
        const PASSWORD: u8 = 2;
        let _version = client.read_u8().await.ok()?;
        let methods = client.read_counted().await.ok()?;
        if !methods.contains(&PASSWORD) {
            self.refuse(String::new());
            return client.write_all(&[SOCKS_VERSION, 0xff]).await.ok().and(None);
        }
        client.write_all(&[SOCKS_VERSION, PASSWORD]).await.ok()?;
        let _version = client.read_u8().await.ok()?;
        let _user = client.read_counted().await.ok()?;
        let entry = self.entry(&client.read_counted().await.ok()?);
        if entry.is_none() {
            self.refuse(String::new());
        }
        client.write_all(&[1, u8::from(entry.is_none())]).await.ok()?;
        client.has_logged_in = true;
        Some((entry?, client))
    }

    fn entry(&self, token: &[u8]) -> Option<Arc<SandboxEntry<S>>> {
        self.table.with_token(&sha256_hex(token))
    }

    fn refuse(&self, target: String) -> Refusal {
        self.unknown_clients.refuse_connection(self.context, target, unknown_client(None))
    }
}

/// With all that was read, which may go past the head.
async fn read_head(client: &mut Client, token_places: &[TokenPlace]) -> Option<(Head, Vec<u8>)> {
    let mut bytes = Vec::with_capacity(2048);
    while bytes.len() <= MAX_HEAD_BYTES {
        client.read_buf(&mut bytes).await.ok().filter(|count| *count > 0)?;
        let mut headers = vec![httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let httparse::Status::Complete(length) = request.parse(&bytes).ok()? else { continue };
        let header = |name: &str| {
            request
                .headers
                .iter()
                .find(|header| header.name.eq_ignore_ascii_case(name))
                .map(|header| header.value)
        };
        let target = request.path?;
        let is_direct = request.path?.starts_with('/');
        let host = header("host").filter(|_| is_direct).unwrap_or_default();
        let head = Head {
            length,
            token: token_of(token_places, target, header),
            shown: escape_bytes(&[host, target.split('?').next()?.as_bytes()].concat()),
            is_for_a_proxy: !is_direct,
            asks_health: (request.method?, target) == ("GET", "/health"),
            has_body: header("transfer-encoding").is_some()
                || header("content-length").is_some_and(|n| n != b"0"),
        };
        return Some((head, bytes));
    }
    None
}
