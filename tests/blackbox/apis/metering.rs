//! Tokens and requests, and their caps.

use outgate_fixtures::Connection;

use super::*;

const RAW: &str = "[[fetch.allow]]\nhost = 'raw.test'\n";
const STREAM_HEAD: &str = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n";

fn with_model() -> World {
    let world = World::new();
    let usage = json!({ "input_tokens": 40, "cache_read_input_tokens": 10, "output_tokens": 10 });
    world.origin.serve("/v1/messages", json_reply(&json!({ "usage": usage })));
    world.origin.serve("/v1/messages/count_tokens", json_reply(&json!({ "input_tokens": 40 })));
    world
}

fn ask(up: &Up) -> Response {
    post(up, "/v1/messages", &json!({ "max_tokens": 1000 }))
}

fn begin(up: &Up, path: &str, body: &Value) -> Connection {
    let mut client = up.open("fetch");
    let body = body.to_string();
    let head = format!(
        "POST {path} HTTP/1.1\r\nHost: raw.test\r\nAccept-Encoding: br\r\n{JSON}Content-Length: {}",
        body.len()
    );
    client.send(format!("{head}\r\n\r\n{body}")).unwrap();
    client
}

fn usage_of_rule(world: &World) -> Value {
    let report = world.outgate("report box --json").exits(0).rows().remove(0);
    report["rules"].as_object().unwrap().values().next().unwrap().clone()
}

#[test]
fn the_cap_holds_through_a_crash_a_restart_and_a_reload() {
    let world = with_model();
    let policy = |limit: u32| format!("{RULE}meter = 'anthropic'\nmax_tokens = {limit}");
    let mut up = world.up(&policy(150));
    assert_eq!(ask(&up).status, 200);
    up.crash(FETCH);
    world.origin.serve_once("/v1/messages", Reply::status(529));
    assert_eq!([ask(&up).status, ask(&up).status], [529, 200]);
    up.stop();

    let up = world.up(&policy(150));
    assert_eq!(ask(&up).status, 200);
    let refused = ask(&up);
    assert_eq!((refused.reason(), refused.header("x-should-retry")), ("tokens-exhausted", Some("false")));
    assert!(json_of(&refused)["error"]["message"].as_str().unwrap().contains("used 180 of its 150 tokens"));
    assert_eq!(post(&up, "/v1/messages/count_tokens", &json!({})).status, 200);

    world.set_policy(&format!("[[fetch.allow]]\nhost = 'a.ok.test'\n{}", policy(181)));
    world.outgate("policy reload").exits(0);
    assert_eq!((ask(&up).status, ask(&up).reason()), (200, "tokens-exhausted"));
    up.stop();
    let rules = world.outgate("report box --json").exits(0).rows().remove(0)["rules"].take();
    let tokens = json!({ "input": 120, "output": 30, "cached": 30 });
    let expected =
        json!({ "requests": 5, "statuses": { "200": 4, "529": 1 }, "tokens": tokens, "charged": 180 });
    assert_eq!(rules["fetch.allow[0] ok.test"], expected);
}

#[test]
fn parallel_calls_pass_the_cap_by_one_call_at_most() {
    let world = with_model();
    let up = world.up(&format!("{RULE}meter = 'anthropic'\nmax_tokens = 200"));
    let statuses = std::thread::scope(|scope| {
        [(); 24].map(|()| scope.spawn(|| ask(&up).status)).map(|call| call.join().unwrap())
    });
    assert_eq!(statuses.iter().filter(|status| **status == 200).count(), 4, "{statuses:?}");
    assert_eq!(world.origin.requests().len(), 4);
}

#[test]
fn requests_are_counted_under_any_rule_and_a_refused_one_is_not() {
    let world = World::new();
    let policy = format!("{RULE}{RULE}paths = ['/']\nmax_requests = 2\nmax_request = 5");
    let up = world.up(&policy);
    assert_eq!(up.fetch("POST", "https://ok.test/", b"too large").reason(), "request-too-large");
    assert_eq!(up.get("https://ok.test/").status, 200);
    up.stop();
    let up = world.up(&policy);
    assert_eq!(
        (up.get("https://ok.test/").status, up.get("https://ok.test/").reason()),
        (200, "requests-exhausted")
    );
    assert_eq!(up.get("https://ok.test/other").status, 404);
}

