//! HTTP/2 and streams through inspection.

use outgate_fixtures::Reply;

use crate::support::*;

const ECHO: &str = "[[fetch.allow]]\nhost = 'h2.test'\nmethods = ['GET', 'POST']\npaths = ['/rpc/**']\n";

#[test]
fn both_legs_keep_trailers_and_pass_each_piece_as_it_comes() {
    let mut world = World::new();
    let origin = Http2Origin::start(&mut world);
    let up = world.up(&format!("{ECHO}[limits]\nbody_timeout = '100ms'"));
    let client = Http2::open(&world, up.address("fetch"), "h2.test");
    let mut calls = ["a", "b"]
        .map(|name| client.post(&format!("https://h2.test/rpc/{name}"), &[("te", "trailers")], None));
    for piece in ["one", "two"] {
        for call in &mut calls {
            call.send(piece);
            assert_eq!(call.piece().unwrap(), piece);
        }
        // A quiet stream is no stalled upload.
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
    for call in calls {
        assert_eq!(call.header("seen-te"), "trailers");
        assert_eq!(call.finish(&[("grpc-status", "0")]).1["grpc-status"], "0");
    }
    assert_eq!(origin.connections(), 1);
    world.await_count(FETCH, "complete", 2);
    assert_eq!(world.event(FETCH, "complete")["bytes_in"], 6);
}

#[test]
fn a_connection_that_the_origin_retires_finishes_its_streams_and_takes_no_more() {
    let mut world = World::new();
    let origin = Http2Origin::start(&mut world);
    let up = world.up(ECHO);
    let client = Http2::open(&world, up.address("fetch"), "h2.test");
    let mut old = client.post("https://h2.test/rpc/a", &[], None);
    origin.retire();
    std::thread::sleep(std::time::Duration::from_millis(200));
    // GOAWAY reaches the broker before this echo does.
    old.send("after");
    assert_eq!(old.piece().unwrap(), "after");
    assert_eq!(client.post("https://h2.test/rpc/b", &[], Some("new")).finish(&[]).0, "new");
    old.send("still there");
    assert_eq!((old.finish(&[]).0.as_str(), origin.connections()), ("still there", 2));
}

#[test]
fn every_stream_is_judged_and_grpc_is_told_why() {
    let mut world = World::new();
    let origin = Http2Origin::start(&mut world);
    let up = world.up(&format!("{ECHO}{ALLOW_OK}"));
    let client = Http2::open(&world, up.address("fetch"), "h2.test");
    for (url, host, reason) in [
        ("https://h2.test/other", "h2.test", "path-not-allowed"),
        ("https://h2.test/rpc/../other", "h2.test", "path-ambiguous"),
        ("https://ok.test/rpc/a", "ok.test", "host-mismatch"),
        ("https://h2.test/rpc/a", "no.test", "host-mismatch"),
        ("http://h2.test:443/rpc/a", "h2.test", "bad-request"),
    ] {
        assert_eq!(client.get(url, &[("host", host)]).header("outgate-reason"), reason, "{url}");
        world.event(FETCH, reason);
    }
    let unlisted = Http2::open(&world, up.address("fetch"), "no.test");
    for (client, host, reason) in
        [(&client, "h2.test", "path-not-allowed"), (&unlisted, "no.test", "host-not-allowed")]
    {
        let call =
            client.post(&format!("https://{host}/Other/Call"), &[("content-type", "application/grpc")], None);
        assert_eq!((call.head.status.as_u16(), call.header("grpc-status")), (200, "7"));
        assert!(call.header("grpc-message").starts_with(&format!("Outgate: {reason}")));
    }
    assert_eq!((origin.connections(), world.origin.connections()), (0, 0));
    assert_eq!(client.get("https://h2.test/rpc/a", &[]).head.status, 200);
}

#[test]
fn an_origin_with_only_http1_serves_an_http2_client() {
    let world = World::new();
    world.origin.serve("/in", Reply::ok("taken"));
    let up = world.up(&format!("{ALLOW_OK}inspect = true"));
    let client = Http2::open(&world, up.address("fetch"), "ok.test");
    for _ in 0..3 {
        assert_eq!(
            client.get("https://ok.test/", &[("cookie", "a=1"), ("cookie", "b=2")]).finish(&[]).0,
            "hello"
        );
    }
    assert_eq!(world.origin.connections(), 1);
    assert_eq!(client.post("https://ok.test/in?q", &[], Some("sent")).finish(&[]).0, "taken");
    let seen = world.origin.requests();
    assert_eq!([&seen[0].headers["cookie"], &seen[0].headers["host"]], ["a=1; b=2", "ok.test"]);
    assert_eq!((seen[3].target.as_str(), &seen[3].body[..]), ("/in?q", &b"sent"[..]));
}

#[test]
fn open_streams_count_against_the_sandboxs_limit_and_an_unused_connection_is_closed() {
    let mut world = World::new();
    let _origin = Http2Origin::start(&mut world);
    let up = world.up(&format!("{ECHO}[limits]\nmax_connections = 2\nheader_timeout = '1s'"));
    let client = Http2::open(&world, up.address("fetch"), "h2.test");
    let open = || client.post("https://h2.test/rpc/a", &[], None);
    let [mut first, second] = [open(), open()];
    assert_eq!(open().header("outgate-reason"), "too-many-connections");
    drop(second);
    eventually("room again", || (open().head.status == 200).then_some(()));
    std::thread::sleep(std::time::Duration::from_millis(3200));
    first.send("still open");
    assert_eq!(first.finish(&[]).0, "still open");
    eventually("the connection's end", || client.is_closed().then_some(()));
    assert!(world.events(FETCH).iter().all(|event| event["reason"] != "too-slow"));
}

#[test]
fn events_are_not_buffered_under_inspection_or_scrubbing() {
    let mut world = World::new();
    let script = scripted(&mut world);
    world.write("key", "a-secret-of-some-length");
    let up = world.up(&format!("{}credential = 'key'\n[credentials.key]\nfrom_file = 'key'", Script::RULE));
    let client = Http2::open(&world, up.address("fetch"), "raw.test");
    std::thread::scope(|scope| {
        let call = scope.spawn(|| client.get("https://raw.test/events", &[]));
        let mut origin = script.accept_tls(&world);
        origin.head();
        origin
            .send("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n");
        let mut call = call.join().unwrap();
        for piece in ["data: 1\n\n", "data: a-s", "ample\n\n:a"] {
            origin.send(format!("9\r\n{piece}\r\n"));
            assert_eq!(call.piece().unwrap(), piece);
        }
        drop(origin);
        assert_eq!(call.piece(), None);
    });
    world.event(FETCH, "upstream-failed");
}

/// `serve` is the one way to put a running broker under another policy.
#[test]
fn busy_and_idle_streams_are_cut_when_their_rule_goes() {
    let mut world = World::new();
    let _origin = Http2Origin::start(&mut world);
    let script = scripted(&mut world);
    let listen = "[listen]\ndns = '127.4.0.1:15353'\nfetch = '127.4.0.1:13128'\npackages = '127.4.0.1:13141'\nupload = '127.4.0.1:13900'\n";
    let _brokers = ["dns-resolver", "pkg-broker", FETCH, "upload-broker"]
        .map(|role| Process::start(world.command(&format!("serve {role}"))));
    let control = |rules: &str| {
        world.set_policy(&format!("{rules}{listen}"));
        Up::start(world.command("serve control --json --sandbox box"))
    };
    let up = control(&format!("{ECHO}{}protocol = 'tcp'\nports = [80]\n", Script::RULE));
    let client = Http2::open(&world, up.address("fetch"), "h2.test");
    let mut busy = client.post("https://h2.test/rpc/a", &[], None);
    let idle = up.tunnel("raw.test:80");
    busy.send("before");
    assert_eq!(busy.piece().unwrap(), "before");
    let mut origin = script.accept();

    up.stop();
    let up = control("");
    assert_eq!(
        (busy.piece(), origin.rest(), std::io::read_to_string(idle).unwrap_or_default()),
        (None, vec![], String::new())
    );
    world.await_count(FETCH, "shutting-down", 2);
    assert_eq!(["h2.test:443", "raw.test:80"].map(|to| up.connect(to).0.status), [403; 2]);
}
