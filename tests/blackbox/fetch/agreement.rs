//! Every entrance, and `policy explain`, give one verdict.

use outgate_fixtures::Connection;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::*;

const HOSTS: &[&str] = &["ok.test", "a.ok.test", "A.ok.test.", "b.ok.test", "no.ok.test", "no.test"];
const PATHS: &[&str] = &[
    "/",
    "/pub/a",
    "/pub/../x",
    "/pub/%2e%2e/x",
    "/PUB//Secret.git/x",
    "/pub/a?api_key=mine",
    "/team/app.git/info/refs?service=git-upload-pack",
    "/team/app.git/info/refs?service=git-receive-pack",
];
const KEYS: &[&str] = &[
    "",
    "methods = ['GET']",
    "paths = ['/pub/**']",
    "methods = ['POST']\npaths = ['/pub/*']",
    "credential = 'key'",
    "paths = ['/pub/**']\ncredential = 'key'",
    "git = { repositories = ['team/*'] }",
    "redirects = ['b.ok.test']",
    "approval = true",
];

fn policy() -> impl Strategy<Value = String> {
    let rule = (
        select(&["ok.test", "a.ok.test", "*.ok.test"][..]),
        select(&["80, 443", "80, 443", "443", "80"][..]),
        select(KEYS),
    )
        .prop_map(|(host, ports, keys)| {
            format!("[[fetch.allow]]\nhost = '{host}'\nports = [{ports}]\n{keys}\n")
        });
    let denies = prop::sample::subsequence(&["no.ok.test", "a.ok.test/pub/secret", "*.test/team"][..], 0..=2);
    (denies, prop::collection::vec(rule, 2..6)).prop_map(|(denies, rules)| {
        format!(
            "[approvals]\nwait = '1ms'\n[credentials.key]\nfrom_file = 'key'\n[fetch]\ndeny = {denies:?}\n{}",
            rules.concat()
        )
    })
}

/// By a proxy request, steered, by CONNECT and by SOCKS5. "allowed" is an answer from an origin.
fn verdicts(world: &World, up: &Up, is_tls: bool, (host, method, path): (&str, &str, &str)) -> [String; 4] {
    let roots = world.broker_authority() + world.authority.pem();
    let (scheme, port) = if is_tls { ("https", 443) } else { ("http", 80) };
    let verdict = |response: outgate_fixtures::Response| {
        Some(response.reason()).filter(|code| !code.is_empty()).unwrap_or("allowed").to_owned()
    };
    let ask = |connection: Connection| {
        let mut connection = if is_tls { connection.start_tls(host, &roots).unwrap() } else { connection };
        verdict(connection.request(method, host, path, b"").unwrap())
    };
    let by_connect = match up.connect(&format!("{host}:{port}")) {
        (response, connection) if response.status == 200 => ask(connection),
        (response, _) => verdict(response),
    };
    let by_socks = match up.socks(host, port) {
        (0, connection) => ask(connection),
        _ => world.events(FETCH).iter().rfind(|event| event["detail"]["entrance"] == "socks").unwrap()["reason"].as_str().unwrap().to_owned(),
    };
    [
        verdict(up.fetch(method, &format!("{scheme}://{host}{path}"), b"")),
        ask(up.open("fetch")),
        by_connect,
        by_socks,
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(4),
        failure_persistence: None,
        cases: 12,
        max_shrink_iters: 50,
        ..Default::default()
    })]

    #[test]
    fn every_entrance_and_explain_give_the_same_verdict(
        tables in policy(),
        requests in prop::collection::vec((any::<bool>(), (select(HOSTS), select(&["GET", "HEAD", "POST"][..]), select(PATHS))), 20),
    ) {
        let world = World::new();
        world.write("key", "the-real-secret");
        let up = world.up(&tables);
        for (is_tls, request @ (host, method, path)) in requests {
            let url = format!("{}://{host}{path}", if is_tls { "https" } else { "http" });
            let explained = world.outgate(&format!("policy explain --json --method {method} {url}")).rows().remove(0);
            let arrived = || world.origin.requests().len() + world.canary.requests().len();
            let before = arrived();
let reason = explained["reason"].as_str().unwrap().replace("approval-pending", "approval-timeout");
            let reason = reason.as_str();
            prop_assert_eq!(verdicts(&world, &up, is_tls, request), [reason; 4], "{} {}", method, url);
            prop_assert_eq!(arrived() - before, if reason == "allowed" { 4 } else { 0 });
        }
    }
}
