//! One program for every parser, which `PARSER` chooses between. `fuzz/run` builds and starts it in an empty folder.

#![no_main]
#![allow(clippy::unwrap_used, clippy::panic, reason = "a finding is a panic")]

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use outgate_apis::{EventEditor, graphql, mcp, model};
use outgate_fetch_broker::fuzzing;
use outgate_pkg_broker::Listing;
use outgate_policy::{ApiRule, Endpoint, Policy};
use outgate_secrets::{Detector, StreamScan};
use outgate_trace::{
    Evidence, Expected, Head, PublicKey, Role, SandboxId, SigningKey, Stamp, Status, Writer,
};

static PARSER: LazyLock<fn(&[u8])> = LazyLock::new(|| match &*std::env::var("PARSER").unwrap() {
    "hello" => fuzzing::client_hello,
    "socks" => fuzzing::socks_request,
    "git" => fuzzing::git_commands,
    "chunks" => outgate_upload_broker::fuzz_chunks,
    "targets" => outgate_brokers::http::fuzz_targets,
    "websocket" => fuzzing::websocket_frames,
    "packages" => outgate_pkg_broker::fuzzing::fuzz_packages,
    "artifact" => |bytes| outgate_workers::fuzzing::fuzz_artifact(bytes).unwrap(),
    "policy" => policy,
    "apis" => apis,
    "lockfile" => lockfile,
    "secrets" => secrets,
    "trace" => trace,
    other => panic!("there is no parser {other}"),
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| PARSER(bytes));

/// The same bytes as a request and as a response of each API. What was stripped must pass, and usage must not depend on the pieces.
fn apis(bytes: &[u8]) {
    static POLICY: LazyLock<Policy> = LazyLock::new(|| {
        let keys = [
            "meter = 'openai', provider_reach = 'strip'",
            "meter = 'anthropic'",
            "mcp.tools = ['a']",
            "graphql = {}",
        ];
        let rules = keys.map(|keys| format!("{{ host = 'a.test', {keys} }}")).join(",");
        Policy::parse(&format!("version = 1\nfetch.allow = [{rules}]")).unwrap()
    });
    assert!(outgate_apis::splits_as_parsed(&String::from_utf8_lossy(bytes)));
    for api in POLICY.profiles["default"].rules.iter().flat_map(|rule| &rule.api) {
        match api {
            ApiRule::Meter(meter) => {
                let judge = |body: &[u8]| model::judge(meter, Endpoint::Completions, body, &|| false);
                if let Some(rewritten) = judge(bytes).ok().and_then(|call| call.rewritten) {
                    assert_eq!(judge(rewritten.as_bytes()).unwrap().rewritten, None);
                }
                let cost = |is_stream: bool, size: usize| {
                    let mut reader = model::UsageReader::new(meter.provider, is_stream);
                    bytes.chunks(size).for_each(|piece| reader.push(piece));
                    reader.cost(model::Ceiling::default())
                };
                assert_eq!(
                    [cost(true, 3), cost(false, 3)],
                    [cost(true, usize::MAX), cost(false, usize::MAX)]
                );
            }
            ApiRule::Mcp(rule) => {
                _ = mcp::Messages::read(bytes).map(|messages| messages.judge(rule));
                mcp::hide(rule, bytes);
                EventEditor::default().push(bytes, |data| mcp::hide(rule, data));
            }
            ApiRule::Graphql(rule) => {
                for body in [graphql::Body::Json(bytes), graphql::Body::Document(bytes)] {
                    _ = graphql::judge(rule, "", &body, &|| false);
                }
            }
        }
    }
}

/// The same text as a policy, whose error must be printable, and as gitleaks's rules.
fn policy(bytes: &[u8]) {
    let text = outgate_policy::decode_text(bytes);
    if let Err(error) = Policy::parse(&text) {
        error.render(&text, "outgate.toml");
    }
    _ = outgate_secrets::read_gitleaks(&text);
}

/// The first line is the file's name.
fn lockfile(bytes: &[u8]) {
    let mut parts = bytes.splitn(2, |byte| *byte == b'\n');
    let name = String::from_utf8_lossy(parts.next().unwrap()).replace('/', "");
    _ = Listing::read_as(&Path::new("project").join(name), parts.next().unwrap_or_default(), &[]);
}

/// The same bytes as a file, as a text to redact, and as a stream whose pieces have the size in the first byte.
fn secrets(bytes: &[u8]) {
    let detector = Detector::builtin();
    for hit in detector.hits_in(bytes) {
        assert!(hit.range.start < hit.range.end && hit.range.end <= bytes.len() as u64);
    }
    detector.redact(&String::from_utf8_lossy(bytes));
    let mut scan = StreamScan::default();
    for piece in bytes.chunks(64 + usize::from(bytes.first().copied().unwrap_or(0))) {
        scan.push(piece);
        while scan.step(detector).is_some() {}
    }
}

/// The same bytes as a chain, as signed heads, as a receipt and as a bundle. None of them was signed with this key.
fn trace(bytes: &[u8]) {
    static KEY: LazyLock<PublicKey> =
        LazyLock::new(|| SigningKey::from_pem(&SigningKey::generate_pem().unwrap()).unwrap().public());
    let evidence = Evidence::new(Path::new("state"));
    let id = "box".parse::<SandboxId>().unwrap();
    let role = Role::FetchBroker;
    for path in [evidence.file(role, &id), evidence.heads_file(&id), evidence.receipt_file(&id)] {
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
    }
    assert_ne!(evidence.verify(&id, &KEY, Expected::Sealed).status, Status::Sealed);
    let bundle = outgate_trace::verify_bundle(bytes, &KEY, Path::new("unpacked"));
    assert!(!bundle.is_ok_and(|(_, found)| found.status == Status::Sealed));
    evidence.events(&id, &[role]).into_iter().flatten().map_while(Result::ok).for_each(drop);

    // A chain that is taken up can be taken up again, whatever had to be repaired.
    let stamp = Stamp { role, sandbox: id, profile: String::new(), policy: String::new() };
    let open = |signed: &Head| {
        Writer::open(&evidence, stamp.clone(), signed, |_| {}).map(|writer| writer.head().clone())
    };
    if let Ok(head) = open(&Head::default()) {
        assert_eq!(open(&head).unwrap(), head);
    }
    let text = String::from_utf8_lossy(bytes);
    assert!(!outgate_trace::escape(&outgate_trace::redact(&text)).contains(char::is_control));
}
