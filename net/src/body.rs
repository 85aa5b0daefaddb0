//! The types of an HTTP message that both the server's and the client's side use.

use bytes::Bytes;
use http_body_util::BodyExt;

/// The error of a [`Body`].
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
/// The body of any request or response that Outgate sends.
pub type Body = http_body_util::combinators::UnsyncBoxBody<Bytes, BoxError>;

/// A body that is all in memory.
pub fn full(bytes: impl Into<Bytes>) -> Body {
    http_body_util::Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

/// A request's path and query as the client sent them. It is an extension of a request whose `Uri` differs from that.
#[derive(Clone)]
pub struct RawTarget(pub Bytes);

/// A request's extension: the name of one of its headers, in the case in which HTTP/1.1 is to send it.
#[derive(Clone)]
pub struct HeaderSpelling(pub String);
