//! Many clients show nothing of an ordinary refusal, so each of those gets one in its own protocol's form.

use hyper::body::Bytes;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderName, HeaderValue, USER_AGENT};
use hyper::http::request::Parts;
use hyper::{Response, StatusCode};
use outgate_apis::{graphql, model};
use outgate_brokers::http::{self, Body};
use outgate_policy::{ApiRule, Fault, GitRequest, Reason, Refusal};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::api_request::ApiRequest;
use crate::git::{self, Commands};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ErrorFormat {
    Http,
    Grpc,
    /// XML, which S3 and the older services of AWS answer in.
    AwsXml,
    /// A client of MCP's older transport, which reads no answer to a POST but its status.
    McpOverEvents,
    /// git prints a text body, but only for the request that lists the refs.
    GitDiscovery,
    GitFetch,
    GitPush,
}

impl ErrorFormat {
    pub(crate) fn of(head: &Parts) -> Self {
        let starts = |name, start: &str| {
            head.headers.get(name).is_some_and(|value| value.as_bytes().starts_with(start.as_bytes()))
        };
        match GitRequest::read(head.method.as_str(), head.uri.path(), head.uri.query()) {
            Some(request) if request.is_discovery => Self::GitDiscovery,
            Some(request) if request.is_push => Self::GitPush,
            Some(_) if starts(USER_AGENT, "git/") => Self::GitFetch,
            _ if starts(CONTENT_TYPE, "application/grpc") => Self::Grpc,
            _ if starts(AUTHORIZATION, "AWS4-") && head.headers.contains_key("x-amz-content-sha256") => {
                Self::AwsXml
            }
            _ if head.uri.query().is_some_and(|query| query.starts_with("session")) => Self::McpOverEvents,
            _ => Self::Http,
        }
    }

    /// Every form keeps the `Outgate-Reason` header.
    pub(crate) fn refusal(self, refusal: &Refusal, commands: Option<&Commands>) -> Response<Body> {
        let mut response = http::refusal(refusal);
        let line = http::one_line(refusal);
        let is_reportable = |commands: &&Commands| commands.wants_report || commands.push.updates.is_empty();
        let (content_type, body) = match (self, commands.filter(is_reportable)) {
            _ if refusal.reason == Reason::TokenRequired => return response,
            (Self::Http | Self::McpOverEvents, _) | (Self::GitPush, None) => return response,
            (Self::GitDiscovery, _) => ("text/plain", format!("{line}\n").into()),
            (Self::GitFetch, _) => {
                ("application/x-git-upload-pack-result", git::packet(format!("ERR {line}").as_bytes()).into())
            }
            (Self::GitPush, Some(commands)) => {
                ("application/x-git-receive-pack-result", commands.report(&line, refusal.reason.code()))
            }
            (Self::AwsXml, _) => {
                let text = html_escape::encode_text(&line);
                (
                    "application/xml",
                    format!("<Error><Code>{}</Code><Message>{text}</Message></Error>", refusal.reason.code())
                        .into(),
                )
            }
            (Self::Grpc, _) => {
                response.headers_mut().extend(grpc_status(refusal, &line));
                ("application/grpc", Bytes::new())
            }
        };
        if !matches!(self, Self::GitDiscovery | Self::AwsXml) {
            *response.status_mut() = StatusCode::OK;
        }
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        response.map(|_| http::full(body))
    }

    /// For a request under a rule that judges an API. `request` is what could be read of it.
    pub(crate) fn api_refusal(
        self,
        refusal: &Refusal,
        rule: &ApiRule,
        request: Option<&ApiRequest>,
    ) -> Response<Body> {
        let mut response = http::refusal(refusal);
        let line = http::one_line(refusal);
        let body = match (rule, request) {
            (ApiRule::Meter(meter), _) => {
                // The providers' clients heed this header before the status.
                if refusal.reason.is_denial() && response.status() != StatusCode::TOO_MANY_REQUESTS {
                    response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
                }
                model::error(meter.provider, refusal, &line)
            }
            (ApiRule::Graphql(_), _) => graphql::errors(refusal, &line),
            (ApiRule::Mcp(_), Some(ApiRequest::Mcp(messages))) => {
                let Some(errors) = messages.errors(refusal, &line) else { return response };
                // With any other status, many clients end the whole session.
                if self != Self::McpOverEvents {
                    *response.status_mut() = StatusCode::OK;
                }
                errors
            }
            (ApiRule::Mcp(_), _) => return response,
        };
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        response.map(|_| http::full(body.to_string()))
    }
}

fn grpc_status(refusal: &Refusal, line: &str) -> impl Iterator<Item = (HeaderName, HeaderValue)> {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    const PERMISSION_DENIED: &str = "7";
    const RESOURCE_EXHAUSTED: &str = "8";
    const UNAVAILABLE: &str = "14";
    let code = match refusal.reason.fault() {
        _ if refusal.reason == Reason::NoSuchHost => UNAVAILABLE,
        Fault::Policy | Fault::Sandbox => PERMISSION_DENIED,
        Fault::Budget => RESOURCE_EXHAUSTED,
        Fault::Upstream | Fault::Broker => UNAVAILABLE,
    };
    [("grpc-status", code.to_owned()), ("grpc-message", utf8_percent_encode(line, ESCAPED).to_string())]
        .into_iter()
        .filter_map(|(name, value)| Some((HeaderName::from_static(name), value.try_into().ok()?)))
}
