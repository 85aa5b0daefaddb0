//! The calls to Docker's client, which knows the user's engine, context and registry logins.

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Result, bail};
use outgate_control::BadInput;
use outgate_trace::{SandboxId, random_hex};
use serde::Deserialize;

/// Waits until its input closes, which happens however Outgate ends, and then removes the container.
const REMOVER: &str = r#"read -r _; exec docker rm --force --volumes "$0""#;
/// They can't be turned off, and the usual ones begin with Ctrl-P, which shells use.
const DETACH_KEYS: &str = "--detach-keys=ctrl-^,ctrl-],ctrl-^,ctrl-_,ctrl-]";

/// A container, which is removed when this is dropped or this process dies.
pub(super) struct Container {
    pub(super) name: String,
    remover: Child,
}

/// The part of a container's state that says how it ended.
#[derive(Deserialize)]
pub(super) struct Exit {
    #[serde(rename = "ExitCode")]
    pub(super) code: u8,
    #[serde(rename = "OOMKilled")]
    pub(super) ran_out_of_memory: bool,
    /// Why it never started, or nothing.
    #[serde(rename = "Error")]
    pub(super) error: String,
    #[serde(rename = "Running")]
    pub(super) is_running: bool,
}

/// Runs one command of the client with `input`, and returns its output.
pub(super) fn call(arguments: &[impl AsRef<OsStr>], input: &[u8]) -> Result<Vec<u8>> {
    let mut command = Command::new("docker");
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut client = command.spawn().map_err(not_installed)?;
    // If it has stopped reading, its own message says why.
    let written = client.stdin.take().map(|mut pipe| pipe.write_all(input));
    let output = client.wait_with_output()?;
    if !output.status.success() {
        let verb = arguments.first().map(AsRef::as_ref).unwrap_or_default().display();
        bail!(BadInput(format!(
            "`docker {verb}` failed: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        )));
    }
    written.transpose()?;
    Ok(output.stdout)
}

fn not_installed(error: io::Error) -> BadInput {
    BadInput(format!("--image needs Docker's client, and `docker` can't be started: {error}; put it on PATH"))
}

/// The ID of an image that the engine has.
pub(super) fn image_id(image: &str) -> Result<String> {
    let id = call(&["image", "inspect", "--format={{.Id}}", "--", image], &[])?;
    Ok(String::from_utf8_lossy(&id).trim().to_owned())
}

/// The ID of `image`, which is pulled if the engine lacks it.
pub(super) fn find_image(image: &str) -> Result<String> {
    if let Ok(id) = image_id(image) {
        return Ok(id);
    }
    call(&["version"], &[])?;
    let pulled =
        Command::new("docker").args(["pull", "--", image]).stdin(Stdio::null()).stdout(io::stderr()).status();
    if !pulled?.success() {
        bail!(BadInput(format!(
            "the engine has no image {image}, and can't pull it; check the name, or build it"
        )));
    }
    image_id(image)
}

/// The value that an image gives a variable.
pub(super) fn image_variable(image: &str, name: &str) -> Result<Option<String>> {
    let listed = call(&["image", "inspect", "--format={{json .Config.Env}}", "--", image], &[])?;
    let listed: Option<Vec<String>> = serde_json::from_slice(&listed)?;
    Ok(listed.iter().flatten().find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned())))
}

/// Whether the container gets a terminal, which would join its output and its errors.
pub(super) fn has_terminal() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal() && io::stderr().is_terminal()
}

impl Container {
    pub(super) fn create(
        id: &SandboxId,
        flags: Vec<OsString>,
        image: &str,
        command: &[OsString],
    ) -> Result<Self> {
        // Two state folders may use one ID on one engine.
        let name = format!("outgate-{id}-{}", random_hex(4)?);
        let mut remover = Command::new("/bin/sh");
        remover.args(["-c", REMOVER, &name]).process_group(0);
        let remover = remover.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let container = Self { name, remover };
        let own = [
            "create".to_owned(),
            format!("--name={}", container.name),
            format!("--label=outgate.sandbox={id}"),
        ];
        call(&[&own.map(OsString::from)[..], &flags, &["--".into(), image.into()], command].concat(), &[])?;
        Ok(container)
    }

    /// Starts it with this process's input and output. The client exits when the container does.
    pub(super) fn start(&self) -> Result<Child> {
        let mut client = Command::new("docker");
        client.args(["start", "--attach", "--interactive", DETACH_KEYS, &self.name]);
        // Signals reach the container once, through us. Only a client that reads the terminal must stay in its group.
        if !io::stdin().is_terminal() {
            client.process_group(0);
        }
        Ok(client.spawn().map_err(not_installed)?)
    }

    pub(super) fn signal(&self, signal: i32) -> Result<()> {
        call(&["kill", &format!("--signal={signal}"), &self.name], &[]).map(drop)
    }

    pub(super) fn state(&self) -> Result<Exit> {
        Ok(serde_json::from_slice(&call(&["inspect", "--format={{json .State}}", &self.name], &[])?)?)
    }

    /// Kills it if it is still running, and says how it ended.
    pub(super) fn stop(&self) -> Result<Exit> {
        let exit = self.state()?;
        if !exit.is_running {
            return Ok(exit);
        }
        call(&["stop", "-t", "0", &self.name], &[])?;
        self.state()
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        // Waiting closes the remover's input first.
        if let Err(error) = self.remover.wait() {
            crate::console::note(format_args!("the container {} may be left: {error}", self.name));
        }
    }
}