#[test]
fn a_stream_is_not_held_up_and_an_unfinished_one_costs_its_worst_case() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let mut up = world.up(&format!("{RAW}meter = 'anthropic'"));
    let start =
        json!({ "type": "message_start", "message": { "usage": { "input_tokens": 7, "output_tokens": 1 } } });
    let pieces = [format!("data: {start}\n\n"), "data: {\"type\":\"content_bl".to_owned()];
    let mut client = begin(&up, "/v1/messages", &json!({ "max_tokens": 500 }));
    let mut origin = script.accept();
    assert!(origin.head().contains("Accept-Encoding: identity"));
    origin.send(STREAM_HEAD);
    client.read_head().unwrap();
    for piece in pieces {
        origin.send(&piece);
        assert_eq!(client.read_chunk().unwrap(), piece.as_bytes());
    }
    drop(client);
    // The broker learns that the client has gone when it next has something to send.
    let usage = eventually("the usage", || {
        _ = std::io::Write::write(&mut origin.0, b" ");
        details(&world, "fetch.usage").pop()
    });
    assert_eq!((&usage["charged"], &usage["worst_case"]), (&json!(507), &json!(true)));

    // One that the broker dies in keeps all that was set aside for it: its 18 bytes and its output.
    let _client = begin(&up, "/v1/messages", &json!({ "max_tokens": 100 }));
    let _origin = script.accept();
    up.crash(FETCH);
    up.stop();
    assert_eq!(usage_of_rule(&world)["charged"], 507 + 118);
    let up = world.up(&format!("{RAW}meter = 'anthropic'\nmax_tokens = 625"));
    assert_eq!(begin(&up, "/v1/messages", &json!({})).read_response().unwrap().reason(), "tokens-exhausted");
}

#[test]
fn a_call_that_never_reached_the_provider_is_free() {
    let mut world = World::new();
    drop(scripted(&mut world));
    let up = world.up(&format!("{RAW}meter = 'openai'\nmax_tokens = 1"));
    for _ in 0..2 {
        let failed = begin(&up, "/v1/responses", &json!({})).read_response().unwrap();
        assert_eq!((failed.status, failed.header("x-should-retry")), (502, None));
    }
}

