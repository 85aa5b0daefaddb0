//! The two pages. Those that a browser opens leave screenshots in `target/tmp`.

use std::process::Command;

use outgate_fixtures::Reply;

use super::*;

const MODULES: &str = "/opt/outgate-test-tools/node/node_modules";
const HOSTILE: &str = "</script><img src=x onerror=alert(1)>\u{202e}";

fn browse(world: &World, scene: &str) -> Ran {
    let mut node = Command::new("node");
    node.arg(format!("{}/tests/blackbox/proving/programs/browse.js", env!("CARGO_MANIFEST_DIR")))
        .env("NODE_PATH", MODULES);
    Ran::from(
        node.args([scene, world.path("page.html").to_str().unwrap(), env!("CARGO_TARGET_TMPDIR")])
            .output()
            .unwrap(),
    )
    .exits(0)
}

/// An agent's task, with something for every part of the report.
fn do_a_task(world: &mut World) -> Up {
    let pins: String = ["flask", "jinja2", "numpy", "pytest"]
        .map(|name| {
            format!(
                "{name}==1.0 --hash=sha256:{}\n",
                world.registry.add_python_file(name, &wheel(name, "1.0", &[]).0, &wheel(name, "1.0", &[]).1)
            )
        })
        .concat();
    world.write("requirements.txt", &pins);
    world.origin.serve("/guide", Reply::ok("x".repeat(48_000)));
    let rules = "[[fetch.allow]]\nhost = 'ok.test'\nmethods = ['GET']\n[[fetch.allow]]\nhost = 'a.ok.test'\nmax_bytes_out = '1MiB'\n\
        [[fetch.allow]]\nhost = 'b.ok.test'\napproval = true\n[approvals]\nwait = '50ms'\n[upload]\nmax_total = '1MiB'";
    let up = world.appliance(&format!("{rules}\n[packages]\nlockfiles = ['requirements.txt']\n{REGISTRIES}"));
    world.open(1, "task-7 --label team=evals");
    let step = |name: &str| drop(world.outgate(&format!("sandbox mark task-7 {name}")).exits(0));
    step("install");
    for name in ["flask", "jinja2", "numpy", "pytest", "reqeusts"] {
        up.from(1).look_up("python.test");
        up.package(&format!("/pypi/simple/{name}/"));
        pins.contains(name).then(|| up.package(&format!("/pypi/files/{name}-1.0-py3-none-any.whl")));
    }
    step("solve");
    for round in 0..24 {
        up.look_up("ok.test");
        up.get("https://ok.test/guide");
        up.fetch("POST", "https://a.ok.test/", &[0; 24_000]);
        (round % 11 == 7)
            .then(|| (up.look_up("c2vjcmv0.no.test"), up.fetch("POST", "https://ok.test/paste", b"notes")));
    }
    up.get("https://b.ok.test/");
    let asked = eventually("a question", || world.outgate("approvals list --json").rows().pop());
    world.outgate(&format!("approvals approve {} --note changelog", asked["id"].as_str().unwrap())).exits(0);
    up.get("https://b.ok.test/");
    step("hand-in");
    up.put("/diffs/fix.patch", "+ a line\n".repeat(20_000).as_bytes());
    up.put("/debug.log", format!("token ghp_{}", "Zq7Lw2Xv9Kc4".repeat(3)).as_bytes());
    up
}

