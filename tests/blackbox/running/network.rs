//! The network inside: ordinary for a server, and a dead end for whatever goes round the brokers.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use super::*;

const SERVERS: &str = r#"
import socket
for port in 53, 80, 443, 3128:
    for family, name in (socket.AF_INET, "0.0.0.0"), (socket.AF_INET6, "::"):
        globals()[f"server{port}{family}"] = socket.create_server((name, port), family=family)
    for name in "localhost", "app.localhost", "ip6-localhost", "localhost.localdomain", socket.gethostname():
        socket.create_connection((name, port))
        socket.getaddrinfo(name, port, socket.AF_INET6)
socket.socket(type=socket.SOCK_DGRAM).bind(("0.0.0.0", 53))
import urllib.request
print(urllib.request.urlopen("http://ok.test/").read().decode())
"#;

#[test]
#[ignore = "needs namespaces, IPv6, python3 and chromium"]
fn a_server_listens_on_any_port_under_loopbacks_names_and_chromium_is_online() {
    let world = World::new();
    let developer = Developer::new(&world);
    developer.set_policy(ALLOW_OK);
    developer.write("src/app/servers.py", SERVERS);
    assert_eq!(
        developer.run_with("outgate run --fail-on-refusal", "python3 servers.py").exits(0).out,
        "hello\n"
    );

    developer
        .write("src/app/page.html", "<body><script>document.write('online is ' + navigator.onLine)</script>");
    let flags = "--headless --no-sandbox --disable-gpu --no-first-run --disable-background-networking --disable-component-update";
    developer
        .run(&format!("timeout 100 chromium {flags} --dump-dom page.html"))
        .exits(0)
        .says("online is true");
}

const ATTEMPTS: &str = r#"
import socket
for host, port, kind in [("127.0.0.9", 8080, 1), ("127.0.0.2", 22, 1), ("127.0.2.200", 53, 2), ("fd6f:7574:6761::9", 443, 1),
                         ("fd6f:7574:6761::9", 443, 2), ("127.0.0.1", 8080, 1)] * 30:
    client = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, kind)
    client.settimeout(20)
    try:
        client.connect((host, port)); client.send(b"x"); client.recv(1)
    except ConnectionRefusedError:
        continue
    raise SystemExit("not refused")
"#;

#[test]
#[ignore = "needs namespaces, IPv6 and python3"]
fn a_connection_round_the_brokers_is_refused_and_recorded_within_a_bound() {
    let world = World::new();
    let developer = Developer::new(&world);
    developer.write("src/app/attempts.py", ATTEMPTS);
    developer.run("python3 attempts.py").exits(0).says("127.0.0.9:8080 (no-route)");
    let recorded = || {
        let events = developer
            .events()
            .into_iter()
            .filter(|event| event["reason"] == "no-route" && event["outcome"] == "deny");
        events
            .map(|event| {
                format!(
                    "{} {}",
                    event["detail"]["protocol"].as_str().unwrap(),
                    event["target"].as_str().unwrap()
                )
            })
            .collect::<Vec<_>>()
    };
    let expected = [
        "tcp 127.0.0.2:22",
        "tcp 127.0.0.9:8080",
        "tcp [fd6f:7574:6761::9]:443",
        "udp 127.0.2.200:53",
        "udp [fd6f:7574:6761::9]:443",
    ];
    let mut targets = recorded();
    targets.sort();
    assert_eq!(targets, expected.map(|target| [target; 10]).as_flattened());

    let scan = "import socket, time\nfor port in range(1, 1500): socket.socket().connect_ex(('127.0.0.9', port)); time.sleep(0.001)";
    developer.write("src/app/scan.py", scan);
    developer.run_with("outgate run --fail-on-refusal", "python3 scan.py").exits(1);
    assert_eq!(recorded().len(), 1000);
    developer.host("outgate trace why last").says("no more are recorded");
    developer.run_with("outgate run --fail-on-refusal", "python3 scan.py; exit 7").exits(7);
}

#[test]
#[ignore = "needs namespaces and curl"]
fn a_forwarded_port_reaches_the_host_on_the_record_within_the_budget_until_it_is_withdrawn() {
    let world = World::new();
    let developer = Developer::new(&world);
    let port = world.origin.address.port();
    let other = world.canary.address.port();
    let policy = |keys: &str| {
        developer.write("src/app/outgate.toml", format!("version = 1\nfetch.max_bytes_out = '4KiB'\n{keys}"))
    };
    policy("");
    let script = format!(
        "curl -s localhost:{port}; curl -s localhost:{other} && exit 1; head -c 9000 /dev/zero > big; ! curl -sH Expect: --data-binary @big 127.0.0.1:{port}"
    );
    assert_eq!(
        developer
            .run_with(&format!("outgate run --forward {port}"), &script)
            .exits(0)
            .says("budget-exhausted")
            .out,
        "hello"
    );
    let end = developer.events().into_iter().find(|event| event["event"] == "fetch.end").unwrap();
    assert!(end["target"] == format!("localhost:{port}") && end["bytes_out"].as_u64() > Some(50), "{end}");
    assert_eq!(
        (world.canary.connections(), world.origin.requests().iter().all(|seen| seen.body.len() < 4096)),
        (0, true)
    );

    policy(&format!("run.forward = [{port}]"));
    let run = developer.start(
        "--policy outgate.toml",
        &format!("curl -sf localhost:{port}; {PAUSE}; ! curl -s localhost:{port}"),
    );
    policy("");
    developer.host("outgate policy reload").exits(0);
    run.finish().exits(0).says("port-not-allowed");
}

#[test]
#[ignore = "needs namespaces and python3"]
#[allow(clippy::disallowed_methods, reason = "the test's own sandbox")]
fn a_published_port_serves_the_host_on_the_record_until_the_sandbox_is_stopped() {
    let world = World::new();
    let developer = Developer::new(&world);
    developer.write("src/app/index.html", "from inside");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    developer
        .run_with(&format!("outgate run --publish {port}"), "true")
        .exits(125)
        .says("can't be published");
    drop(taken);
    let visit = || {
        let mut visitor = TcpStream::connect(("127.0.0.1", port)).unwrap();
        let mut answer = String::new();
        _ = visitor.write_all(b"GET / HTTP/1.0\r\n\r\n").and_then(|()| visitor.read_to_string(&mut answer));
        answer
    };
    let mut run = developer.start(
        &format!("--publish {port}"),
        &format!("{PAUSE}; python3 -m http.server -b 127.0.0.1 {port} > /dev/null 2>&1 & {PAUSE}"),
    );
    assert_eq!(visit(), "");
    run.resume().await_pause();
    eventually("the server", || visit().ends_with("from inside").then_some(()));
    developer.host("outgate stop last").exits(0);
    assert_eq!(visit(), "");
    run.finish().exits(0).says("sandbox-stopped");
    let channels = developer.receipt()["channels"].take();
    assert!(
        channels
            .as_array()
            .unwrap()
            .iter()
            .any(|channel| channel["budget"] == "published" && channel["bytes_out"].as_u64() > Some(100)),
        "{channels}"
    );
}
