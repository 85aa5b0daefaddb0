//! Secrets in what a sandbox sends.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outgate_secrets::fingerprint_of;
use serde_json::{Value, json};

use super::websocket::{AGREE, ASK};
use crate::support::*;

const PLANTED: &str = "decoy-7f3a9c51e8-answer";

fn jwt() -> String {
    format!("eyJ{0}.eyJ{0}.{0}", &token()[4..])
}

fn secrets_of(world: &World) -> Vec<Value> {
    let lists =
        world.events(FETCH).into_iter().filter_map(|event| event["detail"]["secrets"].as_array().cloned());
    lists.flatten().collect()
}

fn receipt(world: &World) -> Value {
    world.outgate("sandbox receipt box").exits(0).rows().remove(0)["receipt"].take()
}

/// A client's frame, masked.
fn message(flags: u8, text: &str) -> Vec<u8> {
    let mask = [0x37, 0xfa, 0x21, 0x3d];
    let masked = text.bytes().zip(mask.iter().cycle()).map(|(byte, mask)| byte ^ mask);
    [flags, 0x80 | text.len() as u8].into_iter().chain(mask).chain(masked).collect()
}

#[test]
fn a_secret_anywhere_in_a_request_is_refused_and_the_trace_has_only_its_fingerprint() {
    let world = World::new();
    let up = world.up(ALLOW_OK);
    let token = token();
    let attempts = [
        (format!("/{token}"), String::new(), Vec::new(), "url"),
        (format!("/?token={token}"), String::new(), Vec::new(), "url"),
        (format!("/?q={}", hex::encode(&token)), String::new(), Vec::new(), "url"),
        (format!("/?X-Amz-Signature=1&data={token}"), String::new(), Vec::new(), "url"),
        ("/".to_owned(), format!("X-Debug: {token}\r\n"), Vec::new(), "header x-debug"),
        ("/".to_owned(), format!("X-Api-Key: {token}\r\n"), Vec::new(), "header x-api-key"),
        ("/".to_owned(), format!("Referer: https://ok.test/?t={token}\r\n"), Vec::new(), "header referer"),
        ("/".to_owned(), String::new(), format!("{{\"a\":\"{}\"}}", STANDARD.encode(&token)).into(), "body"),
        ("/".to_owned(), "Content-Encoding: gzip\r\n".to_owned(), gzip(token.as_bytes()), "body"),
        (
            "/".to_owned(),
            String::new(),
            [&b"--form\r\n\r\n"[..], &tar_gz(&[(".env", &token)])].concat(),
            "body",
        ),
        ("/".to_owned(), String::new(), format!("grant_type=x&assertion={token}").into(), "body"),
    ];
    for (target, headers, body, _) in &attempts {
        let refusal = up.send("POST", &format!("https://ok.test{target}"), headers, body);
        assert_eq!((refusal.status, refusal.reason()), (403, "secret-in-request"), "{target} {headers}");
        assert!(refusal.text().contains("secrets = \\\"record\\\"") && !refusal.text().contains(&token));
    }
    assert!(world.origin.requests().iter().all(|seen| seen.body.is_empty()));
    assert_eq!(up.send("POST", "https://ok.test/?token=none", "X-Debug: 1\r\n", "nothing here").status, 200);
    up.stop();

    let noted =
        |secret: &Value| json!([secret["kind"], secret["fingerprint"], secret["place"], secret["action"]]);
    let expected = attempts
        .iter()
        .map(|(.., place)| json!(["github-token", fingerprint_of(token.as_bytes()), place, "refused"]));
    assert_eq!(Vec::from_iter(secrets_of(&world).iter().map(noted)), Vec::from_iter(expected));
    assert!(!world.has_kept(&token));
    assert_eq!(receipt(&world)["counts"]["secrets"], attempts.len());
}