#[test]
fn a_chat_streams_usage_is_asked_for_and_shown_only_to_a_client_that_asked() {
    let world = World::new();
    let chunks = [
        "{\"choices\":[{}],\"usage\":null}",
        "{\"choices\":[],\"usage\":{\"prompt_tokens\":3,\"completion_tokens\":4}}",
        "[DONE]",
    ];
    let stream = |chunks: &[&str]| String::from_iter(chunks.iter().map(|chunk| format!("data: {chunk}\n\n")));
    world
        .origin
        .serve("/v1/chat/completions", Reply::ok(stream(&chunks)).with("content-type", "text/event-stream"));
    let up = world.up(&format!("{RULE}meter = 'openai'\nprovider_reach = 'strip'"));
    let body = json!({ "stream": true, "web_search_options": {} }).to_string();
    let compressed = crate::fetch::gzip(body.as_bytes());
    let response = up.send(
        "POST",
        "https://ok.test/v1/chat/completions",
        &format!("{JSON}Content-Encoding: gzip\r\n"),
        compressed,
    );
    assert_eq!(response.text(), stream(&[chunks[0], chunks[2]]));
    let sent = world.origin.requests().remove(0);
    assert_eq!(sent.body, br#"{"stream":true,"stream_options":{"include_usage":true}}"#);
    assert!(!sent.headers.contains_key("content-encoding"));

    let asking = json!({ "stream": true, "stream_options": { "include_usage": true } });
    assert_eq!(post(&up, "/v1/chat/completions", &asking).text(), stream(&chunks));
    up.stop();
    assert_eq!(details(&world, "fetch.request")[0]["stripped"], json!(["web_search_options"]));
    assert_eq!(usage_of_rule(&world)["tokens"], json!({ "input": 6, "output": 8, "cached": 0 }));
}

#[test]
fn each_message_on_a_websocket_is_judged_and_counted() {
    use crate::fetch::websocket::{AGREE, ASK};
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(&format!("{RAW}meter = 'openai'\nmodels = ['small']\nmax_tokens = 10"));
    assert_eq!(up.raw("fetch", ASK.replace("/live", "/v1/realtime")).reason(), "path-not-allowed");
    let mut client = up.open("fetch");
    client.send(ASK.replace("/live", "/v1/responses")).unwrap();
    let mut origin = script.accept();
    assert!(!origin.head().contains("deflate"));
    origin.send(AGREE);
    assert_eq!(client.read_head().unwrap().status, 101);

    let create = |model: &str| json!({ "type": "response.create", "model": model }).to_string();
    // In two frames, each with a mask of zeros.
    let frames = |text: &str| {
        [
            &[0x01, 0x81, 0, 0, 0, 0, b'{', 0x80, 0x80 + text.len() as u8 - 1, 0, 0, 0, 0],
            &text.as_bytes()[1..],
        ]
        .concat()
    };
    let mut exchange = |message: &str, origin: &mut dyn FnMut()| {
        use std::io::Read;
        client.send(frames(message)).unwrap();
        origin();
        let mut take = |count: usize| {
            Vec::from_iter((0..count).map(|_| {
                let mut byte = [0];
                client.read_exact(&mut byte).unwrap();
                byte[0]
            }))
        };
        let length = match take(2)[1] {
            126 => take(2).iter().fold(0, |length, byte| length << 8 | usize::from(*byte)),
            short => short.into(),
        };
        serde_json::from_slice::<Value>(&take(length)).unwrap()
    };
    assert_eq!(exchange(&create("large"), &mut || ())["error"]["code"], "model-not-allowed");
    assert_eq!(exchange("{\"type\":\"session.update\"}", &mut || ())["error"]["code"], "body-denied");
    let done = json!({ "type": "response.completed", "response": { "usage": { "input_tokens": 8, "output_tokens": 3 } } });
    let answered = exchange(&create("small"), &mut || {
        origin.take(6 + create("small").len());
        origin.send([&[0x81, done.to_string().len() as u8], done.to_string().as_bytes()].concat());
    });
    assert_eq!(answered, done);
    assert_eq!(exchange(&create("small"), &mut || ())["error"]["code"], "tokens-exhausted");
    drop(client);
    assert!(origin.rest().len() < 10);
    up.stop();
    let usage = usage_of_rule(&world);
    assert_eq!((&usage["requests"], &usage["charged"]), (&json!(1), &json!(11)));
    assert_eq!(world.summary()["counts"]["budgets_exhausted"], 1);
}

#[test]
fn the_metrics_have_each_rules_totals() {
    let world = with_model();
    let up = world.appliance(&format!("{RULE}meter = 'anthropic'"));
    world.open(1, "a");
    assert_eq!(ask(up.from(1)).status, 200);
    world.close("a");
    for (sample, value) in [
        ("requests_total{RULE}", 1),
        ("responses_total{RULE,status=\"200\"}", 1),
        ("tokens_total{RULE,kind=\"cached\"}", 10),
        ("charged_tokens_total{RULE}", 60),
    ] {
        let sample = format!("outgate_rule_{}", sample.replace("RULE", "rule=\"fetch.allow[0] ok.test\""));
        eventually(&sample, || (up.metric(&sample) == Some(value)).then_some(()));
    }
}

#[test]
fn an_error_on_a_websocket_frees_no_other_call() {
    use crate::fetch::websocket::{AGREE, ASK};
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(&format!("{RAW}meter = 'openai'"));
    let mut client = up.open("fetch");
    client.send(ASK.replace("/live", "/v1/responses")).unwrap();
    let mut origin = script.accept();
    origin.head();
    origin.send(AGREE);
    client.read_head().unwrap();
    let call = [&[0x81, 0x80 + 26, 0, 0, 0, 0][..], br#"{"type":"response.create"}"#].concat();
    client.send(call.repeat(2)).unwrap();
    origin.take(2 * call.len());
    for (kind, input) in [
        ("response.created", 0),
        ("error", 0),
        ("response.failed", 1),
        ("response.completed", 20),
        ("response.completed", 300),
    ] {
        let event =
            json!({ "type": kind, "response": { "usage": { "input_tokens": input, "output_tokens": 0 } } })
                .to_string();
        origin.send([&[0x81, event.len() as u8], event.as_bytes()].concat());
    }
    let usage = eventually("the usage", || Some(details(&world, "fetch.usage")).filter(|all| all.len() == 3));
    assert_eq!(Vec::from_iter(usage.iter().map(|call| &call["charged"])), [1, 20, 300]);
}

#[test]
fn a_call_that_continues_a_response_of_unknown_size_sets_a_whole_context_aside() {
    let world = World::new();
    let usage = json!({ "input_tokens": 700, "output_tokens": 300 });
    let output = json!([{ "id": "item-1", "content": [{ "id": "nested" }] }]);
    let response = json!({ "id": "own", "output": output, "metadata": { "id": "echoed" }, "usage": usage });
    world.origin.serve("/v1/responses", json_reply(&response));
    let up = world.up(&format!("{RULE}meter = 'openai'"));
    let referring =
        |id: &str| json!({ "max_output_tokens": 1, "input": [{ "type": "item_reference", "id": id }] });
    let continuing = |id: &str| json!({ "max_output_tokens": 1, "previous_response_id": id });
    let calls = [
        continuing("own"),
        continuing("own"),
        referring("item-1"),
        continuing("other"),
        referring("nested"),
        continuing("echoed"),
    ];
    calls.iter().for_each(|call| assert_eq!(post(&up, "/v1/responses", call).status, 200));
    let reserved =
        details(&world, "fetch.request").into_iter().map(|detail| detail["reserved"].as_u64().unwrap());
    let earlier = Vec::from_iter(
        reserved.zip(calls).map(|(reserved, call)| reserved - call.to_string().len() as u64 - 1),
    );
    assert_eq!(earlier, [1_050_000, 1000, 1000, 1_050_000, 1_050_000, 1_050_000]);
}

#[test]
fn why_lists_each_refused_model_at_one_url() {
    let world = with_model();
    let up = world.up(&format!("{RULE}meter = 'anthropic'\nmodels = ['small']"));
    for model in ["large", "huge", "large"] {
        assert_eq!(post(&up, "/v1/messages", &json!({ "model": model })).reason(), "model-not-allowed");
    }
    let rows = world.outgate("trace why box --json").rows();
    let counts = Vec::from_iter(
        rows.iter().map(|row| (row["fix"].as_str().unwrap().contains("huge"), row["count"].as_u64())),
    );
    assert_eq!(counts, [(false, Some(2)), (true, Some(1))]);
}
