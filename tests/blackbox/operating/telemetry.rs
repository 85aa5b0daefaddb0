//! Metrics, health, OTLP and the webhook.

use std::process::Command;

use outgate_fixtures::Reply;

use super::*;

const LAG: &str = "outgate_delivery_lag{to=\"otlp\"}";
pub(super) const PYTHON: &str = "/opt/outgate-test-tools/python/bin/python";

fn has(haystack: &[u8], needle: &str) -> bool {
    haystack.windows(needle.len()).any(|window| window == needle.as_bytes())
}

/// Whether every line of the sandbox's trace has reached the collector.
fn has_all_arrived(world: &World, id: &str) -> bool {
    let sent: Vec<_> = world
        .origin
        .requests()
        .into_iter()
        .filter(|seen| seen.target == "/v1/logs")
        .flat_map(|seen| seen.body)
        .collect();
    let lines = ["control", FETCH].map(|role| world.read(&format!("state/trace/{role}/{id}.jsonl"))).concat();
    lines.lines().all(|line| has(&sent, line))
}

#[test]
fn a_collector_that_hangs_holds_up_no_request_shows_as_lag_and_catches_up() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.appliance(&format!("{ALLOW_OK}[trace]\notlp = 'http://raw.test'"));
    world.open(1, "box");
    let hung = script.accept();
    for _ in 0..50 {
        assert_eq!(up.from(1).get("http://ok.test/").status, 200);
    }
    world.close("box");
    eventually("the lag", || up.metric(LAG).filter(|lag| *lag >= 102));
    assert_eq!(up.ask("GET /readyz", Value::Null)["ok"], true);

    drop(hung);
    let mut sent = Vec::new();
    while !world.read("state/trace/fetch-broker/box.jsonl").lines().all(|line| has(&sent, line)) {
        let mut collector = script.accept();
        let head = collector.head().to_lowercase();
        let length = head.split("content-length: ").nth(1).unwrap().lines().next().unwrap().parse().unwrap();
        assert!(head.starts_with("post /v1/logs ") && head.contains("application/x-protobuf"));
        sent.extend(collector.take(length));
        collector.send("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n");
    }
    eventually("no lag", || up.metric(LAG).filter(|lag| *lag < 10));
}

#[test]
fn what_one_up_could_not_ship_the_next_does_and_nothing_is_sent_twice() {
    let world = World::new();
    world.write("key", "collector-secret");
    let policy = format!(
        "{ALLOW_OK}[credentials.key]\nfrom_file = 'key'\n[trace]\notlp = 'https://a.ok.test/'\notlp_credential = 'key'\nretention = '1ms'"
    );
    world.origin.serve("/v1/logs", Reply::status(503));
    let up = world.up(&policy);
    up.get("http://ok.test/first");
    world.close("box");
    drop(up);
    eventually("the warning", || world.read("up.log").contains("have not reached").then_some(()));
    assert_eq!(world.outgate("trace purge").exits(0).out, "", "it is still owed");

    let refused = world.origin.requests().len();
    world.origin.serve("/v1/logs", Reply::status(200));
    world.set_policy(&policy.replace("retention = '1ms'", ""));
    for _ in 0..2 {
        Up::start(world.command("up --json --sandbox next")).stop();
    }
    assert!(has_all_arrived(&world, "box") && has_all_arrived(&world, "next"));
    let accepted = &world.origin.requests()[refused..];
    assert_eq!(accepted.iter().filter(|seen| has(&seen.body, "/first")).count(), 1);
    assert_eq!(accepted[0].headers["authorization"], "Bearer collector-secret");
}

#[test]
#[ignore = "needs the official OTLP definitions and the Standard Webhooks library, from tests/install-clients"]
fn the_official_libraries_read_the_otlp_output_and_verify_the_webhook() {
    let world = World::new();
    world.write("key", "whsec_c2lnbmluZy1zZWNyZXQtZm9yLXRoZS10ZXN0");
    for path in ["/v1/logs", "/hook"].iter() {
        world.origin.serve(path, Reply::status(200));
    }
    let up = world.up(&format!(
        "{ALLOW_OK}approval = true\n[credentials.key]\nfrom_file = 'key'\n[trace]\notlp = 'https://a.ok.test'
        [approvals]\nwebhook = 'https://b.ok.test/hook'\nwebhook_credential = 'key'"
    ));
    answering(&world, "approve ID", || up.get("http://ok.test/"));
    up.get("http://no.test/");
    up.stop();
    for (number, seen) in world.origin.requests().iter().enumerate() {
        let headers: serde_json::Map<_, _> = seen
            .headers
            .iter()
            .map(|(name, value)| (name.to_string(), json!(value.to_str().unwrap())))
            .collect();
        world.write(&format!("seen{}/{number:03}.body", seen.target.trim_end_matches('/')), &seen.body);
        world.write(
            &format!("seen{}/{number:03}.head", seen.target.trim_end_matches('/')),
            json!(headers).to_string(),
        );
    }
    let mut decode = Command::new(PYTHON);
    decode.args(["-c", include_str!("programs/decode.py")]).current_dir(world.path(""));
    let found = Ran::from(decode.output().unwrap()).exits(0).rows().remove(0);
    assert_eq!(found["records"], world.outgate("trace verify box --json").rows()[0]["events"]);
    assert_eq!(found["refusal"], json!(["outgate.fetch.request", "WARN", "http://no.test/", "box"]));
    assert_eq!(found["hooks"], json!([["grant.request", "ok.test:80"], ["grant.approve", "ok.test:80"]]));
}

