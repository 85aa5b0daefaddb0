//! Recording a sandbox's exchanges, and serving them to another.

use std::fs;
use std::sync::atomic::{AtomicU32, Ordering};

use super::*;

const JSON: &str = "Content-Type: application/json\r\n";

/// Has the origin answer `/count` with 1, 2, 3 and so on.
fn serve_counter(world: &World) {
    let count = AtomicU32::new(1);
    world.origin.answer("/count", move |_| Reply::ok(count.fetch_add(1, Ordering::Relaxed).to_string()));
}

/// Records what `requests` does as the sandbox `box`, and opens `again` to replay it.
fn record(world: &World, up: &Up, requests: impl FnOnce()) {
    world.open(1, "box --record");
    up.from(1);
    requests();
    world.close(ID);
    world.open(2, "again --replay box");
    up.from(2);
}

fn recorded_files(world: &World) -> Vec<std::path::PathBuf> {
    entries(world.path("state/trace/fetch-broker/box.recording"))
}

#[test]
fn repeated_requests_replay_in_order_through_a_restart_and_reach_no_origin() {
    let world = World::new();
    serve_counter(&world);
    let mut up = world.appliance(ALLOW_OK);
    let count = |up: &Up, method: &str| outcome(up.fetch(method, "https://ok.test/count", b""));
    record(&world, &up, || {
        assert_eq!(["GET", "POST", "GET", "POST"].map(|verb| count(&up, verb)), ["1", "2", "3", "4"])
    });
    let before = (world.origin.requests().len(), world.origin.connections());
    assert_eq!([count(&up, "POST"), count(&up, "GET")], ["2", "1"]);
    up.crash(FETCH);
    assert_eq!(["GET", "GET", "POST", "POST"].map(|verb| count(&up, verb)), ["3", "3", "4", "not-recorded"]);
    assert_eq!((world.origin.requests().len(), world.origin.connections()), before);

    let receipt = world.close("again");
    assert_eq!(json!([receipt["replay"]["sandbox"], receipt["counts"]["denials"]]), json!(["box", 1]));
    assert_eq!(world.close(ID)["recording"]["exchanges"], 4);
    assert_eq!(world.outgate("trace verify box --json").exits(0).rows()[0]["exchanges"], 4);
    world.outgate("trace verify again").exits(0);
}

#[test]
fn a_request_that_differs_is_refused_with_the_nearest_unless_the_field_is_ignored() {
    let world = World::new();
    world.origin.serve("/v1/ask", Reply::ok("answer"));
    let up = world.appliance(&format!("{ALLOW_OK}replay = {{ ignore = ['?ts', 'meta.nonce'] }}"));
    let ask = |query: &str, body: Value| {
        up.send("POST", &format!("https://ok.test/v1/ask?{query}"), JSON, body.to_string())
    };
    record(&world, &up, || {
        _ = ask("q=1&ts=5", json!({ "meta": { "nonce": 1 }, "turns": [{ "text": "a" }] }))
    });

    let other = ask("q=1&ts=5", json!({ "meta": {}, "turns": [{ "text": "b" }] }));
    assert_eq!(other.reason(), "not-recorded");
    assert!(other.text().contains("differs in body.turns[0].text"), "{}", other.text());
    assert!(
        ask("q=2", json!({ "meta": {}, "turns": [{ "text": "a" }] })).text().contains("differs in query.q")
    );
    let elsewhere = up.get("https://ok.test/v1/asked").text();
    assert!(elsewhere.contains("the nearest is POST https://ok.test/v1/ask"), "{elsewhere}");
    assert_eq!(
        outcome(ask("ts=9&q=1", json!({ "turns": [{ "text": "a" }], "meta": { "nonce": 2 } }))),
        "answer"
    );
    assert_eq!(up.get("https://no.test/").reason(), "host-not-allowed");
    assert_eq!(world.origin.requests().len(), 1);
}

#[test]
fn a_live_rule_reaches_its_origin_while_the_others_replay_and_a_tunnel_is_refused() {
    let world = World::new();
    serve_counter(&world);
    let live = "[[fetch.allow]]\nhost = 'a.ok.test'\nreplay.live = true\n";
    let tunnel = "[[fetch.allow]]\nhost = 'b.ok.test'\ninspect = false\n";
    let up = world.appliance(&format!("{ALLOW_OK}{live}{tunnel}"));
    let counts = || ["ok.test", "a.ok.test"].map(|host| outcome(up.get(&format!("https://{host}/count"))));
    record(&world, &up, || assert_eq!(counts(), ["1", "2"]));
    assert_eq!(counts(), ["1", "3"]);
    assert_eq!(up.connect("b.ok.test:443").0.reason(), "not-recorded");
}

