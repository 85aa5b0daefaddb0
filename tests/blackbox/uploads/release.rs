//! Release and rejection, by a reviewer and by the policy.

use std::fs;

use outgate_fixtures::Reply;
use outgate_trace::sha256_hex;

use super::*;

pub(super) fn bucket_at(endpoint: &str) -> String {
    format!(
        "[credentials]\nid = {{ from_file = 'id.key' }}\nsecret = {{ from_file = 'secret.key' }}
        [artifacts.destinations.archive]\nendpoint = '{endpoint}'\nbucket = 'kept'\nprefix = '/runs/'
        access_key = 'id'\nsecret_key = 'secret'\n"
    )
}

pub(super) fn write_keys(world: &World) {
    world.write("id.key", "release-key-id");
    world.write("secret.key", "release-key-secret");
}

#[test]
fn release_replaces_nothing_and_checks_everything() {
    let world = World::new();
    let up = world.up("[upload]");
    for (path, body) in [
        ("/report", "first"),
        ("/report", "second"),
        ("/link", "third"),
        ("/diffs/report", "diff"),
        ("/diffs", "no folder"),
    ] {
        up.put(path, body.as_bytes());
    }
    up.stop();
    world.write("out/victim", "untouched");
    std::os::unix::fs::symlink("victim", world.path("out/link")).unwrap();
    let paths = world.outgate("artifacts release box --to out").exits(0).out;
    assert_eq!(
        paths.lines().map(|path| world.read(path)).collect::<Vec<_>>(),
        ["no folder", "diff", "third", "second", "first"]
    );
    assert_eq!(
        ["report", "diffs/report", "victim"].map(|name| world.read(&format!("out/{name}"))),
        ["second", "diff", "untouched"]
    );
    assert_eq!(world.outgate("artifacts release box --to out").exits(0).out, paths);

    let second = sha256_hex(b"second");
    assert_eq!(
        world.outgate(&format!("artifacts release box {} --to one", &second[..12])).exits(0).out,
        "one/report\n"
    );
    std::os::unix::fs::symlink("..", world.path("one/diffs")).unwrap();
    world.outgate("artifacts release box --kind diffs --to one").exits(1).says("is a file or a link");
    world.outgate("artifacts release box missing --to out").exits(2).says("has no artifact");
    world.write(&format!("state/artifacts/files/box/{second}"), "swapped");
    world.outgate(&format!("artifacts release box {second} --to none")).exits(1).says("no longer matches");
    world.write(
        "state/trace/upload-broker/box.jsonl",
        world.read("state/trace/upload-broker/box.jsonl").replace("link", "kink"),
    );
    world.outgate("artifacts release box --to none").exits(1).says("doesn't verify");
    assert_eq!(fs::read_dir(world.path("none")).unwrap().count(), 0);
}

#[test]
fn a_decision_is_about_a_digest_and_says_who_made_it() {
    let world = World::new();
    let up = world.up("[upload]");
    let seen = sha256_hex(b"seen");
    let secret = sha256_hex(token().as_bytes());
    for (path, body) in
        [("/report", "seen"), ("/report", "swapped in"), (&format!("/{seen}"), "poses"), ("/key", &token())]
    {
        up.put(path, body.as_bytes());
    }
    world
        .outgate("artifacts release box report --to out")
        .exits(2)
        .says("2 different files")
        .says(&seen[..12]);
    assert_eq!(world.outgate(&format!("artifacts release box {seen} --to out")).exits(0).out, "out/report\n");
    assert_eq!(world.read("out/report"), "seen");
    world.outgate("artifacts release box key --to out").exits(1).says("its verdict is findings");

    let mut reject = world.command("artifacts reject box key --note leak");
    Ran::from(reject.env("USER", "reviewer").output().unwrap()).exits(0);
    up.put("/renamed", token().as_bytes());
    assert_eq!(columns(&world, "status"), ["released", "quarantined", "quarantined", "rejected", "rejected"]);
    assert_eq!(world.outgate("artifacts release box --to all --force").exits(0).out.lines().count(), 3);
    world.outgate("artifacts release box renamed --to out").exits(1).says("it was rejected");
    world.outgate("artifacts release box renamed --to out --force").exits(0);
    assert_eq!(world.outgate("artifacts release box --to all --force").exits(0).out.lines().count(), 3);
    world.outgate("artifacts release box --kind dif --to out").exits(2).says("use one of artifacts, diffs");

    let shown = world.outgate(&format!("artifacts show box {secret} --json")).exits(0).rows();
    let [rejection, release] = &shown[1]["decisions"].as_array().unwrap()[..] else { panic!("{shown:?}") };
    assert!(
        rejection["operator"].as_str().unwrap().starts_with("reviewer (uid ") && rejection["note"] == "leak"
    );
    assert!(
        release["verdict"] == "findings" && release["location"].as_str().unwrap().ends_with("/out/renamed")
    );
}

