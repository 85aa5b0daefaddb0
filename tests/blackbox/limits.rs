//! The limits that every listener has, and what happens past them.

use std::io::Read;

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::support::*;

const HTTP_BROKERS: [(&str, &str); 3] =
    [("fetch", "fetch-broker"), ("packages", "pkg-broker"), ("upload", "upload-broker")];

#[test]
fn an_oversized_or_malformed_head_is_refused_and_recorded() {
    let world = World::new();
    let up = world.up(&format!("{ALLOW_OK}[upload]"));
    let with_header = |size| format!("PUT /a HTTP/1.1\r\nHost: ok.test\r\nX: {}\r\n\r\n", "x".repeat(size));
    for (broker, role) in HTTP_BROKERS {
        assert_ne!(up.raw(broker, with_header(60_000)).status, 431);
        assert_eq!(up.raw(broker, with_header(70_000)).reason(), "headers-too-large");
        assert_eq!(up.raw(broker, with_header(2_000_000)).reason(), "headers-too-large");
        assert_eq!(up.raw(broker, b"\x00\xff nonsense\r\n\r\n").reason(), "bad-request");
        world.event(role, "bad-request");
        world.await_count(role, "headers-too-large", 2);
    }
    assert_eq!(world.origin.requests().len(), 1);
}

#[test]
fn slow_and_idle_peers_are_dropped() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(&format!(
        "{}[upload]\n[limits]\nheader_timeout = '1s'\nbody_timeout = '1s'\nidle_timeout = '3s'",
        Script::TUNNEL_RULE
    ));
    let start = |broker, bytes: &[u8]| {
        let mut connection = up.open(broker);
        connection.send(bytes).unwrap();
        connection
    };
    let beginnings = [&b""[..], b"GET / HTTP/1.1\r\nHo", &Peer::hello()[..50]];
    let mut dropped: Vec<_> =
        HTTP_BROKERS.iter().flat_map(|(broker, _)| beginnings.map(|bytes| start(broker, bytes))).collect();
    dropped.extend([start("dns", b""), start("dns", b"\x00\x20half"), start("fetch", &Peer::hello())]);
    let mut idle_origin = script.accept();
    let mut stalled = start("upload", b"PUT /a HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\nhalf");
    let mut unanswered = start("fetch", b"GET / HTTP/1.1\r\nHost: raw.test\r\n\r\n");

    assert_eq!(stalled.read_response().unwrap().reason(), "too-slow");
    assert_eq!(unanswered.read_response().unwrap().reason(), "upstream-timeout");
    for mut connection in dropped {
        connection.read_to_end(&mut Vec::new()).unwrap();
    }
    assert_eq!(idle_origin.rest().len(), Peer::hello().len());
    for (role, count) in [("fetch-broker", 4), ("pkg-broker", 3), ("upload-broker", 4), ("dns-resolver", 1)] {
        world.await_count(role, "too-slow", count);
    }
}

#[test]
fn connections_past_the_limit_are_turned_away_until_some_close() {
    let world = World::new();
    let up = world.up("[limits]\nmax_connections = 2");
    for (broker, role) in HTTP_BROKERS {
        let ask = |connection: &mut outgate_fixtures::Connection| {
            connection.request("GET", "fetch.outgate.internal", "/why", b"").unwrap()
        };
        let mut held = [up.open(broker), up.open(broker)];
        assert_eq!(held.each_mut().map(|connection| ask(connection).status), [200; 2]);
        assert_eq!(ask(&mut up.open(broker)).reason(), "too-many-connections");
        world.event(role, "too-many-connections");
        drop(held);
        eventually("service again", || (ask(&mut up.open(broker)).status == 200).then_some(()));
    }
}

