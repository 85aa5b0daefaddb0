//! The command line: arguments in, text or JSON out.

mod approvals;
mod artifacts;
mod attach;
mod check;
mod cli;
mod client_settings;
mod config;
mod config_reader;
mod demo;
mod env;
mod evidence;
mod folder;
mod handover;
mod home;
mod init;
mod kubernetes;
mod launch_builder;
mod lease;
mod lockfile_review;
mod manual;
mod network;
mod output;
mod package_config;
mod pkg;
mod policy;
mod receipt;
mod report;
mod review;
mod run;
mod sandbox;
mod serve;
mod settings;
mod summary;
mod trace;
mod trust;
mod workspace;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};

use crate::cli::{Cli, Command};

/// What a command that did its work has to say.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum CommandResult {
    Yes,
    /// Denied, or failed verification.
    No,
    /// The exit code of the sandbox's command.
    Exit(u8),
}

const BAD_INPUT: u8 = 2;
const OWN_FAILURE: u8 = 3;
/// Every other code of `run` is its command's.
const NOT_STARTED: u8 = 125;

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return usage(&error).into(),
    };
    let is_run = matches!(cli.command, Command::Run(_));
    ExitCode::from(match dispatch(cli) {
        Ok(CommandResult::Yes) => 0,
        Ok(CommandResult::No) => 1,
        Ok(CommandResult::Exit(code)) => code,
        Err(error) if error.is::<output::ReaderGone>() => 0,
        Err(error) => {
            output::error(&error);
            match outgate_control::is_bad_input(&error) {
                _ if is_run => NOT_STARTED,
                true => BAD_INPUT,
                false => OWN_FAILURE,
            }
        }
    })
}

fn dispatch(Cli { mut settings, mut command }: Cli) -> Result<CommandResult> {
    settings.locate_policy(!matches!(command, Command::Init(_)));
    if let Some(id) = command.existing_sandbox() {
        settings.resolve_last(id)?;
    }
    match command {
        Command::Demo => demo::run(&settings),
        Command::Init(options) => init::run(&settings, &options),
        Command::Run(options) => run::run(&settings, &options),
        Command::Home(command) => home::run(&settings, &command),
        Command::Attach(options) => attach::run(&settings, &options),
        Command::Ready(options) => serve::ready(&settings, &options),
        Command::Sidecars(options) => kubernetes::add_sidecars(&settings, &options),
        Command::Lease(options) => lease::run(&options),
        Command::Manual { folder } => manual::run(&folder),
        Command::Up(options) => serve::up(&settings, &options),
        Command::Serve(options) => serve::role(&settings, &options),
        Command::Env(options) => env::run(&settings, &options),
        Command::Policy(command) => policy::run(&settings, &command),
        Command::Pkg(command) => pkg::run(&settings, &command),
        Command::Stop(options) => sandbox::stop_or_resume(&settings, &options, true),
        Command::Resume(options) => sandbox::stop_or_resume(&settings, &options, false),
        Command::Sandbox(command) => sandbox::run(&settings, &command),
        Command::Approvals(command) => approvals::run(&settings, &command),
        Command::BreakGlass(options) => approvals::break_glass(&settings, &options),
        Command::Artifacts(command) => artifacts::run(&settings, &command),
        Command::Trace(command) => trace::run(&settings, &command),
        Command::Check(options) => check::run(&settings, &options),
        Command::Canary(options) => check::canary(&settings, &options),
        Command::Review(options) => review::run(&settings, &options),
        Command::Report(options) => report::run(&settings, &options),
        Command::ArtifactWorker => {
            outgate_workers::serve(&outgate_fence::Channel::inherited(outgate_workers::COMMAND)?)?;
            Ok(CommandResult::Yes)
        }
        Command::RunWorkspace => workspace::serve(),
        Command::FenceEnter => Ok(outgate_fence::work_inside().map(|()| CommandResult::Yes)?),
        Command::FenceHold { socket } => {
            Ok(outgate_fence::hold_network(&socket).map(|()| CommandResult::Yes)?)
        }
        Command::FenceInit => Ok(CommandResult::Exit(outgate_fence::init()?)),
    }
}

fn usage(error: &clap::Error) -> u8 {
    // With nowhere to print, the code is all that can be said.
    _ = error.print();
    let leniently = || Cli::command().ignore_errors(true).try_get_matches().ok();
    match error.use_stderr() {
        false => 0,
        true if leniently().is_some_and(|matches| matches.subcommand_name() == Some("run")) => NOT_STARTED,
        true => BAD_INPUT,
    }
}
