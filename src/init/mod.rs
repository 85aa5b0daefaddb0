//! `init`: a commented policy for the project in this folder. Without `--pin`, it touches no network.

mod lockfiles;
mod outside;
mod presets;
mod registries;

use std::fmt::Write as _;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, anyhow, bail};
use outgate_control::BadInput;
use outgate_launcher::policy_edit::PolicyEditor;
use outgate_launcher::settings::Settings;
use outgate_pkg_broker::{Listing, Status};
use outgate_policy::{Ecosystem, Policy};
use outgate_trace::{LogError, ignore_missing};
use serde_json::json;

pub(crate) use self::presets::Preset;
use self::registries::Found;
pub(crate) use self::registries::private_go_modules;
use crate::CommandResult;
use crate::cli::Init;
use crate::output::{self, count};
use crate::pkg::projects;

const HEAD: &str = r#"# Outgate's policy. Whatever it doesn't allow is refused.
# Check it with `outgate policy check`, and try a URL with `outgate policy explain URL`.
version = 1

[fetch]
deny = []                   # beats every allow rule
max_bytes_out = "256MiB"    # all that a sandbox may send through the fetch broker in its life

# One table for each host that the sandbox may reach. "*.docs.test" means every name below docs.test.
# [[fetch.allow]]
# host = "docs.test"
# ports = [443]             # default: 80 and 443
# methods = ["GET"]         # default: any

# A key that the broker adds, and that the sandbox never holds.
# [credentials.git]
# from_env = "GIT_TOKEN"
# username = "agent"
#
# [[fetch.allow]]
# host = "code.test"
# git = { repositories = ["team/app"], push = ["agent/*"] }
# credential = "git"

# Without this table, uploads are refused.
# [upload]
# max_file = "100MiB"
# max_total = "1GiB"
# max_files = 1000
# types = ["text", "image"]  # anything else is a finding when it is scanned

# Only files whose hash is in one of these lockfiles are served.
[packages]
# unpinned = "record"       # also serve what they lack, and pin it at its first use
# published_before = 2026-03-01
"#;

