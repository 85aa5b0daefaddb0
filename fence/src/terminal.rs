//! The launcher's terminal, which the command shares.

use std::fs::File;
use std::io::{self, IsTerminal};

use rustix::process::{Pid, getpgrp, getpid};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcsetattr, tcsetpgrp};

use crate::sys;

pub(crate) struct Terminal {
    device: File,
    /// As they were, if we began in the foreground.
    settings: Option<Termios>,
}

impl Terminal {
    pub(crate) fn open() -> Option<Self> {
        let mut terminal = Self { device: File::open("/dev/tty").ok()?, settings: None };
        terminal.settings = tcgetattr(&terminal.device).ok().filter(|_| terminal.is_ours());
        Some(terminal)
    }

    pub(crate) fn is_ours(&self) -> bool {
        tcgetpgrp(&self.device).is_ok_and(|group| group == getpgrp())
    }

    /// Whether we are a shell's whole job, and no part of a script or a pipeline that needs the
    /// terminal's signals too.
    pub(crate) fn can_be_lent(&self) -> bool {
        self.is_ours() && getpgrp() == getpid() && io::stdin().is_terminal() && io::stdout().is_terminal()
    }

    pub(crate) fn lend(&self, group: Pid) -> io::Result<()> {
        Ok(tcsetpgrp(&self.device, group)?)
    }

    /// Nothing here matters if the terminal has gone.
    pub(crate) fn take_back(&self, was_killed: bool) {
        if tcgetpgrp(&self.device).is_ok_and(|group| rustix::process::test_kill_process_group(group).is_err())
        {
            sys::ignore_terminal_stop();
            _ = self.lend(getpgrp());
        }
        // A killed editor or shell leaves it raw.
        if let Some(settings) = self.settings.as_ref().filter(|_| was_killed && self.is_ours()) {
            _ = tcsetattr(&self.device, OptionalActions::Now, settings);
        }
    }
}
