//! Inspection is the default, and what works through a tunnel works inspected.

use std::io::Read;
use std::net::{IpAddr, Ipv4Addr};
use std::process::Command;

use outgate_fixtures::Connection;
use serde_json::json;

use crate::support::*;

/// A connection that has agreed on HTTP/2 and sent its preface, and whose frames the test writes.
fn raw_http2(world: &World, up: &Up) -> Connection {
    let protocols = vec![b"h2".to_vec()];
    let tls = Connection::tls_client("raw.test", &world.broker_authority(), protocols).unwrap();
    let mut client = up.tunnel("raw.test:443").finish_tls(tls).unwrap();
    client.send([&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frame(4, 0, 0, b"")].concat()).unwrap();
    next_frame(&mut client, 4);
    client.send(frame(4, 1, 0, b"")).unwrap();
    client
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// The payload of the next frame of this kind.
fn next_frame(client: &mut Connection, kind: u8) -> Vec<u8> {
    loop {
        let mut header = [0; 9];
        client.read_exact(&mut header).unwrap();
        let mut payload = vec![0; usize::from(header[1]) << 8 | usize::from(header[2])];
        client.read_exact(&mut payload).unwrap();
        assert_ne!(header[3], 7, "the broker ended the connection");
        if header[3] == kind {
            return payload;
        }
    }
}

/// A field that is added to the header table, with the name of this entry of the static table.
fn indexed(name: u8, value: &str) -> Vec<u8> {
    [&[0x40 | name, value.len() as u8][..], value.as_bytes()].concat()
}

#[test]
fn a_rule_that_names_only_a_host_carries_no_request_for_another() {
    let world = World::new();
    let up = world.up(&format!(
        "[fetch]\ndeny = ['no.test']\n{ALLOW_OK}[[fetch.allow]]\nhost = 'a.ok.test'\ninspect = false"
    ));
    let mut inside = up.inside(&world, "ok.test");
    assert_eq!(inside.request("GET", "no.test", "/", b"").unwrap().reason(), "host-mismatch");
    assert!(world.origin.requests().is_empty());
    assert_eq!(world.event(FETCH, "host-mismatch")["target"], "no.test/");
    assert_eq!(inside.request("GET", "ok.test", "/", b"").unwrap().status, 200);

    let mut blind = up.tunnel("a.ok.test:443").start_tls("a.ok.test", world.authority.pem()).unwrap();
    assert_eq!(blind.request("GET", "a.ok.test", "/", b"").unwrap().status, 200);
}

#[test]
fn a_client_that_rejects_the_ca_or_speaks_no_http_is_told_the_remedy() {
    let world = World::new();
    let up = world.up("[[fetch.allow]]\nhost = '*.ok.test'\n[[fetch.allow]]\nhost = 'ok.test'");
    assert!(up.tunnel("ok.test:443").start_tls("ok.test", world.authority.pem()).is_err());
    assert!(
        world.event(FETCH, "tls-failed")["detail"]["fix"]
            .to_string()
            .contains("ok.test a rule with inspect = false")
    );
    // One that pins a certificate looks at it after the handshake.
    drop(up.inside(&world, "a.ok.test"));
    let mut other_protocol = up.inside(&world, "b.ok.test");
    other_protocol.send(b"\x10\x0c\0\x04MQTT").unwrap();
    assert!(world.event(FETCH, "bad-request")["detail"]["fix"].to_string().contains("inspect = false"));
    up.stop();
    let summary = world.summary();
    assert_eq!([&summary["unused_tunnels"], &summary["attempted"]], [&json!(["a.ok.test"]), &json!([])]);
    assert!(summary["refusals"][0]["fix"].to_string().contains("give ok.test a rule with inspect = false"));
}

#[test]
fn a_target_arrives_as_it_was_sent_on_every_request_of_a_connection() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(&format!("[fetch]\ndeny = ['raw.test/<secret>']\n{}", Script::RULE));
    let mut client = up.inside(&world, "raw.test");
    let mut origin = None;
    for target in ["/search?q=stars:>100", "/plain", "/<a>?query=up{job=\"web\"}&é"] {
        client.send(format!("GET {target} HTTP/1.1\r\nHost: raw.test:443\r\n\r\n")).unwrap();
        let origin = origin.get_or_insert_with(|| script.accept_tls(&world));
        assert_eq!(origin.head(), format!("GET {target} HTTP/1.1\r\nHost: raw.test:443\r\n\r\n"));
        origin.send("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n");
        assert_eq!(client.read_response().unwrap().status, 200);
    }
    assert_eq!(client.request("GET", "raw.test", "/<secret>", b"").unwrap().reason(), "path-denied");
}

