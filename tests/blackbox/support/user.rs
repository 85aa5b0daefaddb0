//! An ordinary user for `outgate run`: `nobody` if the tests run as root, and otherwise ourselves.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{ID, OUTGATE, Ran, World};

const NOBODY: u32 = 65534;

pub(crate) struct User<'a> {
    world: &'a World,
    /// The user's own folder on the host, outside the project, the home folder and /tmp.
    pub(crate) elsewhere: tempfile::TempDir,
    pub(crate) path: String,
    uid: Option<u32>,
}

impl<'a> User<'a> {
    pub(crate) fn ordinary(world: &'a World) -> Self {
        Self::new(world, rustix::process::geteuid().is_root().then_some(NOBODY))
    }

    pub(crate) fn root(world: &'a World) -> Self {
        assert!(rustix::process::geteuid().is_root(), "this test must run as root");
        Self::new(world, None)
    }

    /// The binary is put in the project, where the sandbox could otherwise replace it.
    fn new(world: &'a World, uid: Option<u32>) -> Self {
        let is_root = rustix::process::geteuid().is_root();
        let elsewhere =
            tempfile::tempdir_in(if is_root { "/opt" } else { env!("CARGO_TARGET_TMPDIR") }).unwrap();
        fs::create_dir_all(world.root().join("home")).unwrap();
        fs::create_dir_all(world.path("bin")).unwrap();
        // By another process, since a descriptor open for writing here would leak into other tests' children.
        assert!(Command::new("cp").arg(OUTGATE).arg(world.path("bin/outgate")).status().unwrap().success());
        Self { world, elsewhere, path: "/usr/local/bin:/usr/bin:/bin".to_owned(), uid }
    }

    pub(crate) fn home(&self) -> PathBuf {
        self.world.root().join("home")
    }

    /// Puts cargo and rustc on the user's path. root's own are behind a closed home folder.
    pub(crate) fn lend_rust(&mut self) -> tempfile::TempDir {
        let sysroot =
            String::from_utf8(Command::new("rustc").args(["--print", "sysroot"]).output().unwrap().stdout)
                .unwrap();
        let copy = tempfile::tempdir_in(self.elsewhere.path().parent().unwrap()).unwrap();
        fs::set_permissions(copy.path(), fs::Permissions::from_mode(0o755)).unwrap();
        let copied = |flags| {
            Command::new("cp")
                .arg(flags)
                .args(["bin", "lib"])
                .arg(copy.path())
                .current_dir(sysroot.trim())
                .output()
                .unwrap()
                .status
                .success()
        };
        assert!(copied("-al") || copied("-af"));
        self.path = format!("{}/bin:{}", copy.path().display(), self.path);
        copy
    }

    /// Hands the user everything that the test has written so far.
    pub(crate) fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .env_clear()
            .env("PATH", &self.path)
            .env("HOME", self.home())
            .env("LANG", "C.UTF-8")
            .current_dir(self.world.path(""));
        if let Some(uid) = self.uid {
            // Only what isn't the user's yet, since `chown` changes a file's time as an edit would.
            Command::new("find")
                .args([self.world.root(), self.elsewhere.path()])
                .args([
                    "!",
                    "-uid",
                    &uid.to_string(),
                    "-exec",
                    "chown",
                    "-hf",
                    &format!("{uid}:{uid}"),
                    "{}",
                    "+",
                ])
                .stderr(std::process::Stdio::null())
                .status()
                .unwrap();
            command.uid(uid).gid(uid);
        }
        command
    }

    /// `outgate WORDS`, with the state folder in the project.
    pub(crate) fn outgate(&self, words: &str) -> Command {
        let mut command = self.command(self.world.path("bin/outgate"));
        command.args(["--state", "state"]).args(words.split_whitespace());
        command
    }

    /// A shell script inside `outgate run FLAGS`.
    pub(crate) fn script(&self, flags: &str, script: &str) -> Command {
        let mut command = self.outgate(&format!("run {flags} -- sh -ec"));
        command.arg(script);
        command
    }

    pub(crate) fn run(&self, script: &str) -> Ran {
        self.script(&format!("--id {ID}"), script).output().unwrap().into()
    }
}
