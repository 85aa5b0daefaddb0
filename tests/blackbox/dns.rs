//! The resolver.

use std::io::Read;
use std::net::{IpAddr, UdpSocket};
use std::process::Command;

use hickory_proto::op::{Edns, Message, ResponseCode};
use hickory_proto::rr::RecordType::{self, A, AAAA};
use hickory_proto::rr::rdata::TXT;
use hickory_proto::rr::rdata::opt::{EdnsCode, EdnsOption};
use hickory_proto::rr::{RData, Record};
use outgate_fixtures::{ask, query};

use crate::support::*;

const DNS: &str = "dns-resolver";

fn start(world: &World) -> Up {
    let advertise =
        "advertise = { fetch = '127.0.0.2', packages = '127.0.0.3', upload = ['127.0.0.4', '::1'] }";
    world.up(&format!("[fetch]\ndeny = ['no.ok.test']\n[[fetch.allow]]\nhost = '*.ok.test'\n[[fetch.allow]]\nhost = '*.local'\n{REGISTRIES}{ANY_PORTS}{advertise}"))
}

fn look_up(up: &Up, name: &str, kind: RecordType) -> Message {
    ask(up.address("dns"), &query(name, kind).unwrap().to_vec().unwrap()).unwrap()
}

fn addresses(reply: &Message) -> Vec<String> {
    reply.answers.iter().filter_map(|record| record.data.ip_addr()).map(|ip: IpAddr| ip.to_string()).collect()
}

#[test]
fn names_are_steered_to_their_broker_and_nobody_is_asked() {
    let world = World::new();
    let up = start(&world);
    for (name, kind, address) in [
        ("c2VjcmV0.ok.test", A, "127.0.0.2"),
        ("files.python.test", A, "127.0.0.3"),
        ("packages.outgate.internal", A, "127.0.0.3"),
        ("upload.outgate.internal", A, "127.0.0.4"),
        ("upload.outgate.internal", AAAA, "::1"),
    ] {
        let reply = look_up(&up, name, kind);
        assert_eq!(addresses(&reply), [address], "{name}");
        assert_eq!(reply.queries[0].name.to_ascii(), format!("{name}."), "the client's case is echoed");
    }
    assert_eq!(world.nameserver.asked(), [""; 0]);
    let events = world.events(DNS);
    assert_eq!(
        (events.len(), &events[0]["target"], &events[0]["rule"]),
        (5, &"c2vjcmv0.ok.test".into(), &"fetch.allow[0] *.ok.test".into())
    );
}

#[test]
fn other_types_of_an_allowed_name_are_empty_and_of_a_denied_one_absent() {
    let world = World::new();
    let up = start(&world);
    for kind in [AAAA, RecordType::TXT, RecordType::NULL, RecordType::ANY, RecordType::HTTPS] {
        for (name, code) in [
            ("a.ok.test", ResponseCode::NoError),
            ("no.ok.test", ResponseCode::NXDomain),
            ("no.test", ResponseCode::NXDomain),
        ] {
            let reply = look_up(&up, name, kind);
            assert_eq!(
                (reply.response_code, reply.answers.len(), reply.authorities[0].ttl),
                (code, 0, 5),
                "{name} {kind}"
            );
            assert!(reply.edns.is_none());
        }
    }
    let mut with_edns = query("no.test", A).unwrap();
    with_edns.set_edns(Edns::new());
    let reply = ask(up.address("dns"), &with_edns.to_vec().unwrap()).unwrap();
    let blocked = EdnsOption::Unknown(15, b"\x00\x0fOutgate: host-not-allowed".to_vec());
    assert_eq!(reply.edns.unwrap().option(EdnsCode::Unknown(15)), Some(&blocked));
    world
        .outgate("trace why box")
        .exits(0)
        .says("refused no.test  (dns-resolver, 4 times)")
        .says("fetch.deny[0] no.ok.test");
}

#[test]
fn a_search_suffix_is_tagged_unanswered_and_no_alert() {
    let world = World::new();
    let up = start(&world);
    assert_eq!(look_up(&up, "a.ok.test.default.svc.cluster.local", A).response_code, ResponseCode::NXDomain);
    world.event(DNS, "search-suffix");
    assert_eq!(world.outgate("trace why box --json").out, "");
}

#[test]
fn tcp_takes_several_queries_on_one_connection() {
    let world = World::new();
    let up = start(&world);
    let framed = |name| {
        let packet = query(name, A).unwrap().to_vec().unwrap();
        [&(packet.len() as u16).to_be_bytes()[..], &packet].concat()
    };
    let mut connection = up.open("dns");
    connection.send([framed("a.ok.test"), framed("no.test")].concat()).unwrap();
    let codes = [(); 2].map(|()| {
        let mut length = [0; 2];
        connection.read_exact(&mut length).unwrap();
        let mut packet = vec![0; u16::from_be_bytes(length).into()];
        connection.read_exact(&mut packet).unwrap();
        Message::from_vec(&packet).unwrap().response_code
    });
    assert_eq!(codes, [ResponseCode::NoError, ResponseCode::NXDomain]);
    assert_eq!(world.event(DNS, "steered")["detail"]["transport"], "tcp");
}

