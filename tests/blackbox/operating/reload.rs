//! `policy reload` and SIGHUP.

use outgate_fixtures::Reply;
use outgate_trace::sha256_hex;
use rustix::process::Signal;

use super::*;

fn reload(world: &World, tables: &str) {
    world.set_policy(tables);
    world.outgate("policy reload").exits(0);
}

#[test]
fn a_stream_is_cut_when_its_rule_goes_whether_busy_or_idle_and_not_otherwise() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let inspected = format!("{ALLOW_OK}methods = ['GET']\n");
    let up = world.up(&format!("{inspected}{}", Script::TUNNEL_RULE));
    let mut idle = script.tunnel(&up);
    let mut busy = up.open("fetch");
    let mut inside = up.inside(&world, "ok.test");
    busy.send("GET http://raw.test/ HTTP/1.1\r\nHost: raw.test\r\n\r\n").unwrap();
    let mut origin = script.accept();
    origin.head();
    origin.send("HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\n");
    busy.read_head().unwrap();
    let mut busy = (busy, origin);

    reload(
        &world,
        &format!("[[fetch.allow]]\nhost = 'a.ok.test'\n{}{inspected}paths = ['/new']", Script::TUNNEL_RULE),
    );
    assert!(still_carries(&mut idle) && still_carries(&mut busy));
    assert_eq!(inside.request("GET", "ok.test", "/", b"").unwrap().reason(), "path-not-allowed");
    assert_eq!(up.get("http://a.ok.test/").status, 200);

    reload(&world, "");
    let ends: Vec<_> =
        world.events(FETCH).into_iter().filter(|event| event["reason"] == "rule-withdrawn").collect();
    assert_eq!(ends.len(), 2, "they are recorded before the reload returns");
    assert_eq!(ends[0]["policy"], sha256_hex(world.read("outgate.toml").as_bytes()));
    assert!(is_cut(&mut idle.0) && is_cut(&mut busy.0));
    assert!(inside.request("GET", "ok.test", "/new", b"").is_err());
    idle.1.rest();
    up.stop();
    assert_eq!(
        world.outgate("sandbox receipt box").rows()[0]["receipt"]["policies"].as_array().unwrap().len(),
        3
    );
}

#[test]
fn an_unread_tunnel_is_cut_when_its_host_comes_to_need_inspection_or_approval() {
    let keys = ["approval = true", "max_bytes_out = '1MiB'", "[fetch]\ndeny = ['127.0.0.1']"];
    for key in keys.map(|key| format!("inspect = false\n{key}")).into_iter().chain([String::new()]) {
        let mut world = World::new();
        let script = scripted(&mut world);
        let up = world.up(Script::TUNNEL_RULE);
        let (mut tunnel, _origin) = script.tunnel(&up);
        reload(&world, &format!("{}{key}", Script::RULE));
        assert!(is_cut(&mut tunnel), "{key}");
    }
}

#[test]
fn a_stream_over_http2_is_cut_by_a_reload_and_by_a_stop() {
    for words in ["policy reload", "stop box"] {
        let mut world = World::new();
        let script = scripted(&mut world);
        let up = world.up(&format!("{}methods = ['POST']", Script::RULE));
        let client = Http2::open(&world, up.address("fetch"), "raw.test");
        let (_call, mut origin) = std::thread::scope(|scope| {
            let call = scope.spawn(|| client.post("https://raw.test/", &[], Some("begun")));
            let mut origin = script.accept_tls(&world);
            origin.head();
            origin.send("HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\n");
            (call.join().unwrap(), origin)
        });
        world.set_policy(&format!("{}methods = ['GET']", Script::RULE));
        world.outgate(words).exits(0);
        origin.rest();
        eventually("the cut", || client.is_closed().then_some(()));
    }
}

