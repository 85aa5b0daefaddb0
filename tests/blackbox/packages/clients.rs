//! Real clients inside `run`, on real packages, with real registry software as the upstream.
//!
//! Each client first writes its own lockfile in a sandbox that records. It then installs from that
//! lockfile in one that doesn't, and last meets a refusal.

use std::net::{TcpListener, TcpStream};
use std::process::Command;

use super::*;

/// A user who has every client, none of them configured.
pub(super) fn user(world: &World) -> User<'_> {
    assert!(std::path::Path::new(TOOLS).exists(), "run tests/install-clients");
    let mut user = User::ordinary(world);
    user.path = format!("{TOOLS}/bin:{}:/usr/sbin:/sbin", user.path);
    user
}

pub(super) fn outgate(user: &User<'_>, words: &str) -> Ran {
    user.outgate(words).output().unwrap().into()
}

pub(super) fn run(user: &User<'_>, id: &str, script: &str) -> Ran {
    user.script(&format!("--id {id}"), script).output().unwrap().into()
}

/// The names that `init` finds the unconfigured clients to use, as a TOML list.
pub(super) fn usual_names(world: &World, user: &User<'_>, files: &[&str]) -> Value {
    for file in files.iter() {
        world.write(file, "");
    }
    let registry =
        outgate(user, "init --json --policy found.toml").exits(0).rows().remove(0)["registries"][0].take();
    for file in files.iter() {
        fs::remove_file(world.path(file)).unwrap();
    }
    let host = registry["url"].as_str().unwrap().split('/').nth(2).unwrap();
    registry["aliases"].as_array().unwrap().iter().cloned().chain([json!(host)]).collect()
}

/// Starts a server on a free port, for which `PORT` stands, and makes `host` lead to it.
fn serve(world: &mut World, host: &str, words: &str) -> (Process, u16) {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut command = Command::new("sh");
    command
        .args(["-c", &format!("exec {TOOLS}/bin/{} >&2", words.replace("PORT", &port.to_string()))])
        .current_dir(world.root());
    let server = Process::start(command);
    #[allow(clippy::disallowed_methods, reason = "the test's own server")]
    eventually(words, || TcpStream::connect(("127.0.0.1", port)).ok());
    world.routes += &format!("'{host}:80' = '127.0.0.1:{port}'\n");
    (server, port)
}

struct Client {
    name: &'static str,
    lock: &'static str,
    lockfile: &'static str,
    install: &'static str,
    /// What it shows of a refused download.
    shows: &'static str,
}

impl Client {
    /// `policy` gets the keys of `[packages]`. `check` prints "it works" if the install did.
    fn exercise(
        &self,
        world: &World,
        user: &User<'_>,
        policy: impl Fn(&str) -> String,
        check: &str,
        denied: &str,
    ) {
        let Self { name, lock, lockfile, install, shows } = self;
        let step = |step: &str, script: &str| {
            run(
                user,
                &format!("{name}-{step}"),
                &format!("cd {name}; rm -rf node_modules .venv .yarn .pnp.* ../.pnpm-store; {script}"),
            )
        };
        world.set_policy(&policy("unpinned = 'record'"));
        step("lock", lock).exits(0);
        outgate(user, &format!("pkg accept {name}/{lockfile}")).exits(0);

        let lockfile = format!("{name}/{lockfile}");
        let pins = format!("{name}/outgate-pins.toml");
        let before = world.read(&lockfile);
        let keys = format!("lockfiles = ['{lockfile}', '{pins}']");
        world.set_policy(&policy(&keys));
        outgate(user, "pkg purge --all").exits(0);
        outgate(user, &format!("pkg pin -o {pins}")).exits(0);
        step("install", &format!("{install}; {check}")).exits(0).says("it works");
        assert_eq!(world.read(&lockfile), before, "{name}");
        assert_eq!(outgate(user, &format!("trace why {name}-install")).out, "", "{name}");

        world.set_policy(&policy(&format!("{keys}\ndeny = ['{denied}']")));
        let refused = step("refused", &format!("{{ {install}; }} 2>&1"));
        assert!(refused.code != 0 && refused.out.contains(shows), "{name}:\n{}", refused.out);
    }
}

/// Starts pypiserver as `python.test`, with the downloaded packages of these folders.
pub(super) fn serve_python(world: &mut World, folders: [&str; 2]) -> (Process, u16) {
    let folders = folders.map(|folder| downloaded(folder).display().to_string()).join(" ");
    serve(world, "python.test", &format!("pypi-server run -i 127.0.0.1 -p PORT --disable-fallback {folders}"))
}

