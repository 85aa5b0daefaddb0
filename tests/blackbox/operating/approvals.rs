//! What the policy holds for a person, grants, and `break-glass`.

use super::*;

const HELD: &str = "[[fetch.allow]]\nhost = 'ok.test'\napproval = true\n";
const NO_WAIT: &str = "[approvals]\nwait = '1ms'\n";

fn answer(world: &World, verb: &str, flags: &str) -> String {
    let id = question(world)["id"].as_str().unwrap().to_owned();
    world.outgate(format!("approvals {verb} {id} {flags}").trim()).exits(0);
    id
}

#[test]
fn a_held_request_sends_nothing_until_a_person_agrees() {
    let world = World::new();
    let up = world.appliance(&format!("{HELD}addresses = ['127.0.0.0/8']\n[dns]\nmode = 'resolve'"));
    world.open(1, "box");
    world.open(2, "other");
    world.outgate("sandbox mark box research").exits(0);
    assert_eq!(up.from(1).look_up("ok.test"), 0);
    let (response, asked) = std::thread::scope(|scope| {
        let waiting = [(); 3].map(|()| scope.spawn(|| up.from(1).get("http://ok.test/").text()));
        let asked = eventually("all three", || Some(question(&world)).filter(|asked| asked["requests"] == 3));
        assert_eq!((world.origin.connections(), world.nameserver.asked().len()), (0, 0));
        assert_eq!(world.outgate("approvals list --json").rows().len(), 1, "they are merged");
        world.outgate(&format!("approvals approve {} --note fine", asked["id"].as_str().unwrap())).exits(0);
        (waiting.map(|request| request.join().unwrap()), asked)
    });
    assert_eq!(response, ["hello"; 3]);
    assert_eq!(
        ["sandbox", "step", "kind", "target"].map(|key| &asked[key]),
        ["box", "research", "host", "ok.test:80"]
    );
    assert_eq!(world.events(FETCH)[0]["outcome"], "hold");

    // The grant is for that sandbox and that port.
    for (machine, url) in [(2, "http://ok.test/"), (1, "https://ok.test/")] {
        let (response, _) = answering(&world, "deny ID", || up.from(machine).get(url));
        assert_eq!(response.reason(), "approval-denied");
    }
    let receipt = world.close("box");
    let given = &receipt["grants"][0];
    assert_eq!(
        json!([given["used"], given["uses"], given["note"], receipt["grants"][1]["status"]]),
        json!([3, 100, "fine", "denied"])
    );
    assert!(given["operator"].as_str().unwrap().contains("uid"));
    assert_eq!(json!([receipt["counts"]["holds"], receipt["counts"]["denials"]]), json!([4, 1]));
}

#[test]
fn no_answer_means_no_and_questions_are_capped() {
    let world = World::new();
    let up = world.up(&format!("{HELD}methods = ['GET']\n{NO_WAIT}max_pending = 3"));
    let reasons: Vec<_> =
        (0..5).map(|number| up.get(&format!("http://ok.test/{number}")).reason().to_owned()).collect();
    assert_eq!(reasons, [&["approval-timeout"; 3][..], &["too-many-approvals"; 2]].concat());
    assert_eq!(world.origin.connections(), 0);
    eventually("three questions", || {
        (world.outgate("approvals list --json").rows().len() == 3).then_some(())
    });

    // A late answer is there for the next try, and is for that very request.
    let id = answer(&world, "approve", "");
    assert_eq!(up.get("http://ok.test/1").reason(), "approval-timeout");
    assert_eq!(up.get("http://ok.test/0").status, 404);
    assert_eq!(up.get("http://ok.test/0").reason(), "approval-timeout", "it had one use");
    world.outgate(&format!("approvals approve {id}")).exits(2).says("is approved");
    world.outgate("approvals approve a-0").exits(2).says("no approval a-0");

    let denied = answer(&world, "deny", "");
    assert_eq!(up.get("http://ok.test/1").reason(), "approval-denied");
    world.outgate(&format!("approvals approve {denied}")).exits(0);
    assert_eq!(up.get("http://ok.test/1").status, 404);
}

