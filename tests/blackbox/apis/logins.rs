//! Credentials where APIs take them, and the tickets of two-step logins.

use super::*;

const SECRET: &str = "real/Secret+7f3a9c51e8";

fn start(world: &World, credential: &str, rules: &str) -> Up {
    world.write("key", SECRET);
    world.up(&format!("[credentials.key]\nfrom_file = 'key'\n{credential}\n{rules}\ncredential = 'key'"))
}

fn last_key(world: &World) -> String {
    world.origin.requests().pop().unwrap().headers["authorization"].to_str().unwrap().to_owned()
}

#[test]
fn a_key_goes_into_its_parameter_and_no_placeholder_reaches_an_origin() {
    let world = World::new();
    world.origin.answer("/echo", |seen| Reply::ok(seen.target.clone()));
    let up = start(
        &world,
        "query = 'api_key'\nother_keys = ['token']",
        &format!("[[fetch.allow]]\nhost = 'a.ok.test'\n{RULE}"),
    );
    for query in ["q=a%20b", "api_key=outgate-placeholder&q=a%20b&api%5Fkey="] {
        let echoed = up.get(&format!("https://ok.test/echo?{query}")).text();
        assert!(echoed.starts_with("/echo?api_key=****"), "{echoed}");
        let seen = world.origin.requests().pop().unwrap();
        assert_eq!(seen.target, "/echo?api_key=real%2FSecret%2B7f3a9c51e8&q=a%20b");
        assert!(!seen.headers.contains_key("authorization"));
    }
    for url in [
        "ok.test/?token=outgate-placeholder",
        "ok.test/?q=outgate%2Dplaceholder",
        "a.ok.test/botoutgate-placeholder/send",
    ] {
        assert_eq!(up.get(&format!("https://{url}")).reason(), "placeholder-misplaced", "{url}");
    }
    assert_eq!(up.get("https://ok.test/?api_key=another").reason(), "own-key");
    up.send("GET", "https://a.ok.test/", "X-Login: user outgate-placeholder\r\nX-Other: kept\r\n", "");
    let seen = world.origin.requests().pop().unwrap();
    assert!(!seen.headers.contains_key("x-login") && seen.headers.contains_key("x-other"));
    assert_eq!(details(&world, "fetch.request").pop().unwrap()["dropped_headers"], json!(["x-login"]));
    up.stop();
    assert!(!world.has_kept("7f3a9c51e8"));
}

#[test]
fn a_header_is_spelt_as_the_policy_has_it_and_goes_over_plain_http_only_where_that_is_set() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = start(&world, "header = 'x-API-key'", Script::RULE);
    assert_eq!(up.get("http://raw.test/").reason(), "tls-required");
    up.stop();
    let up = start(&world, "header = 'x-API-key'", &format!("{}credential_over_http = true", Script::RULE));
    let mut client = up.open("fetch");
    client.send("GET /a<b HTTP/1.1\r\nHost: raw.test\r\nX-Api-Key: outgate-placeholder\r\n\r\n").unwrap();
    let head = script.accept().head();
    assert!(
        head.starts_with("GET /a<b ") && head.contains(&format!("\r\nx-API-key: {SECRET}\r\n")),
        "{head}"
    );
}

#[test]
fn a_credential_goes_over_plain_http_through_no_parent_proxy() {
    let mut world = World::new();
    world.upstream = format!("proxy = 'http://{}'", world.canary.address);
    world.nameserver.set("far.test", &[[127, 0, 0, 9].into()]);
    let up = start(
        &world,
        "",
        "[[fetch.allow]]\nhost = 'far.test'\naddresses = ['127.0.0.9/32']\ncredential_over_http = true",
    );
    assert_eq!(up.get("http://far.test/").reason(), "tls-required");
    assert!(world.canary.requests().is_empty());
}

#[test]
fn an_lfs_ticket_holds_for_its_own_url_and_its_own_sandbox() {
    let world = World::new();
    let action = |path: &str| json!({ "href": format!("https://ok.test{path}"), "header": { "Authorization": "Bearer issued" } });
    let batch = |path| json_reply(&json!({ "objects": [{ "actions": { "download": action(path) } }] }));
    world.origin.serve("/a.git/info/lfs/objects/batch", batch("/object"));
    world.origin.serve("/planted", batch("/other"));
    world.write("key", SECRET);
    let up = world.appliance(&format!("credentials.key.from_file = 'key'\n{RULE}credential = 'key'"));
    world.open(1, "a");
    world.open(2, "b");
    let get = |machine, path: &str| {
        up.from(machine).send(
            "GET",
            &format!("https://ok.test{path}"),
            "Authorization: Bearer issued\r\n",
            "",
        )
    };
    assert_eq!(get(1, "/object").reason(), "own-key");
    for path in ["/a.git/info/lfs/objects/batch", "/planted"] {
        post(up.from(1), path, &json!({}));
    }
    assert_eq!((get(1, "/object").reason(), last_key(&world).as_str()), ("", "Bearer issued"));
    assert_eq!([get(1, "/other").reason(), get(2, "/object").reason()], ["own-key"; 2]);
}

#[test]
fn a_bearer_token_is_taken_only_from_the_service_that_the_host_names() {
    let world = World::new();
    world.origin.serve(
        "/v2/",
        Reply::status(401).with("www-authenticate", "Bearer realm=\"https://ok.test/token\",service=\"a\""),
    );
    world.origin.serve("/token", json_reply(&json!({ "token": "issued" })));
    world.origin.serve("/planted", json_reply(&json!({ "token": "planted" })));
    let up = start(&world, "username = 'bot'", RULE);
    for path in ["/v2/", "/token?scope=a", "/planted"] {
        up.get(&format!("https://ok.test{path}"));
    }
    let get =
        |token: &str| up.send("GET", "https://ok.test/", &format!("Authorization: Bearer {token}\r\n"), "");
    assert_eq!((get("issued").status, last_key(&world).as_str()), (200, "Bearer issued"));
    assert_eq!(get("planted").reason(), "own-key");
}
