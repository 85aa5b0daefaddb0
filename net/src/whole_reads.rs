//! A TLS stream whose reads take all the records that have arrived.
//!
//! rustls gives one record for each read, and a body would then cross the broker in pieces of 16 KiB, with a
//! wake-up and a write for each.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// A read of at least this much is likely to have more behind it. Some servers send records of 4 KiB.
const LARGE_READ: usize = 4000;

/// A stream that reads on after a large read, until the buffer is full or nothing more has arrived.
pub struct WholeReads<T> {
    stream: T,
    /// An error that came after some bytes, and is given once those have been.
    failure: Option<io::Error>,
}

impl<T> WholeReads<T> {
    pub fn new(stream: T) -> Self {
        Self { stream, failure: None }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for WholeReads<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(failure) = self.failure.take() {
            return Poll::Ready(Err(failure));
        }
        let start = buffer.filled().len();
        loop {
            let before = buffer.filled().len();
            match Pin::new(&mut self.stream).poll_read(cx, buffer) {
                Poll::Ready(Ok(()))
                    if buffer.filled().len() - before >= LARGE_READ && buffer.remaining() > 0 =>
                {
                    continue;
                }
                first if before == start => return first,
                Poll::Ready(Err(failure)) => self.failure = Some(failure),
                Poll::Ready(Ok(())) | Poll::Pending => {}
            }
            return Poll::Ready(Ok(()));
        }
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for WholeReads<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use bytes::Bytes;
    use tokio_util::io::StreamReader;

    use super::*;

    /// What each read of `size` bytes gives, when these records and then a reset have arrived.
    fn reads(records: &[usize], size: usize) -> Vec<Result<usize, io::ErrorKind>> {
        let records = records.iter().map(|length| Ok(Bytes::from(vec![0; *length])));
        let arrived = records.chain([Err(io::Error::from(io::ErrorKind::ConnectionReset))]);
        let mut stream = WholeReads::new(StreamReader::new(futures_util::stream::iter(arrived)));
        let read = || {
            let mut room = vec![0; size];
            let mut buffer = ReadBuf::new(&mut room);
            match Pin::new(&mut stream).poll_read(&mut Context::from_waker(Waker::noop()), &mut buffer) {
                Poll::Ready(read) => read.map(|()| buffer.filled().len()).map_err(|error| error.kind()),
                Poll::Pending => panic!("everything has arrived"),
            }
        };
        std::iter::repeat_with(read).take_while(|read| *read != Ok(0)).collect()
    }

    #[test]
    fn large_records_are_joined_and_a_reset_after_them_is_not_taken_for_the_end() {
        let reset = Err(io::ErrorKind::ConnectionReset);
        assert_eq!(reads(&[16384, 16384], 1 << 20), [Ok(32768), reset]);
        assert_eq!(reads(&[16384, 10, 20], 1 << 20), [Ok(16394), Ok(20), reset]);
        assert_eq!(reads(&[16384, 16384], 20000), [Ok(20000), Ok(12768), reset]);
    }
}
