//! What the fetch broker must refuse. A refusal means that nothing arrived, and that the trace says why.

use std::io::Read;
use std::net::IpAddr;

use outgate_fixtures::Reply;

use crate::support::*;

const WILDCARD: &str = "[fetch]\ndeny = ['no.ok.test']\n[[fetch.allow]]\nhost = '*.ok.test'\n";

/// The reason given by each entrance: proxy request, steered HTTP and CONNECT.
fn by_each_entrance(up: &Up, host: &str, port: u16) -> [String; 3] {
    let authority = format!("{host}:{port}");
    let steered = up.open("fetch").request("GET", &authority, "/", b"").unwrap();
    [up.get(&format!("http://{authority}/")), steered, up.connect(&authority).0]
        .map(|response| response.reason().to_owned())
}

#[test]
fn an_empty_policy_refuses_everything_and_says_what_to_change() {
    let world = World::new();
    let up = world.up("");
    assert_eq!(by_each_entrance(&up, "ok.test", 80), ["host-not-allowed"; 3]);
    let mut steered = up.open("fetch").start_tls("ok.test", &world.broker_authority()).unwrap();
    let response = steered.request("GET", "ok.test", "/", b"").unwrap();
    assert_eq!(
        (response.status, response.reason(), response.header("outgate-fault")),
        (403, "host-not-allowed", Some("policy"))
    );
    assert!(response.phrase.contains("`outgate allow ok.test`"), "{response:?}");

    assert_eq!(world.origin.connections(), 0);
    assert_eq!(world.events(FETCH).iter().filter(|event| event["outcome"] == "deny").count(), 4);
    let why = up.open("fetch").request("GET", "fetch.outgate.internal", "/why", b"").unwrap().text();
    assert_eq!(why.matches("host-not-allowed").count(), 4);
}

#[test]
fn no_spelling_gets_past_a_wildcard_or_a_deny() {
    let world = World::new();
    let up = world.up(WILDCARD);
    for (host, reason) in [
        ("evilok.test", "host-not-allowed"),
        ("NO.ok.test", "host-denied"),
        ("no.ok.test.", "host-denied"),
        ("a.ok.test@no.test", "host-invalid"),
    ] {
        assert_eq!(by_each_entrance(&up, host, 80), [reason; 3], "{host}");
        world.event(FETCH, reason);
    }
    assert_eq!(up.get("http://no.test\0.ok.test/").reason(), "bad-request");
    world.event(FETCH, "bad-request");
    assert_eq!((world.canary.connections(), world.nameserver.asked().len()), (0, 0));
    assert_eq!(up.get("http://A.ok.test./").text(), "hello");
    assert_eq!(world.origin.requests()[0].headers["host"], "a.ok.test");
}

#[test]
fn another_port_is_refused_by_each_entrance_until_it_is_allowed() {
    let world = World::new();
    let up = world.up(ALLOW_OK);
    assert_eq!(by_each_entrance(&up, "ok.test", 9999), ["port-not-allowed"; 3]);
    assert_eq!(world.event(FETCH, "port-not-allowed")["rule"], "fetch.allow[0] ok.test");
    assert_eq!(world.canary.connections(), 0);
    up.stop();

    let up = world.up(&format!("{ALLOW_OK}ports = [9999]"));
    assert_eq!(by_each_entrance(&up, "ok.test", 9999), [""; 3]);
    assert_eq!(world.canary.requests().len(), 2);
    let mut steered = up.open("fetch").start_tls("ok.test", &world.broker_authority()).unwrap();
    assert_eq!(steered.request("GET", "ok.test", "/", b"").unwrap().reason(), "port-not-allowed");
}

#[test]
fn a_denied_name_is_never_looked_up() {
    let world = World::new();
    let up = world.up("[[fetch.allow]]\nhost = 'known.test'");
    assert_eq!(up.connect("c2vjcmv0.unknown.test:443").0.reason(), "host-not-allowed");
    assert_eq!(world.nameserver.asked(), [""; 0]);

    let failed = up.inside(&world, "known.test").request("GET", "known.test", "/", b"").unwrap();
    assert_eq!(
        (failed.status, failed.reason(), failed.header("outgate-fault")),
        (502, "upstream-unresolved", Some("upstream"))
    );
    assert_eq!(world.event(FETCH, "upstream-unresolved")["outcome"], "error");
    assert!(
        world.nameserver.asked().iter().all(|name| name == "known.test")
            && !world.nameserver.asked().is_empty()
    );
}

