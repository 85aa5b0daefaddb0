//! SOCKS5, plain TCP, IPv6 and the proxy's token.

use std::io::Read;
use std::net::{Ipv6Addr, SocketAddr};

use hickory_proto::rr::RecordType;
use outgate_fixtures::{Connection, Origin, Reply, ask, query};

use crate::support::*;

fn steered_to(up: &Up, name: &str, kind: RecordType) -> std::net::IpAddr {
    let reply = ask(up.address("dns"), &query(name, kind).unwrap().to_vec().unwrap()).unwrap();
    reply.answers[0].data.ip_addr().unwrap()
}

fn take<const N: usize>(connection: &mut Connection) -> [u8; N] {
    let mut bytes = [0; N];
    connection.read_exact(&mut bytes).map(|()| bytes).unwrap()
}

#[test]
fn socks_by_name_is_judged_as_connect_is() {
    let world = World::new();
    let up = world.up(&format!("{ALLOW_OK}[[fetch.allow]]\nhost = 'gone.test'\ninspect = false"));
    for (host, port, code, reason) in [
        ("no.test", 443, 2, "host-not-allowed"),
        ("ok.test", 9999, 2, "port-not-allowed"),
        ("no.test\0.ok.test", 443, 2, "host-invalid"),
        ("gone.test", 443, 4, "upstream-unresolved"),
    ] {
        assert_eq!(up.socks(host, port).0, code, "{host}");
        world.event(FETCH, reason);
    }
    assert!(up.socks("ok.test", 443).1.start_tls("no.test", world.authority.pem()).is_err());
    assert_eq!(
        up.socks("ok.test", 80).1.request("GET", "no.test", "/", b"").unwrap().reason(),
        "host-mismatch"
    );
    for (request, code) in [([5, 3, 0, 1, 127, 0, 0, 1, 0, 80], 7), ([5, 1, 0, 1, 127, 0, 0, 1, 0, 80], 2)] {
        let mut client = up.open("fetch");
        client.send([&[5, 1, 0][..], &request].concat()).unwrap();
        assert_eq!(take::<4>(&mut client), [5, 0, 5, code]);
    }
    world.outgate("trace why box").says("as socks5h:// does");
    assert_eq!((world.canary.connections(), world.origin.connections()), (0, 0));
    assert!(world.nameserver.asked().iter().all(|name| name == "gone.test"));

    let secure = up.socks("OK.test.", 443).1.start_tls("ok.test", &world.broker_authority()).unwrap();
    for mut client in [secure, up.socks("ok.test", 80).1] {
        assert_eq!(client.request("GET", "ok.test", "/", b"").unwrap().text(), "hello");
    }
}

#[test]
fn plain_tcp_passes_by_each_entrance_only_where_a_rule_grants_it() {
    let mut world = World::new();
    let script = scripted(&mut world);
    world.routes += &format!("'ok.test:15432' = '{}'\n", script.address());
    let rule = format!("{ALLOW_OK}ports = [15432]\nmax_bytes_out = 1000\n");
    let up = world.up(&rule);
    for mut client in [up.tunnel("ok.test:15432"), up.socks("ok.test", 15432).1] {
        client.send("SSH-2.0-client\r\n").unwrap();
        assert!(client.read_response().unwrap().phrase.contains("protocol = \"tcp\""));
    }
    world.await_count(FETCH, "tls-required", 2);
    assert!(script.saw_nothing());
    up.stop();

    let up = world.up(&format!(
        "{rule}protocol = 'tcp'\n{}{ANY_PORTS}hosts = {{ 'ok.test' = '127.4.0.2' }}",
        Script::RULE
    ));
    let own = SocketAddr::new(steered_to(&up, "ok.test", RecordType::A), 15432);
    assert_eq!(
        [own.ip(), steered_to(&up, "raw.test", RecordType::A)].map(|ip| ip.to_string()),
        ["127.4.0.2", "127.0.0.1"]
    );
    let entrances: [&dyn Fn() -> Connection; 3] =
        [&|| up.tunnel("ok.test:15432"), &|| up.socks("ok.test", 15432).1, &|| {
            Connection::open(own).unwrap()
        }];
    for open in entrances {
        let mut client = open();
        let mut origin = script.accept();
        origin.send("the server speaks first");
        assert_eq!(&take(&mut client), b"the server speaks first");
        client.send([0xff; 100]).unwrap();
        assert_eq!(origin.take(100), [0xff; 100]);
    }
    let mut client = Connection::open(own).unwrap();
    client.send([0; 1000]).unwrap();
    assert!(script.accept().rest().len() < 700);
    assert_eq!(world.event(FETCH, "budget-exhausted")["target"], "ok.test:15432");
}

