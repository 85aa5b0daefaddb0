//! An upload's contents: out of their framing, and checked against all that the client said of them.

mod checksum;
mod chunked;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod object_checksum;

use std::pin::Pin;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use hyper::Request;
use hyper::body::{Body, Incoming};
use hyper::header::{CONTENT_ENCODING, HeaderMap};
use outgate_brokers::http;
use outgate_policy::{Reason, Refusal};

pub(crate) use self::checksum::{Algorithm, HEADER_PREFIX, Summing, Sums};
use self::chunked::Decoder;
pub(crate) use self::object_checksum::{ChecksumChoice, ObjectChecksum};

/// The message of a refusal that S3 has a code of its own for.
pub(crate) const NOT_A_DIGEST: &str = "Content-MD5 is not an MD5 digest in base64";

pub(crate) struct Payload<S> {
    chunks: Pin<Box<S>>,
    /// With the input that it has yet to decode.
    framing: Option<(Decoder, Bytes)>,
    declared_size: Option<u64>,
    size: u64,
    summing: Summing,
    /// In hex or base64, as each header has it.
    claimed: Vec<(Algorithm, String)>,
    /// Those that are to come in a trailer.
    announced: Vec<Algorithm>,
}

/// Reads nothing yet, so a refusal still comes before `100 Continue`.
pub(crate) fn of_request(
    request: Request<Incoming>,
    timeout: Duration,
) -> Result<Payload<impl Stream<Item = Result<Bytes, Refusal>>>, Refusal> {
    let (head, body) = request.into_parts();
    let length = body.size_hint().exact();
    let header = |name| text(&head.headers, name);
    let mut payload = Payload::bare(http::chunks(body, timeout));

    let signed = header("x-amz-content-sha256");
    let is_framed = match signed {
        Some(signed) => signed.starts_with("STREAMING-"),
        None => header(CONTENT_ENCODING.as_str()).is_some_and(|codings| codings.contains("aws-chunked")),
    };
    payload.framing = is_framed.then(Default::default);
    let decoded_length = || header("x-amz-decoded-content-length").map(str::parse).transpose();
    payload.declared_size = match is_framed {
        true => decoded_length().map_err(|_| bad("x-amz-decoded-content-length is not a number"))?,
        false => length,
    };

    payload.claimed = checksums_in(&head.headers)?;
    let is_a_digest = |sum: &str| {
        STANDARD.decode(sum).is_ok_and(|bytes| bytes.len() == 16)
            || (sum.len() == 32 && hex::decode(sum).is_ok())
    };
    if !header("content-md5").is_none_or(is_a_digest) {
        return Err(Refusal::new(Reason::ChecksumMismatch, NOT_A_DIGEST, "send the right one, or none"));
    }
    payload.claimed.extend(header("content-md5").map(|sum| (Algorithm::Md5, sum.to_owned())));
    let signed = signed.filter(|signed| !is_framed && *signed != "UNSIGNED-PAYLOAD");
    payload.claimed.extend(signed.map(|sum| (Algorithm::Sha256, sum.to_owned())));
    for name in header("x-amz-trailer").unwrap_or_default().split(',') {
        payload.announced.extend(Algorithm::of_header(name)?);
    }
    let needed = payload.claimed.iter().map(|(algorithm, _)| algorithm).chain(&payload.announced);
    for algorithm in needed {
        payload.summing.add(*algorithm);
    }
    Ok(payload)
}

pub(crate) fn checksums_in(headers: &HeaderMap) -> Result<Vec<(Algorithm, String)>, Refusal> {
    let mut found = Vec::new();
    for (name, value) in headers {
        let value = || String::from_utf8_lossy(value.as_bytes()).into_owned();
        found.extend(Algorithm::of_header(name.as_str())?.map(|algorithm| (algorithm, value())));
    }
    Ok(found)
}

pub(crate) fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

impl<S: Stream<Item = Result<Bytes, Refusal>>> Payload<S> {
    /// For contents of which nothing is claimed.
    pub(crate) fn bare(chunks: S) -> Self {
        Self {
            chunks: Box::pin(chunks),
            framing: None,
            declared_size: None,
            size: 0,
            summing: Summing::default(),
            claimed: Vec::new(),
            announced: Vec::new(),
        }
    }

    pub(crate) fn also(mut self, algorithm: Algorithm) -> Self {
        self.summing.add(algorithm);
        self
    }

    /// Adds checksums that the contents must have.
    pub(crate) fn claiming(mut self, checksums: Vec<(Algorithm, String)>) -> Self {
        for (algorithm, _) in checksums.iter() {
            self.summing.add(*algorithm);
        }
        self.claimed.extend(checksums);
        self
    }

    pub(crate) fn declared_size(&self) -> Option<u64> {
        self.declared_size
    }

    pub(crate) async fn next(&mut self) -> Result<Option<Bytes>, Refusal> {
        let Some(piece) = self.next_piece().await? else { return Ok(None) };
        self.size += piece.len() as u64;
        self.summing.update(&piece);
        Ok(Some(piece))
    }

    async fn next_piece(&mut self) -> Result<Option<Bytes>, Refusal> {
        let Some((decoder, input)) = &mut self.framing else { return self.chunks.next().await.transpose() };
        loop {
            if let Some(piece) = decoder.decode(input)? {
                return Ok(Some(piece));
            }
            match self.chunks.next().await.transpose()? {
                Some(more) => *input = more,
                None => return Ok(None),
            }
        }
    }

    /// Once all of it has been read.
    pub(crate) fn verify(mut self) -> Result<Sums, Refusal> {
        let trailers = self.framing.map(|(decoder, _)| decoder.finish()).transpose()?.unwrap_or_default();
        if self.declared_size.is_some_and(|declared| declared != self.size) {
            return Err(bad("the contents are not as long as x-amz-decoded-content-length says"));
        }
        for (name, value) in trailers {
            let Some(algorithm) = Algorithm::of_header(&name)? else { continue };
            self.announced.retain(|known| *known != algorithm);
            self.claimed.push((algorithm, value));
        }
        let sums = self.summing.finish();
        let is_announced = |(algorithm, _): &(Algorithm, String)| sums.get(*algorithm).is_some();
        if !self.announced.is_empty() || !self.claimed.iter().all(is_announced) {
            return Err(bad("the trailers are not those that x-amz-trailer names"));
        }
        match self.claimed.iter().find(|(algorithm, claimed)| !sums.matches(*algorithm, claimed)) {
            Some((algorithm, _)) => Err(algorithm.mismatch()),
            None => Ok(sums),
        }
    }
}

fn bad(message: &str) -> Refusal {
    Refusal::new(Reason::BadRequest, message, "send it again, with headers that describe it")
}
