//! SOCKS5 (RFC 1928 and 1929). Only CONNECT is served, and it is judged as HTTP's is.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use outgate_brokers::Client;
use outgate_policy::{Destination, Host, Reason, Refusal};
use outgate_trace::{Entry, EventKind, LogError, escape_bytes, field};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use crate::FetchBroker;

pub(crate) const VERSION: u8 = 5;
const LOGIN_VERSION: u8 = 1;

const NO_LOGIN: u8 = 0;
const PASSWORD: u8 = 2;
const NO_METHOD: u8 = 0xff;

const CONNECT: u8 = 1;
const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;

const SUCCEEDED: u8 = 0;
const FAILED: u8 = 1;
const NOT_ALLOWED: u8 = 2;
const HOST_UNREACHABLE: u8 = 4;
const CONNECTION_REFUSED: u8 = 5;
const COMMAND_NOT_SUPPORTED: u8 = 7;

/// A handshake that came to nothing: its target as far as it is known, why, and the last bytes to send.
pub(crate) struct Stopped(String, Refusal, Vec<u8>);

impl From<io::Error> for Stopped {
    fn from(_: io::Error) -> Self {
        malformed("it was cut short", FAILED)
    }
}

impl FetchBroker {
    pub(crate) async fn serve_socks(self: &Arc<Self>, mut client: Client) {
        let entry = |target| Entry::new(EventKind::FetchTunnel, target).with(field::ENTRANCE, "socks");
        let context = client.context().clone();
        let asked =
            tokio::time::timeout(self.sandbox.limits().header_timeout, self.shake_hands(&mut client)).await;
        let too_slow = || Stopped(String::new(), self.sandbox.too_slow(), Vec::new());
        let last_words = match asked.map_err(|_| too_slow()).flatten() {
            Ok(destination) => {
                match Box::pin(self.grant_tunnel(&context, entry(destination.to_string()), &destination))
                    .await
                {
                    Ok(tunnel) => {
                        if client.write_all(&reply(SUCCEEDED)).await.is_ok() {
                            self.serve_tunnel(client, tunnel).await;
                        }
                        return;
                    }
                    Err(refusal) => reply(code_for(&refusal)),
                }
            }
            Err(Stopped(target, refusal, last_words)) => {
                self.sandbox.refuse(&context, entry(target), refusal);
                last_words
            }
        };
        // The refusal is recorded whether or not the client is still there to hear it.
        client.write_all(&last_words).await.or_log("a refusal could not be sent");
    }

    async fn shake_hands(&self, client: &mut Client) -> Result<Destination, Stopped> {
        if client.has_logged_in() {
            return read_request(client).await;
        }
        let _version = client.read_u8().await?;
        let methods = client.read_counted().await?;
        if methods.contains(&NO_LOGIN) && !self.token.is_required() {
            client.write_all(&[VERSION, NO_LOGIN]).await?;
        } else if methods.contains(&PASSWORD) {
            client.write_all(&[VERSION, PASSWORD]).await?;
            let _version = client.read_u8().await?;
            let _user = client.read_counted().await?;
            let password = client.read_counted().await?;
            let turned_away = |refusal| Stopped(String::new(), refusal, vec![LOGIN_VERSION, FAILED]);
            self.token.check(Some(&password)).map_err(turned_away)?;
            client.write_all(&[LOGIN_VERSION, SUCCEEDED]).await?;
        } else {
            let Stopped(target, unknown, _) =
                malformed("it offers no way to log in that is known here", FAILED);
            return Err(Stopped(
                target,
                self.token.check(None).err().unwrap_or(unknown),
                vec![VERSION, NO_METHOD],
            ));
        }
        read_request(client).await
    }
}

pub(crate) async fn read_request(client: &mut (impl AsyncRead + Unpin)) -> Result<Destination, Stopped> {
    let [version, command, _reserved, kind] = client.read_u32().await?.to_be_bytes();
    let name = match (version, kind) {
        (VERSION, IPV4) => IpAddr::from(client.read_u32().await?.to_be_bytes()).to_string().into_bytes(),
        (VERSION, IPV6) => IpAddr::from(client.read_u128().await?.to_be_bytes()).to_string().into_bytes(),
        (VERSION, NAME) => {
            let mut name = vec![0; client.read_u8().await?.into()];
            client.read_exact(&mut name).await.map(|_| name)?
        }
        _ => return Err(malformed("its request is not one of version 5", FAILED)),
    };
    let port = client.read_u16().await?;
    let shown = || format!("{}:{port}", escape_bytes(&name));
    if command != CONNECT {
        let Stopped(_, refusal, last_words) = malformed("it asks for BIND or UDP", COMMAND_NOT_SUPPORTED);
        return Err(Stopped(shown(), refusal, last_words));
    }
    let host = str::from_utf8(&name).ok().and_then(Host::parse).map(|host| host.to_string());
    Destination::parse(&format!("{}:{port}", host.unwrap_or_default()), None)
        .map_err(|refusal| Stopped(shown(), refusal, reply(NOT_ALLOWED)))
}

/// The bound address is left empty: it would tell the sandbox of the host's network.
fn reply(code: u8) -> Vec<u8> {
    vec![VERSION, code, 0, IPV4, 0, 0, 0, 0, 0, 0]
}

fn code_for(refusal: &Refusal) -> u8 {
    match refusal.reason {
        reason if reason.is_denial() => NOT_ALLOWED,
        Reason::UpstreamUnreachable => CONNECTION_REFUSED,
        Reason::UpstreamUnresolved | Reason::NoSuchHost | Reason::UpstreamTimeout => HOST_UNREACHABLE,
        _ => FAILED,
    }
}

fn malformed(why: &str, code: u8) -> Stopped {
    let message = format!("the SOCKS handshake can't be served: {why}");
    Stopped(String::new(), Refusal::new(Reason::BadRequest, message, "use SOCKS5's CONNECT"), reply(code))
}
