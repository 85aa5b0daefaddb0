//! Secrets that the broker adds, and that the sandbox never sees.

use std::fs;

use outgate_fixtures::Reply;

use super::bodies::gzip;
use crate::support::*;

const SECRET: &str = "real/Secret+7f3a9c51e8";
const KEY: &str = "[credentials.vendor]\nfrom_file = 'key'\nother_keys = ['x-team']\n";
const RULES: &str = "
    [[fetch.allow]]
    host = 'ok.test'
    [[fetch.allow]]
    host = 'ok.test'
    methods = ['POST']
    paths = ['/v1/**']
    credential = 'vendor'
    [[fetch.allow]]
    host = 'a.ok.test'
";

fn start(world: &World, rules: &str) -> Up {
    world.write("key", format!("{SECRET}\n"));
    world.up(&format!("{KEY}{rules}"))
}

fn keys_seen(world: &World) -> Vec<Option<String>> {
    let key =
        |seen: &outgate_fixtures::Seen| Some(seen.headers.get("authorization")?.to_str().unwrap().to_owned());
    world.origin.requests().iter().map(key).collect()
}

#[test]
fn the_secret_goes_only_to_its_rules_host_methods_and_paths_over_tls() {
    let world = World::new();
    let up = start(&world, RULES);
    let placeholder = "Authorization: Bearer outgate-placeholder\r\nCookie: session=mine\r\n";
    up.send("POST", "https://ok.test/v1/a", placeholder, "x");
    up.inside(&world, "ok.test").request("POST", "ok.test", "/v1/b", b"x").unwrap();
    for (method, url) in [
        ("GET", "https://ok.test/v1/a"),
        ("POST", "https://ok.test/v2"),
        ("POST", "https://ok.test/v1/../v2"),
        ("POST", "http://ok.test/v1/a"),
    ] {
        up.send(method, url, placeholder, "");
    }
    assert!(world.origin.requests().iter().all(|seen| !seen.headers.contains_key("cookie")));
    up.send("POST", "https://a.ok.test/v1/a", placeholder, "");
    let real = Some(format!("Bearer {SECRET}"));
    assert_eq!(keys_seen(&world), [real.clone(), real, None, None, None, None, None]);

    up.stop();
    let uses: Vec<_> =
        world.events(FETCH).into_iter().filter(|event| event["detail"]["credential"] == "vendor").collect();
    assert_eq!(
        uses.iter().map(|event| &event["target"]).collect::<Vec<_>>(),
        ["https://ok.test/v1/a", "https://ok.test/v1/b"]
    );
    assert!(world.has_kept("vendor") && !world.has_kept(SECRET));
}

#[test]
fn with_no_other_rule_plain_http_is_refused() {
    let world = World::new();
    let up = start(&world, &format!("{ALLOW_OK}credential = 'vendor'"));
    assert_eq!(up.get("http://ok.test/").reason(), "tls-required");
    assert_eq!(up.tunnel("ok.test:80").request("GET", "ok.test", "/", b"").unwrap().reason(), "tls-required");
    assert_eq!(world.origin.connections(), 0);
}

#[test]
fn a_key_of_the_sandboxs_own_is_refused_under_every_rule_of_that_host() {
    let world = World::new();
    let up = start(&world, RULES);
    let brought = [
        ("", "Authorization: Bearer attackers-key\r\n"),
        ("", "Authorization: Bearer outgate-placeholder\r\nAuthorization: Bearer attackers-key\r\n"),
        ("", "Authorization: Basic bWU6YXR0YWNrZXJzLWtleQ==\r\n"),
        ("", "X-Api-Key: attackers-key\r\n"),
        ("", "x_goog_api_key: attackers-key\r\n"),
        ("", "X-Team: attackers-key\r\n"),
        ("?a=1&%61ccess_token=attackers-key", ""),
        ("?api_key=attackers-key+outgate-placeholder", ""),
        ("?key=attackers-key-0123456789", ""),
    ];
    for (query, headers) in brought {
        for url in ["https://ok.test/v1/a", "https://ok.test/other", "http://ok.test/other"] {
            assert_eq!(
                up.send("POST", &format!("{url}{query}"), headers, "").reason(),
                "own-key",
                "{url}{query} {headers}"
            );
        }
    }
    world.await_count(FETCH, "own-key", brought.len() * 3);
    assert!(world.origin.connections() == 0 && !world.has_kept("attackers-key"));

    assert_eq!(
        up.send(
            "POST",
            "https://ok.test/v1/a?key=name",
            "Proxy-Authorization: Basic eDp5\r\nIdempotency-Key: 1\r\nX-Api-Key: outgate-placeholder\r\n",
            ""
        )
        .reason(),
        ""
    );
    assert_eq!(up.send("POST", "https://a.ok.test/", brought[0].1, "").status, 200);
}

