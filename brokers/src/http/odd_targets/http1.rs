//! Finds the targets in a stream of HTTP/1.1 requests.
//!
//! It follows the framing only to know where a request starts, and stops looking at the first thing that it doubts.

use super::reader::{Rewriter, Step};
use super::{is_odd, with_stand_ins};

/// The most of a line that is waited for, to read a method, a length or a chunk's size from it.
const LONGEST_READ: usize = 128;

pub(in crate::http) struct Http1Targets {
    state: State,
    /// What follows the head that is being read.
    after_head: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Method,
    Target,
    /// Inside a line of the head that is of no interest.
    RestOfLine,
    Header,
    /// So many bytes of a body are left.
    Body(u64),
    ChunkSize,
    /// So many are left of a chunk and its line break.
    Chunk(u64),
    /// Nothing more is changed on this connection.
    Off,
}

impl Http1Targets {
    pub(in crate::http) fn new(is_wanted: bool) -> Self {
        Self { state: if is_wanted { State::Method } else { State::Off }, after_head: State::Method }
    }

    fn pass(&mut self, length: usize, next: State) -> Step {
        self.state = next;
        Step::Pass(length)
    }

    fn method(&mut self, bytes: &[u8]) -> Step {
        let length = bytes.iter().take(LONGEST_READ).take_while(|byte| byte.is_ascii_graphic()).count();
        match bytes.get(length) {
            Some(b' ') => {
                self.after_head = if &bytes[..length] == b"CONNECT" { State::Off } else { State::Method };
                self.pass(length + 1, State::Target)
            }
            Some(b'\r' | b'\n') if length == 0 => Step::Pass(1),
            None if bytes.iter().all(u8::is_ascii_uppercase) => Step::NeedMore,
            _ => self.pass(0, State::Off),
        }
    }

    fn target(&mut self, bytes: &[u8]) -> Step {
        let target = &bytes[..bytes.iter().position(|byte| *byte <= b' ').unwrap_or(bytes.len())];
        if target.len() < bytes.len() {
            self.state = State::RestOfLine;
        }
        match target.iter().any(|byte| is_odd(*byte)) {
            true => Step::Replace(target.len(), with_stand_ins(target)),
            false => Step::Pass(target.len()),
        }
    }

    fn header(&mut self, bytes: &[u8]) -> Step {
        // The headers that say what follows the head start with one of these letters.
        if !b"cCtTuU\r\n".contains(&bytes[0]) {
            return self.pass(0, State::RestOfLine);
        }
        let Some((line, is_whole)) = start_of_line(bytes) else { return Step::NeedMore };
        if is_whole && line.trim_ascii().is_empty() {
            return self.pass(line.len(), self.after_head);
        }
        let (name, value) = line.split_at(memchr::memchr(b':', line).unwrap_or(0));
        let value = value[1..].trim_ascii();
        let announced = if name.eq_ignore_ascii_case(b"content-length") {
            str::from_utf8(value).ok().and_then(|length| length.parse().ok()).map(State::Body)
        } else if name.eq_ignore_ascii_case(b"transfer-encoding") {
            value.eq_ignore_ascii_case(b"chunked").then_some(State::ChunkSize)
        } else if name.eq_ignore_ascii_case(b"upgrade") && value != b"h2c" {
            None
        } else {
            return self.pass(0, State::RestOfLine);
        };
        self.after_head =
            announced.filter(|_| is_whole && self.after_head == State::Method).unwrap_or(State::Off);
        self.pass(0, State::RestOfLine)
    }

    fn chunk_size(&mut self, bytes: &[u8]) -> Step {
        let Some((line, _)) = start_of_line(bytes) else { return Step::NeedMore };
        match httparse::parse_chunk_size(line) {
            Ok(httparse::Status::Complete((length, 0))) => {
                // Trailers are read as headers are.
                self.after_head = State::Method;
                self.pass(length, State::Header)
            }
            Ok(httparse::Status::Complete((length, size))) => {
                self.pass(length, State::Chunk(size.saturating_add(2)))
            }
            _ => self.pass(0, State::Off),
        }
    }
}

impl Rewriter for Http1Targets {
    fn next(&mut self, bytes: &[u8]) -> Step {
        let available = bytes.len() as u64;
        match self.state {
            State::Method => self.method(bytes),
            State::Target => self.target(bytes),
            State::RestOfLine => match memchr::memchr(b'\n', bytes) {
                Some(end) => self.pass(end + 1, State::Header),
                None => Step::Pass(bytes.len()),
            },
            State::Header => self.header(bytes),
            State::Body(left) if left > available => self.pass(bytes.len(), State::Body(left - available)),
            State::Body(left) => self.pass(left as usize, State::Method),
            State::ChunkSize => self.chunk_size(bytes),
            State::Chunk(left) if left > available => self.pass(bytes.len(), State::Chunk(left - available)),
            State::Chunk(left) => self.pass(left as usize, State::ChunkSize),
            State::Off => Step::Pass(bytes.len()),
        }
    }
}

/// A line with its break, or else as much of it as is read, and which of the two that is. `None` until more has come.
fn start_of_line(bytes: &[u8]) -> Option<(&[u8], bool)> {
    let start = &bytes[..bytes.len().min(LONGEST_READ)];
    match memchr::memchr(b'\n', start) {
        Some(end) => Some((&start[..=end], true)),
        None => (start.len() == LONGEST_READ).then_some((start, false)),
    }
}