#[test]
#[ignore = "needs namespaces, tests/install-clients and tests/fetch-packages"]
fn npm_pnpm_and_yarn_install_from_a_private_verdaccio() {
    let mut world = World::new();
    // `me`, whose password is `s3cr3t-password`.
    shell(
        world.root(),
        "echo \"me:{SHA}$(printf s3cr3t-password | openssl sha1 -binary | base64)\" > htpasswd",
    );
    let rules = "storage: storage\nauth: { htpasswd: { file: htpasswd } }\npackages: { '**': { access: $authenticated, publish: $all } }";
    world.write("../verdaccio.yaml", rules);
    let (_verdaccio, port) =
        serve(&mut world, "npm.test", "verdaccio --config verdaccio.yaml --listen 127.0.0.1:PORT");
    let flags = format!(
        "--registry http://127.0.0.1:{port} --//127.0.0.1:{port}/:_authToken=any --ignore-scripts --no-update-notifier"
    );
    shell(
        world.root(),
        &format!("for file in {}/*; do npm publish $file {flags}; done", downloaded("npm-more").display()),
    );

    world.write("../token", "s3cr3t-password");
    let user = user(&world);
    let names = usual_names(&world, &user, &["yarn.lock", "package.json"]);
    let policy = |keys: &str| {
        format!(
            "[packages]\n{keys}\n[packages.registries.npm]\nurl = 'http://npm.test/'\naliases = {names}\ncredential = 'me'\n\
             [credentials.me]\nfrom_file = '../token'\nusername = 'me'\nheader = 'Authorization'\nformat = 'Basic {{}}'\n"
        )
    };
    let client = |name, lock, lockfile, install, shows| Client { name, lock, lockfile, install, shows };
    for client in [
        client("npm", "npm install --package-lock-only", "package-lock.json", "npm ci", "ms@2.1.2 is denied"),
        client(
            "pnpm",
            "pnpm install --lockfile-only",
            "pnpm-lock.yaml",
            "pnpm install --frozen-lockfile",
            "ms@2.1.2 is denied",
        ),
        client(
            "pnpm-12",
            "pnpm-12 install --lockfile-only",
            "pnpm-lock.yaml",
            "pnpm-12 install --frozen-lockfile",
            "403",
        ),
        client("yarn", "yarn install", "yarn.lock", "yarn install --frozen-lockfile", "403"),
        client(
            "berry",
            "touch yarn.lock; YARN_NPM_MINIMAL_AGE_GATE=0 yarn-berry install",
            "yarn.lock",
            "yarn-berry install --immutable",
            "ms@2.1.2 is denied",
        ),
    ] {
        let manifest = json!({ "name": "app", "private": true, "dependencies": { "@sindresorhus/is": "^4", "debug": "^4" } });
        world.write(&format!("{}/package.json", client.name), manifest.to_string());
        let node = if client.name == "berry" { "yarn-berry node" } else { "node" };
        let check = format!(
            r#"! cat ../../token; {node} -p 'require("@sindresorhus/is").function_(require("debug").humanize) && "it works"'"#
        );
        client.exercise(&world, &user, policy, &check, "npm:ms");
    }
}

#[test]
#[ignore = "needs namespaces, tests/install-clients and tests/fetch-packages"]
fn pip_uv_and_poetry_install_from_pypiserver_and_build_a_source_archive() {
    let mut world = World::new();
    let _server = serve_python(&mut world, ["python", "python-more"]);
    let user = user(&world);
    let names = usual_names(&world, &user, &["pyproject.toml"]);
    let policy = |keys: &str| {
        format!(
            "[packages]\n{keys}\n[packages.registries.pypi]\nurl = 'http://python.test/simple/'\naliases = {names}\n"
        )
    };

    let client = |name, lock, lockfile, install| Client { name, lock, lockfile, install, shows: "is denied" };
    let with_pip = "python3 -m venv .venv; .venv/bin/pip install -r requirements.txt";
    for client in [
        client("pip", "printf 'requests\\ndocopt\\n' > requirements.txt", "requirements.txt", with_pip),
        client("uv", "uv lock", "uv.lock", "uv sync --locked"),
        client(
            "pylock",
            "uv export -qo pylock.toml; rm uv.lock",
            "pylock.toml",
            "uv venv; uv pip install -r pylock.toml",
        ),
        client("poetry", "poetry lock", "poetry.lock", "python3 -m venv .venv; poetry install --no-root"),
    ] {
        let project = "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.11'\ndependencies = ['requests', 'docopt']";
        world.write(&format!("{}/pyproject.toml", client.name), project);
        client.exercise(
            &world,
            &user,
            policy,
            ".venv/bin/python -c 'import requests, docopt; print(\"it works\")'",
            "pypi:urllib3",
        );
    }
    assert!(world.read("pip/outgate-pins.toml").contains("builds docopt 0.6.2"));

    world.write(
        "bill.json",
        outgate(&user, "pkg sbom uv-install").exits(0).says("outgate:install-script").out,
    );
    let validate = "from cyclonedx.schema import SchemaVersion; from cyclonedx.validation.json import JsonStrictValidator as Strict
check, bill = Strict(SchemaVersion.V1_6).validate_str, open('bill.json').read()
assert check(bill) is None, check(bill)
assert check(bill.replace('SHA-256', 'SHA-0')) is not None";
    Ran::from(user.command(format!("{TOOLS}/python/bin/python")).args(["-c", validate]).output().unwrap())
        .exits(0);
}