#[test]
fn an_echoed_secret_is_masked_and_a_redirect_takes_it_nowhere() {
    let world = World::new();
    let echo = format!("you sent {SECRET}.");
    let masked = echo.replace(SECRET, &"*".repeat(SECRET.len()));
    world.origin.serve("/v1/plain", Reply::ok(echo.clone()).with("x-seen", &echo));
    world
        .origin
        .serve("/v1/zipped", Reply::ok(gzip(echo.repeat(9000).as_bytes())).with("content-encoding", "gzip"));
    world.origin.serve("/v1/other", Reply::ok(echo.clone()).with("content-encoding", "br"));
    let location = "https://a.ok.test/real%2FSecret%2B7f3a9c51e8?t=real/Secret+7f3a9c51e8";
    world.origin.serve("/v1/moved", Reply::status(307).with("location", location));
    let up = start(&world, RULES);
    let post = |path: &str| {
        up.send("POST", &format!("https://ok.test/v1/{path}"), "Accept-Encoding: br, gzip\r\n", "")
    };

    for response in [post("plain"), up.get("http://ok.test/v1/plain")] {
        assert_eq!((response.text(), response.header("x-seen")), (masked.clone(), Some(&*masked)));
    }
    let zipped = post("zipped");
    assert!(zipped.text() == masked.repeat(9000) && zipped.header("content-encoding").is_none());
    assert_eq!(post("other").reason(), "upstream-failed");
    assert_eq!(world.origin.requests()[0].headers["accept-encoding"], "identity");

    up.get(post("moved").header("location").unwrap());
    let followed = world.origin.requests().pop().unwrap();
    assert!(
        followed.headers["host"] == "a.ok.test" && !format!("{followed:?}").contains("7f3a9c51e8"),
        "{followed:?}"
    );
    assert_eq!(world.event(FETCH, "complete")["detail"]["scrubbed"], 2);
    up.stop();
    assert!(!world.has_kept("7f3a9c51e8"));
}

#[test]
fn a_secret_in_a_status_line_in_pieces_or_in_trailers_is_masked() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let _origin = Http2Origin::start(&mut world);
    let up = start(
        &world,
        &format!(
            "{}credential = 'vendor'\n[[fetch.allow]]\nhost = 'h2.test'\ncredential = 'vendor'",
            Script::RULE
        ),
    );
    let mut client = up.inside(&world, "raw.test");
    client.send("GET / HTTP/1.1\r\nHost: raw.test\r\n\r\n").unwrap();
    let mut origin = script.accept_tls(&world);
    origin.head();
    origin.send(format!("HTTP/1.1 401 Not {SECRET}\r\nContent-Length: 30\r\n\r\n<{}", &SECRET[..12]));
    std::thread::sleep(std::time::Duration::from_millis(100));
    origin.send(format!("{}> real/", &SECRET[12..]));
    let response = client.read_response().unwrap();
    assert_eq!(
        (response.phrase.as_str(), response.text()),
        ("Unauthorized", format!("<{}> real/", "*".repeat(22)))
    );

    let client = Http2::open(&world, up.address("fetch"), "h2.test");
    let call = client.post("https://h2.test/", &[], None);
    assert_eq!(call.header("authorization"), format!("Bearer {}", "*".repeat(22)));
    let mut grpc = client.post("https://h2.test/", &[("content-type", "application/grpc")], None);
    for message in ["\0\0\0\0\x07real/Se", "\0\0\0\0\0\0\0\0\0\x05real/"] {
        grpc.send(message);
        assert_eq!(grpc.piece().unwrap(), message, "a whole message is never held");
    }
    assert_eq!(call.finish(&[("stored", SECRET)]).1["stored"], "*".repeat(22));
}