#[test]
fn a_stream_is_not_held_back_by_its_recording_and_replays_in_its_pieces() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.appliance(Script::RULE);
    let pieces = ["data: one\n\n", "data: two\n\n", "data: three\n\n"];
    let request = "GET http://raw.test/stream HTTP/1.1\r\nHost: raw.test\r\n\r\n";
    record(&world, &up, || {
        let mut client = up.open("fetch");
        client.send(request).unwrap();
        let mut origin = script.accept();
        origin.head();
        origin
            .send("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n");
        assert_eq!(client.read_head().unwrap().status, 200);
        for piece in pieces.into_iter().chain([""]) {
            origin.send(format!("{:x}\r\n{piece}\r\n", piece.len()));
            assert_eq!(client.read_chunk().unwrap(), piece.as_bytes());
        }
    });
    let mut client = up.open("fetch");
    client.send(request).unwrap();
    assert_eq!(client.read_head().unwrap().header("content-type"), Some("text/event-stream"));
    for piece in pieces.into_iter().chain([""]) {
        assert_eq!(client.read_chunk().unwrap(), piece.as_bytes());
    }
    assert!(script.saw_nothing());
}

#[test]
fn a_recording_has_no_credential_and_nothing_is_kept_unless_it_is_asked_for() {
    let world = World::new();
    world.write("key.txt", "a-secret-value-of-the-policy");
    world.origin.answer("/echo", |seen| {
        Reply::ok(format!("page-content {}", seen.headers["authorization"].to_str().unwrap()))
    });
    let up =
        world.appliance(&format!("{ALLOW_OK}credential = 'key'\n[credentials.key]\nfrom_file = 'key.txt'"));
    world.open(3, "plain");
    up.from(3).get("https://ok.test/echo");
    world.close("plain");
    assert!(!world.has_kept("page-content"));
    world.outgate("sandbox open --replay plain").exits(2).says("was not recorded");

    let mut seen = String::new();
    record(&world, &up, || seen = up.get("https://ok.test/echo").text());
    assert_eq!(up.get("https://ok.test/echo").text(), seen);
    assert!(world.has_kept("page-content") && !world.has_kept("a-secret-value-of-the-policy"));
}

#[test]
fn a_recording_that_was_edited_or_cut_fails_verification_and_is_not_replayed() {
    let world = World::new();
    world.origin.serve("/page", Reply::ok("the true page"));
    let up = world.appliance(ALLOW_OK);
    record(&world, &up, || _ = up.get("https://ok.test/page"));
    world.outgate("trace export box --to box.bundle").exits(0);

    let files = recorded_files(&world);
    assert!(files.len() >= 2, "{files:?}");
    for file in files {
        let bytes = fs::read(&file).unwrap();
        fs::remove_file(&file).unwrap();
        world.outgate("sandbox open --replay box").exits(2);
        fs::write(&file, [&bytes[..], b" "].concat()).unwrap();
        world.outgate("trace verify box").exits(1);
        world.outgate("sandbox open --replay box").exits(2).says("was altered");
        fs::write(&file, bytes).unwrap();
    }
    world.outgate("trace verify box").exits(0);

    let mut bundle = fs::read(world.path("box.bundle")).unwrap();
    let at = bundle.windows(13).position(|window| window == b"the true page").unwrap();
    bundle[at + 4..at + 8].copy_from_slice(b"fake");
    world.write("edited.bundle", bundle);
    world.outgate("sandbox open --replay edited.bundle").exits(2).says("was altered");
    let other_key = "d75a980182b10ab7d54bfed3c964073a0ee172f3daa62325af021a68f707511a";
    world
        .outgate(&format!("sandbox open --replay box.bundle --replay-key {other_key}"))
        .exits(2)
        .says("was altered");
    world.open(3, "third --replay box.bundle");
    assert_eq!(up.from(3).get("https://ok.test/page").text(), "the true page");
}

#[test]
fn a_recording_reads_as_har_and_is_purged_without_harm_to_the_trace() {
    let world = World::new();
    world.origin.serve("/image", Reply::ok(vec![0xff, 0xfe, 0]).with("content-type", "image/png"));
    let up = world.appliance(ALLOW_OK);
    record(&world, &up, || {
        up.send("POST", "https://ok.test/?a=b", JSON, "{\"q\":1}");
        up.get("https://ok.test/image");
    });
    let har: Value = serde_json::from_str(&world.outgate("recording har box").exits(0).out).unwrap();
    let [page, image] = [0, 1].map(|position| &har["log"]["entries"][position]);
    assert_eq!(
        json!([
            page["request"]["url"],
            page["request"]["postData"]["text"],
            page["response"]["content"]["text"]
        ]),
        json!(["https://ok.test/?a=b", "{\"q\":1}", "hello"])
    );
    let content = &image["response"]["content"];
    assert_eq!(json!([content["encoding"], content["text"], content["size"]]), json!(["base64", "//4A", 3]));

    world.outgate("recording purge again").exits(2);
    world.outgate("recording purge box").exits(0);
    // A replay that has begun has its own links to the files.
    assert_eq!(up.get("https://ok.test/image").body, [0xff, 0xfe, 0]);
    world.close("again");
    assert!(!world.has_kept("hello"));
    assert_eq!(world.outgate("trace verify box --json").exits(0).rows()[0]["removed_exchanges"], 2);
    world.outgate("sandbox open --replay box").exits(2).says("has been removed");
}