#[test]
#[ignore = "needs namespaces and go"]
fn go_builds_with_a_module_that_it_checks_against_go_sum() {
    let world = World::new();
    go::publish(&world);
    world.write("go/go.mod", "module app.test/app\n\ngo 1.19\n");
    let source =
        format!("package main\n\nimport \"{}\"\n\nfunc main() {{ println(greet.Version) }}\n", go::MODULE);
    world.write("go/main.go", source);
    let policy = |keys: &str| go::policy(&format!("{keys}\npublished_before = 2022-01-01"));
    let client = Client {
        name: "go",
        lock: "go mod tidy",
        lockfile: "go.sum",
        install: "go build",
        shows: "is denied",
    };
    client.exercise(
        &world,
        &User::ordinary(&world),
        policy,
        "./app 2>&1 | sed 's/greet v1.0.0/it works/'",
        "go:code.test/*",
    );
}

const MAKE_ARCHIVE: &str = r#"
    export GNUPGHOME=$PWD/keys; mkdir -m 700 keys; mkdir -p debian/pool debian/dists/stable/main/source; cd debian
    cp "$DEBS"/*.deb pool/; echo source > pool/hello_1.dsc
    folder=dists/stable/main/binary-$(dpkg --print-architecture); mkdir $folder
    apt-ftparchive packages pool > $folder/Packages; xz --keep $folder/Packages
    printf 'Package: hello\nVersion: 1\nDirectory: pool\nChecksums-Sha256:\n %s 7 hello_1.dsc\n' $(sha256sum < pool/hello_1.dsc | cut -c-64) > dists/stable/main/source/Sources
    apt-ftparchive -o APT::FTPArchive::DoByHash=true -o APT::FTPArchive::Release::Acquire-By-Hash=yes -o APT::FTPArchive::Release::Suite=stable release dists/stable > ../Release
    gpg --batch --passphrase '' --quick-generate-key archive@ok.test ed25519; gpg --export > ../project/key.gpg
    gpg --clearsign < ../Release > dists/stable/InRelease; gpgconf --kill all
    find . -type f | cut -c3- > ../served
"#;

const APT_INSTALL: &str = r#"
    root=/tmp/root.$$; mkdir -p $root/etc/apt/preferences.d $root/var/lib/dpkg $root/var/log/apt $root/var/cache/apt/archives/partial $root/var/lib/apt/lists/partial
    for kind in deb deb-src; do echo "$kind [signed-by=$PWD/key.gpg] http://ok.test/debian stable main"; done > $root/etc/apt/sources.list
    printf 'Package: libc6\nStatus: install ok installed\nVersion: 9\nArchitecture: %s\nMaintainer: none\nDescription: the host has it\n' $(dpkg --print-architecture) > $root/var/lib/dpkg/status
    apt() { apt-get -o Dir=$root -o Dir::State::status=$root/var/lib/dpkg/status $APT_FLAGS -o DPkg::Options::=--root=$root -o DPkg::Options::=--log=/dev/null "$@" 2>&1; }
    apt update --error-on=any; apt install --yes hello; $root/usr/bin/hello
"#;

fn with_archive() -> World {
    let world = World::new();
    shell(world.root(), &format!("DEBS='{}'{MAKE_ARCHIVE}", downloaded("deb").display()));
    for path in world.read("../served").lines() {
        let file = fs::read(world.root().join("debian").join(path)).unwrap();
        world.origin.serve(&format!("/debian/{}", path.replace('+', "%2B")), Reply::ok(file));
    }
    world
}

#[test]
#[ignore = "needs namespaces, root, apt, gpg and tests/fetch-packages"]
fn apt_installs_into_a_scratch_root_and_again_from_frozen_pins() {
    let world = with_archive();
    let mut user = User::root(&world);
    user.path += ":/usr/sbin:/sbin";
    world.set_policy(&apt::policy("unpinned = 'record'"));
    let ran = run(&user, ID, &format!("{APT_INSTALL} ! apt source --download-only hello"));
    ran.exits(0).says("Hello, world!").says("403  Outgate: source-package");
    outgate(&user, "pkg pin --from box").exits(0);
    assert!(world.read("outgate-pins.toml").contains("dists/stable/InRelease"));

    let asked = world.origin.requests().len();
    world.set_policy(&apt::policy("lockfiles = ['outgate-pins.toml']\noffline = true"));
    run(&user, "replay", APT_INSTALL).exits(0).says("Hello, world!");
    assert_eq!(outgate(&user, "trace why replay").out, "");

    // Beside `up`, apt has the package broker as its proxy. The namespace leaves it no other way.
    world.set_policy(&(apt::policy("lockfiles = ['outgate-pins.toml']\noffline = true") + "[listen]\n"));
    let script = format!(
        "ip link set lo up; mkfifo ready; bin/outgate --state state up --json --sandbox up > ready & trap 'kill $!; wait; rm -r $root' EXIT
        read -r line < ready; eval \"$(bin/outgate --state state env)\"; APT_FLAGS='-o APT::Sandbox::User=root'{APT_INSTALL}"
    );
    Ran::from(self::user(&world).command("unshare").args(["-Urn", "sh", "-ec", &script]).output().unwrap())
        .exits(0)
        .says("Hello, world!");
    assert_eq!(world.origin.requests().len(), asked);
}

#[test]
#[ignore = "needs namespaces, pip, npm and tests/fetch-packages"]
fn with_a_cut_off_pip_and_npm_get_the_older_release_and_it_replays_with_the_registry_gone() {
    let mut world = World::new();
    let read = |path: String| fs::read(downloaded(&path)).unwrap();
    for (time, idna, ms) in
        [("2023-11-25T00:00:00Z", "3.6", "2.1.2"), ("2024-09-15T00:00:00Z", "3.10", "2.1.3")]
    {
        let registry = &mut world.registry;
        let file = format!("idna-{idna}-py3-none-any.whl");
        registry.published = Some(time);
        registry.add_python_file("idna", &file, &read(format!("python-more/{file}")));
        registry.add_npm(json!({ "name": "ms", "version": ms }), &read(format!("npm-more/ms-{ms}.tgz")));
    }
    let install = r#"
        cd /tmp; export PIP_INDEX_URL=https://python.test/simple/ npm_config_registry=https://npm.test/
        python3 -m venv venv; . venv/bin/activate; pip install idna; npm install ms
        echo "got $(pip freeze) ms==$(node -p 'require("ms/package.json").version')"
    "#;
    let other_routes = r#"
        must_fail() { if "$@"; then echo "succeeded: $*"; exit 1; fi; }
        for wanted in idna==3.10 'idna>3.6' https://files.python.test/packages/idna-3.10-py3-none-any.whl; do must_fail pip install "$wanted"; done
        for wanted in ms@2.1.3 'ms@>2.1.2' https://npm.test/ms/-/ms-2.1.3.tgz; do must_fail npm install "$wanted"; done
        must_fail curl -sSf http://packages.outgate.internal/npm/ms/-/ms-2.1.3.tgz
        must_fail curl -sSf --proxy http://fetch.outgate.internal:80 https://npm.test/ms/-/ms-2.1.3.tgz
    "#;
    world.set_policy(&recording("published_before = 2024-01-01"));
    let ran = User::ordinary(&world).run(&format!("{install}{other_routes}"));
    ran.exits(0).says("got idna==3.6 ms==2.1.2").says("Outgate: published-too-late");
    let fetched = format!("{:?}", world.registry.origin.requests());
    assert!(!fetched.contains("3.10") && !fetched.contains("2.1.3"), "{fetched}");
    outgate(&User::ordinary(&world), "pkg pin --from box").exits(0).says("2 new pins");

    let successor = outgate_fixtures::Registry::start(&world.authority).unwrap();
    drop(std::mem::replace(&mut world.registry, successor));
    world.set_policy(&format!("[packages]\nlockfiles = ['outgate-pins.toml']\n{REGISTRIES}"));
    run(&User::ordinary(&world), "replay", &format!("{install}{other_routes}"))
        .exits(0)
        .says("got idna==3.6 ms==2.1.2");
    assert_eq!(world.registry.origin.connections(), 0);
}