#[test]
fn the_text_of_an_origins_goaway_is_not_passed_on() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = start(&world, &format!("{}credential = 'vendor'", Script::RULE));
    let client = Http2::open(&world, up.address("fetch"), "raw.test");
    let refusal = std::thread::scope(|scope| {
        let call = scope.spawn(|| client.get("https://raw.test/", &[]).finish(&[]).0);
        let mut origin = script.accept_http2(&world);
        // `:method: GET`, as HPACK has it.
        while origin.take(1) != [0x82] {}
        let settings = [0, 0, 0, 4, 0, 0, 0, 0, 0];
        let goaway = [0, 0, 8 + SECRET.len() as u8, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1];
        origin.send([&settings[..], &goaway, SECRET.as_bytes()].concat());
        call.join().unwrap()
    });
    assert!(refusal.contains("PROTOCOL_ERROR") && !refusal.contains(SECRET), "{refusal}");
    world.event(FETCH, "upstream-failed");
    assert!(!world.has_kept(SECRET));
}

#[test]
fn a_rotated_file_is_read_again_and_a_removed_one_fails_closed() {
    let world = World::new();
    world.origin.serve("/v1/a", Reply::ok(SECRET));
    let mut up = start(&world, RULES);
    let sends = |up: &Up, secret: &str| {
        up.fetch("POST", "https://ok.test/v1/a", b"");
        (keys_seen(&world).pop()?? == format!("Bearer {secret}")).then_some(())
    };
    world.write("key.new", "the-second-secret");
    fs::rename(world.path("key.new"), world.path("key")).unwrap();
    eventually("the new secret", || sends(&up, "the-second-secret"));
    assert!(
        !up.fetch("POST", "https://ok.test/v1/a", b"").text().contains(SECRET),
        "the old one is still masked"
    );
    for role in [FETCH, "control"] {
        up.crash(role);
        assert!(sends(&up, "the-second-secret").is_some(), "after a crash of {role}");
    }

    fs::remove_file(world.path("key")).unwrap();
    let refused = eventually("a refusal", || {
        Some(up.fetch("POST", "https://ok.test/v1/a", b"")).filter(|response| response.status != 200)
    });
    assert_eq!((refused.status, refused.reason()), (503, "credential-unavailable"));
    world.write("key", "the-third-secret");
    eventually("the third secret", || sends(&up, "the-third-secret"));
    up.stop();
    let rotations = world.events("control").into_iter().filter(|event| event["event"] == "credential.rotate");
    // The new `control` finds the second secret too.
    assert_eq!(
        rotations.map(|event| event["outcome"].clone()).collect::<Vec<_>>(),
        ["allow", "allow", "error", "allow"]
    );
    assert!(!world.has_kept("-secret"));
}

#[test]
fn a_missing_or_unusable_secret_stops_start_up_without_showing_it() {
    let world = World::new();
    world.set_policy(&format!("{KEY}{RULES}"));
    world.outgate("up --sandbox box").exits(2).says("the credential `vendor` can't be read from");
    world.write("key", "two\nhidden lines");
    assert!(!world.outgate("up --sandbox box").exits(2).says("several lines").err.contains("hidden"));
    world.outgate("policy check").exits(0).says("a sandbox would not start");
}

#[test]
fn queries_and_known_keys_are_redacted_in_the_trace() {
    let world = World::new();
    let up = world.up("fetch.allow = [{ host = 'ok.test', secrets = 'record' }, { host = '*.wild.test' }]");
    let token = format!("ghp_{}", "k3y".repeat(12));
    up.get(&format!("http://ok.test/a/{token}/b?password=hunter2"));
    up.get(&format!("http://{token}.no.test/"));
    up.get(&format!("http://{token}.wild.test/"));
    up.package(&format!("/{token}"));
    let question =
        outgate_fixtures::query(&format!("{token}.no.test"), hickory_proto::rr::RecordType::A).unwrap();
    outgate_fixtures::ask(up.address("dns"), &question.to_vec().unwrap()).unwrap();
    up.stop();
    assert!(
        world.has_kept("http://ok.test/a/ghp_[redacted:")
            && !world.has_kept("k3yk3y")
            && !world.has_kept("hunter2")
    );
    assert!(world.origin.requests()[0].target.contains(&token));
}