#[test]
fn a_webhook_is_tried_again_and_holds_up_no_question() {
    let world = World::new();
    world.write("key", "a-signing-secret");
    world.origin.serve("/hook", Reply::status(200));
    world.origin.serve_once("/hook", Reply::status(500));
    let hook = "[credentials.key]\nfrom_file = 'key'\n[approvals]\nwebhook = 'https://b.ok.test/hook'\nwebhook_credential = 'key'";
    let up = world.up(&format!("{ALLOW_OK}approval = true\n{hook}"));
    assert_eq!(answering(&world, "approve ID", || up.get("http://ok.test/")).0.status, 200);
    eventually("both messages", || {
        up.metric("outgate_delivered_total{to=\"webhook\"}").filter(|count| *count == 2)
    });
    let hooks: Vec<_> = world.origin.requests().into_iter().filter(|seen| seen.target == "/hook").collect();
    assert_eq!((hooks.len(), &hooks[0].headers["webhook-id"]), (3, &hooks[1].headers["webhook-id"]));
    assert!(!world.has_kept("a-signing-secret"));
}

fn busy_page(world: &World) -> String {
    let up = world.appliance(&format!("{ALLOW_OK}[upload]\n[api]\nmonitor = '127.0.0.1:0'"));
    world.open(1, "chosen-id --label chosen-key=chosen-value");
    up.from(1).get("http://ok.test/chosen-path");
    up.get("http://chosen-host.test/");
    up.put("/chosen-name", b"12345");
    let refusals =
        "outgate_events_total{broker=\"fetch-broker\",outcome=\"deny\",reason=\"host-not-allowed\"}";
    eventually("the counts", || {
        (up.metric(refusals) == Some(1)
            && up.metric("outgate_out_bytes_total{broker=\"upload-broker\"}") >= Some(5))
        .then_some(())
    });
    let monitor = up.ready["api"]["monitor"].as_str().unwrap().parse().unwrap();
    let get = |path| Connection::open(monitor).unwrap().request("GET", "x", path, b"").unwrap();
    assert_eq!(["/healthz", "/readyz", "/v1/sandboxes"].map(|path| get(path).status), [200, 200, 404]);
    get("/metrics").text()
}

#[test]
fn no_metric_has_a_word_that_a_sandbox_chose() {
    let page = busy_page(&World::new());
    assert!(page.contains("outgate_sandboxes_open 1\n") && !page.contains("chosen"), "{page}");
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_metrics() {
    let world = World::new();
    world.write("page", busy_page(&world));
    shell(&world.path(""), "promtool check metrics < page");
}

#[test]
fn readiness_goes_red_while_a_process_is_away() {
    let world = World::new();
    let mut up = world.appliance("");
    kill(up.pid("control"), rustix::process::Signal::STOP);
    assert_eq!(up.call("GET /healthz", Value::Null).0, 503);
    up.ready = serde_json::from_str(&up.process.line()).unwrap();
    assert_eq!([up.call("GET /healthz", Value::Null).0, up.call("GET /readyz", Value::Null).0], [200, 200]);
}

#[test]
#[ignore = "needs namespaces, to mount a small disk"]
fn on_a_full_disk_readiness_is_red_and_a_close_finishes_once_there_is_room() {
    let world = World::new();
    world.set_policy(&format!("{ALLOW_OK}[api]\nsocket = 'api.sock'"));
    let mount = "mkdir state; mount -t tmpfs -o size=8m tmpfs state; exec \"$0\" --state state up --json";
    let mut command = Command::new("unshare");
    command.args(["-Urm", "sh", "-ec", mount, OUTGATE]).current_dir(world.path(""));
    let up = Up::start(command);
    let open = |machine| {
        up.call(
            "POST /v1/sandboxes",
            json!({ "id": format!("s{machine}"), "addresses": [address_of(machine)] }),
        )
        .0
    };
    assert_eq!([open(1), open(2)], [201, 201]);

    let filler = format!("/proc/{}/cwd/state/filler", up.process.child.id());
    assert!(std::fs::write(&filler, vec![0; 9 << 20]).is_err());
    assert_eq!((up.from(1).get("http://ok.test/").reason(), world.origin.connections()), ("trace-failed", 0));
    let (status, health) = up.call("GET /readyz", Value::Null);
    assert!(status == 503 && health["troubles"].to_string().contains("is full"), "{health}");
    assert_eq!([open(3), up.call("POST /v1/sandboxes/s2/close", Value::Null).0], [503, 503]);
    assert_eq!(up.from(2).get("http://ok.test/").reason(), "unknown-client");

    std::fs::remove_file(filler).unwrap();
    assert_eq!(
        (up.from(1).get("http://ok.test/").status, up.call("GET /readyz", Value::Null).0, open(3)),
        (200, 200, 201)
    );
    assert_eq!(up.ask("POST /v1/sandboxes/s2/close", Value::Null)["receipt"]["ending"], "closed");
    assert_eq!(up.ask("GET /v1/sandboxes/s2/verify", Value::Null)["status"], "sealed");
}

#[test]
fn a_batch_that_the_collector_rejects_is_counted_and_logged() {
    let world = World::new();
    world.origin.serve("/v1/logs", Reply::status(400));
    let up = world.appliance("[trace]\notlp = 'https://a.ok.test/'");
    eventually("the count", || {
        up.metric("outgate_delivery_dropped_total{to=\"otlp\"}").filter(|dropped| *dropped > 0)
    });
    assert!(world.read("up.log").contains("events are dropped"));
}