#[test]
fn the_policy_releases_only_clean_artifacts_of_its_kinds_and_each_once() {
    let world = World::new();
    let policy =
        "[upload]\nauto_release = { diffs = 'shared' }\n[artifacts.destinations.shared]\nfolder = 'shared'";
    let mut up = world.up(policy);
    up.put("/unwanted", b"rejected bytes");
    world.outgate("artifacts reject box unwanted").exits(0);
    for (path, body) in [
        ("/diffs/key", &*token()),
        ("/diffs/a.pdf", "%PDF-1.7"),
        ("/diffs/b", "rejected bytes"),
        ("/other", "x"),
        ("/diffs/fix.patch", "+ok"),
    ] {
        up.put(path, body.as_bytes());
    }
    assert_eq!(world.event("control", "released")["rule"], "upload.auto_release.diffs");
    assert_eq!(world.read("shared/box/diffs/fix.patch"), "+ok");
    fs::remove_dir_all(world.path("shared")).unwrap();
    up.crash("control");
    up.put("/diffs/last", b"at the very end");
    up.stop();
    assert_eq!(entries(world.path("shared/box/diffs")), [world.path("shared/box/diffs/last")]);
    assert_eq!(world.events("control").iter().filter(|event| event["event"] == "artifact.scan").count(), 7);
    world.outgate("artifacts show box fix.patch").says("by policy (upload.auto_release.diffs)");
    world.outgate("policy lint").says("auto-release");
}

#[test]
fn a_bucket_that_fails_is_tried_again_and_no_broker_holds_its_keys() {
    let world = World::new();
    write_keys(&world);
    let key = format!("/kept/runs/box/diffs/{}/_._a", sha256_hex(b"+ok"));
    world.origin.serve(&key, Reply::ok("").with("etag", "\"1\""));
    world.origin.serve_once(&key, Reply::status(403));
    let up = world.up(&format!(
        "[fetch]\ndeny = ['ok.test']\n[upload]\nauto_release = {{ diffs = 'archive' }}\n{}",
        bucket_at("https://ok.test")
    ));
    up.put("/diffs/../a", b"+ok");
    let failure = world.event("control", "release-failed");
    assert!(
        failure["outcome"] == "error" && failure["detail"]["fix"].as_str().unwrap().contains("--kind diffs")
    );
    assert_eq!(world.event("control", "released")["detail"]["location"], format!("s3:/{key}"));

    let sent = world.origin.requests().pop().unwrap();
    assert!(sent.headers["authorization"].to_str().unwrap().contains("Credential=release-key-id/"));
    assert_eq!(
        (sent.body, sent.headers["content-type"].to_str().unwrap()),
        (b"+ok".to_vec(), "application/octet-stream")
    );
    assert!(sent.headers.contains_key("x-amz-checksum-sha256"), "a bucket with Object Lock needs it");
    assert!(!world.has_kept("release-key-secret"));
    let started = world.events("control").into_iter().find(|event| event["target"] == UPLOAD).unwrap();
    assert_eq!(started["detail"]["confinement"]["dials"], false);

    world.write(&format!("state/artifacts/files/box/{}", sha256_hex(b"+ok")), "+no");
    world.outgate("artifacts release box --destination archive").exits(1).says("no longer matches");
    world.outgate("artifacts release box --destination archiv").exits(2).says("archive");
    assert_eq!(world.origin.requests().len(), 2);
}

