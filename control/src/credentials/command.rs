//! Runs a credential's `from_command`, on the host and outside every broker.

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use outgate_net::CommandFile;
use outgate_policy::{Credential, SecretSource, decode_text};
use rustix::process::{Pid, Signal, kill_process_group};

use super::MAX_SECRET_BYTES;
use super::command_files::{Copies, Projects};
use super::renewal::Failure;

const TIMEOUT: Duration = Duration::from_secs(60);
/// How long its output is waited for once it has ended. An agent that it started may keep the pipes open for good.
const OUTPUT_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_PRINTED_BYTES: usize = 500;

/// The variables that list where a program, or its interpreter, finds code.
const CODE_PATHS: [&str; 9] = [
    "BASH_ENV",
    "CLASSPATH",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "NODE_PATH",
    "PATH",
    "PERL5LIB",
    "PYTHONPATH",
    "RUBYLIB",
];

/// The entries of such a variable that are outside the project. Its `.venv/bin` or `node_modules/.bin` is often there,
/// and a sandbox can have written anything in those.
fn host_entries(variable: &str, policy_folder: Option<&Path>) -> Vec<PathBuf> {
    let projects = Projects::around(policy_folder);
    let is_the_hosts =
        |folder: &PathBuf| folder.is_absolute() && folder.exists() && !projects.contain(folder);
    std::env::split_paths(&std::env::var_os(variable).unwrap_or_default()).filter(is_the_hosts).collect()
}

/// `PATH` without the folders of the project.
pub fn host_path(policy_folder: Option<&Path>) -> OsString {
    // An empty path would mean the working folder.
    std::env::join_paths(host_entries("PATH", policy_folder).into_iter().chain(["/nonexistent".into()]))
        .unwrap_or_default()
}

/// Each place where a command would look for code, with the variable that lists it.
pub fn command_code_paths(policy_folder: &Path) -> impl Iterator<Item = (&'static str, PathBuf)> {
    CODE_PATHS
        .into_iter()
        .flat_map(|name| host_entries(name, Some(policy_folder)).into_iter().map(move |path| (name, path)))
}

/// This process's variables, with no place in the project to look for code.
pub(super) fn environment(policy_folder: &Path) -> Vec<(OsString, OsString)> {
    let others = std::env::vars_os().filter(|(name, _)| !CODE_PATHS.iter().any(|known| name == known));
    let narrowed = CODE_PATHS.into_iter().filter_map(|name| {
        let value = match name {
            "PATH" => host_path(Some(policy_folder)),
            _ => std::env::join_paths(host_entries(name, Some(policy_folder))).ok()?,
        };
        (!value.is_empty()).then(|| (name.into(), value))
    });
    others.chain(narrowed).collect()
}

/// Returns what it printed. It runs in `/`, since many programs load code or settings from their working folder.
pub(super) fn run(
    credential: &Credential,
    policy_folder: &Path,
    environment: &[(OsString, OsString)],
    files: &[CommandFile],
) -> Result<String, Failure> {
    let SecretSource::Command(words) = &credential.source else { return Ok(String::new()) };
    let copies =
        Copies::write(files).map_err(|error| format!("its files can't be copied to /tmp: {error}"))?;
    let shown = words.first().cloned().unwrap_or_default();
    let mut words = words.iter().map(|word| match copies.put_into(word) {
        Some(with_copies) => with_copies.into(),
        None if credential.command_paths().any(|path| path == word) => {
            policy_folder.join(word).into_os_string()
        }
        None => word.into(),
    });
    let program = words.next().unwrap_or_default();
    let mut command = Command::new(program);
    command.args(words).env_clear().envs(environment.iter().cloned()).current_dir("/").process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().map_err(|error| {
        format!("{shown} can't be run: {error}; a file beside the policy is written ./NAME")
    })?;
    let output = read_in_background(child.stdout.take());
    let errors = read_in_background(child.stderr.take());

    let deadline = Instant::now() + TIMEOUT;
    let status = loop {
        match child.try_wait().map_err(|error| error.to_string())? {
            Some(status) => break status,
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(5)),
            None => {
                // It has ended already if this fails.
                _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
                _ = child.wait();
                return Err(format!("{shown} did not end in {TIMEOUT:?}").into());
            }
        }
    };
    let collect = |pieces: Receiver<Vec<u8>>| {
        std::iter::from_fn(|| pieces.recv_timeout(OUTPUT_TIMEOUT).ok()).flatten().collect::<Vec<_>>()
    };
    let output = collect(output);
    if output.len() as u64 > MAX_SECRET_BYTES {
        return Err(format!("{shown} printed over 64 KiB").into());
    }
    if status.success() {
        return Ok(decode_text(&output));
    }
    let errors = collect(errors);
    let printed = decode_text(&errors[errors.len().saturating_sub(MAX_PRINTED_BYTES)..]);
    let with_copies = if files.is_empty() { "" } else { " with copies of the project's files that it names" };
    Err(Failure { why: format!("{shown}, which is run in /{with_copies}, ended with {status}"), printed })
}

fn read_in_background(pipe: Option<impl Read + Send + 'static>) -> Receiver<Vec<u8>> {
    let (sender, pieces) = mpsc::channel();
    let read = move || {
        let mut pipe = pipe?.take(MAX_SECRET_BYTES + 1);
        let mut buffer = [0; 4096];
        while let Ok(count @ 1..) = pipe.read(&mut buffer) {
            sender.send(buffer[..count].to_vec()).ok()?;
        }
        Some(())
    };
    // With no thread, the output is empty, which is no secret.
    _ = std::thread::Builder::new().spawn(read);
    pieces
}