#[test]
fn strange_packets_are_refused_and_recorded_escaped() {
    let world = World::new();
    let up = start(&world);
    let packet = |questions: u8, body: &[u8]| [&[0, 7, 1, 0, 0, questions, 0, 0, 0, 0, 0, 0], body].concat();
    let question = b"\x01a\x02ok\x04test\x00\x00\x01\x00\x01";
    let cases = [
        (packet(2, &question.repeat(2)), ResponseCode::FormErr),
        (packet(1, b"\x01a\x02ok\x04test\x00\x00\xfc\x00\x01"), ResponseCode::Refused),
        (packet(1, b"\xc0\x0c\x00\x01\x00\x01"), ResponseCode::FormErr),
        (packet(1, b"\x06n\x00\x1b[2J\x02ok\x04test\x00\x00\x01\x00\x01"), ResponseCode::NXDomain),
        (packet(1, b"\x04a.ok\x04test\x00\x00\x01\x00\x01"), ResponseCode::NXDomain),
    ];
    for (packet, code) in &cases {
        let reply = ask(up.address("dns"), packet).unwrap();
        assert_eq!((reply.id, reply.response_code, reply.answers.len()), (7, *code, 0));
    }
    let sender = UdpSocket::bind("127.0.0.1:0").unwrap();
    for unanswered in [&b""[..], b"\x00\x07\x81\x00\x00\x00\x00\x00\x00\x00\x00\x00", &[0xff; 9000]] {
        sender.send_to(unanswered, up.address("dns")).unwrap();
    }
    up.stop();

    let events = world.events(DNS);
    assert!(events.len() == 8 && events.iter().all(|event| event["outcome"] == "deny"), "{events:#?}");
    assert!(events[2]["detail"]["packet"].as_str().unwrap().contains("\\xc0\\x0c"));
    assert_eq!([&events[3]["target"], &events[4]["target"]], ["n\\x00\\x1b[2J.ok.test", "a\\x2eok.test"]);
}

#[test]
#[ignore = "needs namespaces, musl-gcc and dig"]
fn musl_with_a_kubernetes_search_list_resolves_without_a_retry() {
    let world = World::new();
    world.set_policy(&format!("{ALLOW_OK}[[fetch.allow]]\nhost = '*.local'\n[listen]\ndns = '127.0.0.1:53'"));
    world.write(
        "resolv.conf",
        "nameserver 127.0.0.1\nsearch a.svc.cluster.local svc.cluster.local cluster.local\noptions ndots:5\n",
    );
    world.write("find.c", "#include <netdb.h>\nint main(int n, char **v) { struct addrinfo *a; return getaddrinfo(v[1], 0, 0, &a) != 0; }");
    let script = "musl-gcc -static -o find find.c; ip link set lo up; mount --bind resolv.conf /etc/resolv.conf; mkfifo ready
        \"$0\" --state state up --json --sandbox box > ready & trap 'kill $!; wait' EXIT; read -r line < ready
        ./find ok.test; dig +tcp no.test";
    let ran: Ran = Command::new("unshare")
        .args(["-Urmn", "sh", "-ec", script, OUTGATE])
        .current_dir(world.path(""))
        .output()
        .unwrap()
        .into();
    ran.exits(0).says("EDE: 15 (Blocked): (Outgate: host-not-allowed)");
    let reasons: Vec<_> =
        world.events(DNS).iter().map(|event| event["reason"].as_str().unwrap().to_owned()).collect();
    assert_eq!(reasons, [vec!["search-suffix"; 6], vec!["steered"; 2], vec!["host-not-allowed"]].concat());
}

const LOCAL: [u8; 4] = [127, 0, 0, 9];

fn resolving(world: &World, keys: &str) -> Up {
    let rule = "[[fetch.allow]]\nhost = '*.real.test'\naddresses = ['127.0.0.9', '::1']";
    world.up(&format!("[dns]\nmode = 'resolve'\n{keys}\n{rule}\n{ALLOW_OK}{REGISTRIES}"))
}