#[test]
fn a_download_and_an_upload_go_on_only_while_their_terms_hold() {
    let mut world = World::new();
    let script = scripted(&mut world);
    world.write("r.txt", format!("slow==1 --hash=sha256:{}", sha256_hex(b"12345")));
    world.registry.origin.serve("/simple/slow/", Reply::ok("<a href='http://raw.test/slow-1.zip'>"));
    let tables = |keys: &str, upload: &str| {
        let registry = "registries.pypi = { url = 'https://python.test/simple/', aliases = ['raw.test'] }";
        format!("[packages]\nlockfiles = ['r.txt']\n{registry}\n{keys}\n[upload]\n{upload}")
    };
    let up = world.up(&tables("", ""));
    let mut download = up.open("packages");
    let mut upload = up.open("upload");
    download.send("GET /pypi/files/slow-1.zip HTTP/1.1\r\nHost: x\r\n\r\n").unwrap();
    upload.send("PUT /a HTTP/1.1\r\nHost: x\r\nContent-Length: 5\r\n\r\n1").unwrap();
    let mut registry = script.accept();
    registry.head();
    registry.send("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n1");
    world.event("upload-broker", "allowed");

    let ends =
        || ["pkg-broker", "upload-broker"].map(|role| world.events(role).pop().unwrap()["reason"].clone());
    reload(&world, &tables("deny = ['pypi:other']", "max_files = 2000"));
    assert_eq!(ends(), ["pinned", "allowed"]);
    reload(&world, &tables("deny = ['pypi:slow']", "max_file = 4"));
    assert_eq!(ends(), ["rule-withdrawn"; 2]);
    assert!(is_cut(&mut download) && is_cut(&mut upload) && world.stored("artifacts/files").is_empty());
    registry.rest();
}

#[test]
fn a_bad_policy_changes_nothing() {
    let world = World::new();
    let mut up = world.appliance(&format!("{ALLOW_OK}[profiles.other]"));
    world.open(1, "box");
    world.open(2, "second --profile other");
    let opened = "[[fetch.allow]]\nhost = 'no.test'\n";
    for (tables, why) in [
        ("[profiles.other]\nmisspelt = 1", "misspelt"),
        ("", "second has the profile"),
        ("[profiles.other]\n[packages]\nlockfiles = ['gone.txt']", "gone.txt"),
        ("credential = 'k'\n[profiles.other]\n[credentials.k]\nfrom_file = 'gone.key'", "gone.key"),
        ("[profiles.other]\n[listen]\nfetch = '127.0.0.1:1'", "[listen]"),
    ] {
        world.set_policy(&format!("{opened}{tables}"));
        world.outgate("policy reload").exits(2).says(why).says("kept the old policy");
    }
    kill(up.process.child.id(), Signal::HUP);
    eventually("the refusal", || world.read("up.log").contains("was not reloaded").then_some(()));
    assert_eq!(up.metric("outgate_policy_reloads_total{result=\"refused\"}"), Some(6));
    up.crash("control");
    assert_eq!([up.from(1).get("http://ok.test/").status, up.get("http://no.test/").status], [200, 403]);
    world.outgate("policy reload --policy other.toml").exits(1).says("outgate.toml");
}

#[test]
fn sighup_reloads_and_a_restarted_control_keeps_what_was_loaded() {
    let world = World::new();
    let mut up = world.up(ALLOW_OK);
    world.set_policy("[[fetch.allow]]\nhost = 'a.ok.test'");
    kill(up.process.child.id(), Signal::HUP);
    eventually("the reload", || world.read("up.log").contains("now has the policy").then_some(()));
    world.set_policy("[[fetch.allow]]\nhost = 'no.test'");
    up.crash("control");
    assert_eq!(
        ["ok.test", "a.ok.test", "no.test"].map(|host| up.get(&format!("http://{host}/")).status),
        [403, 200, 403]
    );
}

#[test]
fn no_request_fails_or_sees_a_mixture_while_the_policy_goes_back_and_forth() {
    let world = World::new();
    let up = world.up(ALLOW_OK);
    std::thread::scope(|scope| {
        let reloads = scope.spawn(|| {
            (0..20).for_each(|round| {
                reload(&world, &format!("[[fetch.allow]]\nhost = 'n{round}.test'\n{ALLOW_OK}"))
            })
        });
        let mut kept = up.open("fetch");
        for _ in (0..20_000).take_while(|_| !reloads.is_finished()) {
            assert_eq!(kept.request("GET", "ok.test", "http://ok.test/", b"").unwrap().status, 200);
        }
    });
}

#[test]
fn a_broker_whose_confinement_no_longer_fits_is_replaced_and_that_is_no_failure() {
    let world = World::new();
    let mut up = world.up(ALLOW_OK);
    let before = up.pid("dns-resolver");
    reload(&world, &format!("{ALLOW_OK}[dns]\nmode = 'resolve'"));
    up.ready = serde_json::from_str(&up.process.line()).unwrap();
    assert_eq!((up.look_up("ok.test"), up.pid("dns-resolver") == before), (0, false));
    world.event("dns-resolver", "resolved");
    assert_eq!(world.close("box")["counts"]["broker_failures"], 0);
}