#[test]
fn service_returns_by_itself_after_descriptors_run_out() {
    let world = World::new();
    let up = world.up(ALLOW_OK);
    // Once it has answered, the broker has been handed its sockets, which takes descriptors too.
    assert_eq!(up.get("http://no.test/").status, 403);
    let pid = Pid::from_raw(up.pid("fetch-broker") as i32);
    prlimit(pid, Resource::Nofile, Rlimit { current: Some(32), maximum: Some(32) }).unwrap();
    let mut hoard: Vec<_> = (0..64).map(|_| up.open("fetch")).collect();
    let starved = eventually("a dial with no descriptor", || {
        Some(hoard[0].request("POST", "ok.test", "/", b"x").unwrap())
            .filter(|response| response.status != 200)
    });
    assert_eq!((starved.status, starved.header("outgate-fault")), (503, Some("broker")));
    let health = |connection: &mut outgate_fixtures::Connection| {
        connection.request("GET", "fetch.outgate.internal", "/health", b"").unwrap()
    };
    // An earlier request's connection may close late, and its descriptor is free until the next accept.
    let red =
        eventually("bad health", || Some(health(&mut hoard[0])).filter(|response| response.status != 200));
    assert_eq!((red.status, red.reason()), (503, "overloaded"));
    drop(hoard);
    eventually("health again", || (health(&mut up.open("fetch")).status == 200).then_some(()));
    eventually("service again", || (up.get("http://ok.test/").status == 200).then_some(()));
}

#[test]
fn garbage_kills_no_broker() {
    let world = World::new();
    let up = world.up(&format!("{ALLOW_OK}[upload]\n{REGISTRIES}"));
    let samples = [
        b"CONNECT ok.test:443 HTTP/1.1\r\nHost: ok.test:443\r\n\r\n".to_vec(),
        b"GET /cargo/a%ff/-/@x/1.0/download?q HTTP/1.1\r\nHost: ok.test\r\n\r\n".to_vec(),
        b"POST /npm/@a/-/b-1.tgz HTTP/1.1\r\nHost: ok.test\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n".to_vec(),
        Peer::hello(),
        b"\x05\x01\x02\x01\x01u\x01p\x05\x01\x00\x03\x07ok.test\x00\x50".to_vec(),
    ];
    let mut seed = 2u64;
    let mut random = |below: usize| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (seed >> 33) as usize % below
    };
    for round in 0..400 {
        let mut bytes = samples[random(samples.len())].clone();
        for _ in 0..3 {
            let at = random(bytes.len().min(120));
            bytes[at] = random(256) as u8;
        }
        let mut connection = up.open(["fetch", "packages", "upload", "dns"][round % 4]);
        connection.send(&bytes).and_then(|()| connection.socket.shutdown(std::net::Shutdown::Write)).unwrap();
        _ = connection.read_to_end(&mut Vec::new());
    }
    assert_eq!(up.get("http://ok.test/").text(), "hello");
    up.stop();
    assert!(world.events("control").iter().all(|event| event["event"] != "broker.exit"));
    assert!(!world.read("up.log").contains("panicked"));
    world.outgate("trace verify box").exits(0);
}

#[test]
fn an_upstream_that_stalls_or_is_slow_is_not_blamed_on_the_sandbox() {
    let mut world = World::new();
    let script = scripted(&mut world);
    world.write("r.txt", format!("slow==1 --hash=sha256:{}", outgate_trace::sha256_hex(b"12345")));
    let registry = "[packages]\nlockfiles = ['r.txt']\nregistries.pypi = { url = 'https://python.test/simple/', aliases = ['slow.test'] }";
    world
        .registry
        .origin
        .serve("/simple/slow/", outgate_fixtures::Reply::ok("<a href='http://slow.test/slow-1.zip'>"));
    world.routes += &world.routes.replace("raw.test", "slow.test");
    let up = world.up(&format!("{}{registry}\n[limits]\nidle_timeout = '1s'", Script::RULE));

    let mut stalled = up.open("fetch");
    stalled.send("GET / HTTP/1.1\r\nHost: raw.test\r\n\r\n").unwrap();
    let mut origin = script.accept();
    origin.head();
    origin.send("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n1");

    let mut patient = up.open("packages");
    patient.send("GET /pypi/files/slow-1.zip HTTP/1.1\r\nHost: x\r\n\r\n").unwrap();
    let mut registry = script.accept();
    registry.head();
    for piece in ["HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n1", "2", "3", "4", "5"] {
        std::thread::sleep(std::time::Duration::from_millis(500));
        registry.send(piece);
    }
    assert_eq!(patient.read_response().unwrap().text(), "12345");
    assert!(stalled.read_response().is_err());
    assert_eq!(world.event("fetch-broker", "upstream-timeout")["outcome"], "error");
    assert!(!world.outgate("trace why box").out.contains("refused"));
}
