//! The subset of S3 that uploading takes. Each kind is a bucket, and no contents are ever sent back.

mod complete;
mod folders;
mod list;
mod multipart;
mod object;
mod post;
mod settings;
mod xml;

use futures_util::StreamExt;
use hyper::body::Incoming;
use hyper::header::{HeaderName, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use outgate_brokers::http::{self, Body};
use outgate_policy::{Reason, Refusal};
use outgate_trace::{Entry, EventKind, field, redact};

pub(crate) use self::list::list_buckets;
pub(crate) use self::post::PostFields;
pub(crate) use self::xml::refusal;
use crate::index::Stored;
use crate::payload::{Algorithm, HEADER_PREFIX, Sums};
use crate::receive::{Label, Sink};
use crate::route::{self, Query};

type S3Result = Result<Response<Body>, Refusal>;

/// A list of 10,000 parts, each with its ETag and a SHA-512.
const MAX_DOCUMENT_BYTES: usize = 3 << 20;
/// The parameters that are served. Any other names a feature, such as `?acl` or `?tagging`, whose body must not be taken for a file.
const PARAMETERS: &str = "x-id uploads uploadId partNumber max-parts part-number-marker location \
    list-type prefix delimiter marker start-after continuation-token max-keys encoding-type fetch-owner \
    key-marker upload-id-marker max-uploads AWSAccessKeyId Signature Expires content-type content-md5 \
    versionId version-id-marker versions";

/// A refusal has been recorded by the time it is returned.
pub(crate) async fn serve(sink: &Sink, request: Request<Incoming>, kind: String, key: String) -> S3Result {
    let query = Query::of(&request);
    let label = Label::plain(kind, key);
    let is_known = |name: &str| {
        name.to_ascii_lowercase().starts_with("x-amz-")
            || name.starts_with("response-")
            || PARAMETERS.split_whitespace().any(|known| known == name)
    };
    let speaks_s3 = route::speaks_s3(&request);
    let is_bucket = label.name.is_empty();
    let has = |name| query.get(name).is_some();
    if let Some(feature) = query.names().find(|name| speaks_s3 && !is_known(name)) {
        return match *request.method() {
            Method::GET | Method::HEAD => settings::get(sink, &label, feature),
            Method::POST if is_bucket && feature == "delete" => {
                folders::delete_many(sink, label, request).await
            }
            _ => Err(sink.refuse(&label, not_served())),
        };
    }
    let is_copy = request.headers().contains_key("x-amz-copy-source");
    match (request.method().clone(), query.get("uploadId")) {
        (Method::GET, _) if is_bucket && has("uploads") => list::list_unfinished(sink, &label.kind, &query),
        (Method::GET, _) if is_bucket && has("location") => sink
            .record_look(&label, "GetBucketLocation")
            .map(|()| xml::Xml::default().answer("LocationConstraint")),
        (Method::GET, _) if is_bucket => list::list_objects(sink, &label.kind, &query),
        // rclone makes sure of a bucket by creating it.
        (Method::HEAD | Method::PUT, _) if is_bucket && (speaks_s3 || request.method() == Method::HEAD) => {
            sink.record_look(&label, "HeadBucket").map(|()| empty())
        }
        (Method::HEAD, None) => object::head(sink, &label, request.headers(), &query),
        (Method::GET, None) if speaks_s3 => object::get(sink, &label, request.headers(), &query),
        (Method::DELETE, None) if speaks_s3 && !is_bucket => folders::delete(sink, &label),
        // Storing it as a whole object would drop what it is to be appended to.
        (Method::PUT, None) if request.headers().contains_key("x-amz-write-offset-bytes") => {
            Err(sink.refuse(&label, not_served()))
        }
        (Method::PUT, None) if is_copy => object::relabel(sink, label, request.headers()),
        (Method::POST, None) if has("uploads") => multipart::begin(sink, label, request.headers()),
        (Method::PUT | Method::POST, None) if !has("partNumber") => object::put(sink, label, request).await,
        (Method::PUT, id) if !is_copy => {
            multipart::put_part(sink, &label, id.unwrap_or_default(), &query, request).await
        }
        (Method::POST, Some(id)) => complete::complete(sink, label, id, request).await,
        (Method::GET, Some(id)) => list::list_parts(sink, &label, id, &query).await,
        (Method::DELETE, Some(id)) => multipart::abort(sink, &label, id).await,
        _ => Err(sink.refuse(&label, crate::write_only())),
    }
}

impl Sink {
    fn record_look(&self, label: &Label, operation: &str) -> Result<(), Refusal> {
        let entry =
            Entry::new(EventKind::UploadLook, redact(&label.name)).with(field::KIND, label.kind.as_str());
        self.record(entry.with(field::OPERATION, operation))
    }
}

fn not_served() -> Refusal {
    let message = "of S3, only uploading, HEAD and listing are served";
    Refusal::new(Reason::NotSupported, message, "leave this request out")
}

fn bad_argument(message: &str) -> Refusal {
    Refusal::new(Reason::BadRequest, message, "send it as S3's API has it")
}

/// A request's whole body, or `None` if it is over [`MAX_DOCUMENT_BYTES`].
async fn read_document(sink: &Sink, body: Incoming) -> Result<Option<Vec<u8>>, Refusal> {
    let mut chunks = std::pin::pin!(http::chunks(body, sink.sandbox.limits().body_timeout));
    let mut document = Vec::new();
    while let Some(chunk) = chunks.next().await.transpose()? {
        if document.len() + chunk.len() > MAX_DOCUMENT_BYTES {
            return Ok(None);
        }
        document.extend_from_slice(&chunk);
    }
    Ok(Some(document))
}

fn with_status(status: StatusCode, mut response: Response<Body>) -> Response<Body> {
    *response.status_mut() = status;
    response
}

fn empty() -> Response<Body> {
    Response::new(http::full(""))
}

fn set_header(response: &mut Response<Body>, name: &str, value: &str) {
    let header = name.parse::<HeaderName>().ok().zip(value.parse::<HeaderValue>().ok());
    if let Some((name, value)) = header {
        response.headers_mut().insert(name, value);
    }
}

fn set_checksum(response: &mut Response<Body>, stored: &Stored) {
    for (name, value) in stored.checksum.iter().flat_map(|checksum| checksum.headers()) {
        set_header(response, &name, value);
    }
}

/// A client passes a part's checksum from this answer to the list of parts.
fn echo_checksums(response: &mut Response<Body>, asked: &[Algorithm], sums: &Sums) {
    for (algorithm, sum) in asked.iter().filter_map(|algorithm| Some((algorithm, sums.base64(*algorithm)?))) {
        set_header(response, &format!("{HEADER_PREFIX}{}", algorithm.name()), &sum);
    }
}

/// The algorithms of a request's `x-amz-checksum-` headers and trailers.
fn checksums_asked(headers: &hyper::HeaderMap) -> Vec<Algorithm> {
    let trailers = crate::payload::text(headers, "x-amz-trailer").unwrap_or_default().split(',');
    let names = headers.keys().map(HeaderName::as_str).chain(trailers);
    names.filter_map(|name| Algorithm::of_header(name).ok().flatten()).collect()
}