#[test]
fn a_login_to_that_host_and_a_doubtful_match_are_recorded_and_pass() {
    let world = World::new();
    let up = world.up(ALLOW_OK);
    let (token, random) = (token(), &token()[4..]);
    let key_id = format!("ASIA{}", &random[..16].to_uppercase());
    let logins = [
        ("/".to_owned(), format!("Authorization: Bearer {token}\r\n"), String::new()),
        (
            "/".to_owned(),
            format!("Authorization: Basic {}\r\n", STANDARD.encode(format!("me:{token}"))),
            String::new(),
        ),
        ("/".to_owned(), format!("Cookie: a=1; session={}\r\n", jwt()), String::new()),
        ("/".to_owned(), format!("x-api-key: sk-ant-api03-{random}\r\n"), String::new()),
        ("/".to_owned(), format!("PRIVATE-TOKEN: glpat-{random}\r\n"), String::new()),
        (format!("/?AWSAccessKeyId={key_id}&Expires=1&Signature=a"), String::new(), String::new()),
        (
            format!("/?X-Amz-Credential={key_id}%2F20260101%2Feu%2Fs3&X-Amz-Signature=a"),
            String::new(),
            String::new(),
        ),
        (format!("/?sp=r&jwt={}", jwt()), String::new(), String::new()),
        (format!("/?key=AIzaSy{}", &random[..33]), String::new(), String::new()),
        ("/".to_owned(), String::new(), format!("grant_type=jwt-bearer&assertion={}", jwt())),
        (format!("/?t={}", jwt()), String::new(), String::new()),
        ("/".to_owned(), format!("DPoP: {}\r\n", jwt()), String::new()),
        ("/".to_owned(), String::new(), format!(r#"{{"role": "ci", "jwt": "{}"}}"#, jwt())),
        ("/".to_owned(), String::new(), format!("Action=Assume&WebIdentityToken={}", jwt())),
        ("/".to_owned(), String::new(), format!("grant_type=password&password={token}")),
        ("/".to_owned(), String::new(), "user=me&password=Summer2026".to_owned()),
    ];
    for (target, headers, body) in &logins {
        assert_eq!(
            up.send("POST", &format!("https://ok.test{target}"), headers, body).status,
            200,
            "{target} {headers}"
        );
    }
    let actions = Vec::from_iter(secrets_of(&world).iter().map(|secret| secret["action"].to_string()));
    assert_eq!(actions, [&["\"login\""; 15][..], &["\"recorded\""]].concat());
    assert_eq!(
        up.send("POST", "https://ok.test/", &logins[0].1, format!("note={}", jwt())).reason(),
        "secret-in-request"
    );
    up.stop();
    assert!(!world.has_kept(random) && !world.has_kept("Summer2026"));
}

#[test]
fn a_providers_token_in_a_field_is_a_login_only_to_a_host_of_that_name() {
    let mut world = World::new();
    world.routes = format!("'gitlab.test:80' = '{}'\n", world.origin.address);
    let up = world.up("fetch.allow = [{ host = 'ok.test' }, { host = 'gitlab.test' }]");
    let token = format!("glptt-{}", &token()[4..]);
    let reason =
        |host: &str, body: String| up.send("POST", &format!("http://{host}/"), "", body).reason().to_owned();
    assert_eq!(reason("gitlab.test", format!("ref=main&token={token}")), "");
    let settings_file = format!("{{\n  \"access_token\": \"{}\"\n}}", jwt());
    for (host, body) in [
        ("ok.test", format!("ref=main&token={token}")),
        ("gitlab.test", format!("title={token}")),
        ("ok.test", settings_file),
    ] {
        assert_eq!(reason(host, body.clone()), "secret-in-request", "{host} {body}");
    }
}

#[test]
fn a_planted_value_stays_out_of_every_refusals_text() {
    let world = World::new();
    let up = world.up(&format!("tripwires.values.key = '{PLANTED}'\n{ALLOW_OK}"));
    assert_eq!(up.get(&format!("http://{PLANTED}.no.test/")).status, 403);
    assert_eq!(up.connect(&format!("{PLANTED}.no.test:443")).0.status, 403);
    assert_eq!(up.send("GET", "https://ok.test/", &format!("{PLANTED}: 1\r\n"), "").status, 403);
    let question = outgate_fixtures::query(&format!("{PLANTED}.no.test"), hickory_proto::rr::RecordType::A);
    outgate_fixtures::ask(up.address("dns"), &question.unwrap().to_vec().unwrap()).unwrap();
    up.stop();
    assert!(world.has_kept("].no.test") && !world.has_kept(PLANTED));
}

#[test]
fn a_rule_with_a_credential_records_and_each_rule_can_say_otherwise() {
    let world = World::new();
    let placeholder = format!("sk-ant-api03-{}", &token()[4..]);
    world.write("key", "the-real-secret");
    let up = world.up(&format!(
        "credentials.key = {{ from_file = 'key', placeholder = '{placeholder}' }}
        fetch.allow = [
            {{ host = 'ok.test', paths = ['/strict'], credential = 'key', secrets = 'refuse' }},
            {{ host = 'ok.test', credential = 'key' }},
            {{ host = 'a.ok.test', secrets = 'record' }},
            {{ host = 'b.ok.test', secrets = 'off' }},
        ]"
    ));
    let reason = |url: &str, body: &str| up.send("POST", url, "", body).reason().to_owned();
    assert_eq!(reason("https://ok.test/strict", &placeholder), "");
    let urls = ["https://ok.test/strict", "https://ok.test/", "https://a.ok.test/", "https://b.ok.test/"];
    assert_eq!(urls.map(|url| reason(url, &token())), ["secret-in-request", "", "", ""]);
    up.send("POST", "https://a.ok.test/", "Content-Encoding: br\r\n", "unread");
    up.stop();
    assert_eq!(
        Vec::from_iter(secrets_of(&world).iter().map(|secret| &secret["action"])),
        ["refused", "recorded", "recorded"]
    );
    assert_eq!(
        world.summary()["secrets_sent"],
        json!(["github-token to a.ok.test", "github-token to ok.test"])
    );
    assert!(world.has_kept(r#""not_searched":"br""#));
}

#[test]
fn a_stream_passes_piece_by_piece_until_the_piece_that_completes_a_secret() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let token = token();
    for (key, is_refused) in [("", true), ("secrets = 'record'", false)] {
        let up = world.up(&format!("{}{key}", Script::RULE));
        let mut client = up.inside(&world, "raw.test");
        client.send("POST / HTTP/1.1\r\nHost: raw.test\r\nTransfer-Encoding: chunked\r\n\r\n").unwrap();
        let mut origin = script.accept_tls(&world);
        origin.head();
        let chunk = |text: &str| format!("{:X}\r\n{text}\r\n", text.len());
        for piece in ["first ", &token[..20], &token[20..39]] {
            client.send(chunk(piece)).unwrap();
            assert_eq!(origin.take(chunk(piece).len()), chunk(piece).as_bytes());
        }
        client.send(chunk(&token[39..])).unwrap();
        if is_refused {
            assert_eq!(client.read_response().unwrap().reason(), "secret-in-request");
            assert_eq!(origin.rest(), b"");
            assert_eq!(
                world.event(FETCH, "secret-in-request")["detail"]["secrets"][0]["kind"],
                "github-token"
            );
        } else {
            origin.take(chunk("x").len());
            assert_eq!(
                world.events(FETCH).pop().unwrap()["event"],
                "fetch.secret",
                "it is recorded before it leaves"
            );
        }
        drop((client, origin));
        up.stop();
    }
    assert_eq!(receipt(&world)["counts"]["secrets"], 2);
}

#[test]
fn a_large_body_and_a_gzip_bomb_are_searched_to_their_ends_in_bounded_memory() {
    let world = World::new();
    let up = world.up(ALLOW_OK);
    let status = || std::fs::read_to_string(format!("/proc/{}/status", up.pid(FETCH))).unwrap();
    let peak_kib = || {
        status().split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<u64>().unwrap()
    };
    assert_eq!(up.send("POST", "https://ok.test/", "", "warm").status, 200);
    let before = peak_kib();
    let bomb = [gzip(&vec![b' '; 8 << 20]).repeat(12), gzip(token().as_bytes())].concat();
    assert_eq!(up.send("POST", "https://ok.test/", "", bomb).reason(), "secret-in-request");
    let large = [&vec![b' '; 48 << 20], token().as_bytes()].concat();
    assert_eq!(up.send("POST", "https://ok.test/", "", large).reason(), "secret-in-request");
    assert!(peak_kib() - before < 24 << 10, "{before} KiB, then {}", peak_kib());
    assert!(world.origin.requests().iter().all(|seen| !seen.body.ends_with(token().as_bytes())));
}

#[test]
fn a_secret_in_an_http2_stream_or_its_trailers_cuts_it() {
    let mut world = World::new();
    let _origin = Http2Origin::start(&mut world);
    let up = world.up(&format!("{ALLOW_OK}[[fetch.allow]]\nhost = 'h2.test'"));
    let client = Http2::open(&world, up.address("fetch"), "h2.test");
    let mut call = client.post("https://h2.test/", &[], None);
    call.send("hello");
    assert_eq!(call.piece().unwrap(), "hello");
    call.send(&token());
    assert_eq!(call.piece(), None);
    world.event(FETCH, "secret-in-request");

    let chunked = "POST http://ok.test/ HTTP/1.1\r\nHost: ok.test\r\nTrailer: X-Note\r\nTransfer-Encoding: chunked\r\n\r\n";
    assert_eq!(
        up.raw("fetch", format!("{chunked}0\r\nX-Note: {}\r\n\r\n", token())).reason(),
        "secret-in-request"
    );
}

#[test]
fn a_host_only_rule_carries_a_websocket_until_a_message_has_a_secret() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(Script::RULE);
    let token = token();
    let in_parts = [message(0x01, &token[..21]), message(0x89, "ping"), message(0x80, &token[21..])].concat();
    for secret in [message(0x81, &token), in_parts, message(0x89, &token)] {
        let mut client = up.inside(&world, "raw.test");
        client.send(ASK).unwrap();
        let mut origin = script.accept_tls(&world);
        assert!(!origin.head().contains("deflate"));
        origin.send(AGREE);
        assert_eq!(client.read_head().unwrap().status, 101);
        let (most, last) = secret.split_at(secret.len() - 1);
        for bytes in [&message(0x81, "hello"), most] {
            client.send(bytes).unwrap();
            assert_eq!(origin.take(bytes.len()), bytes);
        }
        client.send(last).unwrap();
        assert_eq!(origin.rest(), b"");
    }
    world.await_count(FETCH, "secret-in-request", 3);
    assert!(secrets_of(&world).iter().all(|secret| secret["place"] == "message"));
}

#[test]
fn a_planted_value_is_a_tripwire_under_any_rule_and_in_any_place() {
    let world = World::new();
    let up = world.up(&format!(
        "fetch.allow = [{{ host = 'ok.test', secrets = 'off' }}, {{ host = 'a.ok.test' }}]
        [tripwires.values]
        answer = {{ value = '{PLANTED}', except = ['a.ok.test'] }}
        master = {{ value = 'master-{}', stop = true }}
        [upload]",
        &token()[4..]
    ));
    for (url, headers, body) in [
        (format!("https://ok.test/{PLANTED}"), String::new(), String::new()),
        ("https://ok.test/".to_owned(), format!("Authorization: Bearer {PLANTED}\r\n"), String::new()),
        ("http://no.test/".to_owned(), String::new(), STANDARD.encode(PLANTED)),
    ] {
        let refusal = up.send("POST", &url, &headers, body);
        assert_eq!(
            (refusal.reason(), refusal.header("outgate-rule")),
            ("secret-in-request", Some("tripwires.values.answer"))
        );
    }
    assert_eq!(world.origin.connections(), 0);
    assert_eq!(up.send("POST", "https://a.ok.test/", "", PLANTED).status, 200);
    up.put("/notes", PLANTED.as_bytes());
    world.outgate("artifacts show box").says("tripwires.values.answer");

    up.send("POST", "https://a.ok.test/", "", format!("{} master-{}", token(), &token()[4..]));
    assert_eq!(up.get("http://ok.test/").reason(), "sandbox-stopped");
    up.stop();
    assert_eq!(
        receipt(&world)["tripwires"],
        json!({ "tripwires.values.answer": 3, "tripwires.values.master (stop)": 1 })
    );
    assert!(!world.read("state/trace/fetch-broker/box.jsonl").contains(PLANTED));
}

#[test]
fn the_policys_patterns_and_gitleaks_rules_hold_for_requests_and_uploads_whatever_becomes_of_the_file() {
    let world = World::new();
    world.write(
        "rules/base.toml",
        "[[rules]]\nid = 'acme-key'\nregex = '''acme_([a-z]{12})'''\nkeywords = ['acme_']",
    );
    world.write(".gitleaks.toml", "\u{feff}[extend]\r\npath = 'rules/base.toml'\r\n");
    let policy = format!(
        "scan = {{ gitleaks = ['.gitleaks.toml'], patterns.ticket = 'TICKET-[0-9]{{8}}' }}\n{ALLOW_OK}[upload]"
    );
    let up = world.up(&policy);
    world.write("rules/base.toml", "[[rules]]\nid = 'acme-key'\nregex = '''a(?=b)'''");
    for secret in ["acme_qwertzuiopas", "TICKET-12345678"] {
        assert_eq!(up.get(&format!("https://ok.test/{secret}")).reason(), "secret-in-request");
    }
    up.put("/notes", b"see acme_qwertzuiopas");
    up.stop();
    let trace = world.read("state/trace/fetch-broker/box.jsonl");
    assert!(trace.contains("acme-key") && !trace.contains("qwertzuiopas") && !trace.contains("12345678\""));
    world.outgate("artifacts show box").says("acme-key");

    world.outgate("policy check").exits(2).says("the rule `acme-key` has an expression that can't be read");
    std::fs::remove_file(world.path("rules/base.toml")).unwrap();
    world.outgate("policy check").exits(2).says("scan.gitleaks").says("rules/base.toml");
}

#[test]
fn a_token_in_an_uploads_name_stays_out_of_the_trace_and_is_a_finding() {
    let world = World::new();
    let up = world.up("[upload]");
    assert_eq!(up.put(&format!("/logs/{}.txt", token()), b"text").status, 201);
    up.stop();
    assert!(!world.has_kept(&token()));
    world.outgate("artifacts show box").says("github-token").says("its name");
}
