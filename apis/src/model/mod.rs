//! The APIs of Anthropic and OpenAI: what a call may ask for, the most that it can use, and what it did use.

mod call;
mod outline;
mod reach;
#[cfg(test)]
mod tests;
mod usage;

pub use call::{Call, Ceiling, judge, judge_message};
use outgate_policy::{Provider, Refusal};
use serde_json::{Value, json};
pub use usage::{Cost, SocketEvent, UsageReader, without_usage_chunk};

/// A refusal as the provider would write an error, with `message` as its text.
pub fn error(provider: Provider, refusal: &Refusal, message: &str) -> Value {
    let kind = match refusal.reason.status() {
        403 => "permission_error",
        429 => "rate_limit_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    let code = refusal.reason.code();
    match provider {
        Provider::Anthropic => {
            json!({ "type": "error", "error": { "type": kind, "message": message }, "reason": code })
        }
        Provider::OpenAi => {
            json!({ "error": { "type": kind, "message": message, "code": code, "param": null }, "reason": code })
        }
    }
}

/// The same as a message on a WebSocket, in answer to `refused`.
pub fn error_message(refusal: &Refusal, message: &str, refused: &[u8]) -> String {
    let mut event = error(Provider::OpenAi, refusal, message);
    event["type"] = "error".into();
    event["status"] = refusal.reason.status().into();
    let object = crate::json::text_of(refused).and_then(crate::json::Object::expect).unwrap_or_default();
    if let Ok(Some(stream)) = object.text("stream_id") {
        event["stream_id"] = stream.into();
    }
    event.to_string()
}
