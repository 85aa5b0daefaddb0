//! Stands between the real terminal and a `run` that asks, so that the sandbox has no part in a question.
//!
//! The `run` itself is started again on a pseudo-terminal. While a question is shown, nothing of its output reaches the
//! real terminal, and no key that answers reaches it.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use outgate_control::{Approval, Database, State};
use outgate_trace::{SandboxId, escape, random_hex};
use rustix::fs::FileType;
use rustix::process::{Pid, Signal};
use rustix::pty::OpenptFlags;
use rustix::termios::{OptionalActions, tcgetpgrp, tcgetwinsize, tcsetattr, tcsetwinsize};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use signal_hook::iterator::Signals;

use super::keyboard::{Input, Keyboard, wait_for_input};
use super::screen::Screen;
use super::watch::{INTERVAL, is_pending, next_question};
use super::{answer, prompt};
use crate::settings::{Settings, actor};
use crate::{CommandResult, console};

/// In the environment of the `run` on the pseudo-terminal: its sandbox's ID.
const RELAYED_VARIABLE: &str = "OUTGATE_RELAYED_SANDBOX";
/// A question waits this long at most for a pause in the output, so as not to split one of its sequences.
const MAX_WAIT_FOR_PAUSE: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_millis(20);

/// The sandbox's ID, if this process is the `run` behind a relay. It then takes the pseudo-terminal as its own.
pub(crate) fn enter_if_relayed() -> Result<Option<SandboxId>> {
    let Some(id) = relayed_sandbox() else { return Ok(None) };
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::process::setsid()?;
    rustix::process::ioctl_tiocsctty(io::stdin())?;
    Ok(Some(id))
}

pub(crate) fn relayed_sandbox() -> Option<SandboxId> {
    std::env::var(RELAYED_VARIABLE).ok()?.parse().ok()
}

/// Whether this terminal can be kept from the sandbox. Through a pipe, its output could still reach the screen.
pub(crate) fn is_possible() -> bool {
    let is_contained = |stream: BorrowedFd<'_>| {
        rustix::fs::fstat(stream).is_ok_and(|found| {
            matches!(
                FileType::from_raw_mode(found.st_mode),
                FileType::RegularFile | FileType::CharacterDevice
            )
        })
    };
    // In this order, since `getpgrp` panics where the group began outside this process namespace.
    tcgetpgrp(io::stdin()).is_ok_and(|group| group == rustix::process::getpgrp())
        && is_contained(io::stdout().as_fd())
        && is_contained(io::stderr().as_fd())
}

/// Runs this program again with the same arguments, and ends as that does.
pub(crate) fn run(settings: &Settings, id: &SandboxId) -> Result<CommandResult> {
    let state = settings.create_state()?;
    let mark = mark(&state)?;
    let signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH])?;
    let keyboard = Keyboard::open()?;
    // Standard error could be a file that the sandbox can read.
    write!(
        &keyboard.device,
        "outgate: questions will be asked here. A real one is headed {mark}, which no sandbox knows.\r\n"
    )?;
    let (master, child) = start(&keyboard, id)?;
    let database = Database::open(&state)?;
    let mut relay = Relay {
        settings,
        state,
        mark,
        keyboard,
        master,
        child,
        signals,
        screen: Screen::new(),
        typed: Vec::new(),
    };
    relay.resize();
    let served = relay.serve(&database, id);
    // Closing the pseudo-terminal hangs the `run` up, if it is the real one that has gone.
    let Relay { mut child, keyboard, master, .. } = relay;
    let master = served.is_ok().then_some(master);
    let status = child.wait()?;
    drop((keyboard, master));
    served.map_err(|error| console::error(&error)).ok();
    Ok(CommandResult::Exit(exit_code(status)?))
}

fn exit_code(status: ExitStatus) -> io::Result<u8> {
    if status.signal() == Some(SIGINT) {
        signal_hook::low_level::emulate_default_handler(SIGINT)?;
    }
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(i32::from(crate::NOT_STARTED))
        as u8)
}

/// A word that heads every real question. It is the same for each run, so that its user comes to know it.
fn mark(state: &State) -> io::Result<String> {
    let path = state.root().join("prompt-mark");
    match std::fs::read_to_string(&path) {
        Ok(mark) if !mark.trim().is_empty() => Ok(mark.trim().to_owned()),
        _ => {
            let mark = format!("#{}", random_hex(3)?.to_uppercase());
            std::fs::write(path, &mark).map(|()| mark)
        }
    }
}

fn start(keyboard: &Keyboard, id: &SandboxId) -> Result<(File, Child)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&master)?;
    let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    tcsetattr(&slave, OptionalActions::Now, &keyboard.usual)?;
    tcsetwinsize(&slave, tcgetwinsize(&keyboard.device)?)?;
    let stream = |is_terminal| {
        Ok::<_, io::Error>(if is_terminal { slave.try_clone()?.into() } else { Stdio::inherit() })
    };
    let mut arguments = std::env::args_os();
    let child = Command::new("/proc/self/exe")
        .arg0(arguments.next().unwrap_or_default())
        .args(arguments)
        .env(RELAYED_VARIABLE, id.as_str())
        .stdin(stream(true)?)
        .stdout(stream(io::stdout().is_terminal())?)
        .stderr(stream(io::stderr().is_terminal())?)
        .spawn()?;
    // A command that reads nothing must not be able to stall the relay.
    rustix::io::ioctl_fionbio(&master, true)?;
    Ok((master.into(), child))
}

