//! Reads the server name from a ClientHello. rustls parses it, and the bytes stay as they came.

use outgate_brokers::{Client, SandboxView};
use outgate_policy::{Host, Reason, Refusal};
use outgate_trace::LogError;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

/// Well above a post-quantum hello with a session ticket.
const MAX_HELLO_BYTES: usize = 64 << 10;

/// Leaves the hello to be read again from `client`.
pub(crate) async fn server_name(sandbox: &SandboxView, client: &mut Client) -> Result<Option<Host>, Refusal> {
    let mut raw = Vec::with_capacity(2048);
    let name = tokio::time::timeout(sandbox.limits().header_timeout, read(client, &mut raw)).await;
    client.put_back(raw);
    name.map_err(|_| sandbox.too_slow())?
}

pub(crate) async fn read(
    client: &mut (impl AsyncRead + Unpin),
    raw: &mut Vec<u8>,
) -> Result<Option<Host>, Refusal> {
    let invalid = |why: &dyn std::fmt::Display| {
        Refusal::new(
            Reason::TlsRequired,
            format!("the client sent no valid TLS hello: {why}"),
            "use TLS 1.2 or later",
        )
    };
    let mut acceptor = rustls::server::Acceptor::default();
    let mut parsed = 0;
    while raw.len() < MAX_HELLO_BYTES {
        if client.read_buf(raw).await.unwrap_or(0) == 0 {
            return Err(invalid(&"the connection ended"));
        }
        while parsed < raw.len() {
            parsed += acceptor.read_tls(&mut &raw[parsed..]).map_err(|error| invalid(&error))?;
            if let Some(accepted) = acceptor.accept().map_err(|(error, _)| invalid(&error))? {
                let name = accepted.client_hello().server_name().map(Host::parse);
                return name
                    .map(|host| host.ok_or_else(|| invalid(&"its server name is not a host")))
                    .transpose();
            }
        }
    }
    Err(invalid(&"it is over 64 KiB"))
}

/// A fatal alert is all that can be said to a client before a handshake.
pub(crate) async fn send_alert(client: &mut Client, refusal: &Refusal) {
    const ACCESS_DENIED: u8 = 49;
    const INTERNAL_ERROR: u8 = 80;
    let description = if refusal.reason.is_denial() { ACCESS_DENIED } else { INTERNAL_ERROR };
    // The refusal is recorded whether or not the client is still there to hear it.
    client.write_all(&[0x15, 3, 3, 0, 2, 2, description]).await.or_log("an alert could not be sent");
}