#[test]
fn ipv6_works_towards_the_broker_and_towards_the_origin() {
    let world = World::new();
    let origin =
        Origin::start_on(Ipv6Addr::LOCALHOST.into(), &world.authority, &["six.test", "::1"]).unwrap();
    origin.serve("/", Reply::ok("six"));
    world.nameserver.set("six.test", &[origin.address.ip()]);
    let port = origin.address.port();
    let rule = |host, range| {
        format!("[[fetch.allow]]\nhost = '{host}'\nports = [{port}]\naddresses = ['{range}']\n")
    };
    let listen = ANY_PORTS.replace("fetch = '127.0.0.1:0'", "fetch = '[::1]:0'");
    let up = world.up(&format!("{}{listen}", rule("six.test", "127.0.0.0/8")));
    assert_eq!(
        (up.get(&format!("https://six.test:{port}/")).reason(), origin.connections()),
        ("address-not-allowed", 0)
    );
    up.stop();

    let up = world.up(&format!("{}{}{listen}", rule("six.test", "::1"), rule("::1", "::1")));
    assert_eq!(steered_to(&up, "six.test", RecordType::AAAA), up.address("fetch").ip());
    for host in ["six.test", "[::1]"] {
        assert_eq!(up.get(&format!("https://{host}:{port}/")).text(), "six");
    }
    let mut client = up.open("fetch");
    client
        .send([&[5, 1, 0, 5, 1, 0, 4][..], &Ipv6Addr::LOCALHOST.octets(), &port.to_be_bytes()].concat())
        .unwrap();
    assert_eq!(take::<12>(&mut client)[3], 0);
    assert_eq!(client.request("GET", &origin.address.to_string(), "/", b"").unwrap().text(), "six");
}

#[test]
fn connect_without_the_token_is_challenged_and_may_try_again_on_the_same_socket() {
    const TOKEN: &str = "0123456789abcdef";
    const LOGIN: &str = "Proxy-Authorization: Basic c2FuZGJveDowMTIzNDU2Nzg5YWJjZGVm\r\n";
    let world = World::new();
    world.write("token", TOKEN);
    let up = world.up(&format!("{ALLOW_OK}{ANY_PORTS}token_file = 'token'"));
    let (challenge, mut client) = up.connect("ok.test:443");
    assert_eq!(
        (challenge.status, challenge.header("proxy-authenticate")),
        (407, Some("Basic realm=\"Outgate\""))
    );

    let mut steered = up.open("fetch").start_tls("ok.test", &world.broker_authority()).unwrap();
    let others = [
        steered.request("GET", "ok.test", "/", b"").unwrap(),
        up.open("fetch").request("GET", "ok.test", "/", b"").unwrap(),
        up.send("GET", "http://ok.test/", &LOGIN.replace("Nzg5", "Nzg4"), ""),
    ];
    assert_eq!(others.map(|response| response.status), [407; 3]);
    let socks = |password: &str| {
        let mut client = up.open("fetch");
        client.send([&[5, 2, 0, 2, 1, 0, password.len() as u8], password.as_bytes()].concat()).unwrap();
        take::<4>(&mut client)
    };
    assert_eq!([socks("wrong"), socks(TOKEN)], [[5, 2, 1, 1], [5, 2, 1, 0]]);
    world.await_count(FETCH, "token-required", 5);
    assert_eq!(world.origin.connections(), 0);

    client.send(format!("CONNECT ok.test:443 HTTP/1.1\r\nHost: ok.test:443\r\n{LOGIN}\r\n")).unwrap();
    assert_eq!(client.read_head().unwrap().status, 200);
    let mut client = client.start_tls("ok.test", &world.broker_authority()).unwrap();
    assert_eq!(client.request("GET", "ok.test", "/", b"").unwrap().text(), "hello");
    up.stop();
    assert!(!world.has_kept(TOKEN));
    world.set_policy("[listen]\ntoken_file = 'token'\n");
    world.outgate("env").exits(0).says(&format!("HTTPS_PROXY=http://sandbox:{TOKEN}@127.0.0.1:3128"));
}
