//! A project folder with its upstreams, and ways to run the binary in it.

mod api;
mod archives;
pub(crate) mod faults;
mod git_server;
mod http2;
pub(crate) mod models;
mod s3_server;
mod script;
mod up;
mod user;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use outgate_fixtures::{Nameserver, Origin, Registry, Reply, TestAuthority};
use serde_json::Value;

pub(crate) use self::s3_server::start_s3_server;
pub(crate) use archives::*;
pub(crate) use git_server::serve_repository;
pub(crate) use http2::{Http2, Http2Origin};
pub(crate) use script::{Peer, Script, scripted};
pub(crate) use up::{Process, Up, address_of, child_named, kill};
pub(crate) use user::User;

pub(crate) const OUTGATE: &str = env!("CARGO_BIN_EXE_outgate");
/// Where `tests/install-clients` puts what it installs.
pub(crate) const TOOLS: &str = "/opt/outgate-test-tools";
pub(crate) const ID: &str = "box";
pub(crate) const FETCH: &str = "fetch-broker";
pub(crate) const ALLOW_OK: &str = "[[fetch.allow]]\nhost = 'ok.test'\n";
pub(crate) const ANY_PORTS: &str = "[listen]\ndns = '127.0.0.1:0'\nfetch = '127.0.0.1:0'\npackages = '127.0.0.1:0'\nupload = '127.0.0.1:0'\n";
pub(crate) const REGISTRIES: &str = "
    [packages.registries]
    cargo = { url = 'https://cargo.test/index/', aliases = ['crates.test'] }
    pypi = { url = 'https://python.test/simple/', aliases = ['files.python.test'] }
    npm = { url = 'https://npm.test/' }
";

pub(crate) struct World {
    folder: tempfile::TempDir,
    pub(crate) authority: TestAuthority,
    /// `ok.test`, `a.ok.test` and `b.ok.test`.
    pub(crate) origin: Origin,
    /// `no.test` and `no.ok.test`, and port 9999 of `ok.test`.
    pub(crate) canary: Origin,
    pub(crate) registry: Registry,
    pub(crate) nameserver: Nameserver,
    /// More lines of `[upstream.connect_to]`.
    pub(crate) routes: String,
    /// More keys of `[upstream]`.
    pub(crate) upstream: String,
}

impl World {
    pub(crate) fn new() -> Self {
        let authority = TestAuthority::new().unwrap();
        let origin = Origin::start(&authority, &["ok.test", "a.ok.test", "b.ok.test"]).unwrap();
        origin.serve("/", Reply::ok("hello"));
        let world = Self {
            folder: tempfile::tempdir().unwrap(),
            canary: Origin::start(&authority, &["no.test", "no.ok.test", "ok.test"]).unwrap(),
            registry: Registry::start(&authority).unwrap(),
            nameserver: Nameserver::start().unwrap(),
            routes: String::new(),
            upstream: String::new(),
            origin,
            authority,
        };
        world.write("ca.pem", world.authority.pem());
        world
    }

    pub(crate) fn root(&self) -> &Path {
        self.folder.path()
    }

    /// A path in the project folder.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.root().join("project").join(name)
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Adds the tables that keep every look-up and connection on this world's own servers.
    pub(crate) fn set_policy(&self, tables: &str) {
        let route = |hosts: &[&str], origin: &Origin| -> String {
            hosts
                .iter()
                .flat_map(|host| [80, 443].map(|port| format!("'{host}:{port}' = '{}'\n", origin.address)))
                .collect()
        };
        let routes = [
            route(&["ok.test", "a.ok.test", "b.ok.test"], &self.origin),
            route(&["no.test", "no.ok.test", "evilok.test"], &self.canary),
            format!("'ok.test:9999' = '{}'\n", self.canary.address),
            self.registry.routes(),
            self.routes.clone(),
        ];
        let listen = if tables.contains("[listen]") { "" } else { ANY_PORTS };
        let upstream = format!(
            "[upstream]\ndns = ['{}']\nca_files = ['ca.pem']\n{}\n[upstream.connect_to]\n{}",
            self.nameserver.address,
            self.upstream,
            routes.concat()
        );
        self.write("outgate.toml", format!("version = 1\n{tables}\n{listen}{upstream}"));
    }

    /// `words` are split at spaces. The state folder is `state`, in the project.
    pub(crate) fn command(&self, words: &str) -> Command {
        let mut command = Command::new(OUTGATE);
        command.args(["--state", "state"]).args(words.split(' ')).current_dir(self.path(""));
        command
    }

    pub(crate) fn outgate(&self, words: &str) -> Ran {
        self.command(words).output().unwrap().into()
    }

    pub(crate) fn up(&self, tables: &str) -> Up {
        self.set_policy(tables);
        Up::start(self.command(&format!("up --json --sandbox {ID}")))
    }

    pub(crate) fn appliance(&self, tables: &str) -> Up {
        self.set_policy(tables);
        Up::start(self.command("up --json"))
    }

