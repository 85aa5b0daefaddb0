//! Signs a request with AWS Signature Version 4, in place of the signature that the client made with placeholders.

use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings,
    UriPathNormalizationMode,
};
use aws_sigv4::sign::v4::SigningParams;
use hyper::body::Body as _;
use hyper::header::{HOST, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use outgate_brokers::http::Inbound;
use outgate_net::Secrets;
use outgate_policy::{AwsKeys, Reason, Refusal, Rule};
use outgate_trace::{is_sha256_hex, sha256_hex};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use crate::attach::set_target;
use crate::buffers::{Buffers, MAX_BUFFERED};

const CONTENT_SHA256: &str = "x-amz-content-sha256";
const UNSIGNED: &str = "UNSIGNED-PAYLOAD";
/// All that a canonical path escapes.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// What stands for a request's body in its signature.
pub(crate) struct Payload(String);

fn is_s3(keys: &AwsKeys) -> bool {
    matches!(keys.service.as_str(), "s3" | "s3express" | "s3-object-lambda" | "s3-outposts")
}

/// S3 checks the body against the hash that the request states, so its bodies can stream. Any other is read and hashed.
pub(crate) async fn payload(
    keys: &AwsKeys,
    rule: &Rule,
    headers: &HeaderMap,
    body: &mut Inbound,
    buffers: &Buffers,
) -> Result<Payload, Refusal> {
    if !is_s3(keys) || body.is_end_stream() {
        let bytes = buffers.read_whole(body, rule.max_request.unwrap_or(MAX_BUFFERED)).await?;
        return Ok(Payload(tokio::task::block_in_place(|| sha256_hex(&bytes))));
    }
    match headers.get(CONTENT_SHA256).map_or(Ok(UNSIGNED), HeaderValue::to_str) {
        Ok(stated)
            if is_sha256_hex(stated)
                || [UNSIGNED, "STREAMING-UNSIGNED-PAYLOAD-TRAILER"].contains(&stated) =>
        {
            Ok(Payload(stated.to_owned()))
        }
        _ => Err(Refusal::new(
            Reason::BadRequest,
            "the body's chunks are signed with the placeholder, and can't be signed again",
            "turn off the client's payload signing or chunked encoding",
        )),
    }
}

pub(crate) fn sign(
    head: &mut Parts,
    keys: &AwsKeys,
    secrets: &Secrets,
    Payload(payload): Payload,
) -> Result<(), Refusal> {
    let unsigned = |why: &dyn std::fmt::Display| {
        Refusal::new(
            Reason::BadRequest,
            format!("the request can't be signed: {why}"),
            "send its headers in ASCII",
        )
    };
    let value = |part| secrets.value(part).ok_or_else(|| outgate_net::unavailable(part));
    let token = keys.session_token.as_ref().map(value).transpose()?.map(str::to_owned);
    let identity =
        Credentials::new(value(&keys.access_key)?, value(&keys.secret_key)?, token, None, "outgate").into();

    let mut settings = SigningSettings::default();
    if head.headers.remove(CONTENT_SHA256).is_some() || is_s3(keys) {
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
    }
    if is_s3(keys) {
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        // S3 signs the path with its own escapes, whichever the client chose.
        let escaped =
            |segment| percent_encode(&Vec::from_iter(percent_decode_str(segment)), ESCAPED).to_string();
        let path = Vec::from_iter(head.uri.path().split('/').map(escaped)).join("/");
        set_target(head, &head.uri.query().map_or(path.clone(), |query| format!("{path}?{query}")))?;
    }
    head.headers.remove("x-amz-date");

    let is_signed =
        |name: &str| matches!(name, "host" | "content-type" | "content-md5") || name.starts_with("x-amz");
    let mut signed = Vec::new();
    for (name, value) in head.headers.iter().filter(|(name, _)| is_signed(name.as_str())) {
        signed.push((name.as_str(), value.to_str().map_err(|error| unsigned(&error))?));
    }
    let host = head.headers.get(HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
    let url = format!("https://{host}{}", head.uri);
    let request = SignableRequest::new(
        head.method.as_str(),
        url,
        signed.into_iter(),
        SignableBody::Precomputed(payload),
    );
    let parameters = SigningParams::builder()
        .identity(&identity)
        .region(&keys.region)
        .name(&keys.service)
        .time(SystemTime::now())
        .settings(settings);
    let parameters = parameters.build().map_err(|error| unsigned(&error))?.into();
    let signature = request.and_then(|request| aws_sigv4::http_request::sign(request, &parameters));
    for header in signature.map_err(|error| unsigned(&error))?.into_parts().0.into_parts().0 {
        let mut value = HeaderValue::from_str(header.value()).map_err(|error| unsigned(&error))?;
        value.set_sensitive(true);
        head.headers.insert(header.name(), value);
    }
    Ok(())
}
