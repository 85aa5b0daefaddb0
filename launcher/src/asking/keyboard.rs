//! Reads a person's answer from a terminal, and takes nothing else for one.

use std::fs::File;
use std::io::{self, Read};
use std::time::Duration;

use outgate_control::Approval;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};

use super::answer::Answer;
use super::prompt::answer_of;

/// A key answers only after this much silence. What was being typed for the agent, or what the terminal is still
/// sending in reply to it, is then over.
const QUIET_BEFORE: Duration = Duration::from_millis(700);
/// A key with more right behind it is the start of a word, a paste or a reply.
const QUIET_AFTER: Duration = Duration::from_millis(400);
const CTRL_C: u8 = 3;

/// The terminal in raw mode, until this is dropped.
pub(super) struct Keyboard {
    pub(super) device: File,
    pub(super) usual: Termios,
}

/// What came from the terminal while a question was shown.
pub(super) enum Input {
    /// One of the question's keys, by itself.
    Answer(Answer),
    /// Ctrl-C.
    Interrupt,
    /// Bytes that are no answer.
    Other(Vec<u8>),
    Nothing,
}

impl Keyboard {
    pub(super) fn open() -> io::Result<Self> {
        let device = File::options().read(true).write(true).open("/dev/tty")?;
        let usual = tcgetattr(&device)?;
        let mut raw = usual.clone();
        raw.make_raw();
        tcsetattr(&device, OptionalActions::Drain, &raw)?;
        Ok(Self { device, usual })
    }

    /// Empty if nothing came in that time. It is an error if the terminal has gone.
    pub(super) fn read_within(&self, time: Duration) -> io::Result<Vec<u8>> {
        if !wait_for_input(&[&self.device], time)?[0] {
            return Ok(Vec::new());
        }
        let mut bytes = vec![0; 4096];
        match (&self.device).read(&mut bytes)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            length => Ok(bytes[..length].to_vec()),
        }
    }

    /// `is_armed` says whether the silence that must come before a key has passed, and is kept up to date.
    pub(super) fn next(&self, question: &Approval, is_armed: &mut bool) -> io::Result<Input> {
        let mut bytes = self.read_within(QUIET_BEFORE)?;
        if bytes.is_empty() {
            *is_armed = true;
            return Ok(Input::Nothing);
        }
        let was_armed = std::mem::take(is_armed);
        let answer = match bytes[..] {
            [CTRL_C] => return Ok(Input::Interrupt),
            [key] if was_armed => answer_of(question, key.to_ascii_lowercase().into()),
            _ => None,
        };
        if let Some(answer) = answer {
            bytes.extend(self.read_within(QUIET_AFTER)?);
            if bytes.len() == 1 {
                return Ok(Input::Answer(answer));
            }
        }
        Ok(Input::Other(bytes))
    }
}

impl Drop for Keyboard {
    fn drop(&mut self) {
        // Nothing can be done for a terminal that has gone.
        _ = tcsetattr(&self.device, OptionalActions::Drain, &self.usual);
    }
}

/// Says of each file whether it can be read, or has ended, within that time.
pub(super) fn wait_for_input(files: &[&File], time: Duration) -> io::Result<Vec<bool>> {
    let mut watched = Vec::from_iter(files.iter().map(|file| PollFd::new(file, PollFlags::IN)));
    let limit = Timespec::try_from(time).map_err(io::Error::other)?;
    rustix::io::retry_on_intr(|| poll(&mut watched, Some(&limit)))?;
    Ok(watched.iter().map(|file| !file.revents().is_empty()).collect())
}
