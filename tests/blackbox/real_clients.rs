//! Unmodified tools and real packages. `tests/fetch-packages` downloads the packages, and the tests
//! serve them from loopback.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use outgate_fixtures::Reply;
use serde_json::Value;

use crate::support::*;

const SOURCE: &str = env!("CARGO_MANIFEST_DIR");
const LOCKFILES: [&str; 4] = ["outgate/Cargo.lock", "Cargo.lock", "requirements.txt", "package-lock.json"];

/// This project with all its crates, and a small one that needs `itoa`.
fn stock_cargo(world: &mut World) {
    let home =
        std::env::var_os("CARGO_HOME").map_or(std::env::home_dir().unwrap().join(".cargo"), PathBuf::from);
    let cached = |kind: &str, path: String| {
        entries(home.join("registry").join(kind))
            .iter()
            .find_map(|index| fs::read(index.join(&path)).ok())
            .expect(&path)
    };
    let lock: toml::Table = include_str!("../../Cargo.lock").parse().unwrap();
    for package in
        lock["package"].as_array().unwrap().iter().filter(|package| package.get("checksum").is_some())
    {
        let name = package["name"].as_str().unwrap();
        let version = package["version"].as_str().unwrap();
        // cargo keeps an index file's lines between NUL bytes.
        let index = cached("index", format!(".cache/{}", outgate_fixtures::Registry::index_path(name)));
        let mut lines =
            index.split(|byte| *byte == 0).filter_map(|line| serde_json::from_slice::<Value>(line).ok());
        world.registry.add_crate(
            lines.find(|line| line["vers"] == version).unwrap(),
            &cached("cache", format!("{name}-{version}.crate")),
        );
        if name == "itoa" {
            let own = "[[package]]\nname = \"small\"\nversion = \"0.1.0\"\ndependencies = [\"itoa\"]";
            world.write(
                "Cargo.lock",
                format!("version = 4\n[[package]]\n{}{own}\n", toml::to_string(package).unwrap()),
            );
        }
    }
    world.write("Cargo.toml", "[package]\nname = 'small'\nversion = '0.1.0'\nedition = '2021'\n[dependencies]\nitoa = '1'\n[workspace]\nexclude = ['outgate']");
    world.write("src/main.rs", "fn main() { println!(\"built {}\", itoa::Buffer::new().format(42)); }");
    shell(
        &world.path(""),
        &format!(
            "mkdir outgate; tar -C '{SOURCE}' -c --exclude=./target --exclude=./.git . | tar -x -C outgate"
        ),
    );
    // Lets cargo put the lockfile in its own form, so that any later change is a real one.
    shell(&world.path(""), &format!("'{}' metadata --offline --format-version 1 > /dev/null", env!("CARGO")));
}

/// `requests` with its dependencies, and `swapped`, whose file is not the one that was pinned.
fn stock_python(world: &mut World) {
    let mut requirements = String::new();
    for path in entries(downloaded("python")) {
        let file_name = path.file_name().unwrap().to_str().unwrap();
        let [name, version, ..] = file_name.split('-').collect::<Vec<_>>()[..] else { panic!("{file_name}") };
        let sha256 =
            world.registry.add_python_file(&name.replace('_', "-"), file_name, &fs::read(&path).unwrap());
        requirements += &format!("{name}=={version} \\\n    --hash=sha256:{sha256}\n");
    }
    world.write("requirements.txt", requirements);
    let sha256 = world.registry.add_python_file("swapped", "swapped-1.0-py3-none-any.whl", b"as published");
    world.registry.origin.serve("/packages/swapped-1.0-py3-none-any.whl", Reply::ok("back door"));
    world.write("swapped.txt", format!("swapped==1.0 --hash=sha256:{sha256}"));
}

fn stock_npm(world: &mut World) {
    let folder = downloaded("npm");
    let json = |path: PathBuf| {
        serde_json::from_slice::<Value>(&fs::read(path).expect("run tests/fetch-packages")).unwrap()
    };
    for path in json(folder.join("package-lock.json"))["packages"]
        .as_object()
        .unwrap()
        .keys()
        .filter(|path| !path.is_empty())
    {
        let manifest = json(folder.join(path).join("package.json"));
        let stem = manifest["name"].as_str().unwrap().trim_start_matches('@').replace('/', "-");
        let tarball =
            fs::read(folder.join(format!("{stem}-{}.tgz", manifest["version"].as_str().unwrap()))).unwrap();
        world.registry.add_npm(manifest, &tarball);
    }
    for name in ["package.json", "package-lock.json"] {
        world.write(name, fs::read(folder.join(name)).unwrap());
    }
}