#[test]
#[ignore = "needs user namespaces"]
fn a_run_neither_sees_its_releases_nor_steers_them_with_a_link() {
    let world = World::new();
    world.set_policy(
        "[upload]\nauto_release = { diffs = 'shared' }\n[artifacts.destinations.shared]\nfolder = 'shared'",
    );
    world.write("shared/earlier/diffs/a", "another sandbox's");
    let user = User::ordinary(&world);
    let script = "echo x | curl -sSf -T - http://upload.outgate.internal/diffs/a
        echo x | curl -sSf -T - http://upload.outgate.internal/authorized_keys
        [ -z \"$(ls -A shared)\" ]; if mv shared moved; then exit 9; fi; ln -s \"$HOME\" results";
    user.run(script).exits(0).says("2 clean, 1 released by the policy");
    assert_eq!(world.read("shared/box/diffs/a"), "x\n");
    Ran::from(user.outgate("artifacts release box --to results").output().unwrap())
        .exits(2)
        .says("is a link");
    assert!(!user.home().join("authorized_keys").exists());
}

#[test]
fn a_web_identity_token_is_read_anew_and_exchanged_for_keys() {
    let world = World::new();
    let keys = "<AccessKeyId>lent-id</AccessKeyId><SecretAccessKey>lent-secret</SecretAccessKey><SessionToken>lent-token</SessionToken>";
    let result = format!(
        "<AssumeRoleWithWebIdentityResult><Credentials>{keys}</Credentials></AssumeRoleWithWebIdentityResult>"
    );
    world.origin.serve(
        "/",
        Reply::ok(format!("<AssumeRoleWithWebIdentityResponse>{result}</AssumeRoleWithWebIdentityResponse>")),
    );
    let expired = "<ErrorResponse><Error><Code>ExpiredTokenException</Code><Message>first.token.of.the.pod</Message></Error></ErrorResponse>";
    world.origin.serve_once("/", Reply { status: 400, ..Reply::ok(expired) });
    world
        .origin
        .serve(&format!("/kept/box/diffs/{}/a", sha256_hex(b"+ok")), Reply::ok("").with("etag", "\"1\""));
    world.write("token", "first.token.of.the.pod");
    let destination =
        "endpoint = 'https://ok.test'\nbucket = 'kept'\nweb_identity_token = 'pod'\nrole_arn = 'arn:role/a'";
    let up = world.up(&format!(
        "[upload]\nauto_release = {{ diffs = 'archive' }}\n[credentials.pod]\nfrom_file = 'token'\n[artifacts.destinations.archive]\n{destination}"
    ));
    up.put("/diffs/a", b"+ok");
    assert!(world.event("control", "release-failed")["detail"].to_string().contains("ExpiredTokenException"));
    world.event("control", "released");
    world.write("token", "second.token.of.the.pod");
    eventually("the rotation", || {
        world.events("control").into_iter().find(|event| event["event"] == "credential.rotate")
    });
    up.put("/diffs/a", b"+ok");
    let [.., exchange, put] = &eventually("the second release", || {
        Some(world.origin.requests()).filter(|sent| sent.len() == 5)
    })[..] else {
        panic!()
    };
    let form = String::from_utf8_lossy(&exchange.body);
    assert!(
        form.contains("RoleArn=arn%3Arole%2Fa") && form.ends_with("WebIdentityToken=second.token.of.the.pod"),
        "{form}"
    );
    assert!(put.headers["authorization"].to_str().unwrap().contains("Credential=lent-id/"));
    assert_eq!(put.headers["x-amz-security-token"], "lent-token");
    assert!(!world.has_kept("token.of.the.pod") && !world.has_kept("lent-secret"));
}
