//! The operator API: its doors, its errors, its description, and the manual's harness.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use super::telemetry::PYTHON;
use super::*;

const DESCRIPTION: &str = include_str!("../../../docs/openapi.json");

#[test]
fn on_a_port_only_a_named_operator_is_served_and_is_recorded_by_name() {
    let world = World::new();
    let authority = outgate_net::Identity::root("API").unwrap();
    let pair =
        serde_json::to_value(authority.leaf(&outgate_policy::Host::parse("api.test")).unwrap()).unwrap();
    world.write("api.pem", pair["chain"].as_str().unwrap());
    world.write("api.key", pair["key"].as_str().unwrap());
    world.write("harness.token", "\u{feff}0123456789abcdef0123\r\n");
    let remote = "listen = '127.0.0.1:0'\ncertificate = 'api.pem'\nkey = 'api.key'\noperators = { harness = 'harness.token' }";
    let up = world.appliance(&format!("[api]\nsocket = 'api.sock'\n{remote}"));
    let address: std::net::SocketAddr = up.ready["api"]["listen"].as_str().unwrap().parse().unwrap();
    let open = |token: &str| {
        let mut connection =
            Connection::open(address).unwrap().start_tls("api.test", authority.certificate_pem()).unwrap();
        let head = format!(
            "POST /v1/sandboxes HTTP/1.1\r\nHost: api.test\r\nAuthorization: Bearer {token}\r\nContent-Length: 12"
        );
        connection.send(format!("{head}\r\n\r\n{{\"id\":\"box\"}}")).unwrap();
        connection.read_response().unwrap().status
    };
    assert_eq!([open(""), open("0123456789abcdef012"), open("0123456789abcdef0123")], [401, 401, 201]);
    assert_eq!(world.events("control")[0]["detail"]["operator"], "harness (API token)");
    assert_eq!(std::fs::metadata(world.path("api.sock")).unwrap().permissions().mode() & 0o777, 0o600);

    // No rule lets a sandbox reach it, and no broker's port has it.
    world.set_policy(&format!("[[fetch.allow]]\nhost = '127.0.0.1'\nports = [{}]\naddresses = ['127.0.0.0/8']\n[api]\nsocket = 'api.sock'\n{remote}", address.port()));
    up.ask("POST /v1/policy/reload", Value::Null);
    world.open(1, "nosy");
    assert_eq!(up.from(1).connect(&address.to_string()).0.reason(), "own-address");
    assert_eq!(up.open("fetch").request("GET", "127.0.0.1", "/v1/sandboxes", b"").unwrap().status, 403);

    std::fs::remove_file(world.path("harness.token")).unwrap();
    assert_eq!(open("0123456789abcdef0123"), 401);
    world.write(
        "shared.toml",
        format!("version = 1\n[api]\n{}", remote.replace("127.0.0.1:0", "0.0.0.0:3128")),
    );
    world.outgate("policy check --policy shared.toml").exits(2).says("sandboxes reach a broker");
    world.write("bare.toml", "version = 1\n[api]\nlisten = '127.0.0.1:9'");
    world.outgate("policy check --policy bare.toml").exits(2).says("needs TLS and tokens");
}

#[test]
fn each_kind_of_mistake_has_its_status_and_says_what_to_do() {
    let world = World::new();
    let up = world.appliance(REGISTRIES);
    world.write("secret.txt", "hidden==1");
    up.ask("POST /v1/sandboxes", json!({ "id": "box", "labels": { "team": "a" } }));
    for (request, body, status, says) in [
        ("POST /v1/sandboxes", json!({ "id": "box" }), 409, "is in use"),
        ("POST /v1/sandboxes", json!({ "id": "../x" }), 400, "letters, digits"),
        ("POST /v1/sandboxes", json!({ "lable": {} }), 400, "lable"),
        ("POST /v1/sandboxes", json!({ "ttl": "soon" }), 400, "soon"),
        ("POST /v1/sandboxes", json!({ "lockfiles": { "../r.txt": "" } }), 400, "relative path"),
        (
            "POST /v1/sandboxes",
            json!({ "lockfiles": { "r.txt": format!("-r {}", world.path("secret.txt").display()) } }),
            400,
            "r.txt:1",
        ),
        ("POST /v1/sandboxes/gone/close", Value::Null, 404, "no sandbox gone"),
        ("POST /v1/sandboxes/box/switch", json!({ "profile": "none" }), 400, "no profile"),
        ("GET /v1/sandboxes/box/receipt", Value::Null, 409, "when it is closed"),
        ("GET /v1/sandboxes?team=a", Value::Null, 400, "label=KEY=VALUE"),
        ("POST /v1/stop", Value::Null, 400, "exactly one"),
        ("POST /v1/stop", json!({ "id": "gone" }), 404, "no sandbox gone"),
        ("POST /v1/approvals/a-0/deny", Value::Null, 404, "no approval"),
        ("DELETE /v1/sandboxes/box", Value::Null, 405, "another method"),
    ] {
        let (found, problem) = up.call(request, body);
        assert!(
            found == status && problem["detail"].as_str().unwrap().contains(says),
            "{request}: {problem}"
        );
    }
    assert_eq!(up.ask("POST /v1/stop", json!({ "labels": { "team": "a" } }))[0]["sandbox"], "box");
    assert_eq!(
        ["a", "b"].map(|team| up
            .ask(&format!("GET /v1/sandboxes?label=team={team}&status=open"), Value::Null)
            .as_array()
            .unwrap()
            .len()),
        [1, 0]
    );
}

