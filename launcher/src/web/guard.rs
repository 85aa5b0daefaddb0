//! Keeps other sites and other users out of the console.
//!
//! The token travels in a header that the page's own script sets. No cookie is used, so a browser has nothing to add
//! to a forged request, and no other port of this machine is sent it.

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use outgate_trace::sha256_hex;

use super::Shared;
use crate::api::reply::Problem;

const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

/// Refuses a name that could have been pointed at this machine, and a request from another site's page.
///
/// Any port is taken, since an SSH tunnel may have another.
pub(super) async fn check_origin(request: Request, next: Next) -> Response {
    if !is_from_own_page(request.headers()) {
        return Problem::new(StatusCode::FORBIDDEN, "open the address that `outgate console` printed")
            .into_response();
    }
    let mut response = next.run(request).await;
    for (name, value) in [
        ("content-security-policy", CONTENT_POLICY),
        ("cross-origin-opener-policy", "same-origin"),
        ("cross-origin-resource-policy", "same-origin"),
        ("referrer-policy", "same-origin"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

fn is_from_own_page(headers: &HeaderMap) -> bool {
    let text = |name| headers.get(name).map(|value: &HeaderValue| value.to_str().unwrap_or_default());
    let host = text(header::HOST).unwrap_or_default();
    let is_loopback = host
        .parse::<Authority>()
        .is_ok_and(|host| ["127.0.0.1", "localhost", "[::1]"].contains(&host.host()));
    is_loopback && text(header::ORIGIN).is_none_or(|origin| origin.strip_prefix("http://") == Some(host))
}

/// Digests are compared, so the time that takes says nothing of the token.
pub(super) async fn check_token(State(console): Shared, request: Request, next: Next) -> Response {
    let given = request
        .headers()
        .get(header::AUTHORIZATION)
        .and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    if given.map(sha256_hex) != Some(sha256_hex(console.token.as_bytes())) {
        let detail = "this tab has no valid token; open the whole address that `outgate console` printed";
        return Problem::new(StatusCode::UNAUTHORIZED, detail).into_response();
    }
    next.run(request).await
}