    /// Opens a sandbox at that machine's address.
    #[track_caller]
    pub(crate) fn open(&self, machine: u32, words: &str) {
        self.outgate(&format!("sandbox open --address {} --id {words}", address_of(machine))).exits(0);
    }

    #[track_caller]
    pub(crate) fn close(&self, id: &str) -> Value {
        self.outgate(&format!("sandbox close {id}")).exits(0).rows().remove(0)["receipt"].take()
    }

    pub(crate) fn events(&self, role: &str) -> Vec<Value> {
        self.events_of(ID, role)
    }

    pub(crate) fn events_of(&self, id: &str, role: &str) -> Vec<Value> {
        let text = self.read(&format!("state/trace/{role}/{id}.jsonl"));
        text.split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// Waits for it, since an end is recorded just after the client has its answer.
    #[track_caller]
    pub(crate) fn event(&self, role: &str, reason: &str) -> Value {
        eventually(reason, || self.events(role).into_iter().find(|event| event["reason"] == reason))
    }

    #[track_caller]
    pub(crate) fn await_count(&self, role: &str, reason: &str, count: usize) {
        let seen = || self.events(role).iter().filter(|event| event["reason"] == reason).count();
        eventually(reason, || (seen() == count).then_some(()));
    }

    /// What `up` printed as it ended.
    pub(crate) fn summary(&self) -> Value {
        serde_json::from_str(self.read("up.log").lines().last().unwrap()).unwrap()
    }

    /// The root that the brokers' own certificates lead to.
    pub(crate) fn broker_authority(&self) -> String {
        let kept: Value = serde_json::from_str(&self.read("state/keys/authority.json")).unwrap();
        kept["chain"].as_str().unwrap().to_owned()
    }

    /// Whether any file of the state, or any message of `up`, has `text` in it.
    pub(crate) fn has_kept(&self, text: &str) -> bool {
        let search = Command::new("grep")
            .args(["-rqsaF", "-e", text, "state", "up.log"])
            .current_dir(self.path(""))
            .status();
        search.unwrap().success()
    }

    /// The names of the files in a folder of the state, at any depth.
    pub(crate) fn stored(&self, folder: &str) -> Vec<String> {
        let mut names = Vec::new();
        let mut pending = vec![self.path("state").join(folder)];
        while let Some(folder) = pending.pop() {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                if entry.path().is_dir() {
                    pending.push(entry.path())
                } else {
                    names.push(entry.file_name().into_string().unwrap())
                }
            }
        }
        names.sort();
        names
    }
}

#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) code: i32,
    pub(crate) out: String,
    pub(crate) err: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code().unwrap_or(-1),
            out: text(&output.stdout),
            err: text(&output.stderr),
        }
    }
}

impl Ran {
    #[track_caller]
    pub(crate) fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "\n{}\n{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub(crate) fn says(self, text: &str) -> Self {
        assert!(
            self.out.contains(text) || self.err.contains(text),
            "no {text:?} in:\n{}\n{}",
            self.out,
            self.err
        );
        self
    }

    pub(crate) fn rows(&self) -> Vec<Value> {
        self.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// The limit only turns a hang into a failure.
#[track_caller]
pub(crate) fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "never saw {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The oldest question that is open, once there is one.
pub(crate) fn question(world: &World) -> Value {
    eventually("a question", || {
        world.outgate("approvals list --json").rows().into_iter().find(|row| row["status"] == "pending")
    })
}

pub(crate) fn question_id(world: &World) -> String {
    question(world)["id"].as_str().unwrap().to_owned()
}

/// Made up, and in two pieces so that no scanner flags this file.
pub(crate) fn token() -> String {
    format!("ghp_{}", "q7Zr2LmX9vB4".repeat(3))
}

/// A path among what `tests/fetch-packages` has downloaded.
pub(crate) fn downloaded(path: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/test-packages").join(path);
    assert!(path.exists(), "there is no {}; run tests/fetch-packages", path.display());
    path
}

pub(crate) fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let found =
        fs::read_dir(&folder).unwrap_or_else(|error| panic!("{}: {error}", folder.as_ref().display()));
    found.map(|entry| entry.unwrap().path()).collect()
}

pub(crate) fn shell(folder: &Path, script: &str) {
    Ran::from(Command::new("sh").args(["-ec", script]).current_dir(folder).output().unwrap()).exits(0);
}

/// Writes `leaf.pem` and `key.pem` beside the project, for these names under `.test`, and has the policy trust only their authority.
pub(crate) fn make_certificates(world: &World, names: &[&str]) {
    let names = Vec::from_iter(names.iter().map(|name| format!("DNS:{name}.test"))).join(",");
    let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
    let script = format!(
        "openssl req -x509 {key} -keyout ca.key -out project/ca.pem -subj /CN=origins
        openssl req -x509 {key} -keyout key.pem -out leaf.pem -subj /CN=origin -CA project/ca.pem -CAkey ca.key \
            -addext basicConstraints=CA:FALSE -addext subjectAltName={names}"
    );
    shell(world.root(), &script);
}
