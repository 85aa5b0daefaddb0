//! What must work through the fetch broker.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use outgate_fixtures::Reply;

use crate::support::*;

#[test]
fn every_entrance_reaches_the_origin_under_one_rule() {
    let world = World::new();
    let up = world.up(ALLOW_OK);
    let tls = |connection: outgate_fixtures::Connection| {
        connection.start_tls("ok.test", &world.broker_authority()).unwrap()
    };
    let direct =
        [up.open("fetch"), up.tunnel("ok.test:80"), tls(up.open("fetch")), tls(up.tunnel("ok.test:443"))];
    let responses = direct.map(|mut connection| connection.request("GET", "ok.test", "/", b"").unwrap());
    for response in responses.iter().chain(&[up.get("http://ok.test/"), up.get("https://ok.test/")]) {
        assert_eq!(response.text(), "hello");
    }
    up.stop();

    let events = world.events("fetch-broker");
    assert!(
        events.iter().all(|event| event["outcome"] == "allow" && event["rule"] == "fetch.allow[0] ok.test"),
        "{events:#?}"
    );
    let (ends, decisions): (Vec<_>, Vec<_>) = events.iter().partition(|event| event["event"] == "fetch.end");
    assert_eq!((ends.len(), decisions.len()), (9, 9));
    assert!(decisions.iter().all(|decision| ends.iter().any(|end| end["request"] == decision["request"])));
}

#[test]
fn a_request_arrives_byte_for_byte_without_its_proxy_headers() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(Script::RULE);
    let gzipped = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\x03\xcb\x48\xcd\xc9\xc9\x07\x00\x86\xa6\x10\x36\x05\x00\x00\x00";
    let target = "/@scope%2Fname/%2e%2e/a//b?token=hunter2";
    let headers = "Host: raw.test\r\nx-ODD-Case: 1\r\nContent-Encoding: gzip\r\nContent-Length: 25\r\n";
    let mut client = up.open("fetch");
    client.send([format!("POST http://raw.test{target} HTTP/1.1\r\n{headers}Proxy-Authorization: Basic eA==\r\n\r\n").as_bytes(), gzipped].concat()).unwrap();

    let mut origin = script.accept();
    assert_eq!(origin.head(), format!("POST {target} HTTP/1.1\r\n{headers}\r\n"));
    assert_eq!(origin.take(25), gzipped);
    assert!(
        world.events("fetch-broker").iter().any(|event| event["event"] == "fetch.request"),
        "the decision comes first"
    );
    origin.send("HTTP/1.0 403 Mine\r\nOutgate-Reason: forged\r\n\r\nuntil the end");
    drop(origin);
    let response = client.read_response().unwrap();
    assert_eq!(
        (response.phrase.as_str(), response.reason(), response.text().as_str()),
        ("Mine", "", "until the end")
    );

    assert_eq!(world.event("fetch-broker", "complete")["bytes_in"], 13);
    assert!(!world.read("state/trace/fetch-broker/box.jsonl").contains("hunter2"));
}

#[test]
fn a_large_hello_in_pieces_is_forwarded_unchanged_and_half_closes_pass() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(Script::TUNNEL_RULE);
    let hello = Peer::hello();
    assert!(hello.len() > 2048);
    for mut client in [up.tunnel("raw.test:443"), up.open("fetch")] {
        for piece in [&hello[..1], &hello[1..4], &hello[4..900], &hello[900..]] {
            client.send(piece).unwrap();
            std::thread::sleep(Duration::from_millis(20));
        }
        client.socket.shutdown(Shutdown::Write).unwrap();
        let mut origin = script.accept();
        assert_eq!(origin.rest(), hello);
        origin.send("after the half-close");
        drop(origin);
        assert_eq!(std::io::read_to_string(client).unwrap(), "after the half-close");
    }
}

#[test]
fn a_hello_sent_right_behind_connect_is_not_lost() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(Script::TUNNEL_RULE);
    let hello = Peer::hello();
    let mut client = up.open("fetch");
    client
        .send([b"CONNECT raw.test:443 HTTP/1.1\r\nHost: raw.test:443\r\n\r\n", &hello[..]].concat())
        .unwrap();
    assert_eq!(script.accept().take(hello.len()), hello);
}

#[test]
fn each_piece_of_a_slow_answer_is_passed_on_as_it_comes() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(&format!("{}[limits]\nheader_timeout = '1s'\nbody_timeout = '1s'", Script::RULE));
    let mut client = up.open("fetch");
    client.send("GET /events HTTP/1.1\r\nHost: raw.test\r\n\r\n").unwrap();
    client.socket.shutdown(Shutdown::Write).unwrap();
    let mut origin = script.accept();
    origin.head();
    // The limits on a slow client must not apply to a slow origin.
    std::thread::sleep(Duration::from_millis(1500));
    origin.send("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n");
    assert_eq!(client.read_head().unwrap().status, 200);
    for piece in ["data: 1\n\n", "data: 2\n\n"] {
        origin.send(format!("9\r\n{piece}\r\n"));
        assert_eq!(client.read_chunk().unwrap(), piece.as_bytes());
    }
    drop(origin);
    assert!(client.read_chunk().is_err(), "a broken answer must not look whole");
    world.event("fetch-broker", "upstream-failed");
}

