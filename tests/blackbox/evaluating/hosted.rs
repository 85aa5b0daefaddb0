//! The listeners with TLS, for a sandbox on another machine that has only a token.

use base64::Engine;
use outgate_fixtures::Connection;

use super::*;

const TLS: &str = "[listen.tls]\nname = 'gate.test'\nfetch = '127.0.0.1:0'\nupload = '127.0.0.1:0'\n";

fn tls_address(up: &Up, broker: &str) -> std::net::SocketAddr {
    up.ready["tls"][broker].as_str().unwrap().parse().unwrap()
}

fn open_with_token(world: &World) -> String {
    world.outgate("sandbox open --id box --json").exits(0).rows()[0]["token"].as_str().unwrap().to_owned()
}

#[test]
fn the_tls_port_serves_a_token_and_never_an_address_or_plain_text() {
    let world = World::new();
    let up = world.appliance(&format!("{ALLOW_OK}{ANY_PORTS}{TLS}"));
    let token = open_with_token(&world);
    world.open(1, "by-address");
    let request = |token: &str| {
        let pair = base64::prelude::BASE64_STANDARD.encode(format!("sandbox:{token}"));
        format!("GET http://ok.test/ HTTP/1.1\r\nHost: ok.test\r\nProxy-Authorization: Basic {pair}\r\n\r\n")
    };
    let connect = || Connection::open_from(address_of(1), tls_address(&up, "fetch")).unwrap();
    let answer = |mut connection: Connection, request: &str| {
        connection.send(request).and_then(|()| connection.read_response())
    };
    let secure = || connect().start_tls("gate.test", &world.broker_authority()).unwrap();
    assert_eq!(answer(secure(), &request(&token)).unwrap().text(), "hello");
    assert_eq!(answer(secure(), &request("wrong")).unwrap().status, 407);
    assert_eq!(
        answer(secure(), "GET http://ok.test/ HTTP/1.1\r\nHost: ok.test\r\n\r\n").unwrap().status,
        407
    );
    assert!(!answer(connect(), &request(&token)).is_ok_and(|response| response.status == 200));
    assert_eq!(world.origin.requests().len(), 1);
    assert_eq!(world.close(ID)["hosts"], json!(["ok.test"]));
}

#[test]
fn a_table_that_cannot_work_says_what_it_lacks() {
    let world = World::new();
    for (table, says) in [
        ("[listen.tls]\nname = 'gate.test'\n".to_owned(), "has no port"),
        (format!("{TLS}key = 'a.key'\n"), "go together"),
    ] {
        world.set_policy(&format!("{ANY_PORTS}{table}"));
        world.outgate("policy check").exits(2).says(says);
    }
    world.set_policy(&format!("{ANY_PORTS}{TLS}key = 'a.key'\ncertificate = 'a.pem'\n"));
    world.outgate("up").exits(2).says("a.pem");
}

#[test]
#[ignore = "needs curl, git, and python3 with venv and requests"]
fn stock_clients_work_through_the_tls_ports_with_the_variables_of_env() {
    let mut world = World::new();
    let (name, bytes) = wheel("tidy", "1.0", &[]);
    let sha256 = world.registry.add_python_file("tidy", &name, &bytes);
    world.write("requirements.txt", format!("tidy==1.0 --hash=sha256:{sha256}"));
    let policy = |[fetch, packages, upload]: [String; 3]| {
        let tls = format!(
            "[listen.tls]\nname = '127.0.0.1'\nfetch = '{fetch}'\npackages = '{packages}'\nupload = '{upload}'\n"
        );
        let listen = "[listen]\ndns = '127.0.0.1:1'\nfetch = '127.0.0.1:2'\npackages = '127.0.0.1:3'\nupload = '127.0.0.1:4'\n";
        let listen = if fetch.ends_with(":0") { ANY_PORTS } else { listen };
        format!("{ALLOW_OK}[upload]\n[packages]\nlockfiles = ['requirements.txt']\n{REGISTRIES}{listen}{tls}")
    };
    let brokers = ["fetch", "packages", "upload"];
    let up = world.appliance(&policy(brokers.map(|_| "127.0.0.1:0".to_owned())));
    world.write("token", open_with_token(&world));
    world.set_policy(&policy(brokers.map(|broker| tls_address(&up, broker).to_string())));
    let variables = world.outgate("env --token-file token").exits(0).out;
    let script = format!(
        "{variables}
        curl -sSf https://ok.test/ > page
        /usr/bin/python3 -c 'import requests; assert requests.get(\"https://ok.test/\").text == \"hello\"'
        git ls-remote https://ok.test/none.git 2>&1 | grep -q 'not found'
        /usr/bin/python3 -m venv venv; venv/bin/pip install --quiet -r requirements.txt
        curl -sSf -T page \"$OUTGATE_UPLOAD_URL\""
    );
    let mut shell = std::process::Command::new("sh");
    shell.args(["-exc", &script]).current_dir(world.path("")).env_clear().env("PATH", "/usr/bin:/bin");
    Ran::from(shell.env("HOME", world.root()).output().unwrap()).exits(0);
    let receipt = world.close(ID);
    assert_eq!(json!([receipt["artifacts"][0]["name"], receipt["hosts"]]), json!(["page", ["ok.test"]]));
    assert_eq!(receipt["packages"].as_array().unwrap().len(), 1);
}

#[test]
fn no_reload_takes_the_token_from_the_tls_port_of_one_sandbox() {
    let world = World::new();
    world.write("token", "0123456789abcdef0123");
    let tls = "[listen.tls]\nname = 'gate.test'\nfetch = '127.0.0.1:0'\n";
    let _up = world.up(&format!("{ALLOW_OK}{ANY_PORTS}token_file = 'token'\n{tls}"));
    world.set_policy(&format!("{ALLOW_OK}{ANY_PORTS}{tls}"));
    world.outgate("policy reload").exits(2).says("listen.token_file");
}