#[test]
fn a_recording_stops_at_its_limit_and_is_removed_after_its_retention() {
    let world = World::new();
    world.origin.serve("/large", Reply::ok(vec![b'x'; 200_000]));
    let policy = format!("[trace]\nmax_recording = '100KiB'\nrecording_retention = '1s'\n{ALLOW_OK}");
    let up = world.appliance(&policy);
    world.open(1, "box --record");
    assert_eq!(up.from(1).get("https://ok.test/").text(), "hello");
    assert_eq!(up.get("https://ok.test/large").body.len(), 200_000);
    let kept: u64 = recorded_files(&world).iter().map(|file| file.metadata().unwrap().len()).sum();
    let recording = &world.close(ID)["recording"];
    assert!(kept <= 100 << 10, "{kept}");
    assert_eq!(json!([recording["exchanges"], recording["gaps"]]), json!([1, 1]));
    up.stop();
    eventually("the recording's removal", || {
        world.appliance(&policy).stop();
        (!world.has_kept("hello")).then_some(())
    });
    world.outgate("trace verify box").exits(0);
}

#[test]
fn a_recording_keeps_no_login_and_no_secret_at_any_place_in_a_large_body() {
    let world = World::new();
    world.origin.serve("/", Reply::ok("").with("set-cookie", "session=a-live-session; HttpOnly"));
    let up = world.appliance(&format!("{ALLOW_OK}secrets = 'record'"));
    let large = format!("{} {} {}", "a".repeat((256 << 10) - 20), token(), "b".repeat(300_000));
    let bomb = gzip(&vec![b'a'; 8 << 20]);
    let send = || {
        let gzipped = up.send("POST", "https://ok.test/", "Content-Encoding: gzip\r\n", &bomb).status;
        (gzipped, up.send("POST", "https://ok.test/", "X-Api-Key: an-own-login\r\n", &large))
    };
    record(&world, &up, || _ = send());
    let (status, replayed) = send();
    assert_eq!((status, replayed.header("set-cookie")), (200, Some("session=redacted; HttpOnly")));
    for secret in ["a-live-session", "an-own-login", &token()[10..]] {
        assert!(!world.has_kept(secret), "{secret}");
    }
    assert!(recorded_files(&world).iter().all(|file| file.metadata().unwrap().len() < 1 << 20));
}

#[test]
fn an_origin_that_never_answered_or_broke_off_does_so_again() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.appliance(Script::RULE);
    let ask = |path: &str| {
        let mut client = up.open("fetch");
        client.send(format!("GET http://raw.test/{path} HTTP/1.1\r\nHost: raw.test\r\n\r\n")).unwrap();
        client
    };
    let mut waiting = None;
    record(&world, &up, || {
        let mut client = ask("cut");
        let mut origin = script.accept();
        origin.head();
        origin.send("HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\nhalf");
        drop(origin);
        assert!(client.read_response().is_err());
        let client = ask("silent");
        let mut origin = script.accept();
        origin.head();
        waiting = Some((client, origin));
    });
    assert!(ask("cut").read_response().is_err());
    assert_eq!(ask("silent").read_response().unwrap().reason(), "upstream-failed");
    let counts = &world.close("again")["counts"];
    assert_eq!(json!([counts["upstream_failures"], counts["denials"]]), json!([2, 0]));
}

#[test]
fn a_recorded_package_is_replayed_only_under_its_pin() {
    let mut world = World::new();
    let (name, bytes) = wheel("tidy", "1.0", &[]);
    let sha256 = world.registry.add_python_file("tidy", &name, &bytes);
    let pin = |sha256: &str| world.write("requirements.txt", format!("tidy==1.0 --hash=sha256:{sha256}"));
    pin(&sha256);
    let up = world.appliance(&format!("[packages]\nlockfiles = ['requirements.txt']\n{REGISTRIES}"));
    let download = || up.package(&format!("/pypi/files/{name}"));
    record(&world, &up, || assert_eq!(download().body, bytes));
    assert_eq!(download().body, bytes);
    pin(&"0".repeat(64));
    world.outgate("pkg accept");
    world.outgate("policy reload").exits(0);
    assert_eq!(download().reason(), "hash-mismatch");
}