fn stock_git(world: &World) {
    let script = "git init -q source; cd source; echo cloned > file; git add file; git -c user.name=test -c user.email=test@ok.test commit -qm one
        git repack -adq; git update-server-info; cd .git; find HEAD info objects -type f > ../../served";
    shell(world.root(), script);
    for path in world.read("../served").lines() {
        world.origin.serve(
            &format!("/repo.git/{path}"),
            Reply::ok(fs::read(world.root().join("source/.git").join(path)).unwrap()),
        );
    }
}

fn stocked() -> World {
    let mut world = World::new();
    stock_cargo(&mut world);
    stock_python(&mut world);
    stock_npm(&mut world);
    stock_git(&world);
    world
}

/// The loopback registries, under the names that `init` finds the unconfigured clients to use.
fn tables(user: &User<'_>) -> String {
    let found = Ran::from(user.outgate("init --json").output().unwrap()).exits(0).rows().remove(0);
    let names = |ecosystem: &str| -> String {
        let registry = found["registries"]
            .as_array()
            .unwrap()
            .iter()
            .find(|registry| registry["name"] == ecosystem)
            .expect(ecosystem);
        let host = registry["url"].as_str().unwrap().split('/').nth(2).unwrap();
        registry["aliases"]
            .as_array()
            .unwrap()
            .iter()
            .map(|alias| format!("{alias}, "))
            .chain([format!("'{host}'")])
            .collect()
    };
    for lockfile in LOCKFILES {
        assert!(found["lockfiles"].as_array().unwrap().contains(&lockfile.into()), "{found}");
    }
    format!(
        "{ALLOW_OK}[upload]\nmax_file = '1MB'\n[packages]\nlockfiles = {:?}\n[packages.registries]
        cargo = {{ url = 'https://cargo.test/index/', aliases = [{}] }}
        pypi = {{ url = 'https://python.test/simple/', aliases = ['files.python.test', {}] }}
        npm = {{ url = 'https://npm.test/', aliases = [{}] }}\n",
        [&LOCKFILES[..], &["swapped.txt"]].concat(),
        names("cargo"),
        names("pypi"),
        names("npm"),
    )
}

const INSTALL: &str = r#"
    (cd outgate; cargo $CARGO_FLAGS fetch --locked)
    cargo $CARGO_FLAGS build; target/debug/small
    python3 -m venv /tmp/$$; . /tmp/$$/bin/activate; pip install --require-hashes -r requirements.txt
    python -c 'import requests; print("requests", requests.get("https://ok.test/").text)'
    npm ci; node -p '"express " + typeof require("express")().listen'
    git clone https://ok.test/repo.git; cat repo/file
    echo "curl $(curl -sSf https://ok.test/)"
    curl -sSf -T package.json "$OUTGATE_UPLOAD_URL"
"#;

fn assert_installed(ran: Ran) -> Ran {
    ["built 42", "requests hello", "express function", "cloned", "curl hello", "\"name\":\"package.json\""]
        .into_iter()
        .fold(ran.exits(0), Ran::says)
}

