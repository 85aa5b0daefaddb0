//! The operator's own rules: patterns, planted values, and rules from a gitleaks configuration.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use regex::bytes::{Regex, RegexBuilder};

use crate::{Confidence, Finding, Source};

/// Counted repetitions, which gitleaks' rules are full of, make large programs.
const MAX_COMPILED_BYTES: usize = 64 << 20;
/// How much of a line an exception is shown on either side of a match.
const LINE_CONTEXT: usize = 1024;

/// A detection rule that an operator wrote.
#[derive(Clone)]
pub struct CustomRule {
    pub(crate) name: String,
    pub(crate) source: Source,
    pub(crate) confidence: Confidence,
    pub(crate) pattern: LazyRegex,
    /// If there are any, the pattern is tried only on text that has one, in any case.
    pub(crate) keywords: Vec<String>,
    pub(crate) secret: SecretPart,
    /// In bits for each byte.
    pub(crate) min_entropy: f64,
    /// If there is one, the rule is only for files whose name matches.
    pub(crate) file_name: Option<LazyRegex>,
    pub(crate) exceptions: Vec<Arc<Exception>>,
}

/// Which part of a match is the secret.
#[derive(Clone, Copy)]
pub(crate) enum SecretPart {
    Whole,
    Group(usize),
    /// The whole, if no group has any text.
    FirstGroup,
    /// The whole, and if the first group took part, up to so many bytes of the word on either side.
    WordAroundGroup(usize),
}

/// Matches that a rule passes over.
pub(crate) struct Exception {
    pub(crate) target: ExceptionTarget,
    pub(crate) patterns: Vec<LazyRegex>,
    /// In lower case.
    pub(crate) stop_words: Vec<String>,
    /// Whether it takes both a pattern and a stop word, where it has both.
    pub(crate) needs_all: bool,
}

/// What an exception's patterns are matched against.
#[derive(Clone, Copy)]
pub(crate) enum ExceptionTarget {
    Secret,
    Match,
    Line,
}

/// A regular expression that is compiled when it is first needed.
#[derive(Clone)]
pub(crate) struct LazyRegex {
    text: String,
    compiled: OnceLock<Result<Regex, regex::Error>>,
}

impl LazyRegex {
    pub(crate) fn new(text: String) -> Self {
        Self { text, compiled: OnceLock::new() }
    }

    fn get(&self) -> Result<&Regex, &regex::Error> {
        let build =
            |unicode| RegexBuilder::new(&self.text).unicode(unicode).size_limit(MAX_COMPILED_BYTES).build();
        // Go's `\w` and `\b` are ASCII, but it takes other letters in a class, which needs Unicode here.
        let needs_unicode = !self.text.is_ascii() || self.text.contains(r"\p") || self.text.contains(r"\x{");
        self.compiled.get_or_init(|| build(needs_unicode)).as_ref()
    }

    fn is_match(&self, bytes: &[u8]) -> bool {
        self.get().is_ok_and(|regex| regex.is_match(bytes))
    }
}

impl CustomRule {
    /// A rule for whatever matches `pattern`.
    pub fn pattern(name: &str, pattern: Regex) -> Self {
        let pattern = LazyRegex { text: String::new(), compiled: Ok(pattern).into() };
        Self::plain(name, Source::Pattern, pattern)
    }

    /// A rule for exactly this value.
    pub fn planted(name: &str, value: &str) -> Self {
        Self::plain(name, Source::Planted, LazyRegex::new(regex::escape(value)))
    }

    /// A rule for secrets whose values are known. What the first group of `pattern` matches is only a fragment of
    /// one, so up to `reach` bytes of the word on either side are taken with it.
    pub fn known_values(pattern: Regex, reach: usize) -> Self {
        Self { secret: SecretPart::WordAroundGroup(reach), ..Self::pattern("credential", pattern) }
    }

    pub(crate) fn plain(name: &str, source: Source, pattern: LazyRegex) -> Self {
        Self {
            name: name.to_owned(),
            source,
            confidence: Confidence::High,
            pattern,
            keywords: Vec::new(),
            secret: SecretPart::Whole,
            min_entropy: 0.0,
            file_name: None,
            exceptions: Vec::new(),
        }
    }

