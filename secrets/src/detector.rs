//! Searches bytes with every rule, as they are and under each encoding.

use std::fmt;
use std::io::Read;

use aho_corasick::AhoCorasick;
use memchr::memmem;

use crate::builtin::{self, Pattern};
use crate::decode::{self, Decoded};
use crate::finding::merge;
use crate::inflate::GZIP_MAGIC;
use crate::{CustomRule, Finding, Source, key_lines};

/// How many encodings may lie inside each other.
const MAX_LAYERS: u32 = 3;
/// What one search inflates from gzip inside an encoding: so many times its input, and at least so many bytes.
const INFLATION_RATIO: usize = 8;
const MIN_INFLATION: usize = 64 << 10;

static BINARY_PATCH: Pattern = Pattern::new(r"GIT binary patch\S{0,8}\s{1,2}\S{0,8}(?:literal|delta) [1-9]");

/// A set of rules.
#[derive(Clone)]
pub struct Detector {
    has_builtin_rules: bool,
    rules: Vec<CustomRule>,
    /// The rules' keywords, and the position in `rules` for each.
    keywords: Option<(AhoCorasick, Vec<usize>)>,
    /// Tells whether decoded bytes begin an archive.
    is_archive: Option<fn(&[u8]) -> bool>,
}

/// What one search carries through its layers.
struct Context<'a> {
    file_name: Option<&'a [u8]>,
    inflation_left: usize,
}

impl Detector {
    /// The one with only the built-in rules.
    pub fn builtin() -> &'static Self {
        static BUILTIN: Detector =
            Detector { has_builtin_rules: true, rules: Vec::new(), keywords: None, is_archive: None };
        &BUILTIN
    }

    /// The built-in rules, and these.
    pub fn with(rules: Vec<CustomRule>) -> Self {
        Self { has_builtin_rules: true, ..Self::with_only(rules) }
    }

    pub fn with_only(rules: Vec<CustomRule>) -> Self {
        let numbered = rules.iter().enumerate();
        let (words, owners): (Vec<_>, Vec<_>) =
            numbered.flat_map(|(number, rule)| rule.keywords.iter().map(move |word| (word, number))).unzip();
        let build = || AhoCorasick::builder().ascii_case_insensitive(true).build(&words).ok();
        let keywords = (!words.is_empty()).then(build).flatten().map(|searcher| (searcher, owners));
        Self { has_builtin_rules: false, rules, keywords, is_archive: None }
    }

    /// The same, but it also reports each archive inside text, as a finding whose source is [`Source::Archive`].
    pub fn reporting_archives(&self, is_archive: fn(&[u8]) -> bool) -> Self {
        Self { is_archive: Some(is_archive), ..self.clone() }
    }

    pub fn custom_rules(&self) -> &[CustomRule] {
        &self.rules
    }

    /// The secrets in `bytes`, in order.
    pub fn find(&self, bytes: &[u8]) -> Vec<Finding> {
        self.find_in_file(bytes, None)
    }

    pub(crate) fn find_in_file(&self, bytes: &[u8], file_name: Option<&[u8]>) -> Vec<Finding> {
        let inflation_left = bytes.len().saturating_mul(INFLATION_RATIO).max(MIN_INFLATION);
        self.find_in_layer(bytes, 0, false, &mut Context { file_name, inflation_left })
    }

    fn find_in_layer(
        &self,
        bytes: &[u8],
        layer: u32,
        is_noisy: bool,
        context: &mut Context<'_>,
    ) -> Vec<Finding> {
        let mut findings = Vec::new();
        if self.has_builtin_rules {
            builtin::find(bytes, is_noisy, &mut findings);
        }
        self.find_custom(bytes, context.file_name, &mut findings);
        if self.is_archive.is_some() {
            let patch = BINARY_PATCH.find_in(bytes, 0..bytes.len());
            findings.extend(patch.map(|patch| archive_at(bytes, patch.start)));
        }
        if layer < MAX_LAYERS {
            for decoded in decode::all(bytes).iter().filter(|decoded| !decoded.bytes.is_empty()) {
                self.find_in_decoded(bytes, decoded, layer + 1, context, &mut findings);
            }
        }
        merge(findings, bytes)
    }

    fn find_custom(&self, bytes: &[u8], file_name: Option<&[u8]>, findings: &mut Vec<Finding>) {
        let mut is_wanted = Vec::from_iter(self.rules.iter().map(|rule| rule.keywords.is_empty()));
        match &self.keywords {
            Some((searcher, owners)) => {
                for word in searcher.find_overlapping_iter(bytes) {
                    is_wanted[owners[word.pattern()]] = true;
                }
            }
            None => is_wanted.fill(true),
        }
        for (rule, _) in self.rules.iter().zip(is_wanted).filter(|(_, is_wanted)| *is_wanted) {
            rule.find(bytes, file_name, findings);
        }
    }

    /// Adds the secrets in `decoded`, each with its place in `source`.
    fn find_in_decoded(
        &self,
        source: &[u8],
        decoded: &Decoded,
        layer: u32,
        context: &mut Context<'_>,
        findings: &mut Vec<Finding>,
    ) {
        let mut inner = self.find_in_layer(&decoded.bytes, layer, decoded.is_noisy(), context);
        for start in memmem::find_iter(&decoded.bytes, GZIP_MAGIC) {
            let range = start..decoded.end_of_stretch(start).max(start + 1);
            let mut inflated = Vec::new();
            // What came before a cut or a damaged place is still searched.
            _ = flate2::bufread::GzDecoder::new(&decoded.bytes[range.clone()])
                .take(context.inflation_left as u64)
                .read_to_end(&mut inflated);
            // Each attempt has a cost of its own, so that many empty ones end the search too.
            context.inflation_left = context.inflation_left.saturating_sub(inflated.len().max(1024));
            let found = self.find_in_layer(&inflated, layer, false, context);
            inner.extend(found.into_iter().map(|finding| Finding { range: range.clone(), ..finding }));
            if context.inflation_left == 0 {
                break;
            }
        }
        if let Some(is_archive) = self.is_archive.filter(|_| decoded.is_noisy()) {
            let first = decoded.stretches().find(|(_, stretch)| is_archive(stretch));
            inner.extend(first.map(|(start, _)| archive_at(&decoded.bytes, start)));
        }
        let mut key_end = 0;
        for finding in inner {
            let place = decoded.source_of(&finding.range);
            let mut range = place.start.min(source.len() - 1)..place.end.min(source.len());
            // Markup between a key's lines ends the decoding, but not the key.
            if finding.source == Source::PrivateKey && range.end > key_end {
                range.end = range.end.max(key_lines::lines_end(source, range.start));
                key_end = range.end;
            }
            findings.push(Finding { range, encoding: Some(decoded.encoding.name()), ..finding });
        }
    }
}

fn archive_at(bytes: &[u8], start: usize) -> Finding {
    Finding::new("archive", Source::Archive, bytes, start..start + 1)
}

/// Planted values are among its rules, so only their names are shown.
impl fmt::Debug for Detector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.rules.iter().map(|rule| &rule.name)).finish()
    }
}
