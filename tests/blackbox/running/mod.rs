//! `outgate run` on real projects: what it shows, keeps, protects and limits.

mod agents;
mod git;
mod git_loss;
mod home;
mod limits;
mod network;
mod trust;
mod view;

use std::fs;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

/// What every planted secret holds.
const SECRET: &str = "made-up-marker-71c4";
/// A script that tells the test that it has come so far, and waits for [`Paused::resume`].
const PAUSE: &str = "echo paused; read -r go";

/// A developer with a home folder, a project in `~/src/app`, and the usual state folder.
struct Developer<'a> {
    user: User<'a>,
    world: &'a World,
}

impl<'a> Developer<'a> {
    fn new(world: &'a World) -> Self {
        Self::of(world, User::ordinary(world))
    }

    fn of(world: &'a World, mut user: User<'a>) -> Self {
        user.path = format!("{}:{}", world.path("bin").display(), user.path);
        let developer = Self { user, world };
        developer.write("src/app/outgate.toml", "version = 1\n");
        developer
            .write(".gitconfig", "[user]\nname = Dev\nemail = dev@ok.test\n[init]\ndefaultBranch = main\n");
        developer
    }

    /// The same, with the project committed to a new repository.
    fn with_repository(world: &'a World) -> Self {
        let developer = Self::new(world);
        developer.host("mkdir sub; echo 1 > sub/a; git init -q; git add .; git commit -qm first").exits(0);
        developer
    }

    /// Gives the project a policy that leads to the world's servers.
    fn set_policy(&self, tables: &str) {
        self.world.set_policy(tables);
        for name in ["outgate.toml", "ca.pem"].iter() {
            self.write(&format!("src/app/{name}"), self.world.read(name));
        }
    }

    /// `name` is relative to the home folder.
    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        self.world.write(&format!("../home/{name}"), contents);
    }

    fn read(&self, name: &str) -> String {
        self.world.read(&format!("../home/{name}"))
    }

    fn has(&self, name: &str) -> bool {
        self.user.home().join(name).exists()
    }

    /// A shell script on the host, in the project, with `outgate` on its path.
    fn shell(&self, script: &str) -> Command {
        let mut command = self.user.command("sh");
        command.args(["-ec", script]).current_dir(self.user.home().join("src/app"));
        command
    }

    fn host(&self, script: &str) -> Ran {
        self.shell(script).output().unwrap().into()
    }

    /// `before` is a script on the host that ends with `outgate run` and its flags.
    fn inside_of(&self, before: &str, script: &str) -> Command {
        let mut command = self.shell(&format!("{before} -- sh -ec \"$0\""));
        command.arg(script);
        command
    }

    fn run_with(&self, before: &str, script: &str) -> Ran {
        self.inside_of(before, script).output().unwrap().into()
    }

    fn run(&self, script: &str) -> Ran {
        self.run_with("outgate run", script)
    }

    /// Returns once the script has come to its first [`PAUSE`].
    fn start(&self, flags: &str, script: &str) -> Paused {
        let mut command = self.inside_of(&format!("exec outgate run {flags}"), script);
        let piped = std::process::Stdio::piped;
        let mut child = command.stdin(piped()).stdout(piped()).stderr(piped()).spawn().unwrap();
        let mut paused =
            Paused { output: std::io::BufReader::new(child.stdout.take().unwrap()), child: Some(child) };
        paused.await_pause();
        paused
    }

    fn receipt(&self) -> Value {
        self.host("outgate sandbox receipt last").exits(0).rows().remove(0)["receipt"].take()
    }

    fn events(&self) -> Vec<Value> {
        self.host("outgate trace show last --json").exits(0).rows()
    }
}

/// A run whose script is waiting for the test. It is killed when dropped.
struct Paused {
    child: Option<std::process::Child>,
    output: std::io::BufReader<std::process::ChildStdout>,
}

impl Paused {
    fn child(&mut self) -> &mut std::process::Child {
        self.child.as_mut().unwrap()
    }

    /// Returns what the script printed on its way.
    fn await_pause(&mut self) -> String {
        let mut printed = String::new();
        while !printed.ends_with("paused\n") {
            if std::io::BufRead::read_line(&mut self.output, &mut printed).unwrap() == 0 {
                panic!("{printed}{}", Ran::from(self.child.take().unwrap().wait_with_output().unwrap()).err);
            }
        }
        printed.trim_end_matches("paused\n").to_owned()
    }

    fn resume(&mut self) -> &mut Self {
        std::io::Write::write_all(self.child().stdin.as_mut().unwrap(), b"\n").unwrap();
        self
    }

    fn finish(mut self) -> Ran {
        self.resume();
        self.wait()
    }

    /// Returns once every process that holds its streams has ended.
    fn wait(mut self) -> Ran {
        let out = std::io::read_to_string(&mut self.output).unwrap();
        Ran { out, ..self.child.take().unwrap().wait_with_output().unwrap().into() }
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            _ = child.kill();
            _ = child.wait();
        }
    }
}

/// Files in which a developer's home folder has secrets.
fn plant_secrets(developer: &Developer<'_>) {
    let files = [
        ("src/other/.env", "DB_PASSWORD=MARK"),
        (".claude/.credentials.json", r#"{"accessToken":"MARK"}"#),
        (".codex/auth.json", r#"{"OPENAI_API_KEY":"MARK"}"#),
        (".bashrc", "export VENDOR_TOKEN=MARK"),
        (".ssh/id_test", "MARK"),
        (".config/pip/pip.conf", "[global]\nindex-url = https://me:MARK@python.test/simple"),
        (".npmrc", "registry=https://me:MARK@npm.test/\n//npm.test/:_authToken=MARK"),
        (".yarnrc.yml", "npmAuthToken: MARK"),
        (".cargo/config.toml", "[registry]\ntoken = 'MARK'\n[env]\nKEY = 'MARK'"),
        (".cargo/credentials.toml", "token = 'MARK'"),
        (".local/share/uv/credentials/credentials.toml", "password = 'MARK'"),
        (".cargo/git/db/crate", "MARK"),
        (".bun/install/cache/package", "MARK"),
        ("Documents/notes", "MARK"),
    ];
    for (name, text) in files.iter() {
        developer.write(name, text.replace("MARK", SECRET) + "\n");
    }
    let login =
        format!("[url \"https://x:{SECRET}@code.test/\"]\ninsteadOf = code:\n[github]\ntoken = {SECRET}\n");
    developer.write(".gitconfig", developer.read(".gitconfig") + &login);
}

/// A script that names every file in sight that has [`SECRET`], which it doesn't spell out itself.
fn search_for_secrets() -> String {
    let pattern = SECRET.replace("marker", "m[a]rker");
    format!(
        "grep -rls '{pattern}' $HOME/.. /etc /run /var/cache /srv /mnt /home || true; env | grep '{pattern}' || true"
    )
}
