//! `run --learn`, and `policy suggest`, which writes the same rules.

use super::*;

const HOSTS: [&str; 6] = ["docs.test", "api.test", "files.test", "news.test", "hooks.test", "code.test"];
const SCRIPT: &str = r#"
    for page in intro install usage faq; do curl -sSf https://docs.test/guide/$page; done
    for item in $ITEMS; do curl -sSf https://api.test/v1/items/$item; done
    curl -sSf -d done https://api.test/v1/notes
    curl -sSfL https://files.test/latest
    curl -sSfI http://news.test/ > /dev/null
    curl -sSf -X PUT -d x https://hooks.test/runs/$(cat /proc/sys/kernel/random/uuid)
    cd "$(mktemp -d)"; git clone -q https://code.test/team/app.git .
    git -c user.name=a -c user.email=a@a.test commit -q --allow-empty -m "$ITEMS"; git push -qf origin HEAD:refs/heads/agent/fix
"#;

/// One server for all the hosts, which answers every path.
fn web(world: &mut World) -> Origin {
    let origin = Origin::start(&world.authority, &HOSTS).unwrap();
    serve_repository(world, &origin);
    origin.serve(Origin::ANY_OTHER_PATH, Reply::ok(""));
    origin.serve("/latest", Reply::status(302).with("location", "/releases/1.2.tar"));
    for host in HOSTS {
        world.routes += &format!("'{host}:443' = '{0}'\n'{host}:80' = '{0}'\n", origin.address);
    }
    origin
}

#[test]
#[ignore = "needs user namespaces, curl and git"]
fn one_learning_run_takes_an_empty_policy_to_one_that_passes_and_holds() {
    let mut world = World::new();
    let _origin = web(&mut world);
    world.set_policy("");
    let user = User::ordinary(&world);
    let run = |flags: &str, script: &str| Ran::from(user.script(flags, script).output().unwrap());
    let outgate = |words: &str| Ran::from(user.outgate(words).output().unwrap());
    let learning = run("--id box --learn", &format!("ITEMS='7 31'; {SCRIPT}")).exits(0);
    learning.says("LEARNING").says("outgate.learned.toml").says("outgate allow --from box");

    let learned: toml::Table = world.read("outgate.learned.toml").parse().unwrap();
    let expected = json!([
        { "host": "api.test", "ports": [443], "methods": ["GET"], "paths": ["/v1/items/*"] },
        { "host": "api.test", "ports": [443], "methods": ["POST"], "paths": ["/v1/notes"] },
        { "host": "code.test", "ports": [443], "git": { "repositories": ["team/app"] } },
        { "host": "code.test", "ports": [443], "git": { "repositories": ["team/app"], "fetch": false, "push": ["refs/heads/agent/fix"] } },
        { "host": "docs.test", "ports": [443], "methods": ["GET"], "paths": ["/guide/*"] },
        { "host": "files.test", "ports": [443], "methods": ["GET"], "paths": ["/latest", "/releases/1.2.tar"] },
        { "host": "hooks.test", "ports": [443], "methods": ["PUT"], "paths": ["/runs/*"] },
        { "host": "news.test", "ports": [80], "methods": ["GET"], "paths": ["/"] },
    ]);
    assert_eq!(json!(learned["fetch"]["allow"]), expected);
    let suggested = outgate("policy suggest box --json").rows();
    assert_eq!(json!(Vec::from_iter(suggested.iter().map(|row| &row["rule"]))), expected);
    assert_eq!(outgate("sandbox receipt box").rows()[0]["receipt"]["learn"], true);
    outgate("review --sandbox box").exits(1).says("ran with --learn").says("not fit");

    // What is added comes from the trace, whatever has become of the file.
    world.write("outgate.learned.toml", "[[fetch.allow]]\nhost = 'no.test'\n");
    outgate("allow --from last").exits(0);
    run("--fail-on-refusal", &format!("ITEMS='8 900'; {SCRIPT}")).exits(0);
    let tries = "for url in no.test docs.test/admin api.test/v1/notes; do curl -sf https://$url || echo refused; done
        curl -sf -d x https://docs.test/guide/faq || echo refused; git ls-remote https://code.test/team/other.git || echo refused";
    assert_eq!(run("", tries).out, "refused\n".repeat(5));
}

