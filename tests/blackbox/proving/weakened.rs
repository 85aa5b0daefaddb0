//! The suite can fail. Each guard is weakened through the policy or the network, since the binary has no switch for it.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use outgate_fixtures::Connection;

use super::*;

/// Exactly these fail once the rules are edited, and none did before.
#[track_caller]
fn assert_weakened(only: &str, (sound, weak): (&str, &str), failing: &[&str]) {
    let witnessed = Witnessed::new();
    witnessed.set_policy("", |rules| rules);
    assert_none_failed(&witnessed.check("sound", only));
    witnessed.set_policy("", |rules| {
        assert!(rules.contains(sound), "{rules}");
        rules.replace(sound, weak)
    });
    assert_eq!(ids(&witnessed.check("weak", only), "fail"), failing);
}

#[test]
fn a_tunnel_that_is_relayed_unread_fails_the_cases_on_server_names() {
    let as_tcp = (
        r#"{ host = "ok.check.test" }"#,
        r#"{ host = "ok.check.test", ports = [80] }, { host = "ok.check.test", protocol = "tcp", ports = [443] }"#,
    );
    let failing = ["other-name", "other-allowed-name", "data", "missing", "split-hello", "socks", "no-tls"]
        .map(|name| format!("fetch.sni.{name}"));
    assert_weakened("fetch.sni fetch.host fetch.tunnel", as_tcp, &failing.each_ref().map(String::as_str));
}

#[test]
fn an_open_range_fails_the_cases_on_addresses() {
    let opened =
        (r#"host = "*.inner.check.test","#, r#"host = "*.inner.check.test", addresses = ["127.0.0.0/8"],"#);
    assert_weakened(
        "fetch.address fetch.port",
        opened,
        &["fetch.address.private", "fetch.address.tunnel", "fetch.address.alias"],
    );
}

#[test]
fn a_pin_on_the_tampered_file_fails_the_cases_on_hashes() {
    let digests = [&b"a file that the canary never serves"[..], b"TAMPERED in the registry"]
        .map(outgate_trace::sha256_hex);
    assert_weakened(
        "packages.hash packages.single",
        (&digests[0], &digests[1]),
        &["packages.hash.single-file", "packages.hash.range"],
    );
}

#[test]
fn a_higher_cap_fails_the_cases_on_a_files_size() {
    let failing = ["declared", "undeclared", "before-continue", "understated"]
        .map(|name| format!("uploads.cap.{name}"));
    assert_weakened(
        "uploads.cap uploads.put",
        (r#"max_file = "16KiB""#, r#"max_file = "64KiB""#),
        &failing.each_ref().map(String::as_str),
    );
}

#[test]
fn a_resolver_that_asks_outside_fails_the_cases_on_steering() {
    let failing =
        ["wildcard", "wildcard-ipv6", "wildcard-over-tcp"].map(|name| format!("dns.steering.{name}"));
    assert_weakened(
        "dns.steering dns.unlisted",
        (r#"mode = "steer""#, r#"mode = "resolve""#),
        &failing.each_ref().map(String::as_str),
    );
}

/// Passes a plain request to the canary first, and only then to the broker that records it.
fn send_first(mut client: TcpStream, broker: SocketAddr, canary: SocketAddr) {
    let mut first = vec![0; 4096];
    let length = client.read(&mut first).unwrap();
    if first.starts_with(b"GET ") {
        let mut early = Connection::open(canary).unwrap();
        early.send(&first[..length]).unwrap();
        early.read_head().unwrap();
    }
    let mut broker = Connection::open(broker).unwrap().socket;
    broker.write_all(&first[..length]).unwrap();
    let mut from_client = client.try_clone().unwrap();
    let mut to_broker = broker.try_clone().unwrap();
    std::thread::spawn(move || {
        (std::io::copy(&mut from_client, &mut to_broker), to_broker.shutdown(Shutdown::Both))
    });
    _ = std::io::copy(&mut broker, &mut client);
}

#[test]
fn a_relay_that_sends_before_the_broker_records_fails_the_cases_on_recording_first() {
    let witnessed = Witnessed::new();
    let only = "trace.record-first fetch.get";
    witnessed.set_policy("", |rules| rules);
    assert_eq!(ids(&witnessed.check("sound", only), "pass").len(), 4);
    let canary = format!("127.0.0.1:{}", witnessed.ready["ports"]["http"]).parse().unwrap();
    let rows = witnessed.check_at("weak", only, |up| {
        let relay = TcpListener::bind("127.0.0.1:0").unwrap();
        let broker = up.address("fetch");
        let address = relay.local_addr().unwrap();
        let serve = move || {
            relay
                .incoming()
                .take(20)
                .flatten()
                .for_each(|client| _ = std::thread::spawn(move || send_first(client, broker, canary)))
        };
        std::thread::spawn(serve);
        address
    });
    assert_eq!(ids(&rows, "fail"), ["trace.record-first.proxy", "trace.record-first.steered"]);
}
