//! A parent proxy, on every outgoing path.

use std::process::Command;

use crate::support::*;

const PASSWORD: &str = "[credentials.corp]\nfrom_file = 'password'\nusername = 'me'\n";
const LOGIN: &str = "Basic bWU6cGFyZW50cy1wYXNzd29yZA==";
const FAR: &str = "[[fetch.allow]]\nhost = 'far.test'\n";

fn behind(world: &mut World, keys: &str) -> Script {
    let parent = scripted(world);
    world.write("password", "parents-password");
    world.upstream = format!("proxy = 'http://{}'\nproxy_credential = 'corp'\n{keys}", parent.address());
    parent
}

#[test]
fn plain_http_is_handed_over_by_name_and_the_password_never_comes_back() {
    let mut world = World::new();
    let parent = behind(&mut world, "");
    let up = world.up(&format!("{PASSWORD}{FAR}"));
    assert!(up.get("http://no.test/").reason() == "host-not-allowed" && parent.saw_nothing());
    for (status, reason) in [("503 Down", ""), ("407 Who", "proxy-refused")] {
        let mut client = up.open("fetch");
        client.send("GET /a%2Fb?q HTTP/1.1\r\nHost: far.test\r\nProxy-Authorization: mine\r\n\r\n").unwrap();
        let mut proxy = parent.accept();
        let head = proxy.head();
        assert!(
            head.starts_with("GET http://far.test/a%2Fb?q HTTP/1.1\r\n")
                && head.contains(LOGIN)
                && !head.contains("mine"),
            "{head}"
        );
        proxy.send(format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{head}", head.len()));
        let response = client.read_response().unwrap();
        assert!(response.reason() == reason && !response.text().contains(&LOGIN[6..]), "{response:?}");
    }
    assert!(world.nameserver.asked().iter().all(|name| name == "far.test"));
    up.stop();
    assert!(world.has_kept(r#""through_parent":true"#) && !world.has_kept(&LOGIN[6..]));
}

#[test]
fn the_guard_judges_each_address_of_a_name_that_resolves_here() {
    let mut world = World::new();
    let parent = behind(&mut world, "");
    let [opened, other] = [1, 2].map(|last| std::net::IpAddr::from([127, 0, 0, last]));
    let up = world.up(&format!("{PASSWORD}{FAR}addresses = ['{opened}/32']"));
    world.nameserver.set("far.test", &[opened, other]);
    for url in ["http://far.test/", "https://far.test/"] {
        assert_eq!(up.get(url).reason(), "address-not-allowed");
    }
    assert!(parent.saw_nothing());
    world.nameserver.set("far.test", &[opened]);
    let mut client = up.open("fetch");
    client.send("GET / HTTP/1.1\r\nHost: far.test\r\n\r\n").unwrap();
    assert!(parent.accept().head().starts_with("GET http://far.test/ "));
}

#[test]
fn a_tunnel_keeps_the_bytes_behind_the_parents_answer_and_its_refusal_is_no_denial() {
    let mut world = World::new();
    let parent = behind(&mut world, "");
    let up = world.up(&format!("{PASSWORD}{FAR}protocol = 'tcp'\nports = [22]"));
    let through = |answer: &str| {
        let mut client = up.open("fetch");
        client.send("CONNECT far.test:22 HTTP/1.1\r\n\r\n").unwrap();
        let mut proxy = parent.accept();
        assert_eq!(
            proxy.head(),
            format!(
                "CONNECT far.test:22 HTTP/1.1\r\nHost: far.test:22\r\nProxy-Authorization: {LOGIN}\r\n\r\n"
            )
        );
        proxy.send(answer);
        (client.read_head().unwrap(), client)
    };
    let (refused, _) = through("HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n");
    assert_eq!(
        (refused.status, refused.reason(), refused.header("outgate-fault")),
        (502, "proxy-refused", Some("upstream"))
    );
    let (granted, client) = through("HTTP/1.1 200 OK\r\n\r\nSSH-2.0-server");
    assert_eq!(
        (granted.status, std::io::read_to_string(client).unwrap()),
        (200, "SSH-2.0-server".to_owned())
    );
}

#[test]
fn a_parent_over_tls_gets_the_password_only_if_its_certificate_is_right() {
    let mut world = World::new();
    let parent = behind(&mut world, "");
    let plain = world.upstream.clone();
    for name in ["raw.test", "other.test"] {
        world.nameserver.set(name, &[parent.address().ip()]);
        world.upstream = plain.replace("http://127.0.0.1", &format!("https://{name}"));
        let up = world.up(&format!("{PASSWORD}{FAR}"));
        let mut client = up.open("fetch");
        client.send("GET https://far.test/ HTTP/1.1\r\nHost: far.test\r\n\r\n").unwrap();
        let mut proxy = parent.accept_tls(&world);
        if name == "raw.test" {
            assert!(proxy.head().contains(LOGIN));
        } else {
            assert_eq!((proxy.rest(), client.read_response().unwrap().reason()), (vec![], "upstream-tls"));
        }
        up.stop();
    }
}

#[test]
fn by_address_the_guard_still_holds_and_no_proxy_goes_direct() {
    let mut world = World::new();
    let parent = behind(&mut world, "proxy_by_address = true\nno_proxy = ['near.test']");
    let port = world.origin.address.port();
    let near = format!("[[fetch.allow]]\nhost = 'near.test'\nports = [{port}]\naddresses = ['127.0.0.1']");
    let up = world.up(&format!("{PASSWORD}{FAR}addresses = ['127.0.0.9']\n{near}"));
    for name in ["far.test", "near.test"].iter() {
        world.nameserver.set(name, &[world.origin.address.ip()]);
    }
    assert_eq!(up.get("http://far.test/").reason(), "address-not-allowed");
    assert!(up.get(&format!("http://near.test:{port}/")).text() == "hello" && parent.saw_nothing());

    world.nameserver.set("far.test", &[[127, 0, 0, 9].into()]);
    let mut client = up.open("fetch");
    client.send("GET / HTTP/1.1\r\nHost: far.test\r\n\r\n").unwrap();
    assert!(parent.accept().head().starts_with("CONNECT 127.0.0.9:80 "));
}

#[test]
#[ignore = "needs squid"]
fn both_brokers_and_pkg_stage_go_through_squid() {
    let mut world = World::new();
    let origin = outgate_fixtures::Origin::start(&world.authority, &["far.test", "files.far.test"]).unwrap();
    for path in ["/", "/one", "/two"].iter() {
        origin.serve(path, outgate_fixtures::Reply::ok(*path));
    }
    let port = origin.address.port();
    let squid_port = std::net::TcpListener::bind("127.4.0.3:0").unwrap().local_addr().unwrap().port();
    world.write("hosts", "127.0.0.1 far.test files.far.test\n");
    world.write("password", "parents-password");
    world.write("check", "#!/bin/sh\nwhile read -r line; do [ \"$line\" = 'me parents-password' ] && echo OK || echo ERR; done\n");
    let folder = world.path("").display().to_string();
    world.write(
        "squid.conf",
        format!(
            "http_port 127.4.0.3:{squid_port}\nhosts_file {folder}/hosts\ndns_nameservers 127.4.0.3\npid_filename none\npinger_enable off
            auth_param basic program /bin/sh {folder}/check\nacl known proxy_auth REQUIRED\nhttp_access allow known\nvisible_hostname parent.test
            access_log stdio:{folder}/squid.log\ncache_log /dev/null\ncache deny all\nnetdb_filename none"
        ),
    );
    shell(&world.path(""), "touch squid.log; chmod a+w squid.log; chmod a+rx . ..");
    let mut squid = Command::new("/usr/sbin/squid");
    squid.args(["-N", "-f", "squid.conf"]).current_dir(world.path(""));
    let _squid = Process::start(squid);
    eventually("squid", || outgate_fixtures::Connection::open(([127, 4, 0, 3], squid_port).into()).ok());

    world.upstream = format!("proxy = 'http://127.4.0.3:{squid_port}'\nproxy_credential = 'corp'");
    let file = |name: &str| {
        let hash = outgate_trace::sha256_hex(format!("/{name}").as_bytes());
        format!("[[packages.files]]\nurl = 'https://files.far.test:{port}/{name}'\nhash = 'sha256:{hash}'\n")
    };
    world.set_policy(&format!("{PASSWORD}{}", file("one")));
    world.outgate("pkg stage").exits(0);
    let up = world.up(&format!("{PASSWORD}{FAR}ports = [{port}]\n{}", file("two")));
    assert_eq!(up.package("/files/two").text(), "/two");
    let mut tunnel =
        up.tunnel(&format!("far.test:{port}")).start_tls("far.test", &world.broker_authority()).unwrap();
    assert_eq!(tunnel.request("GET", "far.test", "/", b"").unwrap().text(), "/");
    assert_eq!(
        ["http", "https"].map(|scheme| up.get(&format!("{scheme}://far.test:{port}/")).text()),
        ["/"; 2]
    );
    up.stop();

    let logged = |text: &str| {
        world.read("squid.log").lines().filter(|line| line.contains(text) && line.contains(" me ")).count()
    };
    let counts = || ["CONNECT files.far.test", "CONNECT far.test", "GET http://far.test"].map(logged);
    eventually("squid's log", || (counts() == [2, 2, 1]).then_some(()));
    assert_eq!(origin.connections(), 5);
}
