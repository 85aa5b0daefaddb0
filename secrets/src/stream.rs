//! Searches a stream whose pieces must be judged as they come.
//!
//! Each piece is searched together with the end of what came before, so a secret is found in the piece that completes
//! it, and nothing has to be held back.

use crate::decode::Base64Archives;
use crate::{Detector, Finding, Inflater};

/// The most that one step searches of a piece.
const STEP: usize = 32 << 10;
/// What is kept of earlier pieces: this much, and back to the start of a word that is no longer than the second.
const KEPT: usize = 1024;
const LONGEST_WORD: usize = 16 << 10;

/// Searches one stream for secrets, piece by piece. It holds the piece in hand, and a bounded amount beside
/// that.
pub struct StreamScan {
    plain: Window,
    packed: Packed,
    base64: Base64Archives,
    packed_in_base64: Packed,
}

/// The compressed parts of a stream.
#[derive(Default)]
struct Packed {
    inflater: Inflater,
    inflated: Window,
}

/// The end of a text: what is kept of the part that has been searched, and then the rest.
#[derive(Default)]
struct Window {
    bytes: Vec<u8>,
    kept_from: usize,
    searched: usize,
}

impl Default for StreamScan {
    fn default() -> Self {
        Self {
            plain: Window::default(),
            packed: Packed { inflater: Inflater::for_requests(), ..Packed::default() },
            base64: Base64Archives::default(),
            packed_in_base64: Packed::default(),
        }
    }
}

impl StreamScan {
    /// Takes the next piece. It has been searched once [`StreamScan::step`] gives `None`.
    pub fn push(&mut self, piece: &[u8]) {
        self.plain.push(piece);
        self.packed.inflater.push(piece);
        self.packed_in_base64.inflater.push(&self.base64.decode(piece));
    }

    /// Does a bounded amount of work, however far the piece inflates, and returns what that found. A secret that
    /// ends at a piece's end may be found again with the next. The findings' ranges have no meaning.
    pub fn step(&mut self, detector: &Detector) -> Option<Vec<Finding>> {
        let plain = self.plain.step(detector);
        plain
            .or_else(|| self.packed.step(detector, "compressed data"))
            .or_else(|| self.packed_in_base64.step(detector, "base64"))
    }
}

impl Packed {
    fn step(&mut self, detector: &Detector, encoding: &'static str) -> Option<Vec<Finding>> {
        let Some(findings) = self.inflated.step(detector) else {
            self.inflated.push(self.inflater.step()?);
            return Some(Vec::new());
        };
        Some(findings.into_iter().map(|finding| Finding { encoding: Some(encoding), ..finding }).collect())
    }
}

impl Window {
    fn push(&mut self, piece: &[u8]) {
        self.bytes.drain(..self.kept_from);
        self.searched -= std::mem::take(&mut self.kept_from);
        self.bytes.extend_from_slice(piece);
    }

    /// The secrets that end in the next part, or `None` if all has been searched.
    fn step(&mut self, detector: &Detector) -> Option<Vec<Finding>> {
        if self.searched == self.bytes.len() {
            return None;
        }
        let earlier = self.searched - self.kept_from;
        self.searched = self.bytes.len().min(self.searched + STEP);
        let text = &self.bytes[self.kept_from..self.searched];
        let mut findings = detector.find(text);
        findings.retain(|finding| finding.range.end + 1 >= earlier);

        let start = text.len().saturating_sub(KEPT);
        let is_in_word = |byte: &&u8| byte.is_ascii_alphanumeric() || b"-_.+/%".contains(byte);
        let word = text[..start].iter().rev().take(LONGEST_WORD).take_while(is_in_word).count();
        // No token is so long, so it is base64, and what has been kept is enough to go on decoding it.
        self.kept_from += if word == LONGEST_WORD { start } else { start - word };
        Some(findings)
    }
}
