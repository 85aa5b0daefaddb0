//! A whole episode with real clients, replayed from its bundle on another state folder.

use super::*;

const RULES: &str = "
    [packages]
    unpinned = 'record'
    [[fetch.allow]]
    host = 'a.ok.test'
    git = { repositories = ['team/app'] }
    [[fetch.allow]]
    host = 'b.ok.test'
    credential = 'model'
    meter = 'anthropic'
    [[fetch.allow]]
    host = '*'
    methods = ['GET']
    [credentials.model]
    from_env = 'MODEL_KEY'
    header = 'x-api-key'
";
const AGENT: &str = r#"
    cd "$(mktemp -d)"
    python3 -m venv venv
    venv/bin/pip install --quiet --index-url https://python.test/simple/ tidy
    venv/bin/pip freeze
    npm install --silent --registry https://npm.test/ neat
    cat node_modules/neat/index.js
    git clone --quiet https://a.ok.test/team/app.git
    cat app/README
    curl -sSf https://ok.test/news; curl -sSf https://ok.test/news
    for turn in 1 2; do
        curl -sSf https://b.ok.test/v1/messages --json "{\"model\":\"m\",\"max_tokens\":9,\"metadata\":{\"user_id\":\"$(date +%N)\"},\"messages\":[]}"
    done
"#;

fn now() -> String {
    format!("{:?}\n", std::time::SystemTime::now())
}

#[test]
#[ignore = "needs user namespaces, python3 with venv, npm, git and curl"]
fn an_episode_replays_from_its_bundle_with_every_upstream_gone_and_no_credential() {
    let mut world = World::new();
    world.registry.published = Some("2020-01-01T00:00:00Z");
    let (name, bytes) = wheel("tidy", "1.0", &[]);
    world.registry.add_python_file("tidy", &name, &bytes);
    let manifest = json!({ "name": "neat", "version": "1.0.0" });
    let tarball =
        tar_gz(&[("package/package.json", &manifest.to_string()), ("package/index.js", "// neat\n")]);
    world.registry.add_npm(manifest, &tarball);
    serve_repository(&world, &world.origin);
    world.origin.answer("/news", |_| Reply::ok(now()));
    world.origin.answer("/v1/messages", |seen| {
        assert_eq!(seen.headers["x-api-key"], "the-models-real-key");
        let message = json!({ "id": now(), "usage": { "input_tokens": 3, "output_tokens": 4 } });
        Reply::ok(message.to_string()).with("content-type", "application/json")
    });
    world.set_policy(&format!("{RULES}{REGISTRIES}"));
    let user = User::ordinary(&world);
    let mut recording = user.script("--id box --record", AGENT);
    let first = Ran::from(recording.env("MODEL_KEY", "the-models-real-key").output().unwrap()).exits(0);
    assert!(first.out.starts_with("tidy==1.0\n// neat\ncloned\n"), "{first:?}");
    Ran::from(user.outgate("trace export box --to box.bundle").output().unwrap()).exits(0);
    let original: Value = serde_json::from_str(&world.outgate("sandbox receipt box").exits(0).out).unwrap();

    let elsewhere = World::new();
    elsewhere.write("box.bundle", std::fs::read(world.path("box.bundle")).unwrap());
    // This policy's routes lead to the first world's servers, which end here.
    elsewhere.write("outgate.toml", world.read("outgate.toml"));
    drop(user);
    drop(world);
    let user = User::ordinary(&elsewhere);
    let flags = "--id again --replay box.bundle --receipt receipt.json";
    let second = Ran::from(user.script(flags, AGENT).output().unwrap()).exits(0);
    assert_eq!(second.out, first.out);
    let replayed: Value = serde_json::from_str(&elsewhere.read("receipt.json")).unwrap();
    let [original, replayed] = [&original["receipt"], &replayed["receipt"]];
    assert_eq!(replayed["packages"], original["packages"]);
    assert_eq!(replayed["packages"].as_array().unwrap().len(), 2);
    assert_eq!(replayed["rules"], original["rules"]);
    assert_eq!(replayed["counts"]["upstream_failures"], 0);
}

#[test]
#[ignore = "needs user namespaces and curl"]
fn the_brokers_of_a_replay_connect_to_nothing() {
    let world = World::new();
    world.set_policy(&format!("{ALLOW_OK}{REGISTRIES}"));
    let user = User::ordinary(&world);
    Ran::from(user.script("--id box --record", "curl -sSf https://ok.test/").output().unwrap()).exits(0);
    let before = (world.origin.connections(), world.nameserver.asked().len());
    let script =
        "curl -sSf https://ok.test/; curl -s https://ok.test/new; curl -s https://python.test/simple/tidy/";
    Ran::from(user.script("--replay box", script).output().unwrap()).says("hello").says("was not recorded");
    assert_eq!((world.origin.connections(), world.nameserver.asked().len()), before);
    assert_eq!(world.registry.origin.connections(), 0);
}
