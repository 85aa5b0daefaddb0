//! Keeps the broker's credentials out of a response: its head, its body, and the compressed files in that.

use std::io::Write;
use std::sync::Arc;

use flate2::write::MultiGzDecoder;
use hyper::body::Bytes;
use hyper::ext::ReasonPhrase;
use hyper::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderValue};
use hyper::http::response::Parts;
use outgate_brokers::Permit;
use outgate_net::{Scrubber, upstream_failed};
use outgate_policy::{Reason, Refusal};
use outgate_secrets::Inflater;
use outgate_trace::field;

use crate::frames::GrpcMessages;

/// gzip can expand a thousandfold, so it is fed this much at a time.
const GZIP_STEP: usize = 1 << 10;

/// The scrubbing of one body.
pub(crate) struct Scrubbing {
    scrubber: Scrubber,
    /// For a body whose coding is gzip, with the bytes that it has yet to be fed.
    gzip: Option<(MultiGzDecoder<Vec<u8>>, Bytes)>,
    grpc: Option<GrpcMessages>,
    /// A compressed file can't be masked, so it is only searched, and passes as it is or not at all.
    files: Inflater,
    in_files: Scrubber,
    /// The piece whose compressed files are being searched.
    waiting: Option<Bytes>,
    permit: Arc<Permit>,
}

impl Scrubbing {
    /// `head` has been through [`scrub_head`].
    pub(crate) fn new(
        head: &mut Parts,
        mut scrubber: Scrubber,
        permit: Arc<Permit>,
    ) -> Result<Self, Refusal> {
        let is_grpc = head
            .headers
            .get(CONTENT_TYPE)
            .is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
        if head.headers.contains_key(CONTENT_LENGTH) && !is_grpc {
            scrubber.hold_back_always();
        }
        Ok(Self {
            gzip: take_gzip(head)?.then(|| (MultiGzDecoder::new(Vec::new()), Bytes::new())),
            grpc: is_grpc.then(GrpcMessages::default),
            files: Inflater::default(),
            in_files: scrubber.fresh(),
            waiting: None,
            scrubber,
            permit,
        })
    }

    pub(crate) fn holds_nothing(&self) -> bool {
        self.gzip.is_none() && self.waiting.is_none() && self.scrubber.held() == 0
    }

    /// Takes the body's next piece. Call [`Scrubbing::step`] until that gives `None`.
    pub(crate) fn push(&mut self, data: Bytes) {
        match &mut self.gzip {
            Some((_, unfed)) => *unfed = data,
            None => self.search_files(data),
        }
    }

    /// Does a bounded amount of work, and returns what can go out now, which may be nothing.
    pub(crate) fn step(&mut self) -> Result<Option<Bytes>, Refusal> {
        if let Some(inflated) = self.files.step() {
            if self.in_files.finds_secret(inflated) {
                let message = "a compressed file in the response has the credential in it";
                return Err(Refusal::new(
                    Reason::CredentialInResponse,
                    message,
                    "ask the origin for it uncompressed",
                ));
            }
            return Ok(Some(Bytes::new()));
        }
        if let Some(data) = self.waiting.take() {
            let ends_message = self.grpc.as_mut().is_some_and(|messages| messages.ends_with(&data));
            let scrubbed = self.scrubber.push(&data);
            return Ok(Some(if ends_message {
                [scrubbed, self.scrubber.finish()].concat().into()
            } else {
                scrubbed
            }));
        }
        let Some((decoder, unfed)) = self.gzip.as_mut().filter(|(_, unfed)| !unfed.is_empty()) else {
            return Ok(None);
        };
        let step = unfed.split_to(unfed.len().min(GZIP_STEP));
        decoder.write_all(&step).and_then(|()| decoder.flush()).map_err(|error| upstream_failed(&error))?;
        let unpacked = std::mem::take(decoder.get_mut());
        self.search_files(unpacked.into());
        Ok(Some(Bytes::new()))
    }

    fn search_files(&mut self, data: Bytes) {
        self.files.push(&data);
        self.waiting = Some(data);
    }

    /// What was held back, once the body has ended.
    pub(crate) fn finish(mut self, trailers: Option<&mut HeaderMap>) -> Result<Bytes, Refusal> {
        let unpacked = self.gzip.take().map(|(decoder, _)| decoder.finish()).transpose();
        let last =
            self.scrubber.push(&unpacked.map_err(|error| upstream_failed(&error))?.unwrap_or_default());
        if let Some(trailers) = trailers {
            scrub_headers(trailers, &mut self.scrubber);
        }
        Ok([last, self.scrubber.finish()].concat().into())
    }
}

impl Drop for Scrubbing {
    fn drop(&mut self) {
        note_masked(&self.scrubber, &self.permit);
    }
}

pub(crate) fn note_masked(scrubber: &Scrubber, permit: &Permit) {
    if scrubber.masked() > 0 {
        permit.note(field::SCRUBBED, scrubber.masked());
    }
}

/// Whether the body is gzipped, in which case it goes on unpacked. No other coding can be read.
fn take_gzip(head: &mut Parts) -> Result<bool, Refusal> {
    let codings = |name: &str| {
        let values = head.headers.get_all(name).iter().map(|value| value.as_bytes().to_ascii_lowercase());
        values.filter(|coding| !matches!(&coding[..], b"identity" | b"")).collect::<Vec<_>>()
    };
    let in_messages =
        ["grpc-encoding", "connect-content-encoding"].iter().any(|name| !codings(name).is_empty());
    match &codings(CONTENT_ENCODING.as_str())[..] {
        [] if !in_messages => Ok(false),
        [only] if !in_messages && matches!(&only[..], b"gzip" | b"x-gzip") => {
            head.headers.remove(CONTENT_ENCODING);
            head.headers.remove(CONTENT_LENGTH);
            Ok(true)
        }
        _ => Err(Refusal::new(
            Reason::UpstreamFailed,
            "the origin compressed its answer, though asked not to, so it can't be checked for the credential",
            "turn compression off in the client or at the origin",
        )),
    }
}

pub(crate) fn scrub_head(head: &mut Parts, scrubber: &mut Scrubber) {
    if head
        .extensions
        .get::<ReasonPhrase>()
        .is_some_and(|phrase| scrubber.mask(&mut phrase.as_bytes().to_vec()))
    {
        head.extensions.remove::<ReasonPhrase>();
    }
    scrub_headers(&mut head.headers, scrubber);
}

fn scrub_headers(headers: &mut HeaderMap, scrubber: &mut Scrubber) {
    let telling: Vec<_> = headers.keys().filter(|name| scrubber.is_in_name(name.as_str())).cloned().collect();
    for name in telling.iter() {
        headers.remove(name);
    }
    for value in headers.values_mut() {
        let mut bytes = value.as_bytes().to_vec();
        if scrubber.mask(&mut bytes) {
            *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static("*"));
        }
    }
}