struct Relay<'a> {
    settings: &'a Settings,
    state: State,
    mark: String,
    keyboard: Keyboard,
    master: File,
    child: Child,
    signals: Signals,
    screen: Screen,
    /// Input that the pseudo-terminal has had no room for yet.
    typed: Vec<u8>,
}

impl Relay<'_> {
    /// Returns once the `run` has ended and all its output has been shown.
    fn serve(&mut self, database: &Database, id: &SandboxId) -> Result<()> {
        let mut looked = Instant::now();
        loop {
            self.pass_signals();
            let ready = wait_for_input(
                &[&self.keyboard.device, &self.master],
                if self.typed.is_empty() { INTERVAL } else { PAUSE },
            )?;
            if ready[0] {
                self.typed.extend(self.keyboard.read_within(Duration::ZERO)?);
            }
            let written = (&self.master).write(&self.typed).unwrap_or(0);
            self.typed.drain(..written);
            let has_ended = self.child.try_wait()?.is_some();
            if !self.show_output()? {
                if has_ended {
                    return Ok(());
                }
                // A pseudo-terminal that nothing holds open any more is always ready.
                std::thread::sleep(if ready[1] { PAUSE } else { Duration::ZERO });
            }
            if looked.elapsed() >= INTERVAL {
                looked = Instant::now();
                // A database that is locked for now must not end the run.
                if let Ok(Some(question)) = next_question(database, Some(id)) {
                    self.ask(&question)?;
                }
            }
        }
    }

    /// Returns whether there was any.
    fn show_output(&mut self) -> io::Result<bool> {
        let mut block = [0; 16 << 10];
        let length = match (&self.master).read(&mut block) {
            Err(error)
                if error.kind() == ErrorKind::WouldBlock
                    || error.raw_os_error() == Some(rustix::io::Errno::IO.raw_os_error()) =>
            {
                0
            }
            read => read?,
        };
        self.screen.note_output(&block[..length]);
        self.keyboard.device.write_all(&block[..length]).map(|()| length > 0)
    }

    /// Returns whether the terminal has a new size.
    fn pass_signals(&mut self) -> bool {
        let pending = Vec::from_iter(self.signals.pending());
        for signal in pending
            .iter()
            .filter(|signal| **signal != SIGWINCH)
            .filter_map(|signal| Signal::from_named_raw(*signal))
        {
            if matches!(self.child.try_wait(), Ok(None)) {
                _ = rustix::process::kill_process(Pid::from_child(&self.child), signal);
            }
        }
        pending.contains(&SIGWINCH) && self.resize()
    }

    fn resize(&mut self) -> bool {
        let Some(size) = tcgetwinsize(&self.keyboard.device).ok().filter(|size| size.ws_row > 0) else {
            return false;
        };
        self.screen.resize(size.ws_row, size.ws_col);
        tcsetwinsize(&self.master, size).is_ok()
    }

    fn ask(&mut self, question: &Approval) -> io::Result<()> {
        let deadline = Instant::now() + MAX_WAIT_FOR_PAUSE;
        while Instant::now() < deadline && wait_for_input(&[&self.master], PAUSE)?[0] && self.show_output()? {
        }
        self.keyboard.device.write_all(self.screen.cover().as_bytes())?;
        let lines = [vec![format!("Outgate {}", self.mark), String::new()], prompt::lines(question)].concat();
        let mut failure = String::new();
        let mut is_armed = false;
        let mut drawn = String::new();
        while self.child.try_wait()?.is_none() && is_pending(&self.state, question) {
            if self.pass_signals() {
                drawn.clear();
            }
            let choices = if is_armed {
                prompt::choices(question)
            } else {
                "One moment. What you type now goes to the command.".to_owned()
            };
            let frame = self.screen.draw(&lines, &[failure.clone(), choices]);
            if frame != drawn {
                self.keyboard.device.write_all(frame.as_bytes())?;
                drawn = frame;
            }
            let chosen = match self.keyboard.next(question, &mut is_armed)? {
                Input::Answer(answer) => Some(answer),
                Input::Interrupt => Some(answer::Answer::No),
                Input::Other(bytes) => {
                    self.typed.extend(bytes);
                    None
                }
                Input::Nothing => None,
            };
            if let Some(Err(error)) = chosen
                .map(|chosen| answer::give(self.settings, &self.state, &question.id, chosen, &actor(None)))
            {
                failure = escape(&format!("{error:#}")).into_owned();
                drawn.clear();
            }
        }
        self.keyboard.device.write_all(&self.screen.uncover())
    }
}