#[test]
fn the_description_has_every_route_and_no_other() {
    let routes = include_str!("../../../launcher/src/api/mod.rs").split(".route(\"").skip(1);
    let mut served: Vec<_> = routes.map(|rest| rest.split('"').next().unwrap()).collect();
    let described: Value = serde_json::from_str(DESCRIPTION).unwrap();
    served.sort_unstable();
    assert_eq!(served, Vec::from_iter(described["paths"].as_object().unwrap().keys()));
    assert_eq!(World::new().appliance("").call_raw("GET /openapi.json", "").1, DESCRIPTION.as_bytes());
}

#[test]
#[ignore = "needs root, and the OpenAPI validators, from tests/install-clients"]
fn the_description_is_valid_and_every_answer_fits_it() {
    let world = World::new();
    let up = world.appliance(&format!(
        "{ALLOW_OK}approval = true\n[approvals]\nwait = '1ms'\n[upload]\n[fetch]\nmay_allow = ['a.ok.test']"
    ));
    let mut answers = Vec::new();
    let mut call = |request: &str, id: &str, body: Value| {
        let (status, answer) = up.call(&request.replace("{id}", id).replace("{broker}", id), body.clone());
        answers.push(json!({ "request": request, "body": body, "status": status, "answer": answer }));
    };
    call(
        "POST /v1/sandboxes",
        "",
        json!({ "id": "box", "addresses": [address_of(1)], "ttl": "1h", "labels": { "a": "b" }, "record": true }),
    );
    call(
        "POST /v1/sandboxes",
        "",
        json!({ "lockfiles": { "r.txt": "" }, "profile": "default", "offline": true }),
    );
    up.from(1).put("/a", b"x");
    for (verb, url) in [("deny", "https://ok.test/"), ("approve", "http://ok.test/")] {
        up.get(url);
        let id = question(&world)["id"].as_str().unwrap().to_owned();
        call(&format!("POST /v1/approvals/{{id}}/{verb}"), &id, json!({ "note": "n" }));
        call("POST /v1/approvals/{id}/revoke", &id, Value::Null);
    }
    for (action, body) in [
        ("switch", json!({ "profile": "default", "allow": [{ "host": "a.ok.test" }], "only_allowed": true })),
        ("mark", json!({ "step": "s" })),
        ("break-glass", json!({ "reason": "r", "ttl": "1m" })),
    ] {
        call(&format!("POST /v1/sandboxes/{{id}}/{action}"), "box", body);
    }
    for request in ["POST /v1/stop", "POST /v1/resume"] {
        call(request, "", json!({ "all": true }));
    }
    let plain = "POST /v1/policy/reload, GET /v1/approvals, GET /v1/sandboxes, GET /healthz, GET /readyz, GET /metrics, GET /v1/authority, GET /openapi.json, GET /v1/summary, GET /v1/events";
    for request in plain.split(", ") {
        call(request, "", Value::Null);
    }
    let mut attached = std::process::Command::new("unshare");
    attached.args(["--net", "sh", "-c", "echo; exec sleep 600"]).current_dir(world.path(""));
    let mut attached = Process::start(attached);
    attached.line();
    let mut attach = Process::start(
        world.command(&format!("attach --json --id seen --netns /proc/{}/ns/net", attached.child.id())),
    );
    attach.line();
    call("GET /v1/sandboxes/{id}/processes", "seen", Value::Null);
    call("GET /healthz/{broker}", "fetch-broker", Value::Null);
    for id in ["box", "gone"] {
        call("POST /v1/sandboxes/{id}/close", id, Value::Null);
        for end in ["", "/receipt", "/why", "/verify", "/export"].iter() {
            call(&format!("GET /v1/sandboxes/{{id}}{end}"), id, Value::Null);
        }
    }
    world.write("answers.json", json!(answers).to_string());
    world.write("openapi.json", DESCRIPTION);
    let mut check = Command::new(PYTHON);
    check.args(["-c", include_str!("programs/conform.py")]).current_dir(world.path(""));
    Ran::from(check.output().unwrap()).exits(0);
}