#[test]
fn a_grant_that_is_revoked_or_expires_cuts_its_transfer() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let mut up = world.up(&format!("{}approval = true\n{NO_WAIT}", Script::TUNNEL_RULE));
    up.connect("raw.test:443");
    answer(&world, "approve", "--ttl 3s");
    let mut ends = script.tunnel(&up);
    assert!(is_cut(&mut ends.0));
    world.event(FETCH, "grant-expired");

    assert_eq!(up.connect("raw.test:443").0.reason(), "approval-timeout");
    let id = answer(&world, "approve", "");
    let mut ends = script.tunnel(&up);
    assert!(still_carries(&mut ends));
    world.outgate(&format!("approvals revoke {id}")).exits(0);
    let end = world.events(FETCH).pop().unwrap();
    assert_eq!(
        json!([end["event"], end["reason"], end["detail"]["grant"]]),
        json!(["fetch.end", "grant-revoked", id])
    );
    assert!(is_cut(&mut ends.0));
    ends.1.rest();
    up.crash("control");
    assert_eq!(up.connect("raw.test:443").0.reason(), "grant-revoked");
    assert_eq!(world.events(FETCH).pop().unwrap()["outcome"], "deny");
    assert!(script.saw_nothing());
    let statuses: Vec<_> = world.close("box")["grants"]
        .as_array()
        .unwrap()
        .iter()
        .map(|given| given["status"].clone())
        .collect();
    assert_eq!(statuses, ["expired", "revoked"]);
}

#[test]
fn a_client_that_gave_up_does_not_spend_the_one_use() {
    let world = World::new();
    let up = world.up(&format!("{HELD}methods = ['POST']"));
    let mut gone = up.open("fetch");
    gone.send("POST http://ok.test/ HTTP/1.1\r\nHost: ok.test\r\nContent-Length: 5\r\n\r\nfirst").unwrap();
    let sha256 = outgate_trace::sha256_hex(b"first");
    let facts = json!({ "method": "POST", "body": "first", "body_bytes": 5, "body_sha256": sha256 });
    assert_eq!(question(&world)["facts"], facts);
    drop(gone);
    answer(&world, "approve", "");
    assert_eq!(up.fetch("POST", "http://ok.test/", b"first").status, 200);
    assert_eq!(world.origin.requests().len(), 1);
}

#[test]
fn a_credentials_use_and_a_push_are_held_with_what_the_broker_saw() {
    let world = World::new();
    world.write("key", "the-real-secret");
    let up = world.up(
        "[credentials.key]\nfrom_file = 'key'
        [[fetch.allow]]\nhost = 'a.ok.test'\ncredential = 'key'\napproval = true
        [[fetch.allow]]\nhost = 'ok.test'\ngit = { repositories = ['t/a'], push = ['main'], approval = true }",
    );
    let (response, asked) = answering(&world, "approve ID", || up.get("https://a.ok.test/?q=private"));
    assert_eq!(
        json!([response.status, asked["facts"]["query"], asked["credential"]]),
        json!([200, "q=private", "key"])
    );
    assert!(asked["target"].as_str().unwrap().starts_with("GET https://a.ok.test/ sha256:"));
    assert!(
        !json!(world.events(FETCH)).to_string().contains("private") && !world.has_kept("the-real-secret")
    );

    assert_eq!(
        up.get("https://ok.test/t/a.git/info/refs?service=git-receive-pack").status,
        404,
        "only the push waits"
    );
    let push = |digit: &str| {
        let line = format!("{} {} refs/heads/main\0 report-status", "a".repeat(40), digit.repeat(40));
        up.fetch(
            "POST",
            "https://ok.test/t/a.git/git-receive-pack",
            format!("{:04x}{line}0000PACK", line.len() + 4).as_bytes(),
        )
    };
    let (response, asked) = answering(&world, "approve ID --uses 5", || push("b"));
    assert_eq!(
        json!([response.status, asked["target"]]),
        json!([404, format!("https://ok.test/t/a refs/heads/main to {}", "b".repeat(40))])
    );
    let (response, _) = answering(&world, "deny ID", || push("c"));
    assert!(response.text().contains("approval-denied"), "another commit is another question");
    let without_refs = |body: &[u8]| up.fetch("POST", "https://ok.test/t/a.git/git-receive-pack", body);
    assert_eq!(without_refs(b"0000 and anything").reason(), "body-unreadable");
    assert_eq!(world.origin.requests().len(), 3);
    assert_eq!(without_refs(b"0000").status, 404, "git's probe needs nobody");
}

