//! Extractors for the API's requests, and the encoding of its results and errors.

use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use outgate_control::{Actor, Failure};
use outgate_trace::{SandboxId, redact, to_json};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::json;

pub(crate) const JSON: &str = "application/json";

pub(crate) type ApiResult = Result<Response, Problem>;

/// RFC 9457.
pub(crate) struct Problem {
    status: StatusCode,
    detail: String,
}

impl Problem {
    pub(crate) fn new(status: StatusCode, detail: impl ToString) -> Self {
        Self { status, detail: detail.to_string() }
    }

    fn bad(detail: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, detail)
    }
}

impl From<anyhow::Error> for Problem {
    fn from(error: anyhow::Error) -> Self {
        match Failure::from(error) {
            Failure::BadInput(detail) => Self::bad(detail),
            Failure::Conflict(detail) => Self::new(StatusCode::CONFLICT, detail),
            Failure::NotFound(detail) => Self::new(StatusCode::NOT_FOUND, detail),
            Failure::Own(detail) | Failure::Incomplete(detail) => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, detail)
            }
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let Self { status, detail } = self;
        let body = json!({ "title": status.canonical_reason(), "status": status.as_u16(), "detail": redact(&detail) });
        (status, typed("application/problem+json", to_json(&body).unwrap_or_default() + "\n")).into_response()
    }
}

pub(crate) fn typed(content_type: &'static str, body: impl Into<axum::body::Body>) -> Response {
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (headers, body.into()).into_response()
}

pub(crate) fn json(value: &impl Serialize) -> anyhow::Result<Response> {
    Ok(typed(JSON, to_json(value)? + "\n"))
}

/// All the work behind a route waits for a socket or the disk.
pub(crate) async fn aside(work: impl FnOnce() -> anyhow::Result<Response> + Send + 'static) -> ApiResult {
    Ok(tokio::task::spawn_blocking(work).await.map_err(anyhow::Error::from)??)
}

/// The same on a thread of its own, for a withdrawal, which must not queue behind other requests.
pub(crate) async fn at_once(work: impl FnOnce() -> anyhow::Result<Response> + Send + 'static) -> ApiResult {
    let (done, result) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().spawn(move || _ = done.send(work())).map_err(anyhow::Error::from)?;
    Ok(result.await.map_err(anyhow::Error::from)??)
}

/// Who is at the other end, as the listener found out.
#[derive(Clone)]
pub(crate) struct Operator(pub(crate) String);

impl Operator {
    pub(crate) fn says(self, note: Option<String>) -> Actor {
        Actor { operator: self.0, note }
    }
}

/// JSON, whatever it is labelled as. An empty body is an empty object.
pub(crate) struct Body<T>(pub(crate) T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Body<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> Result<Self, Problem> {
        let bytes = Bytes::from_request(request, state)
            .await
            .map_err(|why| Problem::new(why.status(), why.body_text()))?;
        match bytes.trim_ascii() {
            [] => serde_json::from_str("{}"),
            text @ [b'{', ..] => serde_json::from_slice(text),
            _ => return Err(Problem::bad("the body is not a JSON object")),
        }
        .map(Self)
        .map_err(|error| Problem::bad(format!("the body is not what this route takes: {error}")))
    }
}

/// The route's `{id}`.
pub(crate) struct Id<T = SandboxId>(pub(crate) T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Id<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        Path::from_request_parts(parts, state)
            .await
            .map(|Path(id)| Self(id))
            .map_err(|why| Problem::bad(why.body_text()))
    }
}

pub(crate) struct Parameters<T>(pub(crate) T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequestParts<S> for Parameters<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        Query::try_from_uri(&parts.uri)
            .map(|Query(found)| Self(found))
            .map_err(|why| Problem::bad(why.body_text()))
    }
}

/// As the commands take it: `"30m"`.
#[derive(Clone, Copy)]
pub(crate) struct Lifetime(pub(crate) Duration);

impl<'de> Deserialize<'de> for Lifetime {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parsed = outgate_policy::parse_duration(&String::deserialize(deserializer)?);
        parsed.map(Self).map_err(|advice| serde::de::Error::custom(advice.replace('\n', "; ")))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Note {
    pub(crate) note: Option<String>,
}