#[test]
fn resolving_sends_a_fresh_query_and_answers_for_a_fixed_time() {
    let world = World::new();
    world.nameserver.set("www.real.test", &[LOCAL.into(), std::net::Ipv6Addr::LOCALHOST.into()]);
    let up = resolving(&world, "");
    let mut asked = query("WwW.ReAl.test", A).unwrap();
    let mut edns = Edns::new();
    edns.options_mut().insert(EdnsOption::Unknown(65001, b"smuggled".to_vec()));
    let text = RData::TXT(TXT::try_new([*b"smuggled"].into_iter()).unwrap());
    asked.set_edns(edns).add_additional(Record::from_rdata(Default::default(), 1, text));
    let reply = ask(up.address("dns"), &asked.to_vec().unwrap()).unwrap();
    assert_eq!((addresses(&reply), reply.answers[0].ttl), (vec!["127.0.0.9".to_owned()], 30));
    assert_eq!(reply.answers[0].name.to_ascii(), "WwW.ReAl.test.");
    assert_eq!(addresses(&look_up(&up, "www.real.test", AAAA)), ["::1"]);

    assert_eq!(world.nameserver.asked(), ["www.real.test"; 2]);
    for sent in world.nameserver.queries() {
        assert!(
            sent.additionals.is_empty() && sent.edns.iter().all(|edns| edns.options().as_ref().is_empty()),
            "{sent}"
        );
    }
    let events: Vec<_> =
        world.events(DNS).iter().map(|event| format!("{} {}", event["event"], event["reason"])).collect();
    assert_eq!(events, [r#""dns.query" "allowed""#, r#""dns.end" "resolved""#].repeat(2));
}

#[test]
fn resolving_asks_upstream_only_for_the_addresses_of_allowed_names() {
    let world = World::new();
    world.nameserver.set("www.real.test", &[LOCAL.into()]);
    let up = resolving(&world, "");
    for kind in [RecordType::TXT, RecordType::NULL, RecordType::ANY, RecordType::HTTPS] {
        let reply = look_up(&up, "www.real.test", kind);
        assert_eq!((reply.response_code, reply.answers.len()), (ResponseCode::NoError, 0), "{kind}");
    }
    assert_eq!(look_up(&up, "no.test", A).response_code, ResponseCode::NXDomain);
    for steered in ["python.test", "upload.outgate.internal", "ok.test"] {
        assert_eq!(addresses(&look_up(&up, steered, A)), ["127.0.0.1"], "{steered}");
    }
    assert_eq!(world.nameserver.asked(), [""; 0]);

    let codes = [("www.real.test", AAAA), ("none.real.test", AAAA), ("none.real.test", A)]
        .map(|(name, kind)| look_up(&up, name, kind))
        .map(|reply| (reply.response_code, reply.answers.len()));
    assert_eq!(codes, [(ResponseCode::NoError, 0), (ResponseCode::NoError, 0), (ResponseCode::NXDomain, 0)]);
}

#[test]
fn resolving_drops_addresses_that_the_guard_refuses_and_records_the_chain() {
    let world = World::new();
    let canary = world.canary.address.ip();
    world.nameserver.alias("www.real.test", "edge.cdn.test");
    world.nameserver.alias("edge.cdn.test", "inside.test");
    world.nameserver.set("inside.test", &[canary]);
    let up = resolving(&world, "");
    let reply = look_up(&up, "www.real.test", A);
    assert_eq!((reply.response_code, reply.answers.len()), (ResponseCode::NoError, 0));
    let refused = world.event(DNS, "address-not-allowed");
    assert_eq!(refused["detail"]["cnames"], serde_json::json!(["edge.cdn.test", "inside.test"]));

    world.nameserver.set("inside.test", &[canary, LOCAL.into()]);
    world.nameserver.truncate_udp();
    let reply = look_up(&up, "www.real.test", A);
    assert_eq!((addresses(&reply), reply.answers.len()), (vec!["127.0.0.9".to_owned()], 1));
    assert_eq!(world.event(DNS, "resolved")["detail"]["dropped"][0], canary.to_string());
}

#[test]
fn another_profiles_route_is_neither_resolved_nor_dialled_under_a_rule_for_every_host() {
    let world = World::new();
    let rules = "[[fetch.allow]]\nhost = '*'\n[[profiles.grading.fetch.allow]]\nhost = 'no.test'";
    let up = world.up(&format!("[dns]\nmode = 'resolve'\n{rules}"));
    assert_eq!(addresses(&look_up(&up, "no.test", A)), [""; 0]);
    assert_eq!(world.event(DNS, "address-not-allowed")["target"], "no.test");
    assert_eq!(world.nameserver.asked(), [""; 0]);
    assert_eq!(up.get("http://no.test/").reason(), "address-not-allowed");
    assert_eq!(world.canary.connections(), 0);

    assert_eq!(addresses(&look_up(&up, "ok.test", A)), [world.origin.address.ip().to_string()]);
    assert_eq!(up.get("http://ok.test/").status, 200);
}

#[test]
fn resolving_counts_names_and_bytes_across_a_crash() {
    let world = World::new();
    world.nameserver.set("a.real.test", &[LOCAL.into()]);
    let mut up = resolving(&world, "max_names = 1\nmax_bytes_out = 30");
    assert_eq!(look_up(&up, "a.real.test", A).answers.len(), 1);
    up.crash(DNS);
    assert_eq!(look_up(&up, "b.real.test", A).response_code, ResponseCode::NXDomain);
    assert_eq!([(); 2].map(|()| look_up(&up, "a.real.test", A).answers.len()), [1, 0]);
    world.event(DNS, "too-many-names");
    world.event(DNS, "budget-exhausted");
    assert_eq!(world.nameserver.asked(), ["a.real.test"; 2]);
}

#[test]
fn only_a_resolver_that_resolves_may_open_a_socket() {
    for (mode, dials) in [("steer", false), ("resolve", true)] {
        let world = World::new();
        world.up(&format!("[dns]\nmode = '{mode}'")).stop();
        let started = world.events("control").into_iter().find(|event| event["target"] == DNS).unwrap();
        assert_eq!(started["detail"]["confinement"]["dials"], dials);
    }
}