#[test]
fn a_grant_is_for_the_whole_url_even_where_a_part_is_not_shown() {
    let world = World::new();
    let up = world.up(&format!("{HELD}methods = ['GET']\n{NO_WAIT}"));
    let get = |user: &str| up.get(&format!("http://ok.test/it's://{user}@h/y"));
    get("alice");
    answer(&world, "approve", "");
    assert_eq!((get("other").reason(), get("alice").status), ("approval-timeout", 404));
}

#[test]
fn a_grant_for_a_form_holds_under_another_boundary_and_for_no_other_parts() {
    let world = World::new();
    let up = world.up(&format!("{HELD}methods = ['POST']\n{NO_WAIT}"));
    let post = |letter: &str, contents: &str| {
        let boundary = letter.repeat(24);
        let header = format!("Content-Type: multipart/form-data; boundary={boundary}\r\n");
        let body = format!("--{boundary}\r\n\r\n{contents}\r\n--{boundary}--\r\n");
        up.send("POST", "https://ok.test/", &header, body)
    };
    post("a", "approved");
    answer(&world, "approve", "");
    assert_eq!((post("b", "other").reason(), post("c", "approved").status), ("approval-timeout", 200));
}

#[test]
fn a_redirect_goes_with_the_grant_that_led_to_it() {
    let mut world = World::new();
    let script = scripted(&mut world);
    world.origin.serve("/", outgate_fixtures::Reply::status(302).with("location", "http://raw.test/file"));
    let up = world.up(&format!("{HELD}redirects = ['raw.test']\n{NO_WAIT}"));
    up.get("http://ok.test/");
    let id = answer(&world, "approve", "--uses 1");
    assert_eq!(up.get("http://ok.test/").status, 302);
    let mut download = up.open("fetch");
    download.send("GET http://raw.test/file HTTP/1.1\r\nHost: raw.test\r\n\r\n").unwrap();
    let mut origin = script.accept();
    origin.head();
    origin.send("HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\n");
    download.read_head().unwrap();
    world.outgate(&format!("approvals revoke {id}")).exits(0);
    assert!(is_cut(&mut download));
    assert_eq!(up.get("http://raw.test/file").reason(), "grant-revoked");
}

#[test]
fn answers_to_a_release_or_during_a_pause_reach_the_receipt_once() {
    let world = World::new();
    let uploads = "[upload]\nauto_release = { artifacts = 'out' }\napproval = ['artifacts']\n[artifacts.destinations.out]\nfolder = 'out'";
    let policy = format!("{HELD}{NO_WAIT}{uploads}");
    let up = world.appliance(&policy);
    world.open(1, "box");
    up.from(1).put("/good.txt", b"results");
    answer(&world, "approve", "");
    up.get("http://ok.test/");
    let id = answer(&world, "approve", "--note first");
    up.stop();
    world.outgate("sandbox receipt box").exits(1).says("is paused");
    world.outgate(&format!("approvals revoke {id} --note second")).exits(0).says("second");
    world.appliance(&policy).stop();

    let _up = world.appliance(&policy);
    let receipt = world.close("box");
    assert_eq!(
        json!([receipt["artifacts"][0]["released"], receipt["grants"][0]["kind"]]),
        json!([true, "release"])
    );
    assert_eq!(["status", "note"].map(|key| &receipt["grants"][1][key]), ["revoked", "first"]);
    let count = |name: &str| world.events("control").iter().filter(|event| event["event"] == name).count();
    assert_eq!(["grant.approve", "grant.revoke", "artifact.release"].map(count), [2, 1, 1]);
}

