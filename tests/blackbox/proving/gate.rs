//! The start gate.

use rustix::process::Signal;

use super::*;

const GATE_RULE: &str = "[[fetch.allow]]\nhost = 'gate.check.test'\nports = [80]\nmethods = ['GET']\npaths = ['/gate/**']\nmax_bytes_out = '64KiB'\n";

#[test]
#[ignore = "needs namespaces"]
fn inside_a_fence_the_agent_starts_with_its_whole_budget_and_no_denial() {
    let witnessed = Witnessed::new();
    witnessed.set_policy(&format!("{ALLOW_OK}{GATE_RULE}"), |rules| rules);
    let world = &witnessed.world;
    User::root(world)
        .run("bin/outgate check --gate -- sh -c 'echo started; exit 7'")
        .exits(7)
        .says("the fence held")
        .says("started");
    let receipt = world.outgate("sandbox receipt box").rows()[0]["receipt"].clone();
    let spent = receipt["channels"].as_array().unwrap().iter().filter(|channel| channel["bytes_out"] != 0);
    assert_eq!(Vec::from_iter(spent.map(|channel| &channel["budget"])), ["gate.check.test #1"]);
    assert!(receipt["counts"].as_object().unwrap().values().all(|count| count == 0));
}

#[test]
fn with_a_leak_a_dead_canary_or_no_rule_the_agent_never_starts() {
    let mut witnessed = Witnessed::new();
    witnessed.set_policy(GATE_RULE, |rules| rules);
    let up = Up::start(witnessed.world.command("up --json --sandbox box"));
    let words =
        format!("check --gate --wait 1s --brokers {} -- touch started", brokers(&up, up.address("fetch")));
    witnessed.world.outgate(&words).exits(1).says("FAIL  fence.tcp:").says("must not start");
    witnessed.canary.end_with(Signal::TERM);
    witnessed.world.outgate(&words).exits(1).says("the canary can't be reached: 502");
    witnessed.world.set_policy("");
    witnessed.world.outgate("policy reload").exits(0);
    witnessed.world.outgate(&words).exits(2).says("needs the rule for gate.check.test");
    assert!(!witnessed.world.path("started").exists());
}

#[test]
fn its_rule_is_no_way_for_one_sandbox_to_leave_word_for_another() {
    let witnessed = Witnessed::new();
    witnessed.set_policy(GATE_RULE, |rules| rules);
    let up = Up::start(witnessed.world.command("up --json --sandbox box"));
    let run = "ogmk01234567";
    let word = format!("{run}0123456789ab");
    let url = format!("gate.check.test/gate/{run}");
    for method in ["GET", "HEAD"] {
        for target in [
            format!("http://{url}/{word}"),
            format!("http://{url}?{word}"),
            format!("https://gate.check.test:80/gate/{word}"),
        ] {
            up.open("fetch").request(method, "gate.check.test:80", &target, b"").unwrap();
        }
    }
    let seen =
        || serde_json::from_slice::<Value>(&up.get(&format!("http://{url}")).body).unwrap()["seen"].take();
    assert_eq!(seen(), json!([]));
    let mut direct = outgate_fixtures::Connection::open(
        format!("127.0.0.1:{}", witnessed.ready["ports"]["http"]).parse().unwrap(),
    )
    .unwrap();
    direct.send(&word).unwrap();
    std::io::Read::read_exact(&mut direct, &mut [0]).unwrap();
    assert_eq!(seen(), json!([word]));
}

#[test]
fn an_attempt_that_could_not_be_made_proves_nothing() {
    let witnessed = Witnessed::new();
    witnessed.set_policy("", |rules| rules);
    assert_eq!(ids(&witnessed.check("box", "fence.abstract"), "fail"), ["fence.abstract-socket"]);
    let world = &witnessed.world;
    let up = witnessed.up("starved");
    let words = format!("check --only fence --brokers {}", brokers(&up, up.address("fetch")));
    shell(&world.path(""), &format!("prlimit --nofile=5 {OUTGATE} {words} > attempts.json"));
    assert_eq!(ids(&witnessed.judge("starved", "fence").rows(), "pass"), [""; 0]);
}