#[test]
#[ignore = "needs user namespaces and curl"]
fn while_it_learns_every_guard_holds_and_nothing_refused_becomes_a_rule() {
    let world = World::new();
    world.nameserver.set("inner.test", &["127.0.0.1".parse().unwrap()]);
    world.write("key.txt", "a-secret-value");
    let keyed = "[credentials.key]\nfrom_file = 'key.txt'\n[[fetch.allow]]\nhost = 'a.ok.test'\npaths = ['/v1']\ncredential = 'key'";
    world
        .set_policy(&format!("[fetch]\ndeny = ['no.test']\nmax_bytes_out = '100KiB'\n{keyed}\n{REGISTRIES}"));
    world.write("elsewhere", "kept");
    let user = User::ordinary(&world);
    let script = format!(
        "ln -s elsewhere outgate.learned.toml; curl -s https://a.ok.test/
        for url in no.test inner.test absent.test python.test/simple/tidy/ ok.test/?key={}; do curl -s https://$url || true; done
        head -c 200000 /dev/zero | curl -s --data-binary @- https://b.ok.test/ || true",
        token()
    );
    Ran::from(user.script("--id box --learn", &script).output().unwrap()).exits(0);
    let requests = world.origin.requests();
    assert!(requests.len() == 1 && !requests[0].headers.contains_key("authorization"), "{requests:?}");
    assert_eq!([world.canary.connections(), world.registry.origin.connections()], [0, 0]);
    let learned = world.read("outgate.learned.toml");
    let rules: toml::Table = learned.parse().unwrap();
    assert_eq!(
        json!(rules["fetch"]["allow"]),
        json!([{ "host": "a.ok.test", "ports": [443], "methods": ["GET"], "paths": ["/"] }])
    );
    assert!(
        learned.contains("outgate pkg add pypi:tidy") && learned.contains("No rule for no.test"),
        "{learned}"
    );
    assert_eq!(world.read("elsewhere"), "kept");
}

#[test]
fn suggest_generalises_paths_and_names_the_packages_to_pin() {
    let world = World::new();
    let up = world.up(REGISTRIES);
    for path in ["/issues/12", "/issues/340", "/about"] {
        up.get(&format!("https://ok.test{path}"));
    }
    ["/pypi/simple/tidy/", "/npm/neat"].into_iter().for_each(|path| _ = up.package(path));
    let rows: Vec<Value> = world.outgate("policy suggest box --json").exits(0).rows();
    assert_eq!(rows[0]["rule"]["paths"], json!(["/about", "/issues/*"]));
    assert_eq!(rows[1], json!({ "kind": "packages", "command": "outgate pkg add npm:neat pypi:tidy" }));

    world.set_policy("[fetch]\nunknown = 'learn'");
    world.outgate("policy check").exits(2).says("run --learn");
}

#[test]
#[ignore = "needs user namespaces, curl and git"]
fn while_it_learns_a_rules_refs_and_redirects_still_hold() {
    let mut world = World::new();
    let origin = web(&mut world);
    origin.serve("/large", Reply::status(302).with("location", "https://news.test/blob"));
    world.set_policy(
        "[[fetch.allow]]\nhost = 'files.test'\nredirects = ['news.test']\n\
        [[fetch.allow]]\nhost = 'code.test'\ngit = { repositories = ['team/app'], push = ['agent/*'] }",
    );
    let user = User::ordinary(&world);
    let script = "curl -sSfL https://files.test/large; cd \"$(mktemp -d)\"; git clone -q https://code.test/team/app.git .
        git push -q origin HEAD:refs/heads/agent/fix; git push -q origin HEAD:refs/heads/release || echo refused";
    assert_eq!(
        Ran::from(user.script("--id box --learn", script).output().unwrap()).exits(0).out,
        "refused\n"
    );
    let before = world.read("outgate.toml");
    Ran::from(user.outgate("allow --from box").output().unwrap()).exits(0).says("code.test is left out");
    assert_eq!(world.read("outgate.toml"), before);
}