#[test]
fn a_new_package_is_asked_about_by_name_and_then_by_its_hash_age_and_scripts() {
    let mut world = World::new();
    let manifest =
        json!({ "name": "tidy", "version": "1.0.0", "scripts": { "postinstall": "node setup.js" } });
    let tarball = tar_gz(&[("package/package.json", &manifest.to_string())]);
    world.registry.published = Some("2020-01-01T00:00:00Z");
    world.registry.add_npm(manifest, &tarball);
    let up = world.up(&format!("[packages]\nunpinned = 'approve'\n{REGISTRIES}{NO_WAIT}"));
    let download = || up.package("/npm/tidy/-/tidy-1.0.0.tgz");

    assert_eq!([up.package("/npm/tidy").reason(), download().reason()], ["approval-timeout"; 2]);
    assert_eq!(
        (&question(&world)["target"], world.registry.origin.connections()),
        (&json!("pkg:npm/tidy at npm"), 0)
    );
    answer(&world, "approve", "");
    assert_eq!((up.package("/npm/tidy").status, download().reason()), (200, "approval-timeout"));

    let asked = question(&world);
    let sha256 = outgate_trace::sha256_hex(&tarball);
    assert_eq!(asked["target"], format!("pkg:npm/tidy@1.0.0 sha256:{sha256}"));
    assert!(asked["facts"]["age_days"].as_u64().unwrap() > 2000);
    world
        .outgate(&format!("approvals show {}", asked["id"].as_str().unwrap()))
        .says("postinstall")
        .says("2020-01-01");
    assert!(
        world.events("pkg-broker").iter().all(|event| event["event"] != "pkg.pin"),
        "nothing is pinned yet"
    );
    let id = answer(&world, "approve", "");
    assert_eq!(download().body, tarball);
    world.outgate(&format!("approvals revoke {id}")).exits(0);
    assert_eq!(download().reason(), "grant-revoked");
}

#[test]
fn a_release_waits_for_a_person_even_after_the_sandbox_has_closed() {
    let world = World::new();
    let policy = "[upload]\nauto_release = { artifacts = 'out' }\napproval = ['artifacts']\n[artifacts.destinations.out]\nfolder = 'out'";
    let up = world.appliance(policy);
    world.open(1, "box");
    up.from(1).put("/good.txt", b"results");
    up.put("/%1b[2Jbad.txt", b"more");
    assert_eq!(world.close("box")["artifacts"][0]["released"], false);
    let listed = world.outgate("approvals list").exits(0).out;
    assert!(
        listed.contains("artifacts/good.txt sha256:")
            && !listed.contains('\x1b')
            && !world.path("out/box").exists(),
        "{listed}"
    );

    world.outgate("stop box").exits(0);
    world
        .outgate(&format!("approvals approve {}", question(&world)["id"].as_str().unwrap()))
        .exits(2)
        .says("is stopped");
    world.outgate("resume box").exits(0);
    answer(&world, "approve", "");
    answer(&world, "deny", "");
    assert_eq!(
        (world.read("out/box/artifacts/good.txt").as_str(), entries(world.path("out/box/artifacts")).len()),
        ("results", 1)
    );
}

