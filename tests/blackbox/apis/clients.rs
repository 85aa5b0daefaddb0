//! The official clients, inside `outgate run` and with no setting of their own.

use std::process::Command;

use super::*;

const PYTHON: &str = "/opt/outgate-test-tools/sdks/bin/python";

/// With the servers, which last as long as the second value.
fn world(policy: &str) -> (World, Process) {
    let mut world = World::new();
    make_certificates(&world, &["anthropic", "openai", "forge"]);
    let mut command = Command::new(PYTHON);
    command.args(["-c", include_str!("programs/servers.py")]).current_dir(world.root());
    let mut servers = Process::start(command);
    for hosts in [
        &["anthropic.test:443", "openai.test:443", "forge.test:443"][..],
        &["streams.test:80"],
        &["documents.test:80"],
        &["events.test:80"],
    ] {
        let port = servers.line();
        world.routes.extend(hosts.iter().map(|host| format!("'{host}' = '127.0.0.1:{port}'\n")));
    }
    world.write("../key", "the-real-api-key");
    world.set_policy(policy);
    (world, servers)
}

fn run(world: &World, script: &str) -> Ran {
    Ran::from(
        User::ordinary(world).script("--id box --read /opt/outgate-test-tools", script).output().unwrap(),
    )
    .exits(0)
}

fn run_python(world: &World, python: &str, source: &str) -> Ran {
    world.write("client.py", source);
    run(world, &format!("{python} client.py"))
}

#[test]
#[ignore = "needs namespaces, openssl and tests/install-clients"]
fn the_metered_totals_are_what_the_sdks_report() {
    let (world, _servers) = world(
        "[credentials]
        anthropic = { from_file = '../key', header = 'x-api-key', sandbox_env = 'ANTHROPIC_API_KEY' }
        openai = { from_file = '../key', sandbox_env = 'OPENAI_API_KEY' }
        [fetch]
        allow = [
            { host = 'anthropic.test', credential = 'anthropic', meter = 'anthropic', models = ['small-*'], max_tokens = 300 },
            { host = 'openai.test', credential = 'openai', meter = 'openai', provider_reach = 'strip', max_requests = 6 },
        ]",
    );
    let ran = run_python(&world, PYTHON, include_str!("programs/models.py")).says("stripped web_search");
    let reported: Value = serde_json::from_str(&ran.out).unwrap();
    let report = world.outgate("report box --json").exits(0).rows().remove(0);
    for (position, provider) in ["anthropic", "openai"].into_iter().enumerate() {
        assert_eq!(
            report["rules"][format!("fetch.allow[{position}] {provider}.test")]["tokens"],
            reported[provider]
        );
    }
    // No client tried a refused call again.
    assert_eq!(world.events(FETCH).iter().filter(|event| event["outcome"] != "allow").count(), 5);
}

#[test]
#[ignore = "needs namespaces, openssl and tests/install-clients"]
fn the_mcp_sdk_sees_and_calls_only_the_named_tools() {
    let rule = |host| format!("[[fetch.allow]]\nhost = '{host}.test'\nmcp = {{ tools = ['search'] }}\n");
    let (world, _servers) = world(&["streams", "documents", "events"].map(rule).concat());
    assert_eq!(run_python(&world, PYTHON, include_str!("programs/tools.py")).out, "found it\n".repeat(5));
    assert_eq!(details(&world, "fetch.call").len(), 5);
    let refusals = world.events(FETCH).into_iter().filter(|event| event["outcome"] != "allow");
    assert_eq!(Vec::from_iter(refusals.map(|mut event| event["reason"].take())), ["tool-not-allowed"; 8]);
}

#[test]
#[ignore = "needs namespaces, openssl, gh and tests/install-clients"]
fn gh_reads_and_comments_and_can_not_close() {
    let (world, _servers) = world(
        "credentials.forge = { from_file = '../key', sandbox_env = 'GH_ENTERPRISE_TOKEN' }
        [[fetch.allow]]\nhost = 'forge.test'\ncredential = 'forge'\ngraphql = { mutations = ['addComment'] }",
    );
    let script = "set -e; export GH_REPO=forge.test/team/app GH_NO_UPDATE_NOTIFIER=1
        gh issue view 1 --json title --jq .title; gh issue comment 1 --body hello; ! gh issue close 1";
    run(&world, script)
        .says("first\nhttps://forge.test/comment")
        .says("doesn't allow the mutation closeIssue");
    assert_eq!(details(&world, "fetch.call").len(), 1);
}

#[test]
#[ignore = "needs namespaces, openssl, git-lfs and tests/install-clients"]
fn git_lfs_pushes_and_fetches_with_a_ticket_or_an_echoed_header() {
    let (world, _servers) = world(
        "credentials.forge = { from_file = '../key', username = 'agent' }
        [[fetch.allow]]\nhost = 'forge.test'\ncredential = 'forge'\npaths = ['/*/info/lfs/**']",
    );
    let script = "set -e; for name in echoing issuing; do
        git init -q /tmp/$name; cd /tmp/$name; git remote add origin https://forge.test/$name.git
        echo $name | git lfs clean > pointer; git lfs push --object-id origin $(sed -n 's/^oid sha256://p' pointer) >&2
        rm -r .git/lfs/objects; git lfs smudge < pointer; done";
    assert_eq!(run(&world, script).out, "echoing\nissuing\n");
}

#[test]
#[ignore = "needs namespaces, and SeaweedFS and boto3 from tests/install-clients"]
fn a_real_s3_server_accepts_what_the_broker_signs_for_boto3() {
    let mut world = World::new();
    let (_server, address) = start_s3_server(&world);
    world.routes += &format!("'s3.test:80' = '{address}'\n");
    world.write("../id", "release-key-id");
    world.write("../secret", "release-key-secret");
    world.set_policy(
        "[credentials]\nid.from_file = '../id'\nsecret.from_file = '../secret'
        cloud.aws = { access_key = 'id', secret_key = 'secret', region = 'us-east-1', service = 's3' }
        [[fetch.allow]]\nhost = 's3.test'\npaths = ['/work', '/work/**']\ncredential = 'cloud'\ncredential_over_http = true",
    );
    let python = "/opt/outgate-test-tools/s3/bin/python";
    assert_eq!(
        run_python(&world, python, include_str!("programs/bucket.py")).out,
        "path-not-allowed\nown-key\n"
    );

    world.write("../secret", "a-wrong-secret");
    let script = "curl -s http://s3.test/work/empty";
    Ran::from(User::ordinary(&world).script("--id wrong", script).output().unwrap())
        .says("SignatureDoesNotMatch");
}