/// Go's client puts each path in the header table, and goes on naming the oldest entries until they are pushed out.
#[test]
fn odd_targets_over_http2_leave_the_header_table_as_the_client_has_it() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(Script::RULE);
    let mut client = raw_http2(&world, &up);
    let mut origin = None;
    // The authority and these fill the client's 4,096 bytes, and would overflow them with stand-ins.
    for number in 0..40 {
        let target = format!("/{number:02}?q={}", ">".repeat(57));
        let authority = if number == 0 { indexed(1, "raw.test") } else { vec![0x80 | (61 + number + 1)] };
        let fields = [&[0x82, 0x87][..], &authority, &indexed(4, &target)].concat();
        client.send(frame(1, 5, 1 + 2 * u32::from(number), &fields)).unwrap();
        let origin = origin.get_or_insert_with(|| script.accept_tls(&world));
        assert_eq!(origin.head(), format!("GET {target} HTTP/1.1\r\nHost: raw.test\r\n\r\n"));
        origin.send("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n");
        next_frame(&mut client, 1);
    }
}

#[test]
fn each_stream_that_http2_itself_rejects_is_in_the_trace() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(Script::RULE);
    let mut client = raw_http2(&world, &up);
    let start = [&[0x82, 0x87][..], &indexed(1, "raw.test")].concat();
    let with_a_space = [&start[..], &indexed(4, "/a b")].concat();
    let with_a_connection_header = [&start[..], b"\x84\0\x0aconnection\x05close"].concat();
    for (stream, fields) in [(1, with_a_space), (3, with_a_connection_header)] {
        client.send(frame(1, 5, stream, &fields)).unwrap();
        assert_eq!(next_frame(&mut client, 3), [0, 0, 0, 1]);
    }
    world.await_count(FETCH, "bad-request", 2);
    assert_eq!(world.event(FETCH, "bad-request")["target"], "raw.test");

    let too_large = [&start[..], &[0x84], &indexed(58, &"a".repeat(120)), &[0x80 | 62; 900]].concat();
    client.send(frame(1, 5, 5, &too_large)).unwrap();
    next_frame(&mut client, 1);
    world.event(FETCH, "headers-too-large");
    assert!(script.saw_nothing());
}

#[test]
fn a_sloppy_response_is_tidied_and_an_ambiguous_one_is_not_passed_on() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(Script::RULE);
    let exchange = |answer: &str| {
        let mut client = up.inside(&world, "raw.test");
        client.send("GET / HTTP/1.1\r\nHost: raw.test\r\n\r\n").unwrap();
        let mut origin = script.accept_tls(&world);
        origin.head();
        origin.send(answer);
        // It closes with no alert.
        drop(origin);
        client.read_response()
    };
    for answer in [
        "HTTP/1.0 200\nX-Note : one\n\ttwo\nnot a header\n\nbody",
        "HTTP/1.1 103 Early\r\n\r\nHTTP/1.1 200 OK\r\nX-Note: one two\r\nContent-Length: 4, 4\r\n\r\nbody",
        "HTTP/1.1 200 OK\r\nX-Note: one two\r\nTransfer-Encoding: identity\r\n\r\nbody",
        "HTTP/1.1 200 OK\r\nX-Note: one two\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nbody\r\n0\r\n\r\n",
    ] {
        let response = exchange(answer).unwrap();
        assert_eq!(
            (response.header("x-note"), &response.body[..]),
            (Some("one two"), &b"body"[..]),
            "{answer}"
        );
    }
    for framing in
        ["Content-Length: 4\r\nContent-Length: 5", "Content-Length: +4", "Transfer-Encoding: gzip, chunked"]
    {
        assert_eq!(
            exchange(&format!("HTTP/1.1 200 OK\r\n{framing}\r\n\r\nbody")).unwrap().reason(),
            "upstream-failed"
        );
    }
    assert!(exchange("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\ncut").is_err());
}

#[test]
fn the_last_step_of_a_connections_login_goes_out_on_that_connection() {
    let world = World::new();
    let up = world.up(ALLOW_OK);
    let mut client = up.inside(&world, "ok.test");
    for step in ["TlRMTVNTUAAB", "TlRMTVNTUAAD"] {
        client
            .send(format!(
                "POST / HTTP/1.1\r\nHost: ok.test\r\nAuthorization: NTLM {step}\r\nContent-Length: 1\r\n\r\nx"
            ))
            .unwrap();
        assert_eq!(client.read_response().unwrap().status, 200);
    }
    assert_eq!(world.origin.connections(), 1);
}

