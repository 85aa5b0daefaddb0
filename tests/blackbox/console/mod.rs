//! `outgate console`, and the roles of operators. The test in a browser leaves screenshots in `target/tmp`.

use std::net::SocketAddr;
use std::process::Command;

use outgate_fixtures::{Connection, Reply, Response};
use serde_json::{Value, json};

use crate::support::*;

const MODULES: &str = "/opt/outgate-test-tools/node/node_modules";
const HOSTILE: &str = "<img/src=x/onerror=alert(1)>\u{202e}";

struct Console {
    process: Process,
    url: String,
}

impl Console {
    fn start(command: Command) -> Self {
        let mut process = Process::start(command);
        let url = process.line();
        Self { process, url }
    }

    fn address(&self) -> SocketAddr {
        self.url.split('/').nth(2).unwrap().parse().unwrap()
    }

    fn login(&self) -> String {
        format!("Authorization: Bearer {}\r\n", self.url.split_once("token=").unwrap().1)
    }

    fn send(&self, request: &str, headers: &str) -> Response {
        let mut connection = Connection::open(self.address()).unwrap();
        let host =
            if headers.contains("Host:") { String::new() } else { format!("Host: {}\r\n", self.address()) };
        connection.send(format!("{request} HTTP/1.1\r\n{host}{headers}Content-Length: 0\r\n\r\n")).unwrap();
        connection.read_response().unwrap()
    }

    fn get(&self, path: &str) -> Value {
        serde_json::from_slice(&self.send(&format!("GET /api/{path}"), &self.login()).body).unwrap()
    }

    /// Has Chromium go through one scene of `programs/use.js`.
    fn browse(&self, world: &World, scene: &str) -> Ran {
        let mut node = Command::new("node");
        node.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/blackbox/console/programs/use.js"));
        node.args([scene, &self.url, env!("CARGO_TARGET_TMPDIR"), OUTGATE])
            .env("NODE_PATH", MODULES)
            .current_dir(world.path(""));
        Ran::from(node.env("CONSOLE_PID", self.process.child.id().to_string()).output().unwrap()).exits(0)
    }
}

#[test]
fn only_its_own_page_with_the_token_is_served_and_acts_under_the_operators_name() {
    let world = World::new();
    let _up = world.up("");
    let console = Console::start(world.command("console"));
    assert!(console.address().ip().is_loopback());
    let login = console.login();
    let stop = |headers: &str| console.send("POST /api/sandboxes/box/stop", headers).status;
    assert_eq!(stop(""), 401);
    assert_eq!(stop(&login.replace("\r\n", "0\r\n")), 401);
    assert_eq!(stop(&format!("Cookie: token={}", &login["Authorization: Bearer ".len()..])), 401);
    for foreign in [
        "Host: rebound.test:29170",
        "Host: 127.0.0.1.rebound.test",
        "Origin: http://other.test",
        "Origin: http://127.0.0.1:1",
        "Origin: null",
    ] {
        assert_eq!(stop(&format!("{foreign}\r\n{login}")), 403, "{foreign}");
    }
    assert_eq!(console.send("GET /api/sandboxes", "").status, 401);
    assert_eq!(console.send("GET /api/sandboxes/box/stop", &login).status, 405);
    let page = console.send("GET /", "");
    assert!(
        page.header("content-security-policy").unwrap().starts_with("default-src 'none'")
            && !page.text().contains("box<")
    );
    assert!(world.events("control").iter().all(|event| event["event"] != "sandbox.stop"));

    assert_eq!(stop(&format!("Origin: http://{}\r\n{login}", console.address())), 200);
    let stopped = eventually("the stop", || {
        world.events("control").into_iter().find(|event| event["event"] == "sandbox.stop")
    });
    assert!(stopped["detail"]["operator"].as_str().unwrap().ends_with("at the console"));
}

