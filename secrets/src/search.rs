//! Finds the secrets in a file that is read in pieces, holding only a window of it.

use std::ops::Range;

use crate::{Detector, Finding, Source};

/// Windows overlap by this much, so a secret that is known only by its end is found up to this length.
pub const WINDOW_OVERLAP: usize = 32 << 10;
const WINDOW: usize = 1 << 20;
/// A window grows to hold a match that reaches its end. Past this size, the match is taken to have no end.
const MAX_WINDOW: usize = 64 << 20;
/// A match that ends this near a window's end may go on after a line break or some markup.
const NEAR_THE_END: usize = 2048;
/// What a window keeps of the bytes before it, to judge a match at its start.
const CONTEXT: usize = 256;

/// A finding, with its place in the file.
pub struct Hit {
    pub finding: Finding,
    pub range: Range<u64>,
    pub line: u64,
}

/// The search of one file.
pub struct Search<'a> {
    detector: &'a Detector,
    file_name: Vec<u8>,
    limit: usize,
    window: Vec<u8>,
    /// The window is searched when it has this size.
    full: usize,
    /// Of the window in the file.
    offset: u64,
    /// Matches that start before this place in the window have been dealt with.
    judged: usize,
    /// The line at `judged`.
    line: u64,
    has_archive: bool,
    hits: Vec<Hit>,
}

impl Detector {
    /// The search stops once it has `limit` hits.
    pub fn search(&self, file_name: &[u8], limit: usize) -> Search<'_> {
        Search {
            detector: self,
            file_name: file_name.to_vec(),
            limit,
            window: Vec::new(),
            full: WINDOW,
            offset: 0,
            judged: 0,
            line: 1,
            has_archive: false,
            hits: Vec::new(),
        }
    }

    /// The same for a file that is all at hand.
    pub fn hits_in(&self, bytes: &[u8]) -> Vec<Hit> {
        let mut search = self.search(b"", usize::MAX);
        search.feed(bytes);
        search.finish()
    }
}

impl Search<'_> {
    pub fn feed(&mut self, bytes: &[u8]) {
        for piece in bytes.chunks(WINDOW) {
            self.window.extend_from_slice(piece);
            if self.window.len() >= self.full {
                self.search_window();
            }
        }
    }

    /// At least the last [`WINDOW_OVERLAP`] bytes, if there were so many.
    pub fn tail(&self) -> &[u8] {
        &self.window[self.window.len().saturating_sub(2 * WINDOW_OVERLAP)..]
    }

    /// In order of their starts.
    pub fn finish(mut self) -> Vec<Hit> {
        let findings = self.findings_before(self.window.len());
        self.keep(findings);
        self.hits
    }

    fn search_window(&mut self) {
        let end = self.window.len() - WINDOW_OVERLAP;
        let findings = self.findings_before(end);
        let is_unfinished =
            findings.iter().any(|finding| finding.range.end + NEAR_THE_END > self.window.len());
        if is_unfinished && self.window.len() < MAX_WINDOW {
            self.full = 2 * self.window.len();
            return;
        }
        self.keep(findings);
        if let Some(last) = self.hits.last_mut().filter(|_| is_unfinished) {
            last.range.end = u64::MAX;
        }
        self.count_lines_up_to(end);
        self.window.drain(..end - CONTEXT);
        self.offset += (end - CONTEXT) as u64;
        self.judged = CONTEXT;
        self.full = WINDOW;
    }

    fn findings_before(&self, end: usize) -> Vec<Finding> {
        if self.hits.len() >= self.limit {
            return Vec::new();
        }
        let mut findings = self.detector.find_in_file(&self.window, Some(&self.file_name));
        findings.retain(|finding| finding.range.start < end && finding.range.end > self.judged);
        findings
    }

    fn keep(&mut self, findings: Vec<Finding>) {
        for finding in findings {
            let range = self.offset + finding.range.start as u64..self.offset + finding.range.end as u64;
            if finding.source == Source::Archive {
                if std::mem::replace(&mut self.has_archive, true) {
                    continue;
                }
            } else if let Some(last) = self.hits.last_mut().filter(|last| {
                range.start < last.range.end
                    && !matches!(last.finding.source, Source::Archive | Source::Planted)
            }) {
                // The window before this one had its start.
                last.range.end = last.range.end.max(range.end);
                continue;
            }
            if self.hits.len() < self.limit && finding.range.start >= self.judged {
                self.count_lines_up_to(finding.range.start);
                self.hits.push(Hit { finding, range, line: self.line });
            }
        }
    }

    fn count_lines_up_to(&mut self, end: usize) {
        self.line += memchr::memchr_iter(b'\n', &self.window[self.judged..end]).count() as u64;
        self.judged = end;
    }
}
