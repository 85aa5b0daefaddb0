//! Which sandbox a client is: by its address, by its token, or none.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::*;

fn token_for(world: &World, words: &str) -> String {
    world.outgate(&format!("sandbox open --json --id {words}")).exits(0).rows()[0]["token"]
        .as_str()
        .unwrap()
        .to_owned()
}

fn basic(header: &str, token: &str) -> String {
    format!("{header}: Basic {}\r\n", STANDARD.encode(format!("sandbox:{token}")))
}

#[test]
fn unknown_clients_are_refused_everywhere_and_recorded_within_a_bound() {
    let world = World::new();
    let up = world.appliance(&format!("{ALLOW_OK}[upload]\n{REGISTRIES}"));
    let own = up.ready["trace"].as_str().unwrap().to_owned();
    up.from(1);
    for response in
        [up.get("http://ok.test/"), up.put("/a", b"x"), up.package("/cargo/config.json"), up.package("/why")]
    {
        assert_eq!(response.reason(), "unknown-client");
    }
    assert_eq!(
        up.look_up("ok.test"),
        up.look_up("no.test"),
        "an unknown client learns nothing of the policy"
    );
    let mut steered = up.open("fetch");
    steered.send(Peer::hello()).unwrap();
    assert!(is_cut(&mut steered));
    assert_eq!(up.open("fetch").request("GET", "x", "/health", b"").unwrap().status, 200);
    for _ in 0..100 {
        drop(up.get("http://ok.test/"));
    }
    up.from(2).get("http://ok.test/");

    let events = world.events_of(&own, FETCH);
    assert_eq!((events.len(), &events[0]["detail"]["client"]), (21, &json!("127.1.0.1")));
    assert_eq!(
        json!([events[20]["detail"]["client"], events[20]["detail"]["skipped"]]),
        json!(["127.1.0.2", 82])
    );
    assert_eq!(world.events_of(&own, "dns-resolver")[0]["reason"], "unknown-client");
    assert_eq!((world.origin.connections(), world.stored("artifacts/files").len()), (0, 0));
    eventually("the count", || {
        up.metric("outgate_unknown_clients_unrecorded_total{broker=\"fetch-broker\"}")
            .filter(|count| *count == 82)
    });
    world.outgate(&format!("stop {own}")).exits(1);
    up.stop();
    world.outgate(&format!("trace verify {own}")).exits(0).says("sealed");
}

#[test]
fn a_token_works_at_the_proxy_mirror_and_s3_doors_and_is_never_kept() {
    let mut world = World::new();
    let sha256 = world.registry.add_python_file("tidy", "tidy-1.0.tar.gz", b"source");
    world.write("own.txt", format!("tidy==1.0 --hash=sha256:{sha256}"));
    let up = world.appliance(&format!("{ALLOW_OK}[upload]\n{REGISTRIES}"));
    let token = token_for(&world, "box --lockfile own.txt");

    // As git does: first with no password, and then with it on the same connection.
    let mut connection = up.open("fetch");
    let challenge = connection.request("CONNECT", "ok.test:443", "ok.test:443", b"").unwrap();
    assert_eq!((challenge.status, challenge.header("proxy-authenticate").is_some()), (407, true));
    connection
        .send(format!("CONNECT ok.test:443 HTTP/1.1\r\n{}\r\n", basic("Proxy-Authorization", &token)))
        .unwrap();
    assert_eq!(connection.read_head().unwrap().status, 200);
    let mut inside = connection.start_tls("ok.test", &world.broker_authority()).unwrap();
    assert_eq!(inside.request("GET", "ok.test", "/", b"").unwrap().text(), "hello");

    let mut socks = up.open("fetch");
    let mut replies = [0; 14];
    socks
        .send(
            [&[5, 1, 2, 1, 1, b'u', token.len() as u8], token.as_bytes(), b"\x05\x01\0\x03\x07ok.test\0\x50"]
                .concat(),
        )
        .unwrap();
    socks.read_exact(&mut replies).unwrap();
    assert_eq!(replies[..6], [5, 2, 1, 0, 5, 0]);
    assert_eq!(socks.request("GET", "ok.test", "/", b"").unwrap().text(), "hello");

    let listing = up.package(&format!("/{token}/pypi/simple/tidy/")).text();
    assert!(listing.contains(&format!("/{token}/pypi/files/tidy-1.0.tar.gz")), "{listing}");
    assert_eq!(up.package(&format!("/{token}/npm/other")).reason(), "package-not-pinned");
    let get = format!(
        "GET /pypi/files/tidy-1.0.tar.gz HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n\r\n"
    );
    assert_eq!(up.raw("packages", get).text(), "source");

    let signed =
        format!("Authorization: AWS4-HMAC-SHA256 Credential={token}/20260101/us-east-1/s3/aws4_request\r\n");
    for header in [signed, basic("Authorization", &token)] {
        let host = "upload.outgate.internal";
        let mut sink = up.open("upload").start_tls(host, &world.broker_authority()).unwrap();
        sink.send(format!("PUT /artifacts/a HTTP/1.1\r\nHost: {host}\r\n{header}Content-Length: 1\r\n\r\nx"))
            .unwrap();
        assert!(sink.read_response().unwrap().status < 300);
    }
    // An origin's own password is no identity.
    assert_eq!(up.send("GET", "http://ok.test/", &basic("Authorization", &token), "").status, 407);

    assert_eq!(world.close("box")["artifacts"].as_array().unwrap().len(), 2);
    assert_eq!(up.package(&format!("/{token}/pypi/simple/tidy/")).reason(), "unknown-client");
    assert!(!world.has_kept(&token));
}

#[test]
fn a_connection_is_one_sandboxs_and_an_address_beats_a_token() {
    let world = World::new();
    let up = world.appliance(ALLOW_OK);
    let [mine, theirs] = ["box", "other"].map(|id| basic("Proxy-Authorization", &token_for(&world, id)));
    let mut connection = up.open("fetch");
    let mut ask = |header: &str| {
        connection.send(format!("GET http://ok.test/ HTTP/1.1\r\nHost: ok.test\r\n{header}\r\n")).unwrap();
        connection.read_response().unwrap().status
    };
    assert_eq!([ask(&mine), ask(&mine), ask(&theirs)], [200, 200, 421]);
    world.open(1, "placed");
    assert_eq!(up.from(1).send("GET", "http://ok.test/", &theirs, "").status, 200);
    assert_eq!(
        (world.events_of("other", FETCH).len(), world.events_of("placed", FETCH).is_empty()),
        (0, false)
    );
    assert!(world.origin.requests().iter().all(|seen| !seen.headers.contains_key("proxy-authorization")));
}

#[test]
fn idle_strangers_do_not_keep_a_token_out() {
    let world = World::new();
    let up = world.appliance(ALLOW_OK);
    let header = basic("Proxy-Authorization", &token_for(&world, "box"));
    outgate_fence::raise_open_file_limit();
    let mut idle: Vec<_> = (0..1100).map(|_| up.open("fetch")).collect();
    assert_eq!(up.send("GET", "http://ok.test/", &header, "").status, 200);
    assert!(is_cut(&mut idle[0]));
}