#[test]
fn an_answer_to_an_upload_that_the_origin_stops_reading_gets_through() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(Script::RULE);
    for _ in 0..10 {
        let mut client = up.open("fetch");
        client.send("PUT / HTTP/1.1\r\nHost: raw.test\r\nContent-Length: 20000000\r\n\r\n").unwrap();
        let mut socket = client.socket.try_clone().unwrap();
        std::thread::spawn(move || socket.write_all(&vec![0; 20_000_000]));
        let mut origin = script.accept();
        origin.take(500_000);
        origin.send("HTTP/1.1 401 Expired\r\nConnection: close\r\nContent-Length: 3\r\n\r\nkey");
        drop(origin);
        let response = client.read_response().unwrap();
        assert_eq!((response.status, response.text().as_str()), (401, "key"));
    }
}

#[test]
fn a_client_that_does_not_read_holds_the_origin_back() {
    const OFFERED: usize = 1 << 30;
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(Script::TUNNEL_RULE);
    for request in [b"GET / HTTP/1.1\r\nHost: raw.test\r\n\r\n".to_vec(), Peer::hello()] {
        let mut client = up.open("fetch");
        client.send(&request).unwrap();
        let mut origin = script.accept();
        origin.take(request.len());
        origin.send(format!("HTTP/1.1 200 OK\r\nContent-Length: {OFFERED}\r\n\r\n"));
        origin.0.set_write_timeout(Some(Duration::from_millis(300))).unwrap();
        let block = vec![0; 1 << 20];
        let stalled = (0..128).find_map(|_| origin.0.write_all(&block).err());
        assert_eq!(stalled.map(|error| error.kind()), Some(ErrorKind::WouldBlock), "128 MiB were buffered");
        client.read_exact(&mut [0; 4096]).unwrap();
    }
}

#[test]
fn a_dead_first_address_and_a_truncated_answer_are_got_past() {
    let world = World::new();
    let port = world.origin.address.port();
    world.nameserver.set("two.test", &[[127, 0, 0, 77].into(), world.origin.address.ip()]);
    world.nameserver.truncate_udp();
    let up = world
        .up(&format!("[[fetch.allow]]\nhost = 'two.test'\nports = [{port}]\naddresses = ['127.0.0.0/8']"));
    assert_eq!(up.get(&format!("http://two.test:{port}/")).text(), "hello");
    assert_eq!(
        world.event("fetch-broker", "complete")["detail"]["address"],
        world.origin.address.to_string()
    );
}

#[test]
fn an_upstream_connection_is_kept_and_its_loss_goes_unnoticed() {
    let mut world = World::new();
    world.origin.serve("/big", Reply::ok(vec![7; 100_000]));
    let script = scripted(&mut world);
    let up = world.up(&format!("{ALLOW_OK}{}", Script::RULE));
    let mut client = up.open("fetch");
    for (method, length) in [("GET", 100_000), ("HEAD", 0), ("GET", 100_000)] {
        let response = client.request(method, "ok.test", "/big", b"").unwrap();
        assert_eq!((response.header("content-length"), response.body.len()), (Some("100000"), length));
    }
    assert_eq!(world.origin.connections(), 1);

    client
        .send("GET /1 HTTP/1.1\r\nHost: raw.test\r\n\r\nGET /2 HTTP/1.1\r\nHost: raw.test\r\n\r\n")
        .unwrap();
    let answer = |mut origin: Peer, path: &str| {
        assert!(origin.head().starts_with(&format!("GET {path} ")));
        origin.send("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n");
        origin
    };
    answer(script.accept(), "/1").head();
    let _second = answer(script.accept(), "/2");
    assert_eq!([(); 2].map(|()| client.read_response().unwrap().status), [200, 200]);
}

#[test]
#[ignore = "waits for 35 seconds"]
fn the_default_limits_let_an_origin_think_for_35_seconds() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(Script::RULE);
    let mut client = up.open("fetch");
    client.send("GET / HTTP/1.1\r\nHost: raw.test\r\n\r\n").unwrap();
    let mut origin = script.accept();
    std::thread::sleep(Duration::from_secs(35));
    origin.send("HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nlate");
    assert_eq!(client.read_response().unwrap().text(), "late");
}

#[test]
fn an_origins_own_400_is_not_taken_for_ours() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(Script::RULE);
    for (next, reason) in [
        ("GET / HTTP/1.1\r\nHost: raw.test\r\nConnection: close\r\n\r\n", ""),
        ("nonsense\r\n\r\n", "bad-request"),
    ] {
        let mut client = up.open("fetch");
        client.send("GET / HTTP/1.1\r\nHost: raw.test\r\n\r\n").unwrap();
        let mut origin = script.accept();
        origin.head();
        origin.send("HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n");
        assert_eq!(client.read_response().unwrap().reason(), "");
        client.send(next).unwrap();
        if reason.is_empty() {
            origin.head();
            origin.send("HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n");
        }
        assert_eq!(client.read_response().unwrap().reason(), reason);
    }
}
