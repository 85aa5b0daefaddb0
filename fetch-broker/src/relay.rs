//! Moves a tunnel's bytes. Each direction reads only after its last write, which is the back-pressure.

use outgate_brokers::{Client, Permit, upstream_failed};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

/// A buffer starts small, so that an idle tunnel stays cheap, and grows while reads fill it.
const FIRST_BUFFER: usize = 4 << 10;
const LARGEST_BUFFER: usize = 256 << 10;

/// Why one direction ends the whole tunnel. The permit has the details.
struct Cut;

pub(crate) async fn relay(client: Client, mut origin: TcpStream, permit: &Permit) {
    let (from_client, to_client) = tokio::io::split(client);
    let (from_origin, to_origin) = origin.split();
    if tokio::try_join!(outward(from_client, to_origin, permit), inward(from_origin, to_client, permit))
        .is_ok()
    {
        permit.succeed("complete");
    }
}

async fn outward(
    mut client: impl AsyncRead + Unpin,
    mut origin: impl AsyncWrite + Unpin,
    permit: &Permit,
) -> Result<(), Cut> {
    let mut buffer = Vec::new();
    while refill(&mut client, &mut buffer).await.map_err(|_| Cut)? {
        permit.spend(buffer.len() as u64).map_err(|_| Cut)?;
        // An origin that stops reading may still have an answer on its way.
        if origin.write_all(&buffer).await.is_err() {
            return Ok(());
        }
    }
    _ = origin.shutdown().await;
    Ok(())
}

async fn inward(
    mut origin: impl AsyncRead + Unpin,
    mut client: impl AsyncWrite + Unpin,
    permit: &Permit,
) -> Result<(), Cut> {
    let (mut buffer, mut has_answered) = (Vec::new(), false);
    loop {
        match refill(&mut origin, &mut buffer).await {
            Ok(true) => has_answered = true,
            Ok(false) => return client.shutdown().await.map_err(|_| Cut),
            // Many servers end a finished TLS session with a reset, so that alone is no failure.
            Err(_) if has_answered => {
                permit.succeed("origin-reset");
                return Err(Cut);
            }
            Err(error) => {
                permit.fail(upstream_failed(&error));
                return Err(Cut);
            }
        }
        client.write_all(&buffer).await.map_err(|_| Cut)?;
        client.flush().await.map_err(|_| Cut)?;
        permit.count_in(buffer.len() as u64);
    }
}

/// Replaces the buffer's contents with the next read. `false` is the end of the stream.
async fn refill(source: &mut (impl AsyncRead + Unpin), buffer: &mut Vec<u8>) -> std::io::Result<bool> {
    if buffer.len() == buffer.capacity() && buffer.capacity() < LARGEST_BUFFER {
        *buffer = Vec::with_capacity((buffer.capacity() * 4).max(FIRST_BUFFER));
    }
    buffer.clear();
    source.read_buf(buffer).await.map(|count| count > 0)
}
