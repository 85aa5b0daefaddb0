//! `manual`: man pages and shell completions, made from the commands' own definitions.

use std::fs;
use std::io;
use std::path::Path;

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;
use outgate_control::BadInput;

use crate::CommandResult;
use crate::cli::Cli;

const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "outgate"),
    (Shell::Zsh, "zsh/site-functions", "_outgate"),
    (Shell::Fish, "fish/vendor_completions.d", "outgate.fish"),
];

pub(crate) fn run(folder: &Path) -> Result<CommandResult> {
    let made = |inside: &str| fs::create_dir_all(folder.join(inside)).map(|()| folder.join(inside));
    let write = || -> io::Result<()> {
        for (shell, inside, name) in COMPLETIONS {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "outgate", &mut script);
            fs::write(made(inside)?.join(name), script)?;
        }
        clap_mangen::generate_to(Cli::command(), made("man/man1")?)
    };
    write().map_err(|error| BadInput(format!("{} can't be written: {error}", folder.display())))?;
    Ok(CommandResult::Yes)
}