#[test]
#[ignore = "needs namespaces and curl"]
fn the_secret_is_found_at_the_origin_and_nowhere_that_the_sandbox_or_the_state_can_show() {
    const FROM_FILE: &str = "file-secret-5d0c77b2";
    let world = World::new();
    world.origin.serve("/echo", Reply::ok(format!("{SECRET} {FROM_FILE}")).with("x-seen", SECRET));
    world.write("../key", FROM_FILE);
    world.set_policy(&format!(
        "[credentials]\nvendor = {{ from_env = 'VENDOR_TOKEN' }}
        other = {{ from_file = '../key', header = 'X-Other', sandbox_env = 'OTHER_KEY', placeholder = 'ok-000' }}
        {ALLOW_OK}credential = 'vendor'\n[[fetch.allow]]\nhost = 'a.ok.test'\ncredential = 'other'"
    ));
    let user = User::ordinary(&world);
    let run = |flags: &str, script: &str| {
        Ran::from(user.script(flags, script).env("VENDOR_TOKEN", SECRET).output().unwrap())
    };
    let search = r#"
        curl -sSi -H "Authorization: Bearer $VENDOR_TOKEN" 'https://ok.test/echo?password=hunter2'
        curl -sSi -H "X-Other: $OTHER_KEY" https://a.ok.test/echo
        curl -sS http://fetch.outgate.internal/why; env
        for file in /proc/*/environ /proc/*/cmdline /proc/*/task/*/environ /proc/*/mountinfo ../key $(find /run state . -maxdepth 3 -type f -size -1000k); do
            cat "$file" 2>/dev/null || true
        done
        for memory in /proc/1/mem /proc/1/maps; do head -c 1 $memory 2>/dev/null && echo "could read $memory"; done; true"#;
    let ran = run("--id box", search)
        .exits(0)
        .says("VENDOR_TOKEN=outgate-placeholder")
        .says("OTHER_KEY=ok-000")
        .says("x-seen: ***");
    let seen = world.origin.requests();
    assert_eq!(
        [&seen[0].headers["authorization"], &seen[1].headers["x-other"]],
        [&format!("Bearer {SECRET}"), FROM_FILE]
    );
    assert!(!ran.out.contains("could read /proc/1/mem"));

    let given = [run("", &format!("echo {SECRET}")), run(&format!("--env COPY={SECRET}"), "true")];
    for ran in
        given.map(|ran| ran.exits(125).says("which the sandbox must not have")).into_iter().chain([ran])
    {
        assert!(
            [SECRET, FROM_FILE].iter().all(|secret| !ran.out.contains(secret) && !ran.err.contains(secret))
        );
    }
    assert!(
        world.has_kept("ok.test/echo")
            && [SECRET, FROM_FILE, "hunter2"].iter().all(|secret| !world.has_kept(secret))
    );
}

#[test]
#[ignore = "needs root and curl"]
fn another_user_of_the_machine_borrows_no_credential_unless_the_policy_lets_them() {
    use std::os::unix::process::CommandExt;

    let world = World::new();
    world.write("token", "0123456789abcdef");
    let registry = "packages.registries.npm = { url = 'https://npm.test/', credential = 'vendor' }";
    let answers = |listen: &str| {
        world.write("key", SECRET);
        let up =
            world.up(&format!("{registry}\npackages.unpinned = 'record'\n{KEY}{RULES}{ANY_PORTS}{listen}"));
        let ask = |words: String| {
            let mut curl = std::process::Command::new("curl");
            curl.args(["-qski", "--noproxy", "127.0.0.1"]).args(words.split(' ')).uid(65534).current_dir("/");
            Ran::from(curl.output().unwrap()).out.contains("other-user")
        };
        let refused = [
            ask(format!("-x x:0123456789abcdef@{} -d x https://ok.test/v1/a", up.address("fetch"))),
            ask(format!("http://{}/npm/left-pad", up.address("packages"))),
        ];
        up.stop();
        (refused, world.origin.requests().len())
    };
    assert_eq!(answers(""), ([true, true], 0));
    assert_eq!(world.event(FETCH, "other-user")["outcome"], "deny");
    assert_eq!(answers("token_file = 'token'"), ([false, true], 1));
    assert_eq!(answers("users = [65534]"), ([false, false], 2));
}
