//! The command line: arguments in, text or JSON out.

mod accept;
mod allow;
mod approvals;
mod artifacts;
mod batch;
mod check;
mod cli;
mod console;
mod demo;
mod env;
mod evidence;
mod home;
mod init;
mod kubernetes;
mod lease;
mod logging;
mod manual;
mod output;
mod pkg;
mod policy;
mod recording;
mod report;
mod review;
mod sandbox;
mod serve;
mod trace;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};

use crate::cli::{Cli, Command};
use outgate_launcher::{CommandResult, NOT_STARTED, OWN_FAILURE, attach, run, up, workspace};

const BAD_INPUT: u8 = 2;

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
    logging::start(command.process_name())?;
    settings.locate_policy(!matches!(command, Command::Init(_)));
    if let Some(id) = command.existing_sandbox() {
        settings.resolve_last(id)?;
    }
    match command {
        Command::Demo { console: false } => demo::run(&settings),
        Command::Demo { console: true } => demo::live::run(&settings),
        Command::Console => console::run(&settings),
        Command::Init(options) => init::run(&settings, &options),
        Command::Run(mut options) => {
            settings.overrides = options.overrides();
            run::run(&settings, &mut options)
        }
        Command::Allow(options) => allow::run(&settings, &options),
        Command::Home(command) => home::run(&settings, &command),
        Command::Attach(options) => attach::run(&settings, &options),
        Command::Ready(options) => serve::ready(&settings, &options),
        Command::Sidecars(options) => kubernetes::add_sidecars(&settings, &options),
        Command::Lease(options) => lease::run(&options),
        Command::Manual { folder } => manual::run(&folder),
        Command::Up(options) => up::up(&settings, &options),
        Command::Serve(options) => serve::role(&settings, &options),
        Command::Env(options) => env::run(&settings, &options),
        Command::Policy(command) => policy::run(&settings, &command),
        Command::Pkg(mut command) => pkg::run(&settings, &mut command),
        Command::Stop(options) => sandbox::stop_or_resume(&settings, &options, true),
        Command::Resume(options) => sandbox::stop_or_resume(&settings, &options, false),
        Command::Sandbox(command) => sandbox::run(&settings, &command),
        Command::Approvals(command) => approvals::run(&settings, &command),
        Command::BreakGlass(options) => approvals::break_glass(&settings, &options),
        Command::Artifacts(command) => artifacts::run(&settings, &command),
        Command::Trace(command) => trace::run(&settings, &command),
        Command::Recording(command) => recording::run(&settings, &command),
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