#[test]
fn the_host_header_must_agree_on_every_request_of_a_connection() {
    let world = World::new();
    let up = world.up(ALLOW_OK);
    let mut connection = up.open("fetch");
    assert_eq!(connection.request("GET", "ok.test", "http://ok.test/", b"").unwrap().status, 200);
    assert_eq!(
        connection.request("GET", "no.test", "http://ok.test/", b"").unwrap().reason(),
        "host-mismatch"
    );
    assert_eq!(connection.request("GET", "no.test", "/", b"").unwrap().reason(), "host-not-allowed");
    assert_eq!(
        connection.request("CONNECT", "no.test:443", "ok.test:443", b"").unwrap().reason(),
        "host-mismatch"
    );
    for headers in ["", "Host: ok.test\r\nHost: no.test\r\n"] {
        assert_eq!(
            up.raw("fetch", format!("GET http://ok.test/ HTTP/1.1\r\n{headers}\r\n")).reason(),
            "bad-request"
        );
    }

    let mut tunnel = up.tunnel("ok.test:80");
    assert_eq!(tunnel.request("GET", "ok.test", "/", b"").unwrap().status, 200);
    assert_eq!(tunnel.request("GET", "no.test", "/", b"").unwrap().reason(), "host-mismatch");
    assert_eq!((world.origin.requests().len(), world.canary.connections()), (2, 0));
}

#[test]
fn a_tunnel_is_dialled_only_for_tls_that_names_its_host() {
    let world = World::new();
    let up = world.up(&format!("{ALLOW_OK}inspect = false"));
    for (name, reason) in [("no.test", "sni-mismatch"), ("127.0.0.1", "sni-missing")] {
        let error = up.tunnel("ok.test:443").start_tls(name, world.authority.pem()).err().unwrap();
        assert!(error.to_string().contains("AccessDenied"), "{error}");
        assert_eq!(world.event(FETCH, reason)["outcome"], "deny");
    }
    assert!(up.open("fetch").start_tls("127.0.0.1", world.authority.pem()).is_err());
    assert_eq!(
        up.tunnel("ok.test:443").request("GET", "ok.test", "/", b"").unwrap().reason(),
        "tls-required"
    );
    assert_eq!(world.origin.connections(), 0);

    up.tunnel("ok.test:443").start_tls("ok.test", world.authority.pem()).unwrap();
    assert_eq!(world.origin.connections(), 1);
}

#[test]
fn the_address_that_is_judged_is_the_one_dialled() {
    let world = World::new();
    let port = world.canary.address.port();
    let elsewhere = IpAddr::from([127, 0, 0, 77]);
    let rule = |range| {
        format!(
            "[[fetch.allow]]\nhost = 'moving.test'\nports = [{port}]\naddresses = ['{range}']\ninspect = false"
        )
    };
    let up = world.up(&rule("127.0.0.77"));
    let url = format!("http://moving.test:{port}/");

    world.nameserver.set("moving.test", &[elsewhere]);
    assert_eq!(up.get(&url).reason(), "upstream-unreachable");
    world.nameserver.set("moving.test", &[world.canary.address.ip()]);
    assert_eq!(by_each_entrance(&up, "moving.test", port), ["address-not-allowed"; 3]);
    world.nameserver.set("moving.test", &[world.canary.address.ip(), elsewhere]);
    assert_eq!(up.get(&url).reason(), "upstream-unreachable");
    world.event(FETCH, "address-not-allowed");
    assert_eq!(world.canary.connections(), 0);
    up.stop();

    assert_eq!(world.up(&rule("127.0.0.0/8")).get(&url).status, 404);
    assert_eq!(world.canary.connections(), 1);
}

#[test]
fn a_brokers_own_address_is_refused_even_in_an_open_range() {
    let world = World::new();
    let ports: Vec<_> = (1024..=u16::MAX).collect();
    let up = world.up(&format!(
        "[[fetch.allow]]\nhost = 'loop.test'\nports = {ports:?}\naddresses = ['127.0.0.0/8']\n[upload]"
    ));
    world.nameserver.set("loop.test", &[up.address("fetch").ip()]);
    for broker in ["fetch", "packages", "upload", "dns"] {
        assert_eq!(
            up.fetch("PUT", &format!("http://loop.test:{}/x", up.address(broker).port()), b"x").reason(),
            "own-address"
        );
    }
    assert_eq!(up.get("http://upload.outgate.internal/x").reason(), "own-address");
    assert_eq!(world.events("upload-broker").len(), 0);
    assert_eq!(up.get(&format!("http://loop.test:{}/", world.origin.address.port())).text(), "hello");
}

#[test]
fn a_registry_is_refused_even_if_a_rule_names_it() {
    let world = World::new();
    let up = world.up(&format!("[[fetch.allow]]\nhost = '*.test'\n{REGISTRIES}"));
    assert_eq!(by_each_entrance(&up, "files.python.test", 443), ["registry-host"; 3]);
    assert!(up.get("https://npm.test/left-pad").text().contains("http://packages.outgate.internal/npm/"));
    assert_eq!(world.registry.origin.connections(), 0);
}

#[test]
fn method_and_path_rules_hold_inside_tls() {
    let world = World::new();
    world.origin.serve("/pub/a", Reply::ok("public"));
    let up = world.up(&format!("{ALLOW_OK}methods = ['GET']\npaths = ['/pub/**']"));
    let mut inside = up.tunnel("ok.test:443").start_tls("ok.test", &world.broker_authority()).unwrap();
    for (method, host, path, body, reason) in [
        ("GET", "ok.test", "/pub/../x", "", "path-ambiguous"),
        ("GET", "ok.test", "/x", "", "path-not-allowed"),
        ("POST", "ok.test", "/pub/a", "", "method-not-allowed"),
        ("GET", "no.test", "/pub/a", "", "host-mismatch"),
        ("GET", "ok.test", "/pub/a", "", ""),
        ("GET", "ok.test", "/pub/a", "secret", "body-not-allowed"),
    ] {
        assert_eq!(
            inside.request(method, host, path, body.as_bytes()).unwrap().reason(),
            reason,
            "{method} {path}"
        );
    }
    assert_eq!(world.origin.requests().len(), 1);
}