#[test]
fn no_rule_route_or_forwarded_port_leads_a_sandbox_of_any_state_folder_to_it() {
    let elsewhere = World::new();
    let console = Console::start(elsewhere.command("console"));
    let port = console.address().port();
    let mut world = World::new();
    world.routes = format!("'mapped.test:80' = '{}'\n", console.address());
    let rules = format!(
        "[[fetch.allow]]\nhost = 'mapped.test'\n[[fetch.allow]]\nhost = '127.0.0.1'\nports = [{port}]\naddresses = ['127.0.0.0/8']"
    );
    let up = world.up(&rules);
    for url in [format!("http://127.0.0.1:{port}/"), "http://mapped.test/".to_owned()] {
        assert_eq!(up.get(&url).reason(), "own-address");
    }
    for flag in ["--forward", "--publish"] {
        world.outgate(&format!("run {flag} {port} -- true")).exits(125).says("kept for Outgate's console");
    }
}

#[test]
fn the_timeline_of_a_long_trace_is_its_end_and_then_only_what_is_new() {
    let world = World::new();
    let up = world.up("");
    (0..700).for_each(|number| _ = up.get(&format!("http://no.test/{number}")));
    let console = Console::start(world.command("console"));
    let first = console.get("sandboxes/box/events");
    let events = first["events"].as_array().unwrap();
    assert_eq!(
        json!([events.len(), first["has_gap"], events[299]["target"]]),
        json!([300, true, "http://no.test/699"])
    );
    up.get("http://no.test/new");
    let next = console.get(&format!("sandboxes/box/events?after={}", first["after"].as_str().unwrap()));
    assert_eq!(
        json!([next["events"].as_array().unwrap().len(), next["events"][0]["target"], next["has_gap"]]),
        json!([1, "http://no.test/new", false])
    );
}

#[test]
fn on_the_apis_port_a_role_limits_what_an_operator_may_do() {
    let world = World::new();
    let authority = outgate_net::Identity::root("API").unwrap();
    let pair = json!(authority.leaf(&outgate_policy::Host::parse("api.test")).unwrap());
    world.write("api.pem", pair["chain"].as_str().unwrap());
    world.write("api.key", pair["key"].as_str().unwrap());
    let names = ["reader", "approver", "admin"];
    names.iter().for_each(|name| world.write(name, name.repeat(4)));
    let api = "[api]\nlisten = '127.0.0.1:0'\ncertificate = 'api.pem'\nkey = 'api.key'\noperators = { reader = 'reader', approver = 'approver', admin = 'admin' }";
    let up = world.up(&format!("{ALLOW_OK}approval = true\n[approvals]\nwait = '1ms'\n{api}\nroles = {{ reader = 'read-only', approver = 'approver' }}"));
    up.get("http://ok.test/");
    let address: SocketAddr = up.ready["api"]["listen"].as_str().unwrap().parse().unwrap();
    let call = |name: &str, request: &str| {
        let mut connection =
            Connection::open(address).unwrap().start_tls("api.test", authority.certificate_pem()).unwrap();
        connection
            .send(format!(
                "{request} HTTP/1.1\r\nHost: api.test\r\nAuthorization: Bearer {}\r\n\r\n",
                name.repeat(4)
            ))
            .unwrap();
        connection.read_response().unwrap().status
    };
    let approve = format!("POST /v1/approvals/{}/approve", question_id(&world));
    for (request, statuses) in [
        ("GET /v1/sandboxes", [200, 200, 200]),
        (&approve, [403, 200, 409]),
        ("POST /v1/sandboxes/box/break-glass", [403, 403, 400]),
        ("POST /v1/approvals/../policy/reload", [403, 404, 404]),
        ("POST /v1/policy/reload", [403, 403, 200]),
    ] {
        assert_eq!(names.map(|name| call(name, request)), statuses, "{request}");
    }
    world.set_policy(&format!("{api}\nroles = {{ raeder = 'read-only' }}"));
    world.outgate("policy check").exits(2).says("no such operator");
}