#[test]
fn a_name_whose_ipv6_question_goes_unanswered_is_reached_and_resolved() {
    let world = World::new();
    world.nameserver.set("far.test", &[IpAddr::V4(Ipv4Addr::LOCALHOST)]);
    world.nameserver.ignore_ipv6();
    let port = world.origin.address.port();
    let rule = format!("[[fetch.allow]]\nhost = 'far.test'\nports = [{port}]\naddresses = ['127.0.0.1/32']");
    let up = world.up(&format!("dns.mode = 'resolve'\n{rule}"));
    assert_eq!(up.get(&format!("http://far.test:{port}/")).status, 200);
    let question = outgate_fixtures::query("far.test", hickory_proto::rr::RecordType::AAAA).unwrap();
    let reply = outgate_fixtures::ask(up.address("dns"), &question.to_vec().unwrap()).unwrap();
    assert_eq!((u16::from(reply.metadata.response_code), reply.answers.len()), (0, 0));
}

#[test]
fn an_upstream_socket_keeps_itself_alive() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(Script::RULE);
    let mut client = up.open("fetch");
    client.send("GET / HTTP/1.1\r\nHost: raw.test\r\n\r\n").unwrap();
    let mut origin = script.accept();
    origin.head();
    let ends =
        format!(":{:04X} 0100007F:{:04X}", origin.0.peer_addr().unwrap().port(), script.address().port());
    // The sixth column names the socket's timer, and 2 is that of keep-alive.
    eventually("the keep-alive timer", || {
        let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
        table
            .lines()
            .find(|line| line.contains(&ends))?
            .split_whitespace()
            .nth(5)?
            .starts_with("02:")
            .then_some(())
    });
}

#[test]
#[ignore = "needs openssl"]
fn a_self_signed_certificate_in_ca_files_is_good_for_its_own_name_and_dates() {
    use rustls::pki_types::pem::PemObject;
    use rustls::pki_types::{CertificateDer, PrivateKeyDer};

    let mut world = World::new();
    let script = scripted(&mut world);
    let make =
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout own.key -out own.pem -subj";
    let with_names = format!("{make} /CN=x -addext subjectAltName=DNS:raw.test");
    for (commands, is_listed, reason) in [
        (with_names.clone(), true, ""),
        (format!("{make} /CN=raw.test"), true, ""),
        (with_names.clone(), false, "upstream-tls"),
        (format!("{make} /CN=raw.test -addext subjectAltName=DNS:other.test"), true, "upstream-tls"),
        (
            format!("{with_names};x509 -in own.pem -signkey own.key -days -1 -out own.pem"),
            true,
            "upstream-tls",
        ),
    ] {
        for words in commands.split(';') {
            Ran::from(
                Command::new("openssl").args(words.split(' ')).current_dir(world.path("")).output().unwrap(),
            )
            .exits(0);
        }
        world.write(
            "ca.pem",
            if is_listed { world.read("own.pem") } else { world.authority.pem().to_owned() },
        );
        let config =
            rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_no_client_auth()
                .with_single_cert(
                    vec![CertificateDer::from_pem_file(world.path("own.pem")).unwrap()],
                    PrivateKeyDer::from_pem_file(world.path("own.key")).unwrap(),
                );
        let up = world.up(Script::RULE);
        let mut client = up.inside(&world, "raw.test");
        client.send("GET / HTTP/1.1\r\nHost: raw.test\r\n\r\n").unwrap();
        let mut origin = script.accept_under(config.unwrap().into());
        if reason.is_empty() {
            origin.head();
            origin.send("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n");
        } else {
            assert_eq!(origin.rest(), b"");
        }
        assert_eq!(client.read_response().unwrap().reason(), reason, "{commands}");
        up.stop();
    }
}

#[test]
#[ignore = "needs openssl"]
fn a_self_signed_certificate_of_version_1_is_good_under_either_tls() {
    for version in ["-tls1_2", "-tls1_3"] {
        let mut world = World::new();
        shell(
            &world.path(""),
            "openssl req -new -newkey rsa:2048 -nodes -keyout own.key -subj /CN=raw.test -out own.csr
            openssl x509 -req -in own.csr -signkey own.key -out own.pem
            openssl x509 -in own.pem -text | grep 'Version: 1'",
        );
        let mut openssl = Command::new("openssl");
        let words = "s_server -www -no_dhe -accept 127.0.0.1:0 -cert own.pem -key own.key";
        openssl.args(words.split(' ')).arg(version).current_dir(world.path(""));
        let mut origin = Process::start(openssl);
        world.routes = format!("'raw.test:443' = '{}'\n", origin.line().trim_start_matches("ACCEPT "));
        world.write("ca.pem", world.read("own.pem"));
        assert_eq!(world.up(Script::RULE).get("https://raw.test/").status, 200, "{version}");
    }
}