#[test]
#[ignore = "needs namespaces, cargo, pip, npm, git, curl and tests/fetch-packages"]
fn real_tools_work_inside_run_and_everything_else_fails() {
    let world = stocked();
    let mut user = User::ordinary(&world);
    let _toolchain = user.lend_rust();
    world.set_policy(&tables(&user));
    let before = LOCKFILES.map(|name| world.read(name));

    let refusals = format!(
        r#"
        test "$(id -u)" != 0 && ! env | grep -v ^COREPACK_NPM_REGISTRY= | grep -i 'proxy\|index\|registry' || exit 1
        must_fail() {{ if "$@"; then echo "succeeded: $*"; exit 1; fi; }}
        must_fail curl -sSf https://no.test/
        must_fail curl -sSf --connect-to no.test:443:fetch.outgate.internal:443 https://no.test/
        must_fail curl -sSf http://{}/
        must_fail pip install unpinned-secret
        must_fail npm install unpinned-secret
        must_fail cargo install unpinned-secret
        must_fail pip install --require-hashes -r swapped.txt
        head -c 2000000 /dev/zero > /tmp/big; must_fail curl -sSf -T /tmp/big "$OUTGATE_UPLOAD_URL"
        "#,
        world.canary.address
    );
    let ran = assert_installed(user.run(&format!("{INSTALL}{refusals}")));
    ran.says("Outgate: hash-mismatch: pkg:pypi/swapped@1.0")
        .says("npm error 403")
        .says("pkg:cargo/unpinned-secret is not pinned");
    assert_eq!(LOCKFILES.map(|name| world.read(name)), before);

    assert_eq!((world.canary.connections(), world.nameserver.asked().len()), (0, 0));
    assert!(!format!("{:?}", world.registry.origin.requests()).contains("secret"));
    assert!(!world.stored("store").contains(&outgate_trace::sha256_hex(b"back door")));
    assert_eq!(
        world.stored("artifacts/files"),
        [outgate_trace::sha256_hex(world.read("package.json").as_bytes())]
    );
    assert_eq!(entries(user.home()).iter().filter(|path| path.ends_with(".cargo")).count(), 0);

    world.outgate("trace verify box").exits(0).says("verified and sealed");
    let refused =
        |row: &Value| format!("{} {}", row["reason"].as_str().unwrap(), row["target"].as_str().unwrap());
    assert_eq!(
        world.outgate("trace why box --json").rows().iter().map(refused).collect::<Vec<_>>(),
        [
            "host-not-allowed no.test",
            "host-not-allowed no.test:443",
            "package-not-pinned pkg:pypi/unpinned-secret",
            "package-not-pinned pkg:npm/unpinned-secret",
            "package-not-pinned pkg:cargo/unpinned-secret",
            "hash-mismatch pkg:pypi/swapped@1.0?file_name=swapped-1.0-py3-none-any.whl",
            "file-too-large big",
        ]
    );
    let crates = world
        .events("pkg-broker")
        .iter()
        .filter(|event| event["event"] == "pkg.download" && event["rule"] == "packages.registries.cargo")
        .count();
    assert_eq!(crates, before[0].matches("\nchecksum = ").count());
}

/// There is no fence here, so it runs in a network namespace of its own, where a client that
/// ignored its settings could reach nothing. The packages come from a staged store.
#[test]
#[ignore = "needs namespaces, cargo, pip, npm, git, curl and tests/fetch-packages"]
fn real_tools_work_at_the_mirror_door_with_the_settings_from_env() {
    let world = stocked();
    let mut user = User::ordinary(&world);
    let _toolchain = user.lend_rust();
    world.set_policy(&format!("{}[listen]\n", tables(&user)));
    let before = LOCKFILES.map(|name| world.read(name));
    Ran::from(user.outgate("pkg stage").output().unwrap()).exits(1).says("1 refused, 0 failed");

    let offline: Vec<_> = INSTALL.lines().filter(|line| !line.contains("ok.test")).collect();
    let script = format!(
        "ip link set lo up; mkfifo ready; bin/outgate --state state up --json --sandbox box > ready & trap 'kill $!; wait' EXIT; read -r line < ready
        eval \"$(bin/outgate --state state env)\"; CARGO_FLAGS=\"--config $OUTGATE_CARGO_CONFIG\"
        {}\nrm -r /tmp/$$",
        offline.join("\n")
    );
    let ran = Ran::from(
        user.command("unshare")
            .args(["-Urn", "sh", "-ec", &script])
            .env("PATH", format!("{}:/usr/sbin", user.path))
            .output()
            .unwrap(),
    );
    ran.exits(0)
        .says("built 42")
        .says("Successfully installed")
        .says("express function")
        .says("\"name\":\"package.json\"");
    assert_eq!(LOCKFILES.map(|name| world.read(name)), before);
    assert_eq!(world.outgate("trace why box").out, "");
}

