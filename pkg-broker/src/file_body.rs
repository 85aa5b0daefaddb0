//! A stored file as a response body, read a block at a time.

use std::os::unix::fs::FileExt;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use outgate_brokers::storage_failed;
use outgate_policy::Refusal;

use crate::store::Verified;

/// The file has just been hashed or written, so a read comes from memory and needs no thread.
pub(crate) struct FileBody {
    file: Verified,
    sent: u64,
}

impl FileBody {
    pub(crate) fn new(file: Verified) -> Self {
        Self { file, sent: 0 }
    }
}

impl hyper::body::Body for FileBody {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        const BLOCK: u64 = 128 << 10;
        let mut block = vec![0; (self.file.size - self.sent).min(BLOCK) as usize];
        let read = self.file.file().read_exact_at(&mut block, self.sent).map_err(storage_failed);
        self.sent += block.len() as u64;
        Poll::Ready((!block.is_empty()).then(|| read.map(|()| Frame::data(block.into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.sent == self.file.size
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.file.size - self.sent)
    }
}
