//! Where a connection from an unknown address waits until it has shown a token.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use outgate_policy::Refusal;
use outgate_trace::{Role, escape_bytes, sha256_hex};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::caller::Caller;
use crate::http::{self, MAX_HEAD_BYTES, MAX_HEADERS};
use crate::roster::Roster;
use crate::seat::Seat;
use crate::strangers::unknown_client;
use crate::token::token_of;
use crate::{Client, Offer, Sandbox, Service, claim};

/// Past this the oldest is dropped. A real client shows its token at once, so idle ones can't keep it out.
const MAX_WAITING: usize = 1024;
/// git sends its password only once it has been asked, on the same connection.
const MAX_CHALLENGES: usize = 3;
const SOCKS_VERSION: u8 = 5;

#[derive(Default)]
pub(crate) struct Lobby(Mutex<Waiting>);

#[derive(Default)]
struct Waiting {
    by_turn: BTreeMap<u64, Caller>,
    next_turn: u64,
}

struct Turn<'a>(&'a Lobby, u64);

struct Visit<'a, S: Service> {
    roster: &'a Roster<S>,
    /// The one that stands for unknown clients.
    strangers: &'a Sandbox,
}

type Identified<S> = Option<(Arc<Seat<S>>, Client)>;

impl Lobby {
    /// `None` if it was refused, which has then been recorded within the bound.
    pub(crate) async fn identify<S: Service>(
        &self,
        roster: &Roster<S>,
        client: Client,
        peer: IpAddr,
    ) -> Identified<S> {
        let service = roster.service(&roster.own).ok()?;
        let visit = Visit { roster, strangers: service.sandbox() };
        let caller = Caller::new(peer, None, None, &visit.strangers.life.cut());
        let _turn = self.join(caller.clone());
        let patience = visit.strangers.limits().header_timeout;
        caller.attend(tokio::time::timeout(patience, visit.identify(client, peer))).await?.ok()?
    }

    fn join(&self, caller: Caller) -> Turn<'_> {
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
        match (client.first_byte(self.strangers).await?, S::ROLE) {
            (SOCKS_VERSION, Role::FetchBroker) => return self.by_socks(client).await,
            (claim::CLAIM_MARK, claim::ROLE) => {
                return claim::answer(self.roster, self.strangers, client, peer).await.and(None);
            }
            // A steered connection has no place for a token.
            (Client::TLS_HANDSHAKE_RECORD, Role::FetchBroker) => {
                self.refuse(String::new());
                return None;
            }
            (Client::TLS_HANDSHAKE_RECORD, _) => {
                client = self.roster.certificates.accept(self.strangers, client, None, Offer::Http1).await?;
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
            if let Some(seat) = head.token.as_deref().and_then(|token| self.seat(token.as_bytes())) {
                client.put_back(bytes);
                client.token = head.token;
                return Some((seat, client));
            }
            if head.asks_health {
                return client.write_all(&http::raw_health(self.strangers)).await.ok().and(None);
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
        let seat = self.seat(&client.read_counted().await.ok()?);
        if seat.is_none() {
            self.refuse(String::new());
        }
        client.write_all(&[1, u8::from(seat.is_none())]).await.ok()?;
        client.has_logged_in = true;
        Some((seat?, client))
    }

    fn seat(&self, token: &[u8]) -> Option<Arc<Seat<S>>> {
        self.roster.with_token(&sha256_hex(token))
    }

    fn refuse(&self, target: String) -> Refusal {
        self.strangers.refuse_connection(target, unknown_client(None))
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
