//! WebSocket, where a rule grants it.

use std::io::Read;

use outgate_fixtures::Connection;

use crate::support::*;

pub(crate) const ASK: &str = "GET /live HTTP/1.1\r\nHost: raw.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
    Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Extensions: permessage-deflate\r\n\r\n";
pub(crate) const AGREE: &str = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
    Sec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n\r\n";

fn take(client: &mut Connection, count: usize) -> String {
    std::io::read_to_string(client.take(count as u64)).unwrap()
}

#[test]
fn frames_right_behind_the_101_and_a_half_close_pass_and_are_charged() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(&format!("{}methods = ['GET']\nwebsocket = true", Script::RULE));
    let mut client = up.open("fetch");
    client.send(format!("{ASK}early")).unwrap();
    let mut origin = script.accept();
    assert!(origin.head().contains("Upgrade: websocket\r\n"));
    origin.send(format!("{AGREE}first"));
    assert_eq!((client.read_head().unwrap().status, take(&mut client, 5)), (101, "first".to_owned()));
    client.send(vec![b'x'; 10_000]).unwrap();
    client.socket.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(origin.rest(), [&b"early"[..], &[b'x'; 10_000]].concat());
    origin.send("last");
    drop(origin);
    assert_eq!(take(&mut client, 99), "last");
    assert!(world.event(FETCH, "complete")["bytes_out"].as_u64().unwrap() > 10_005);
}

#[test]
fn without_a_grant_it_is_refused_and_without_the_origins_proof_it_is_no_relay() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let beside_a_check = format!("{}deny_json = {{ tools = ['*'] }}", Script::RULE);
    for keys in ["methods = ['GET']", "websocket = false", &beside_a_check] {
        let up = world.up(&format!("{}{keys}", Script::RULE));
        assert_eq!(up.raw("fetch", ASK).reason(), "websocket-not-allowed");
        up.stop();
    }
    world.await_count(FETCH, "websocket-not-allowed", 3);
    assert!(script.saw_nothing());

    let up = world.up(&format!("{}websocket = true", Script::RULE));
    for answer in [AGREE.replace("s3pP", "AAAA"), AGREE.replace("Upgrade: websocket", "Upgrade: h2c")] {
        let mut client = up.open("fetch");
        client.send(format!("{ASK}PRI * HTTP/2.0\r\n\r\n")).unwrap();
        let mut origin = script.accept();
        origin.head();
        origin.send(answer);
        assert_eq!(client.read_response().unwrap().reason(), "upstream-failed");
        assert_eq!(origin.rest(), b"");
    }
}

#[test]
fn under_a_credential_messages_are_scrubbed_and_capped() {
    let mut world = World::new();
    let script = scripted(&mut world);
    world.write("key", "the-real-secret");
    let keys =
        "websocket = true\nmax_request = 100\ncredential = 'key'\n[credentials.key]\nfrom_file = 'key'";
    let up = world.up(&format!("{}{keys}", Script::RULE));
    let mut client = up.inside(&world, "raw.test");
    client.send(ASK).unwrap();
    let mut origin = script.accept_tls(&world);
    let head = origin.head();
    assert!(head.contains("Authorization: Bearer the-real-secret") && !head.contains("deflate"), "{head}");
    origin.send(format!("{AGREE}\x01\x09<the-real\x00\x08-secret>"));
    assert_eq!(
        (client.read_head().unwrap().status, take(&mut client, 21)),
        (101, "\x01\x09<********\x00\x08*******>".to_owned())
    );
    client.send([b'x'; 60]).unwrap();
    origin.take(60);
    client.send([b'x'; 60]).unwrap();
    assert_eq!(origin.rest(), b"");
    assert_eq!(world.event(FETCH, "request-too-large")["detail"]["scrubbed"], 1);
}
