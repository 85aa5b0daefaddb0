//! Tells from a request's host and path which kind it is about, and whether its client speaks S3.

use hyper::header::AUTHORIZATION;
use hyper::{Method, Request};
use outgate_policy::{Kind, Reason, Refusal};

use crate::receive::Sink;

pub(crate) enum Route {
    /// It names no kind, so it is of the first.
    Plain {
        kind: String,
        name: String,
    },
    /// The key is empty for the bucket itself.
    Bucket {
        kind: String,
        key: String,
    },
    Buckets,
}

impl Route {
    /// `in_host` is the kind that the host's name begins with.
    pub(crate) fn of<B>(
        request: &Request<B>,
        path: &str,
        in_host: Option<&Kind>,
        sink: &Sink,
    ) -> Result<Self, Refusal> {
        if let Some(kind) = in_host {
            return Ok(Self::Bucket { kind: kind.name.clone(), key: path.to_owned() });
        }
        let (first, key) = path.split_once('/').unwrap_or((path, ""));
        let is_kind = sink.caps.kind(first).is_some();
        let speaks_s3 = speaks_s3(request);
        // `curl -T diffs` sends a file that happens to be called so.
        let is_a_name = !speaks_s3
            && first == path
            && crate::is_upload(request.method())
            && crate::form::boundary(request).is_none();
        if is_kind && !is_a_name {
            Ok(Self::Bucket { kind: first.to_owned(), key: key.to_owned() })
        } else if !speaks_s3 {
            Ok(Self::Plain { kind: sink.caps.default_kind().to_owned(), name: path.to_owned() })
        } else if path.is_empty() && request.method() == Method::GET {
            Ok(Self::Buckets)
        } else {
            let kinds: Vec<_> = sink.caps.kinds.iter().map(|kind| kind.name.as_str()).collect();
            let key = sink.sandbox.profile.key("upload.kinds");
            let fix = format!("use one of {}, or add it to {key}", kinds.join(", "));
            Err(Refusal::new(Reason::NoSuchKind, "the policy names no such bucket", fix).by(key))
        }
    }
}

/// Without its first slash.
pub(crate) fn decoded_path<B>(request: &Request<B>) -> String {
    let path = request.uri().path();
    percent_encoding::percent_decode_str(path.strip_prefix('/').unwrap_or(path))
        .decode_utf8_lossy()
        .into_owned()
}

/// Such a client needs its errors in XML. Its signature is not checked, since the listener gives the identity.
pub(crate) fn speaks_s3<B>(request: &Request<B>) -> bool {
    const PARAMETERS: [&str; 5] = ["uploads", "uploadId", "list-type", "X-Amz-Signature", "AWSAccessKeyId"];
    let headers = request.headers();
    let query = Query::of(request);
    headers.get(AUTHORIZATION).is_some_and(|value| value.as_bytes().starts_with(b"AWS"))
        || headers.contains_key("amz-sdk-request")
        || PARAMETERS.iter().any(|name| query.get(name).is_some())
}

pub(crate) struct Query(Vec<(String, String)>);

impl Query {
    pub(crate) fn of<B>(request: &Request<B>) -> Self {
        let text = request.uri().query().unwrap_or_default();
        Self(url::form_urlencoded::parse(text.as_bytes()).into_owned().collect())
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| name.as_str())
    }
}