#[test]
fn broken_glass_opens_hosts_but_no_deny_registry_or_private_address() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.appliance(&format!("[fetch]\ndeny = ['no.test']\n{REGISTRIES}"));
    world.open(1, "box");
    world.open(2, "other");
    world.outgate("break-glass box --ttl 5m").exits(2).says("--reason");
    world.outgate("break-glass box --reason x --ttl 2h").exits(2).says("an hour at most");
    assert_eq!(up.call("POST /v1/sandboxes/box/break-glass", json!({ "reason": " ", "ttl": "5m" })).0, 400);
    world.outgate("break-glass box --reason outage --ttl 5m --host a.ok.test").exits(0).says("BREAK-GLASS");
    assert_eq!(
        ["a.ok.test", "ok.test"].map(|host| up.from(1).get(&format!("http://{host}/")).status),
        [200, 403]
    );

    let canary = world.canary.address;
    world.outgate(&format!("break-glass box --reason outage --ttl 5m --host *:{}", canary.port())).exits(0);
    let id =
        world.outgate("break-glass box --reason outage --ttl 5m --json").exits(0).rows()[0]["id"].clone();
    assert_eq!((up.get("http://ok.test/").status, up.look_up("ok.test"), up.look_up("no.test")), (200, 0, 3));
    for (url, reason) in [
        ("http://no.test/", "host-denied"),
        ("https://npm.test/", "registry-host"),
        ("http://ok.test:9999/", "host-not-allowed"),
        (&format!("http://{canary}/"), "address-not-allowed"),
    ] {
        assert_eq!(up.get(url).reason(), reason);
    }
    assert_eq!((world.canary.connections(), up.from(2).get("http://ok.test/").status), (0, 403));
    assert_eq!(up.metric("outgate_sandboxes_break_glass"), Some(1));

    let mut client = up.from(1).inside(&world, "raw.test");
    client.send("GET / HTTP/1.1\r\nHost: raw.test\r\n\r\n").unwrap();
    let mut origin = script.accept_tls(&world);
    origin.head();
    world.outgate(&format!("approvals revoke {}", id.as_str().unwrap())).exits(0);
    assert_eq!(origin.rest(), b"");
    assert_eq!(up.get("http://ok.test/").reason(), "host-not-allowed");
    let receipt = world.close("box");
    assert_eq!(json!([receipt["break_glass"], receipt["grants"][0]["note"]]), json!([true, "outage"]));
    world.outgate("trace export box --to bundle").exits(0);
    for words in [
        "trace verify --bundle bundle --key state/keys/trace.pub",
        "trace verify --receipt state/receipts/box.json --key state/keys/trace.pub",
        "sandbox list",
        "trace why box",
        "trace show box",
        "trace verify box",
        "approvals list --all",
    ] {
        world.outgate(words).exits(0).says("BREAK-GLASS");
    }
    assert_eq!(world.close("other")["break_glass"], false);
}

#[test]
fn a_question_shows_the_query_and_the_body_and_its_grant_is_for_no_others() {
    let world = World::new();
    let wider = "[[fetch.allow]]\nhost = 'ok.test'\nsecrets = 'record'\n";
    let up = world.up(&format!("{wider}{ALLOW_OK}methods = ['POST']\napproval = true\n{NO_WAIT}"));
    let body = format!("{{\"note\": \"\x1b[2Jthe-text {}\"}}{}", token(), " ".repeat(5000));
    let json = "Content-Type: application/json\r\n";
    let post = |query: &str, headers: &str, body: &str| {
        up.send("POST", &format!("https://ok.test/?{query}"), headers, body).reason().to_owned()
    };
    assert_eq!(post("dry_run=1", json, &body), "approval-timeout");
    let id = question_id(&world);
    world.outgate("approvals list").exits(0).says("dry_run=1");
    let shown =
        world.outgate(&format!("approvals show {id}")).exits(0).says("dry_run=1").says("fetch.allow[1]");
    shown.says(r"\u{1b}[2Jthe-text [redacted:github-token]").says("only the first 2048 bytes");
    world.outgate(&format!("approvals approve {id}")).exits(0);

    let others = [
        post("force=1", json, &body),
        post("dry_run=1", json, &format!("{body}x")),
        post("dry_run=1", "", &body),
    ];
    assert_eq!(others, ["approval-timeout"; 3]);
    assert_eq!(world.origin.connections(), 0);
    assert_eq!(post("dry_run=1", json, &body), "");
    assert_eq!(world.origin.requests()[0].body, body.as_bytes());
    up.stop();
    world.outgate(&format!("approvals deny {}", question_id(&world))).exits(0);
    world.outgate("trace export box --to bundle").exits(0);
    let bundle = world.read("bundle");
    assert!(!bundle.contains("the-text") && !bundle.contains("dry_run") && !world.has_kept(&token()));
}