#[test]
#[ignore = "needs python3 with venv, and curl"]
fn the_manuals_harness_runs_a_task_from_opening_to_verifying() {
    let mut world = World::new();
    let (name, bytes) = wheel("tidy", "1.0", &[]);
    let sha256 = world.registry.add_python_file("tidy", &name, &bytes);
    world.write("requirements.txt", format!("tidy==1.0 --hash=sha256:{sha256}"));
    let policy =
        include_str!("../../../docs/harness.toml").replace("version = 1", "").replace("docs.test", "ok.test");
    let up = world.appliance(&policy.replace(
        "\"https://python.test/simple/\"",
        "\"https://python.test/simple/\"\naliases = ['files.python.test']",
    ));
    world.write("harness.py", include_str!("../../../docs/harness.py").replace("docs.test", "ok.test"));
    let mut harness = Command::new("/usr/bin/python3");
    harness.args(["harness.py", &up.ready.to_string()]).current_dir(world.path("")).env_clear();
    let path = format!("{}:/usr/bin:/bin", std::path::Path::new(OUTGATE).parent().unwrap().display());
    let ran = Ran::from(harness.env("PATH", path).env("HOME", world.root()).output().unwrap())
        .exits(0)
        .says("verified and sealed");
    let receipt: Value = serde_json::from_str(&world.read("receipt.json")).unwrap();
    let receipt = &receipt["receipt"];
    assert_eq!(
        json!([receipt["profiles"], receipt["hosts"], receipt["artifacts"][0]["step"]]),
        json!([["setup", "agent"], ["ok.test"], "solve"]),
        "{ran:?}"
    );
    assert!(receipt["packages"][0].as_str().unwrap().starts_with("pkg:pypi/tidy@1.0"));
}

#[test]
#[ignore = "needs git, npm, curl, the AWS CLI and rclone"]
fn stock_clients_work_with_a_token_from_env_alone() {
    let mut world = World::new();
    let manifest = json!({ "name": "tidy", "version": "1.0.0" });
    let integrity =
        world.registry.add_npm(manifest.clone(), &tar_gz(&[("package/package.json", &manifest.to_string())]));
    let locked = json!({ "version": "1.0.0", "integrity": integrity, "resolved": "https://npm.test/tidy/-/tidy-1.0.0.tgz" });
    let project = json!({ "dependencies": { "tidy": "1.0.0" } });
    world.write("package.json", project.to_string());
    world.write(
        "package-lock.json",
        json!({ "lockfileVersion": 3, "packages": { "": project, "node_modules/tidy": locked } }).to_string(),
    );
    world.origin.serve("/r.git/info/refs", outgate_fixtures::Reply::ok(""));
    world.origin.serve("/r.git/HEAD", outgate_fixtures::Reply::ok("ref: refs/heads/main\n"));
    let up = world.appliance(&format!("{ALLOW_OK}[upload]\n{REGISTRIES}"));
    let ports =
        ["dns", "fetch", "packages", "upload"].map(|broker| format!("{broker} = '{}'\n", up.address(broker)));
    world.write(
        "fixed.toml",
        world.read("outgate.toml").replace(ANY_PORTS, &format!("[listen]\n{}", ports.concat())),
    );
    let script = format!(
        "eval \"$({OUTGATE} --state state sandbox open --id box --lockfile package-lock.json | {OUTGATE} --state state --policy fixed.toml env --token-file -)\"
        curl -sSf https://ok.test/; git ls-remote https://ok.test/r.git; npm ci --no-audit
        curl -sSfT package.json \"$OUTGATE_UPLOAD_URL\"; aws s3 cp package.json s3://diffs/; rclone copy package.json outgate:downloads"
    );
    let mut sandbox = Command::new("sh");
    sandbox.args(["-ec", &script]).current_dir(world.path("")).env_clear().env("HOME", world.root());
    Ran::from(
        sandbox.env("PATH", "/usr/local/bin:/usr/bin:/bin:/opt/outgate-test-tools/s3/bin").output().unwrap(),
    )
    .exits(0);
    let receipt = world.close("box");
    assert_eq!(
        json!([receipt["packages"], receipt["artifacts"].as_array().unwrap().len()]),
        json!([["pkg:npm/tidy@1.0.0"], 3])
    );
    assert!(world.stored("client").is_empty(), "the files that held its token have gone");
}