    /// Compiles all of its expressions. The error names the rule and says what is wrong.
    pub fn check(&self) -> Result<(), String> {
        let exceptions = self.exceptions.iter().flat_map(|exception| &exception.patterns);
        for pattern in [&self.pattern].into_iter().chain(&self.file_name).chain(exceptions) {
            if let Err(error) = pattern.get() {
                let error = error.to_string();
                let why = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
                return Err(format!("the rule `{}` has an expression that can't be read: {why}", self.name));
            }
        }
        match (self.secret, self.pattern.get()) {
            (SecretPart::Group(number), Ok(regex)) if number >= regex.captures_len() => {
                Err(format!("the rule `{}` has no group {number}, which its `secretGroup` names", self.name))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn find(&self, bytes: &[u8], file_name: Option<&[u8]>, findings: &mut Vec<Finding>) {
        if self.file_name.as_ref().is_some_and(|wanted| !file_name.is_some_and(|name| wanted.is_match(name)))
        {
            return;
        }
        let Ok(regex) = self.pattern.get() else { return };
        for whole in regex.find_iter(bytes) {
            let groups = || regex.captures_at(bytes, whole.start());
            let group = match self.secret {
                SecretPart::WordAroundGroup(reach)
                    if groups().is_some_and(|groups| groups.get(1).is_some()) =>
                {
                    let word = word_around(bytes, whole.range(), reach);
                    findings.push(Finding::new(self.name.clone(), self.source, bytes, word));
                    continue;
                }
                SecretPart::Whole | SecretPart::WordAroundGroup(_) => None,
                SecretPart::Group(number) => groups().and_then(|groups| groups.get(number)),
                SecretPart::FirstGroup => groups()
                    .and_then(|groups| groups.iter().skip(1).flatten().find(|group| !group.is_empty())),
            };
            let secret = group.unwrap_or(whole);
            let is_dull = self.min_entropy > 0.0 && entropy(secret.as_bytes()) <= self.min_entropy;
            let is_excepted = |exception: &Arc<Exception>| {
                let target = match exception.target {
                    ExceptionTarget::Secret => secret.as_bytes(),
                    ExceptionTarget::Match => whole.as_bytes(),
                    ExceptionTarget::Line => line_around(bytes, whole.start(), whole.end()),
                };
                exception.covers(target, secret.as_bytes())
            };
            if !secret.is_empty() && !is_dull && !self.exceptions.iter().any(is_excepted) {
                let finding = Finding::new(self.name.clone(), self.source, bytes, secret.range());
                findings.push(Finding { confidence: self.confidence, ..finding });
            }
        }
    }
}

impl Exception {
    fn covers(&self, target: &[u8], secret: &[u8]) -> bool {
        let has_pattern = || self.patterns.iter().any(|pattern| pattern.is_match(target));
        let lowered = String::from_utf8_lossy(secret).to_lowercase();
        let has_word = || self.stop_words.iter().any(|word| lowered.contains(word));
        if self.needs_all && !self.patterns.is_empty() && !self.stop_words.is_empty() {
            has_pattern() && has_word()
        } else {
            has_pattern() || has_word()
        }
    }
}

fn word_around(bytes: &[u8], inner: Range<usize>, reach: usize) -> Range<usize> {
    let is_in_word = |byte: &&u8| byte.is_ascii_alphanumeric() || b"-_+/=".contains(byte);
    let start = inner.start - bytes[..inner.start].iter().rev().take(reach).take_while(is_in_word).count();
    let end = inner.end + bytes[inner.end..].iter().take(reach).take_while(is_in_word).count();
    // The letter of an escape such as `\n` is no part of the word.
    let is_after_escape = start < inner.start && bytes[..start].ends_with(b"\\");
    start + usize::from(is_after_escape)..end
}

fn line_around(bytes: &[u8], start: usize, end: usize) -> &[u8] {
    let before = bytes[..start].iter().rev().take(LINE_CONTEXT).take_while(|byte| **byte != b'\n').count();
    let after = bytes[end..].iter().take(LINE_CONTEXT).take_while(|byte| **byte != b'\n').count();
    &bytes[start - before..end + after]
}

/// Shannon's, in bits for each byte.
fn entropy(bytes: &[u8]) -> f64 {
    let mut counts = [0u32; 256];
    for byte in bytes {
        counts[usize::from(*byte)] += 1;
    }
    let shares =
        counts.iter().filter(|count| **count > 0).map(|count| f64::from(*count) / bytes.len() as f64);
    shares.map(|share| -share * share.log2()).sum()
}