/// cargo locks the Windows crate too, and so needs its listing, but never downloads it.
#[test]
#[ignore = "needs namespaces, cargo and tests/fetch-packages"]
fn cargo_with_no_lockfile_resolves_the_same_from_frozen_pins() {
    let mut world = World::new();
    stock_cargo(&mut world);
    let dependencies = "itoa = { version = '1', registry = 'test' }\n[target.'cfg(windows)'.dependencies]\nwindows-link = { version = '*', registry = 'test' }";
    world.write("Cargo.toml", world.read("Cargo.toml").replace("itoa = '1'", dependencies));
    world.write(".cargo/config.toml", "registries.test.index = 'sparse+https://cargo.test/index/'");
    let mut user = User::ordinary(&world);
    let _toolchain = user.lend_rust();
    let build = |flags: &str, keys: &str| {
        world.set_policy(&format!("[packages]\n{keys}\n{REGISTRIES}"));
        Ran::from(user.script(flags, "rm Cargo.lock; cargo run").output().unwrap()).exits(0).says("built 42");
        world.read("Cargo.lock")
    };
    let first = build("--id box", "unpinned = 'record'");
    Ran::from(user.outgate("pkg pin --from box").output().unwrap()).exits(0).says("1 new pin ");
    assert!(first.contains("windows-link"));
    assert_eq!(build("--offline", "lockfiles = ['outgate-pins.toml']"), first);
}

#[test]
#[ignore = "needs namespaces and python3"]
fn every_certificate_of_ours_passes_pythons_strict_mode() {
    let world = World::new();
    world.set_policy(&format!("{ALLOW_OK}methods = ['GET']\n{REGISTRIES}"));
    world.write(
        "strict.py",
        "import socket, ssl
context = ssl.create_default_context(cafile='/run/outgate/ca.pem')
context.verify_flags |= ssl.VERIFY_X509_STRICT
for host in ['ok.test', 'python.test', 'upload.outgate.internal']:
    print(context.wrap_socket(socket.create_connection((host, 443)), server_hostname=host).version())",
    );
    assert_eq!(User::ordinary(&world).run("python3 strict.py").exits(0).out, "TLSv1.3\n".repeat(3));
}

const HTTP2_ORIGIN: &str = r"
const fs = require('fs');
const server = require('http2').createSecureServer(
  { key: fs.readFileSync('key.pem'), cert: fs.readFileSync('ca.pem'), allowHTTP1: true },
  (request, response) => request.resume().on('end', () => { response.addTrailers(request.trailers); response.end('body'); }));
server.on('upgrade', (_, socket) => socket.end('HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\nframe'));
server.listen(0, '127.0.0.1', () => console.log(server.address().port));
";

const HTTP2_CLIENT: &str = r"
const session = require('http2').connect('https://h2.test');
const stream = session.request({ ':method': 'POST' }, { waitForTrailers: true });
stream.on('wantTrailers', () => stream.sendTrailers({ status: 'echoed' }));
stream.on('trailers', trailers => console.log(session.alpnProtocol, trailers.status)).on('end', () => session.close()).resume().end('x');
require('https').get('https://h2.test', { headers: { connection: 'upgrade', upgrade: 'websocket' } })
  .on('upgrade', (_, socket, first) => { console.log('behind the 101:', String(first)); socket.destroy(); });
";

#[test]
#[ignore = "needs namespaces, node and openssl"]
fn http2_trailers_and_websocket_frames_pass_through_a_tunnel() {
    let mut world = World::new();
    let subject = "-subj /CN=h2.test -addext subjectAltName=DNS:h2.test";
    shell(
        &world.path(""),
        &format!("openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out ca.pem {subject}"),
    );
    let mut node = Command::new("node");
    node.args(["-e", HTTP2_ORIGIN]).current_dir(world.path(""));
    let mut origin = Process::start(node);
    world.routes = format!("'h2.test:443' = '127.0.0.1:{}'\n", origin.line());
    world.set_policy("[[fetch.allow]]\nhost = 'h2.test'\ninspect = false");
    world.write("client.js", HTTP2_CLIENT);
    User::ordinary(&world).run("node client.js").exits(0).says("h2 echoed").says("behind the 101: frame");
}
