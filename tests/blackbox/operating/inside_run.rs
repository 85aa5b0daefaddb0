//! Switching, reloading and naming processes, with the fence around the sandbox.

use super::*;

#[test]
#[ignore = "needs user namespaces, curl and python3"]
fn a_run_switches_to_a_profile_with_other_ports_and_is_reloaded() {
    let world = World::new();
    let grading = "[[profiles.grading.fetch.allow]]\nhost = 'ok.test'\nports = [9999, 8080]\n";
    world.set_policy(&format!("{ALLOW_OK}{grading}"));
    let user = User::ordinary(&world);
    let script = "try() { until [ -e $1 ]; do sleep 0.05; done; curl -s -o /dev/null -w '%{http_code}\\n' $2 || true; }
        python3 -m http.server 8080 > /dev/null 2>&1 &
        until curl -s -o /dev/null 127.0.0.1:8080; do sleep 0.05; done
        try . http://ok.test:9999/; try switched http://ok.test:9999/; try . http://ok.test/; try reloaded http://a.ok.test/";
    let mut run = Process::start(user.script("--id box", script));
    let outgate = |words| Ran::from(user.outgate(words).output().unwrap());
    assert_eq!(run.line(), "000");
    outgate("sandbox switch box grading").exits(0);
    world.write("switched", "");
    assert_eq!([run.line(), run.line()], ["404", "403"]);

    let widened = format!("{grading}[[profiles.grading.fetch.allow]]\nhost = 'a.ok.test'\n");
    world.write("new.key", "a-new-secret");
    world.set_policy(&format!("{widened}[credentials.new]\nfrom_file = 'new.key'"));
    outgate("policy reload").exits(2).says("without protecting new.key");
    world.set_policy(&widened);
    outgate("policy reload").exits(0);
    world.write("reloaded", "");
    assert_eq!(run.line(), "200");
    assert!(run.child.wait().unwrap().success());
}

#[test]
#[ignore = "needs user namespaces, curl and python3"]
fn events_name_the_calling_process_when_asked_to() {
    let world = World::new();
    world.set_policy(&format!("{ALLOW_OK}methods = ['GET']\n[upload]"));
    let user = User::ordinary(&world);
    let script = "sh -c 'echo $$; exec curl -so /dev/null --http2 https://ok.test/'
        python3 -c \"import urllib.request as r; r.urlopen(r.Request('http://upload.outgate.internal/a', b'x', method='PUT'))\"";
    let pid: u64 = Ran::from(user.script("--id box --processes", script).output().unwrap())
        .exits(0)
        .out
        .trim()
        .parse()
        .unwrap();
    let request = world.events(FETCH).into_iter().find(|event| event["event"] == "fetch.request").unwrap();
    for event in [&request, &world.events("dns-resolver")[0]] {
        assert_eq!(
            json!([event["detail"]["pid"], event["detail"]["executable"]]),
            json!([pid, "/usr/bin/curl"])
        );
    }
    assert!(world.events("upload-broker")[0]["detail"]["executable"].as_str().unwrap().contains("python3"));

    Ran::from(user.script("--id plain", script).output().unwrap()).exits(0);
    assert!(world.events_of("plain", FETCH).iter().all(|event| event["detail"]["pid"].is_null()));
}
