//! `sidecars` and `sandbox pod`, without a cluster.

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use super::*;

fn sidecars(world: &World, flags: &str, manifest: impl AsRef<[u8]>) -> Ran {
    let mut command = world.command(format!("sidecars {flags}").trim());
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(manifest.as_ref()).unwrap();
    Ran::from(child.wait_with_output().unwrap())
}

fn job(spec: &Value) -> String {
    json!({ "apiVersion": "batch/v1", "kind": "Job", "metadata": { "name": "task" }, "spec": { "template": { "spec": spec } } })
        .to_string()
}

fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array()
        .unwrap()
        .iter()
        .find(|one| one["name"] == name)
        .unwrap_or_else(|| panic!("no {name} in {list}"))
}

#[test]
fn every_pod_of_a_manifest_is_fenced_before_its_own_containers_start() {
    let world = World::new();
    world.set_policy("[upload]\n[[fetch.allow]]\nhost = 'ok.test'\ncredential = 'k'\n[credentials.k]\nfrom_env = 'MODEL_KEY'");
    let manifest = "
# A comment, and then an empty document.
---
---
{ apiVersion: v1, kind: Service, metadata: { name: kept } }
---
apiVersion: v1
kind: List
items:
  - apiVersion: batch/v1
    kind: CronJob
    metadata: { name: nightly }
    spec:
      jobTemplate:
        spec:
          template:
            spec:
              terminationGracePeriodSeconds: 5
              securityContext: { runAsUser: 1234 }
              initContainers: [{ name: clone, image: git, command: [git], args: [clone] }]
              containers: [{ name: agent, image: agent, env: [{ name: AWS_REGION, value: own }] }]
";
    let flags =
        "--json --image registry.test:5000/outgate:9 --credentials keys --web-identity sts.test --grace 20s";
    let rows = sidecars(&world, flags, manifest).exits(0).rows();
    assert_eq!(rows[0], json!({ "apiVersion": "v1", "kind": "Service", "metadata": { "name": "kept" } }));
    let spec = &rows[1]["items"][0]["spec"]["jobTemplate"]["spec"]["template"]["spec"];
    let inits = &spec["initContainers"];
    let order: Vec<_> = inits.as_array().unwrap().iter().map(|one| one["name"].as_str().unwrap()).collect();
    assert_eq!((order[0], &order[7..]), ("fence", &["control", "outgate-gate", "clone"][..]));
    assert_eq!(inits[0]["image"], "registry.test:5000/outgate-fence:9");
    assert_eq!(spec["securityContext"]["fsGroup"], 61500);

    let control = named(inits, "control");
    assert_eq!(
        control["lifecycle"]["preStop"]["exec"]["command"].as_array().unwrap().last().unwrap(),
        "--after=2s"
    );
    for volume in ["outgate-credentials", "outgate-identity"] {
        assert_eq!(named(&control["volumeMounts"], volume)["mountPath"], format!("/etc/{volume}"));
    }
    let clone = named(inits, "clone");
    assert_eq!(
        (&clone["command"][2], clone["command"].as_array().unwrap().last().unwrap()),
        (&json!("--gate"), &json!("git"))
    );
    let agent = &spec["containers"][0];
    assert_eq!(agent["command"], Value::Null);
    assert_eq!(named(&agent["env"], "AWS_REGION")["value"], "own");
    assert!(named(&agent["env"], "MODEL_KEY")["value"].as_str().unwrap().contains("outgate"));
    for container in [clone, agent, named(inits, "outgate-gate")] {
        let confined = json!({ "runAsUser": 1234, "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } });
        assert_eq!(container["securityContext"], confined);
        assert!(
            container["volumeMounts"]
                .as_array()
                .unwrap()
                .iter()
                .all(|mount| mount["name"] == "outgate-settings")
        );
    }
    let again = sidecars(&world, "", manifest).exits(0).out;
    sidecars(&world, "", again).exits(2).says("has the sidecars already");
}

#[test]
fn a_pod_that_the_fence_would_not_hold_is_refused_with_the_fix() {
    let world = World::new();
    world.set_policy("");
    let agent = |more: Value| {
        let mut container = json!({ "name": "agent", "image": "agent" });
        container.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        json!({ "containers": [container] })
    };
    let with = |key: &str, value: Value| {
        let mut spec = agent(json!({}));
        spec[key] = value;
        spec
    };
    let projected =
        json!([{ "name": "v", "projected": { "sources": [{ "secret": { "name": "outgate-keys" } }] } }]);
    let cases = [
        (with("hostNetwork", json!(true)), "hostNetwork would let it past"),
        (with("shareProcessNamespace", json!(true)), "shareProcessNamespace"),
        (with("runtimeClassName", json!("gvisor")), "use the chart"),
        (with("securityContext", json!({ "runAsUser": 0 })), "runs as root"),
        (with("securityContext", json!({ "fsGroup": 7 })), "supplementalGroups"),
        (with("volumes", projected), "Outgate's keys"),
        (
            with(
                "volumes",
                json!([{ "name": "v", "persistentVolumeClaim": { "claimName": "outgate-evidence" } }]),
            ),
            "or evidence",
        ),
        (with("initContainers", json!([{ "name": "control", "image": "a" }])), "rename it"),
        (agent(json!({ "securityContext": { "runAsUser": 61503 } })), "one of Outgate's users"),
        (agent(json!({ "securityContext": { "privileged": true } })), "has privileged"),
        (agent(json!({ "securityContext": { "capabilities": { "add": ["SETUID"] } } })), "adds capabilities"),
        (agent(json!({ "livenessProbe": { "httpGet": { "port": 80 } } })), "make it an exec probe"),
        (agent(json!({ "securityContext": [] })), "securityContext must be a mapping"),
        (agent(json!({ "command": "agent" })), "command must be a list"),
        (json!("text"), "spec must be a mapping"),
        (json!({ "containers": ["agent"] }), "a mapping with a name"),
        (json!({}), "no containers"),
    ];
    for (spec, said) in cases {
        assert_eq!(sidecars(&world, "", job(&spec)).exits(2).says("Job task").says(said).out, "");
    }
    let unknown = job(&agent(json!({}))).replace("\"Job\"", "\"Rollout\"");
    for (manifest, said) in [
        (unknown.as_str(), "can't be given sidecars"),
        ("", "has no pod"),
        ("a: [", "not YAML"),
        ("- a", "no `kind`"),
    ] {
        sidecars(&world, "", manifest).exits(2).says(said);
    }
}

#[test]
fn the_api_makes_a_sandboxs_pod_and_opens_none_if_it_cant() {
    let world = World::new();
    world.write("key", "a-key-that-stays-here");
    let policy = "[[fetch.allow]]\nhost = 'ok.test'\ncredential = 'k'\n[credentials.k]\nfrom_file = 'key'\nsandbox_env = 'KEY'";
    let up = world.appliance(&format!("{policy}\n[api]\npod_template = 'pod.json'"));
    let request =
        |id: &str| json!({ "id": id, "pod": { "image": "agent:1", "command": ["echo", "$(HOME)"] } });
    assert_eq!(up.call("POST /v1/sandboxes", request("early")).0, 409);
    assert_eq!(world.outgate("ready --json").exits(0).rows()[0]["sandboxes_open"], 0);

    world.write(
        "pod.json",
        r#"{"metadata": {"annotations": {}}, "spec": {"containers": [{"name": "agent"}]}}"#,
    );
    let opened = up.ask("POST /v1/sandboxes", request("task-7"));
    let pod = &opened["pod"];
    assert_eq!(
        (&pod["metadata"]["name"], &pod["metadata"]["annotations"]["outgate/claim"]),
        (&opened["id"], &opened["claim"])
    );
    let agent = &pod["spec"]["containers"][0];
    assert_eq!(agent["args"], json!(["echo", "$$(HOME)"]));
    assert!(named(&agent["env"], "KEY")["value"].is_string() && !pod.to_string().contains("a-key-that"));
    assert_eq!(up.ask("POST /v1/sandboxes", request("Task_8"))["pod"]["metadata"]["name"], Value::Null);
    up.stop();
    world.outgate("ready").exits(1);
    world.outgate("sandbox pod --image agent:1 --shards missing.toml -- true").exits(2).says("kubectl exec");
}

#[test]
fn the_default_caps_are_shares_of_the_volume() {
    let world = World::new();
    world.set_policy("[upload]");
    let mut command = world.command("up --json --sandbox box");
    command.env("OUTGATE_VOLUME_SIZE", "10Ki");
    let up = Up::start(command);
    assert_eq!(up.put("/fits", &[1; 4096]).status, 201);
    let refused = up.put("/more", b"1");
    assert!(
        refused.reason() == "quarantine-full" && refused.text().contains("from 4 KiB"),
        "{}",
        refused.text()
    );
}
