//! Moves the bytes of a tunnel or a WebSocket. Each direction reads only after its last write, which
//! is the back-pressure.

use std::sync::Arc;
use std::time::Duration;

use outgate_brokers::{Client, ClientHandle, Permit, Pipe, SandboxView, Upstream};
use outgate_net::{Stream, upstream_failed};
use outgate_policy::Refusal;
use outgate_trace::LogError;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use crate::block::Block;
use crate::cap::Cap;
use crate::frames::Frames;
use crate::messages::OutgoingMessages;
use crate::scrubbing::note_masked;

/// After a read of this size, a download goes through a pipe, until it pauses for this long.
const BULK: usize = 32 << 10;
const PIPE_KEPT: Duration = Duration::from_millis(100);

pub(crate) struct Relay {
    pub(crate) origin: Stream,
    pub(crate) permit: Arc<Permit>,
    /// For all that goes out, and all that comes in.
    pub(crate) caps: (Cap, Cap),
    /// For a WebSocket in which a secret could come back.
    pub(crate) frames: Option<Box<Frames>>,
    /// For a WebSocket in which a secret could leave.
    pub(crate) messages: Option<Box<OutgoingMessages>>,
}

/// Why one direction ends the whole tunnel. The permit has the details.
struct Cut;

impl Relay {
    pub(crate) fn new(origin: Stream, permit: Arc<Permit>) -> Self {
        Self { origin, permit, caps: Default::default(), frames: None, messages: None }
    }

    pub(crate) async fn run(self, client: Client, sandbox: &SandboxView) {
        let (Self { origin, permit, caps, frames, messages }, activity) = (self, client.handle());
        let ((from_client, to_client), origin) = (tokio::io::split(client), Upstream::new(origin));
        let both = async {
            tokio::try_join!(
                outward(from_client, &origin, caps.0, messages, &permit),
                inward(&origin, to_client, &activity, caps.1, frames, &permit, sandbox)
            )
        };
        tokio::select! {
            ended = both => ended.into_iter().for_each(|_| permit.succeed("complete")),
            () = activity.idle_for(sandbox.limits().idle_timeout) => drop(permit.fail(sandbox.idle())),
        }
    }
}

async fn outward(
    mut client: impl AsyncRead + Unpin,
    mut origin: impl AsyncWrite + Unpin,
    mut cap: Cap,
    mut messages: Option<Box<OutgoingMessages>>,
    permit: &Permit,
) -> Result<(), Cut> {
    while let Some(buffer) = Block::read(&mut client).await.map_err(|_| Cut)? {
        if let Some(messages) = &mut messages {
            Box::pin(messages.check(&buffer, permit)).await.map_err(|cause| cut(permit, cause))?;
        }
        cap.take(buffer.len())
            .and_then(|()| permit.spend(buffer.len() as u64))
            .map_err(|cause| cut(permit, cause))?;
        // An origin that stops reading may still have an answer on its way.
        if send(&mut origin, &buffer).await.is_err() {
            return Ok(());
        }
    }
    origin.shutdown().await.or_log("could not end a tunnel's upload");
    Ok(())
}

async fn inward(
    mut origin: &Upstream,
    mut client: impl AsyncWrite + Unpin,
    socket: &ClientHandle,
    mut cap: Cap,
    mut frames: Option<Box<Frames>>,
    permit: &Permit,
    sandbox: &SandboxView,
) -> Result<(), Cut> {
    let mut has_answered = false;
    let mut pipe = None::<Pipe<'_>>;
    loop {
        let read = match &pipe {
            Some(open) => match Box::pin(timeout(PIPE_KEPT, open.fill())).await {
                Ok(Ok(0)) | Err(_) => {
                    pipe = None;
                    continue;
                }
                Ok(filled) => filled.map(|count| (count, None)),
            },
            None => {
                Block::read(&mut origin).await.map(|block| (block.as_deref().map_or(0, <[u8]>::len), block))
            }
        };
        let (count, block) = match read {
            Ok((0, _)) => return client.shutdown().await.map_err(|_| Cut),
            Ok(read) => read,
            // Many servers end a finished session with a reset, so that alone is no failure.
            Err(_) if has_answered => {
                permit.succeed("origin-reset");
                return Err(Cut);
            }
            Err(error) => return Err(cut(permit, upstream_failed(&error))),
        };
        has_answered = true;
        cap.take(count).map_err(|cause| cut(permit, cause))?;
        match (block, &mut frames, &pipe) {
            (Some(block), Some(frames), _) => {
                let scrubbed = frames.push(&block);
                note_masked(&frames.scrubber, permit);
                send(&mut client, &scrubbed).await?;
            }
            (Some(block), None, _) => {
                send(&mut client, &block).await?;
                pipe = (count >= BULK).then(|| Pipe::between(origin, socket, sandbox)).flatten();
            }
            (None, _, open) => open.as_ref().ok_or(Cut)?.empty(count).await.map_err(|_| Cut)?,
        }
        permit.count_in(count as u64);
    }
}

fn cut(permit: &Permit, cause: Refusal) -> Cut {
    permit.fail(cause);
    Cut
}

async fn send(to: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> Result<(), Cut> {
    to.write_all(bytes).await.map_err(|_| Cut)?;
    to.flush().await.map_err(|_| Cut)
}