#[test]
#[ignore = "needs chromium, and tests/install-clients"]
fn in_a_browser_each_job_is_done_and_hostile_text_stays_text() {
    let world = World::new();
    world.origin.serve(
        "/v1/messages",
        Reply::ok(r#"{"usage":{"input_tokens":900,"output_tokens":100}}"#)
            .with("content-type", "application/json"),
    );
    let rules = "[fetch]\nunknown = 'ask'\n[approvals]\nwait = '1ms'\n[upload]\n\
        [[fetch.allow]]\nhost = 'ok.test'\nmethods = ['GET']\n[[fetch.allow]]\nhost = 'ok.test'\npaths = ['/held/**']\napproval = true\n\
        [[fetch.allow]]\nhost = 'a.ok.test'\nmeter = 'anthropic'\nmax_tokens = 4000";
    let up = world.appliance(rules);
    world.open(1, &format!("box --label team=evals --label {HOSTILE}={HOSTILE}"));
    world.open(2, "other --label team=web");
    world.close("other");
    world.outgate(&format!("sandbox mark box {HOSTILE}")).exits(0);
    let markup = HOSTILE.replace('\u{202e}', "");
    let encoded = "%3Cimg%20src=x%20onerror=alert(1)%3E.txt";
    up.from(1).send(
        "POST",
        "https://a.ok.test/v1/messages",
        "Content-Type: application/json\r\n",
        r#"{"model":"m","max_tokens":9,"messages":[]}"#,
    );
    up.fetch("POST", &format!("https://ok.test/{markup}"), b"x");
    up.fetch("POST", "https://ok.test:9999/", b"x");
    up.send(
        "POST",
        &format!("https://ok.test/held/{markup}?q={markup}"),
        &format!("Content-Type: {markup}\r\n"),
        HOSTILE,
    );
    up.get("https://b.ok.test/");
    up.get("https://no.ok.test/");
    up.put(&format!("/{encoded}"), format!("</pre><script>alert(1)</script>{HOSTILE}\n").as_bytes());
    up.put("/debug.log", format!("{HOSTILE} {}\n", token()).as_bytes());
    eventually("the questions", || (world.outgate("approvals list --json").rows().len() == 3).then_some(()));

    Console::start(world.command("console")).browse(&world, "jobs");
    assert!(world.read("released/_img_src_x_onerror_alert_1__.txt").starts_with("</pre>"));
    assert!(world.read("outgate.toml").contains("host = \"b.ok.test\""));
    assert_eq!(
        [up.get("https://b.ok.test/").reason(), up.get("https://no.ok.test/").reason()],
        ["", "approval-denied"]
    );
    let decisions = world.outgate("trace decisions box --json").out;
    assert_eq!(decisions.lines().filter(|line| line.contains("at the console")).count(), 2, "{decisions}");
    let types = Command::new(format!("{MODULES}/.bin/tsc"))
        .args("--allowJs --checkJs --noEmit --strict --target es2022 --module es2022".split(' '))
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/launcher/assets/main.js"))
        .output();
    Ran::from(types.unwrap()).exits(0);
}

#[test]
#[ignore = "needs chromium, and tests/install-clients"]
fn in_a_browser_it_says_what_is_empty_or_wrong_and_pages_through_ten_thousand() {
    let world = World::new();
    Console::start(world.command("console")).browse(&world, "empty");
    let rows = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 10000)
        INSERT INTO sandboxes (id, kind, profile, labels, opened, public_key, sealed, ended)
        SELECT 's' || i, 'run', 'default', json_object('task', 't' || i), strftime('%FT%TZ', 1800000000 + i, 'unixepoch'), 'k', 1, '2027' FROM n";
    rusqlite::Connection::open(world.path("state/control.db")).unwrap().execute_batch(rows).unwrap();
    print!("{}", Console::start(world.command("console")).browse(&world, "many").out);
}

#[test]
#[ignore = "needs chromium, and tests/install-clients"]
fn the_demo_fills_every_screen_with_live_traffic() {
    let world = World::new();
    let mut console = Console::start(world.command("demo --console"));
    console.browse(&world, "demo");
    assert_eq!(console.process.end_with(rustix::process::Signal::INT), Some(0));
}