pub(crate) fn run(settings: &Settings, options: &Init) -> Result<CommandResult> {
    let path = &settings.policy;
    let shown = settings.policy.display();
    if fs::symlink_metadata(path).is_ok() && !options.force {
        if !options.presets.is_empty() && !options.pin {
            return presets::add_to_existing(settings, &options.presets);
        }
        bail!(BadInput(format!("{shown} already exists; edit it, or replace it with --force")));
    }
    let (lockfiles, listing) = lockfiles::usable()?;
    let (found, variables) = registries::find(&listing);

    // Paths in a policy are relative to its own folder.
    let here = std::env::current_dir()?;
    let is_here = std::path::absolute(path)?
        .parent()
        .is_some_and(|folder| folder.canonicalize().is_ok_and(|folder| folder == here));
    let lockfiles: Vec<_> =
        lockfiles.iter().map(|name| if is_here { name.clone() } else { here.join(name) }).collect();
    let mut text = format!("{HEAD}lockfiles = {}\n", toml::Value::try_from(&lockfiles)?);
    for registry in &found {
        write!(text, "\n{registry}")?;
    }
    let repositories = outside::add_git_rules(&mut text, &listing)?;
    let files = outside::add_single_files(&mut text, &listing)?;
    if !variables.is_empty() {
        write!(text, "\n[run]\nenv = {}\n", toml::Value::from(variables))?;
    }
    if !options.presets.is_empty() {
        let mut editor = PolicyEditor::new(&text)?;
        editor.merge(&presets::tables(&options.presets, None)?)?;
        text = editor.text();
    }
    let policy = Policy::parse(&text).map_err(|error| {
        anyhow!("the policy that was drawn up is not valid\n{}", error.render(&text, "draft"))
    })?;
    // A link in the policy's place is replaced, and not written through.
    ignore_missing(fs::remove_file(path)).or_log("an unfinished policy was not removed");
    fs::write(path, &text).map_err(|error| BadInput(format!("{shown} can't be written: {error}")))?;

    let profile = policy.profile(outgate_policy::DEFAULT_PROFILE).map_err(BadInput)?;
    let without_pin = listing
        .packages
        .iter()
        .filter(|package| package.status == Status::Unpinned && !package.is_provided_for(profile));
    let without_pin = without_pin.count();
    let next = NextSteps::find(&listing, &found)?;
    if settings.json {
        output::json(&json!({
            "policy": path,
            "lockfiles": lockfiles,
            "pinned": listing.count(Status::Pinned),
            "unpinned": listing.count(Status::Unpinned),
            "registries": found,
            "repositories": repositories,
            "files": files,
        }))?;
    } else {
        let hosts = match (options.presets.is_empty(), repositories.is_empty()) {
            (false, _) => "the hosts of its presets",
            (true, false) => "no hosts but for git",
            (true, true) => "no hosts",
        };
        let pins = count(listing.count(Status::Pinned), "pin");
        output::note(format_args!(
            "wrote {shown}: {pins} from {}, {hosts} and no uploads",
            count(lockfiles.len(), "lockfile")
        ));
        for registry in &found {
            output::aside(format_args!("  {:6} {}", registry.name, registry.url));
        }
        for repository in &repositories {
            output::aside(format_args!("  {:6} {repository}", "git"));
        }
        for url in &files {
            output::aside(format_args!("  {:6} {url}", "file"));
        }
        if without_pin > 0 && !options.pin {
            output::aside(format_args!(
                "  {} without a pin will be refused; `outgate pkg list` says why",
                count(without_pin, "package")
            ));
        }
    }

    let mut result = CommandResult::Yes;
    let mut commands = Vec::new();
    for words in next.pinning {
        if !options.pin {
            commands.push(settings.policy_command(&words.join(" ")));
        } else if !run_again(settings, words)? {
            result = CommandResult::No;
        }
    }
    if next.needs_recording {
        commands.push(settings.policy_command("run --unpinned record") + " -- COMMAND");
        commands.push(settings.policy_command("pkg pin --from last"));
    } else if options.presets.is_empty() {
        commands.push(settings.policy_command("run") + " -- COMMAND");
    }
    commands.extend(presets::next_steps(settings, &options.presets));
    for (position, command) in commands.iter().enumerate().filter(|_| !settings.json) {
        output::aside(format_args!("  {}: {command}", if position == 0 { "next" } else { "then" }));
    }
    Ok(result)
}

/// What has to happen before the project installs.
struct NextSteps {
    /// The arguments of each `pkg pin` that is needed.
    pinning: Vec<&'static [&'static str]>,
    /// Whether some registry's packages are in no lockfile, so that only a recorded run can pin them.
    needs_recording: bool,
}

impl NextSteps {
    fn find(listing: &Listing, registries: &[Found]) -> Result<Self> {
        let mut pinning: Vec<&[&str]> = Vec::new();
        if listing.packages.iter().any(|package| package.can_be_pinned())
            || !projects::tools(listing).is_empty()
            || !projects::python_projects(listing, &[])?.is_empty()
        {
            pinning.push(&["pkg", "pin"]);
        }
        let is_locked = |ecosystem| listing.packages.iter().any(|package| package.ecosystem == ecosystem);
        let mut unlocked =
            Vec::from_iter(registries.iter().map(|found| found.ecosystem).filter(|kind| !is_locked(*kind)));
        let pyproject =
            fs::read(Path::new("pyproject.toml")).map(|bytes| outgate_policy::decode_text(&bytes));
        if unlocked.contains(&Ecosystem::Pypi) && pyproject.is_ok_and(|text| text.contains("[project]")) {
            pinning.push(&["pkg", "pin", "pyproject.toml"]);
            unlocked.retain(|ecosystem| *ecosystem != Ecosystem::Pypi);
        }
        Ok(Self { pinning, needs_recording: !unlocked.is_empty() })
    }
}

/// Runs another command of Outgate's, on the same policy and state. Returns whether it succeeded.
fn run_again(settings: &Settings, words: &[&str]) -> Result<bool> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(words).stdout(Stdio::null());
    for (flag, path) in [("--policy", &settings.named_policy), ("--state", &settings.state)] {
        command.args(path.iter().flat_map(|path| [Path::new(flag), path]));
    }
    Ok(command.status()?.success())
}
