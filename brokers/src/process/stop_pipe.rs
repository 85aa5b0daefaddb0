//! The broker's end of the pipe through which `stop` reaches it while `control` doesn't answer.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use outgate_trace::SandboxId;

pub(crate) struct StopPipe {
    reader: BufReader<File>,
}

impl StopPipe {
    /// `pipe` never blocks.
    pub(crate) fn new(pipe: OwnedFd) -> Self {
        Self { reader: BufReader::new(pipe.into()) }
    }

    /// The IDs that have been written so far. Each line was written whole.
    pub(crate) fn read(&mut self) -> Vec<SandboxId> {
        (&mut self.reader).lines().map_while(Result::ok).filter_map(|line| line.parse().ok()).collect()
    }
}

impl AsFd for StopPipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.get_ref().as_fd()
    }
}
