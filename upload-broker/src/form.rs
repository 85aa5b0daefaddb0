//! `multipart/form-data`, as `curl -F` and browsers send it. Each part is an artifact.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::{Method, Request, Response, StatusCode};
use outgate_brokers::http::{self, Body};
use outgate_policy::{Reason, Refusal};
use serde::Serialize;

use crate::index::{Receipt, Stored};
use crate::payload::{Algorithm, Payload};
use crate::receive::{Label, Sink};
use crate::route::Query;
use crate::s3::{self, PostFields};

/// The parser keeps a preamble and part headers in memory without a limit of its own.
const MAX_BUFFERED_BYTES: usize = 4 << 20;

#[derive(Serialize)]
struct Receipts {
    files: Vec<Receipt>,
}

/// Where a form was sent.
pub(crate) struct Form<'a> {
    pub(crate) boundary: String,
    pub(crate) kind: &'a str,
    /// What follows the kind.
    pub(crate) path: &'a str,
    pub(crate) is_for_the_bucket: bool,
    pub(crate) url: String,
}

pub(crate) fn boundary<B>(request: &Request<B>) -> Option<String> {
    // The type that comes with a multipart upload is that of its file.
    let query = Query::of(request);
    if query.get("uploads").or(query.get("uploadId")).is_some() {
        return None;
    }
    let content_type = request.headers().get(CONTENT_TYPE).filter(|_| request.method() == Method::POST)?;
    multer::parse_boundary(content_type.to_str().ok()?).ok()
}

impl Sink {
    /// Parts before a refused one stay stored. In a form for the bucket itself, as S3 has it, only files
    /// are stored, and the fields before them say how.
    pub(crate) async fn receive_form(
        &self,
        request: Request<Incoming>,
        form: Form<'_>,
    ) -> Result<Response<Body>, Refusal> {
        let mut fields = PostFields::default();
        match self.receive_parts(request.into_body(), &form, &mut fields).await {
            Ok(files) => Ok(match &files[..] {
                [.., last] if fields.is_for_s3() => fields.answer(last, &form.url),
                [only] => http::json(StatusCode::CREATED, "application/json", &only.receipt()),
                _ => {
                    let files = files.iter().map(|stored| stored.receipt()).collect();
                    http::json(StatusCode::CREATED, "application/json", &Receipts { files })
                }
            }),
            Err(refusal) if fields.is_for_s3() => Ok(crate::closing(s3::refusal(&refusal))),
            Err(refusal) => Err(refusal),
        }
    }

    /// Stores at least one file, or fails.
    async fn receive_parts(
        &self,
        body: Incoming,
        form: &Form<'_>,
        fields: &mut PostFields,
    ) -> Result<Vec<Arc<Stored>>, Refusal> {
        let Form { kind, path, is_for_the_bucket, .. } = *form;
        let buffered = AtomicUsize::new(0);
        // The parser takes a body whose end comes with its first chunk for one that was cut short.
        let pause_before_the_end = futures_util::stream::iter([Ok(Bytes::new())]);
        let bounded = http::chunks(body, self.sandbox.limits().body_timeout)
            .chain(pause_before_the_end)
            .then(|chunk| async {
                // The parser reads for as long as input is ready, so hand it one chunk at a time.
                tokio::task::yield_now().await;
                let chunk: Bytes = chunk?;
                match buffered.fetch_add(chunk.len(), Relaxed) > MAX_BUFFERED_BYTES {
                    true => Err(malformed("4 MiB went by without any file's content")),
                    false => Ok(chunk),
                }
            });
        let mut parts = multer::Multipart::new(bounded, &form.boundary);

        let label = |name: &str| Label::plain(kind.to_owned(), name.to_owned());
        let refuse = |refusal| self.refuse(&label(path), refusal);
        let mut files = Vec::new();
        let mut is_taken = false;
        while let Some(part) = parts.next_field().await.map_err(refusal).map_err(refuse)? {
            let file_name = part.file_name().filter(|name| !name.is_empty());
            let field_name = part.name().unwrap_or_default().to_owned();
            // Some clients give every field a file name, so S3's own are told by their names too.
            let is_a_file =
                field_name.eq_ignore_ascii_case("file") || (file_name.is_some() && file_name != part.name());
            if is_for_the_bucket && !is_a_file && (file_name.is_none() || PostFields::knows(&field_name)) {
                let value = part.bytes().await.map_err(refusal).map_err(refuse)?;
                fields.add(&field_name, &value).map_err(refuse)?;
                continue;
            }
            let (label, checksums) = match fields.is_for_s3() {
                true => fields.describe(kind, file_name.unwrap_or_default()).map_err(refuse)?,
                false => (label(&part_name(path, file_name, part.name(), is_taken)), Vec::new()),
            };
            is_taken |= label.name == path;
            let chunks = part
                .map_err(refusal)
                .inspect_ok(|chunk| _ = buffered.fetch_sub(chunk.len().min(buffered.load(Relaxed)), Relaxed));
            let mut payload = Payload::bare(chunks).claiming(checksums);
            if fields.is_for_s3() {
                payload = payload.also(Algorithm::Md5);
            }
            files.push(self.receive(&label, payload).await?.0);
            buffered.store(0, Relaxed);
        }
        if files.is_empty() { Err(refuse(malformed("it has no file"))) } else { Ok(files) }
    }
}

/// A path that ends in a slash is a prefix for each part's own name. Any other names the first file.
fn part_name(path: &str, file_name: Option<&str>, field_name: Option<&str>, is_taken: bool) -> String {
    let own = file_name.or(field_name).unwrap_or_default();
    match file_name {
        _ if path.is_empty() || path.ends_with('/') => format!("{path}{own}"),
        Some(_) if !is_taken => path.to_owned(),
        _ => format!("{path}.{own}"),
    }
}

/// The parser wraps our own refusals, sometimes twice.
fn refusal(error: multer::Error) -> Refusal {
    let multer::Error::StreamReadFailed(cause) = error else {
        return malformed("it is cut short, or its parts are malformed");
    };
    match cause.downcast::<Refusal>() {
        Ok(ours) => *ours,
        Err(other) => other
            .downcast::<multer::Error>()
            .map_or_else(|_| malformed("it broke off"), |inner| refusal(*inner)),
    }
}

fn malformed(why: &str) -> Refusal {
    Refusal::new(
        Reason::BadRequest,
        format!("the form can't be read: {why}"),
        "send the file by itself, with PUT",
    )
}
