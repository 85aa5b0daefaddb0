//! The memory in which a sandbox's request bodies wait until they have been judged.

use std::sync::Arc;

use hyper::body::{Body as _, Bytes};
use outgate_brokers::http::Inbound;
use outgate_policy::{Refusal, Size};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::cap::Cap;

/// What all of a sandbox's requests together may have in memory. Further ones wait their turn.
pub(crate) const MAX_BUFFERED: Size = Size::mib(64);

#[derive(Clone)]
pub(crate) struct Buffers(Arc<Semaphore>);

/// Its room is given back when the last of its bytes has been sent or dropped.
pub(crate) struct Buffer {
    pub(crate) bytes: Vec<u8>,
    room: Option<OwnedSemaphorePermit>,
}

impl Buffers {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Semaphore::new(MAX_BUFFERED.0 as usize)))
    }

    /// Reads all of a body, and puts it back.
    pub(crate) async fn read_whole(&self, body: &mut Inbound, limit: Size) -> Result<Bytes, Refusal> {
        let mut cap = Cap::request(Some(limit));
        cap.check(body.size_hint().lower())?;
        if body.is_all_read() {
            return Ok(body.unread().clone());
        }
        let mut buffer = self.reserve(body, limit).await;
        buffer.bytes.reserve_exact(body.size_hint().lower().min(MAX_BUFFERED.0) as usize);
        while let Some(data) = body.data().await? {
            cap.take(data.len())?;
            buffer.bytes.extend_from_slice(&data);
        }
        let bytes = buffer.freeze();
        body.put_back(bytes.clone());
        Ok(bytes)
    }

    /// Room for bytes that have been read already. `None` if there isn't any.
    pub(crate) fn try_take(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.0.clone().try_acquire_many_owned(bytes.try_into().ok()?).ok()
    }

    /// All at once, so that requests that are half read can't wait for each other.
    pub(crate) async fn reserve(&self, body: &Inbound, limit: Size) -> Buffer {
        let wanted = body.size_hint().exact().unwrap_or(u64::MAX).min(limit.0).min(MAX_BUFFERED.0);
        Buffer { bytes: Vec::new(), room: self.0.clone().acquire_many_owned(wanted as u32).await.ok() }
    }
}

impl Buffer {
    pub(crate) fn freeze(mut self) -> Bytes {
        self.room = self.room.and_then(|mut room| room.split(self.bytes.len().min(room.num_permits())));
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