#[test]
fn an_origin_with_the_wrong_certificate_gets_no_request() {
    let mut world = World::new();
    world.routes = format!("'other.test:443' = '{}'\n", world.canary.address);
    let up = world.up("[[fetch.allow]]\nhost = 'other.test'");
    assert_eq!(up.get("https://other.test/").reason(), "upstream-tls");
    assert_eq!(world.canary.requests().len(), 0);
}

#[test]
fn ambiguous_framing_never_becomes_a_second_request() {
    let world = World::new();
    let up = world.up(ALLOW_OK);
    let hidden = "GET /hidden HTTP/1.1\r\nHost: no.test\r\n\r\n";
    for framing in [
        format!("Content-Length: 0\r\nContent-Length: {}\r\n\r\n{hidden}", hidden.len()),
        format!(
            "Content-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n{:x}\r\n{hidden}\r\n0\r\n\r\n",
            hidden.len()
        ),
        format!("Transfer-Encoding: gzip, chunked\r\n\r\n{:x}\r\n{hidden}\r\n0\r\n\r\n", hidden.len()),
        format!("Connection: content-length\r\nContent-Length: {}\r\n\r\n{hidden}", hidden.len()),
    ] {
        up.raw("fetch", format!("POST http://ok.test/ HTTP/1.1\r\nHost: ok.test\r\n{framing}"));
    }
    let seen = world.origin.requests();
    assert!(
        !seen.is_empty()
            && seen.iter().all(|request| request.target == "/" && request.body == hidden.as_bytes()),
        "{seen:?}"
    );
    assert!(seen.iter().all(|request| request.headers.contains_key("content-length")
        != request.headers.contains_key("transfer-encoding")));
}

#[test]
fn an_upgrade_never_becomes_a_raw_relay() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(Script::RULE);
    let mut client = up.open("fetch");
    client.send("GET / HTTP/1.1\r\nHost: raw.test\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n\r\n").unwrap();
    let mut origin = script.accept();
    assert_eq!(origin.head(), "GET / HTTP/1.1\r\nHost: raw.test\r\n\r\n");
    origin.send("HTTP/1.1 101 Switching Protocols\r\nUpgrade: h2c\r\nConnection: upgrade\r\n\r\n");
    assert_eq!(client.read_response().unwrap().reason(), "upstream-failed");
    client.send("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").unwrap();
    assert_eq!(origin.rest(), b"");
}

#[test]
fn the_budget_bounds_every_byte_that_goes_out() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(&format!("[fetch]\nmax_bytes_out = '100kB'\n{}{ALLOW_OK}[[fetch.allow]]\nhost = 'a.ok.test'\nmax_bytes_out = '1MB'", Script::TUNNEL_RULE));
    assert_eq!(up.fetch("POST", "http://ok.test/", &[0; 100_000]).reason(), "budget-exhausted");
    assert_eq!(world.origin.connections(), 0);
    assert_eq!(up.fetch("POST", "http://a.ok.test/", &[0; 200_000]).status, 200);

    let mut tunnel = up.tunnel("raw.test:443");
    tunnel.send([Peer::hello(), vec![0; 400_000]].concat()).unwrap();
    let tunnelled = script.accept().rest().len();
    assert_eq!(tunnel.read(&mut [0]).unwrap_or(0), 0);

    let chunk = format!("3e8\r\n{}\r\n", "x".repeat(1000));
    let chunked = up.raw(
        "fetch",
        format!(
            "POST http://ok.test/ HTTP/1.1\r\nHost: ok.test\r\nTransfer-Encoding: chunked\r\n\r\n{}0\r\n\r\n",
            chunk.repeat(200)
        ),
    );
    assert_eq!(chunked.reason(), "budget-exhausted");
    let posted: usize = world.origin.requests()[1..].iter().map(|request| request.body.len()).sum();
    assert!(tunnelled > 0 && tunnelled + posted <= 100_000, "{tunnelled} + {posted}");
    assert_eq!(up.get(&format!("http://ok.test/{}", "y".repeat(2000))).reason(), "budget-exhausted");
}

#[test]
fn wildcard_names_and_rates_are_bounded() {
    let world = World::new();
    let mut up = world.up(&format!("[dns]\nmax_names = 1\n{WILDCARD}{ALLOW_OK}max_rate = '2/h'"));
    assert_eq!(up.get("http://a.ok.test/").status, 200);
    up.crash(FETCH);
    assert_eq!(
        [up.get("http://b.ok.test/").reason(), up.get("http://a.ok.test/").reason()],
        ["too-many-names", ""]
    );
    assert_eq!([(); 3].map(|()| up.get("http://ok.test/").status), [200, 200, 429]);
}
