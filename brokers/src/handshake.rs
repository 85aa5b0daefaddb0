//! Reads the token of a connection from an unknown address, to find the sandbox that it belongs to.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use outgate_policy::Refusal;
use outgate_trace::{Role, escape_bytes, sha256_hex};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::connection_context::ConnectionContext;
use crate::http::{self, MAX_HEAD_BYTES, MAX_HEADERS};
use crate::sandbox_entry::SandboxEntry;
use crate::sandbox_table::SandboxTable;
use crate::token::token_of;
use crate::unknown_clients::unknown_client;
use crate::{Client, Offer, SandboxView, Service, claim};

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

struct Turn<'a>(&'a TokenHandshake, u64);

struct Visit<'a, S: Service> {
    sandbox_table: &'a SandboxTable<S>,
    /// The one that stands for unknown clients.
    unknown_clients: &'a SandboxView,
}

type Identified<S> = Option<(Arc<SandboxEntry<S>>, Client)>;

impl TokenHandshake {
    /// `None` if it was refused, which has then been recorded within the bound.
    pub(crate) async fn identify<S: Service>(
        &self,
        sandbox_table: &SandboxTable<S>,
        client: Client,
        peer: IpAddr,
    ) -> Identified<S> {
        let service = sandbox_table.service(&sandbox_table.own).ok()?;
        let visit = Visit { sandbox_table, unknown_clients: service.sandbox() };
        let caller = ConnectionContext::new(peer, None, None, &visit.unknown_clients.sandbox_state.cut());
        let _turn = self.join(caller.clone());
        let timeout = visit.unknown_clients.limits().header_timeout;
        caller.attend(tokio::time::timeout(timeout, visit.identify(client, peer))).await?.ok()?
    }

    fn join(&self, caller: ConnectionContext) -> Turn<'_> {
        let mut waiting = self.0.lock();
        if waiting.by_turn.len() == MAX_WAITING {
            waiting.by_turn.pop_first().inspect(|(_, oldest)| oldest.cut(unknown_client(None)));
        }
        let turn = waiting.next_turn;
        waiting.next_turn += 1;
        waiting.by_turn.insert(turn, caller);
        Turn(self, turn)
    }
}

impl Drop for Turn<'_> {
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

impl<S: Service> Visit<'_, S> {
    async fn identify(&self, mut client: Client, peer: IpAddr) -> Identified<S> {
        match (client.first_byte(self.unknown_clients).await?, S::ROLE) {
            (SOCKS_VERSION, Role::FetchBroker) => return self.by_socks(client).await,
            (claim::CLAIM_MARK, claim::ROLE) => {
                return claim::answer(self.sandbox_table, self.unknown_clients, client, peer).await.and(None);
            }
            // A steered connection has no place for a token.
            (Client::TLS_HANDSHAKE_RECORD, Role::FetchBroker) => {
                self.refuse(String::new());
                return None;
            }
            (Client::TLS_HANDSHAKE_RECORD, _) => {
                client = self
                    .sandbox_table
                    .certificates
                    .accept(self.unknown_clients, client, None, Offer::Http1)
                    .await?;
                client.is_inside_own_tls = true;
            }
            _ => {}
        }
        for challenges in 0..MAX_CHALLENGES {
            let Some((head, mut bytes)) = read_head(&mut client, S::ROLE).await else {
                // One that leaves after a challenge is on record already.
                (challenges == 0).then(|| self.refuse(String::new()));
                return None;
            };
            if let Some(sandbox_entry) =
                head.token.as_deref().and_then(|token| self.sandbox_entry(token.as_bytes()))
            {
                client.put_back(bytes);
                client.token = head.token;
                return Some((sandbox_entry, client));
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
        let (_version, methods) = (client.read_u8().await.ok()?, client.read_counted().await.ok()?);
        if !methods.contains(&PASSWORD) {
            self.refuse(String::new());
            return client.write_all(&[SOCKS_VERSION, 0xff]).await.ok().and(None);
        }
        client.write_all(&[SOCKS_VERSION, PASSWORD]).await.ok()?;
        let (_version, _user) = (client.read_u8().await.ok()?, client.read_counted().await.ok()?);
        let sandbox_entry = self.sandbox_entry(&client.read_counted().await.ok()?);
        if sandbox_entry.is_none() {
            self.refuse(String::new());
        }
        client.write_all(&[1, u8::from(sandbox_entry.is_none())]).await.ok()?;
        client.has_logged_in = true;
        Some((sandbox_entry?, client))
    }

    fn sandbox_entry(&self, token: &[u8]) -> Option<Arc<SandboxEntry<S>>> {
        self.sandbox_table.with_token(&sha256_hex(token))
    }

    fn refuse(&self, target: String) -> Refusal {
        self.unknown_clients.refuse_connection(target, unknown_client(None))
    }
}

/// With all that was read, which may go past the head.
async fn read_head(client: &mut Client, role: Role) -> Option<(Head, Vec<u8>)> {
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
        let (target, is_direct) = (request.path?, request.path?.starts_with('/'));
        let host = header("host").filter(|_| is_direct).unwrap_or_default();
        let head = Head {
            length,
            token: token_of(role, target, header),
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