#[test]
fn a_report_has_the_sandboxs_accounts_while_it_runs_once_it_is_sealed_and_if_it_was_altered() {
    let mut world = World::new();
    let _up = do_a_task(&mut world);
    let report = |code| world.outgate("report task-7 --json --to page.html").exits(code).rows().remove(0);
    let own_budget = |report: &Value| {
        report["channels"]
            .as_array()
            .unwrap()
            .iter()
            .find(|channel| channel["budget"] == "a.ok.test #1")
            .unwrap()
            .clone()
    };
    let open = report(0);
    assert_eq!(json!([open["trace"]["status"], own_budget(&open)["limit"]]), json!(["open", 1 << 20]));

    world.close("task-7");
    let sealed = report(0);
    assert!((24 * 24_000..25 * 24_000).contains(&own_budget(&sealed)["bytes_out"].as_u64().unwrap()));
    assert_eq!(
        json!([
            sealed["hosts"]["a.ok.test"]["requests"],
            sealed["artifacts"][1]["verdict"],
            sealed["approvals"][0]["note"]
        ]),
        json!([24, "findings", "changelog"])
    );
    assert_eq!(sealed["packages"].as_array().unwrap().len(), 4);
    assert_eq!(world.outgate("report task-7").out, world.read("page.html"));
    assert!(
        ["trace verified and sealed", "c2vjcmv0.no.test", "outgate allow"]
            .iter()
            .all(|text| world.read("page.html").contains(text))
    );

    let chain = "state/trace/dns-resolver/task-7.jsonl";
    for damaged in
        [world.read(chain).replace("c2vjcmv0", "harmless"), world.read(chain).replacen('{', "no event ", 2)]
    {
        world.write(chain, damaged);
        assert_eq!(report(1)["trace"]["status"], "altered");
        assert!(
            world.read("page.html").contains("Nothing on this page can be trusted")
                && world.read("page.html").contains("ok.test/guide")
        );
    }
    world.outgate("report nobody").exits(2).says("no sandbox nobody");
}

#[test]
#[ignore = "needs chromium, and tests/install-clients"]
fn in_a_browser_the_report_filters_zooms_and_explains() {
    let mut world = World::new();
    let _up = do_a_task(&mut world);
    world.close("task-7");
    world.outgate("report task-7 --to page.html").exits(0);
    browse(&world, "report");
    let script = format!("{}/pages/assets/report.js", env!("CARGO_MANIFEST_DIR"));
    let types = Command::new(format!("{MODULES}/.bin/tsc"))
        .args("--allowJs --checkJs --noEmit --strict --target es2022".split(' '))
        .arg(script)
        .output();
    Ran::from(types.unwrap()).exits(0);
}

#[test]
#[ignore = "needs chromium, and tests/install-clients"]
fn in_a_browser_a_hundred_thousand_events_and_hostile_text_are_only_rows() {
    let world = World::new();
    let up = world.appliance(&format!("{ALLOW_OK}[upload]"));
    up.ask(
        "POST /v1/sandboxes",
        json!({ "id": "box", "addresses": [address_of(1)], "labels": { "<b>": HOSTILE } }),
    );
    up.ask("POST /v1/sandboxes/box/mark", json!({ "step": HOSTILE }));
    up.ask(
        "POST /v1/sandboxes/box/break-glass",
        json!({ "reason": HOSTILE, "ttl": "1m", "host": "a.ok.test" }),
    );
    let encoded: String = HOSTILE.bytes().map(|byte| format!("%{byte:02x}")).collect();
    up.from(1).put(&format!("/{encoded}"), b"x");
    up.package(&format!("/{encoded}"));
    let mut connection = up.open("fetch");
    for number in 0..100_000 {
        connection.request("GET", "no.test", &format!("http://no.test/{number}"), b"").unwrap();
    }
    world.close("box");
    world.outgate("report box --to page.html").exits(0);
    print!("{} bytes; {}", world.read("page.html").len(), browse(&world, "large").out);
}

#[test]
#[ignore = "needs root, namespaces, IPv6, chromium, and tests/install-clients"]
fn in_a_browser_the_review_shows_its_findings() {
    let witnessed = Witnessed::new();
    std::os::unix::fs::symlink("/etc", witnessed.world.path(&HOSTILE.replace('/', ""))).unwrap();
    super::review::examine_a_tight_sandbox(&witnessed);
    witnessed
        .world
        .outgate("review --observed seen.json --results here.json --results own.json --to page.html")
        .exits(0);
    browse(&witnessed.world, "review");
}
