//! Searches a stream whose pieces must be judged as they come.
//!
//! Each piece is searched together with the end of what came before, so a secret is found in the piece that completes
//! it, and nothing has to be held back.

use std::collections::VecDeque;

use crate::{Detector, Finding, Inflater};

/// The most that one step searches of a piece.
const STEP: usize = 32 << 10;
/// What is kept of earlier pieces: this much, and back to the start of a word that is no longer than the second.
const KEPT: usize = 1024;
const LONGEST_WORD: usize = 16 << 10;

/// The state of one stream. It holds the piece in hand, and a bounded amount beside that.
pub struct StreamScan {
    unsearched: VecDeque<u8>,
    plain: Window,
    inflater: Inflater,
    inflated: Window,
}

/// The end of a text.
#[derive(Default)]
struct Window(Vec<u8>);

impl Default for StreamScan {
    fn default() -> Self {
        Self {
            unsearched: VecDeque::new(),
            plain: Window::default(),
            inflater: Inflater::for_requests(),
            inflated: Window::default(),
        }
    }
}

impl StreamScan {
    /// Takes the next piece. It has been searched once [`StreamScan::step`] gives `None`.
    pub fn push(&mut self, piece: &[u8]) {
        self.unsearched.extend(piece);
        self.inflater.push(piece);
    }

    /// Does a bounded amount of work, however far the piece inflates, and returns what that found. A secret that
    /// ends at a piece's end may be found again with the next. The findings' ranges have no meaning.
    pub fn step(&mut self, detector: &Detector) -> Option<Vec<Finding>> {
        let (waiting, _) = self.unsearched.as_slices();
        if !waiting.is_empty() {
            let length = waiting.len().min(STEP);
            let findings = self.plain.search(detector, &waiting[..length]);
            self.unsearched.drain(..length);
            return Some(findings);
        }
        let findings = self.inflated.search(detector, self.inflater.step()?);
        Some(
            findings
                .into_iter()
                .map(|finding| Finding { encoding: Some("compressed data"), ..finding })
                .collect(),
        )
    }
}

impl Window {
    /// The secrets that end in `next`.
    fn search(&mut self, detector: &Detector, next: &[u8]) -> Vec<Finding> {
        if next.is_empty() {
            return Vec::new();
        }
        let earlier = self.0.len();
        self.0.extend_from_slice(next);
        let mut findings = detector.find(&self.0);
        findings.retain(|finding| finding.range.end + 1 >= earlier);

        let start = self.0.len().saturating_sub(KEPT);
        let is_in_word = |byte: &&u8| byte.is_ascii_alphanumeric() || b"-_.+/%".contains(byte);
        let word = self.0[..start].iter().rev().take(LONGEST_WORD).take_while(is_in_word).count();
        // No token is so long, so it is base64, and what has been kept is enough to go on decoding it.
        self.0.drain(..if word == LONGEST_WORD { start } else { start - word });
        findings
    }
}
