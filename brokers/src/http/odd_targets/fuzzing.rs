//! Runs a rewriter over bytes that arrive in pieces, for the tests and for `fuzz/`.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use tokio::io::{AsyncRead, ReadBuf};

use super::reader::Rewriter;
use super::{Http1Targets, Http2Targets, Rewritten};

/// Gives its bytes in pieces of one size.
struct Pieces<'a>(&'a [u8], usize);

impl AsyncRead for Pieces<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<std::io::Result<()>> {
        let length = self.1.min(self.0.len()).min(buffer.remaining());
        buffer.put_slice(self.0.split_off(..length).unwrap_or_default());
        Poll::Ready(Ok(()))
    }
}

pub(super) fn rewritten(bytes: &[u8], piece: usize, rewriter: impl Rewriter + Unpin) -> Vec<u8> {
    let mut reader = Rewritten::new(Pieces(bytes, piece), rewriter);
    let mut all = Vec::new();
    loop {
        let mut room = [0; 100];
        let mut buffer = ReadBuf::new(&mut room);
        assert!(
            Pin::new(&mut reader).poll_read(&mut Context::from_waker(Waker::noop()), &mut buffer).is_ready()
        );
        if buffer.filled().is_empty() {
            return all;
        }
        all.extend_from_slice(buffer.filled());
    }
}

/// Panics if a rewriter does, if HTTP/1.1 with no odd byte is changed, or if HTTP/2 depends on how the bytes arrive.
pub fn fuzz_targets(bytes: &[u8]) {
    for piece in [3, usize::MAX] {
        let http1 = rewritten(bytes, piece, Http1Targets::new(true));
        assert!(http1 == bytes || bytes.iter().any(|byte| super::is_odd(*byte)));
    }
    let http2 = |piece| rewritten(bytes, piece, Http2Targets::default());
    assert_eq!(http2(3), http2(usize::MAX));
}
