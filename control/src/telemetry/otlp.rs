//! Events as OTLP log records. These are the few fields of `opentelemetry.proto.logs.v1` that are sent.

use std::time::SystemTime;

use outgate_trace::{Event, Outcome};
use prost::{Message, Oneof};

#[derive(Message)]
struct ExportLogsServiceRequest {
    #[prost(message, repeated, tag = 1)]
    resource_logs: Vec<ResourceLogs>,
}

#[derive(Message)]
struct ResourceLogs {
    #[prost(message, optional, tag = 1)]
    resource: Option<Resource>,
    #[prost(message, repeated, tag = 2)]
    scope_logs: Vec<ScopeLogs>,
}

#[derive(Message)]
struct Resource {
    #[prost(message, repeated, tag = 1)]
    attributes: Vec<KeyValue>,
}

#[derive(Message)]
struct ScopeLogs {
    #[prost(message, optional, tag = 1)]
    scope: Option<InstrumentationScope>,
    #[prost(message, repeated, tag = 2)]
    log_records: Vec<LogRecord>,
}

#[derive(Message)]
struct InstrumentationScope {
    #[prost(string, tag = 1)]
    name: String,
}

#[derive(Message)]
pub(super) struct LogRecord {
    #[prost(fixed64, tag = 1)]
    time_unix_nano: u64,
    #[prost(int32, tag = 2)]
    severity_number: i32,
    #[prost(string, tag = 3)]
    severity_text: String,
    #[prost(message, optional, tag = 5)]
    body: Option<AnyValue>,
    #[prost(message, repeated, tag = 6)]
    attributes: Vec<KeyValue>,
    #[prost(fixed64, tag = 11)]
    observed_time_unix_nano: u64,
    #[prost(string, tag = 12)]
    event_name: String,
}

#[derive(Message)]
struct KeyValue {
    #[prost(string, tag = 1)]
    key: String,
    #[prost(message, optional, tag = 2)]
    value: Option<AnyValue>,
}

#[derive(Message)]
struct AnyValue {
    #[prost(oneof = "Value", tags = "1, 3")]
    value: Option<Value>,
}

#[derive(Oneof)]
enum Value {
    #[prost(string, tag = 1)]
    Text(String),
    #[prost(int64, tag = 3)]
    Number(i64),
}

fn attribute(key: String, value: Value) -> KeyValue {
    KeyValue { key, value: Some(AnyValue { value: Some(value) }) }
}

/// The body is the line as it was hashed, so that a chain can be checked from the collector's copy.
pub(super) fn record(event: Event, line: &[u8]) -> LogRecord {
    let nanos =
        |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
    let (severity_number, severity_text) = match event.outcome {
        Outcome::Allow => (9, "INFO"),
        Outcome::Deny | Outcome::Hold => (13, "WARN"),
        Outcome::Error => (17, "ERROR"),
    };
    let texts = [
        ("sandbox", Some(event.sandbox.to_string())),
        ("broker", Some(event.broker.to_string())),
        ("profile", Some(event.profile)),
        ("step", event.step),
        ("request", Some(event.request)),
        ("target", Some(event.target)),
        ("outcome", Some(event.outcome.to_string())),
        ("reason", Some(event.reason)),
        ("rule", event.rule),
    ];
    let texts = texts.into_iter().filter_map(|(key, text)| Some((key, Value::Text(text?))));
    let numbers = [("seq", event.seq), ("bytes_out", event.bytes_out), ("bytes_in", event.bytes_in)];
    let numbers = numbers.map(|(key, number)| (key, Value::Number(number.cast_signed())));
    LogRecord {
        time_unix_nano: nanos(crate::database::time_of(&event.time)),
        observed_time_unix_nano: nanos(SystemTime::now()),
        severity_number,
        severity_text: severity_text.to_owned(),
        event_name: format!("outgate.{}", event.event),
        body: Some(AnyValue { value: Some(Value::Text(String::from_utf8_lossy(line).into_owned())) }),
        attributes: texts
            .chain(numbers)
            .map(|(key, value)| attribute(format!("outgate.{key}"), value))
            .collect(),
    }
}

pub(super) fn request(log_records: Vec<LogRecord>) -> Vec<u8> {
    let service = [("service.name", "outgate"), ("service.version", env!("CARGO_PKG_VERSION"))];
    let attributes =
        service.map(|(key, text)| attribute(key.to_owned(), Value::Text(text.to_owned()))).into();
    let scope = Some(InstrumentationScope { name: "outgate".to_owned() });
    let logs = ResourceLogs {
        resource: Some(Resource { attributes }),
        scope_logs: vec![ScopeLogs { scope, log_records }],
    };
    ExportLogsServiceRequest { resource_logs: vec![logs] }.encode_to_vec()
}
