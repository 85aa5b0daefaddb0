//! The forms in which a credential can come back: whole or in part, escaped or encoded.

use std::collections::BTreeSet;
use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use outgate_secrets::{CustomRule, Detector, looks_random};
use regex::bytes::{Captures, Regex, RegexBuilder};

use super::SHORTEST_DISTINCTIVE;

/// A secret's opening is a quarter of it, within these bounds. A longer opening is rarer in ordinary text.
const SHORTEST_OPENING: usize = 4;
const LONGEST_OPENING: usize = 8;
/// `&percnt;` for `%`.
const LONGEST_ESCAPE: usize = 8;
/// Too many characters to guess, and so to be confirmed by whether their echo is masked.
const SHORTEST_FRAGMENT: usize = 12;
/// A provider's prefix, which is no secret, ends within so many bytes.
const LONGEST_PREFIX: usize = 16;

pub(super) struct Spellings {
    whole: Regex,
    opening: Regex,
    /// Finds whole secrets and fragments, also under an encoding.
    detector: Detector,
    lowered: Vec<String>,
    /// The most bytes that a secret can take.
    pub(super) longest: usize,
    /// Beside letters and digits, what a secret's spelling can hold.
    word_bytes: BTreeSet<u8>,
}

impl Spellings {
    /// Each secret comes as it was given, and as it is sent.
    pub(super) fn of<'a>(secrets: impl Iterator<Item = &'a [String; 2]> + Clone) -> Option<Self> {
        let forms = secrets.clone().flatten().flat_map(|form| inside_base64(form).chain([form.clone()]));
        let mut forms = Vec::from_iter(BTreeSet::from_iter(forms));
        // Where one secret begins with another, the longer must win.
        forms.sort_by_key(|form| std::cmp::Reverse(form.len()));
        let longest = forms.first()?.len();
        let whole = any_of(forms.iter().map(String::as_str));
        let openings = forms.iter().map(|form| &form[..form.ceil_char_boundary(opening_length(form))]);
        let fragments = any_of(secrets.flat_map(|[given, _]| fragments(given)));
        let either = if fragments.is_empty() { whole.clone() } else { format!("{whole}|({fragments})") };
        let compile = |pattern: &str| RegexBuilder::new(pattern).size_limit(usize::MAX).build().ok();
        Some(Self {
            whole: compile(&whole)?,
            opening: compile(&any_of(openings))?,
            detector: Detector::with_only(vec![CustomRule::known_values(compile(&either)?, longest)]),
            longest: longest * LONGEST_ESCAPE,
            lowered: forms
                .iter()
                .filter(|form| form.len() >= SHORTEST_DISTINCTIVE)
                .map(|form| form.to_lowercase())
                .collect(),
            word_bytes: forms.iter().flat_map(|form| form.bytes()).chain(*b"%\\-_+/=&#;").collect(),
        })
    }

    /// Where `bytes` have a secret, or a word with a fragment of one.
    pub(super) fn find(&self, bytes: &[u8]) -> Vec<Range<usize>> {
        self.detector.find(bytes).into_iter().map(|finding| finding.range).collect()
    }

    pub(super) fn is_in_lower_case(&self, text: &str) -> bool {
        self.lowered.iter().any(|form| text.contains(form))
    }

    pub(super) fn replace_distinctive(&self, text: String) -> String {
        if !self.whole.is_match(text.as_bytes()) {
            return text;
        }
        let replaced = self.whole.replace_all(text.as_bytes(), |found: &Captures<'_>| match &found[0] {
            short if short.len() < SHORTEST_DISTINCTIVE => short.to_vec(),
            _ => b"REDACTED".to_vec(),
        });
        String::from_utf8_lossy(&replaced).into_owned()
    }

    /// Where a secret may have begun that `bytes` don't finish.
    pub(super) fn unfinished_from(&self, bytes: &[u8]) -> Option<usize> {
        let in_word = |byte: &&u8| byte.is_ascii_alphanumeric() || self.word_bytes.contains(byte);
        let start = bytes.len() - bytes.iter().rev().take(self.longest).take_while(in_word).count();
        self.opening.find_at(bytes, start).map(|found| found.start())
    }
}

pub(super) fn opening_length(form: &str) -> usize {
    (form.len() / 4).clamp(SHORTEST_OPENING, LONGEST_OPENING)
}

/// The parts of a secret that give away a word that has one: its first and last three quarters, and blocks that
/// don't overlap. Masking any run of twelve would let a sandbox that knows eleven guess the next, and so on.
fn fragments(secret: &str) -> Vec<&str> {
    let private = match secret.rsplit_once('.') {
        // Other tokens of the same issuer share all but a JSON Web Token's signature.
        Some((_, signature)) if secret.starts_with("eyJ") => signature,
        _ => {
            let prefix = secret.bytes().take(LONGEST_PREFIX).rposition(|byte| b"-_.".contains(&byte));
            Some(&secret[prefix.map_or(0, |end| end + 1)..])
                .filter(|rest| rest.len() > LONGEST_PREFIX)
                .unwrap_or(secret)
        }
    };
    let length = private.len();
    if length <= SHORTEST_FRAGMENT || !private.is_ascii() {
        return Vec::new();
    }
    let most = (length * 3 / 4).max(SHORTEST_FRAGMENT);
    let count = length / SHORTEST_FRAGMENT;
    let blocks = (0..count).map(|number| &private[number * length / count..(number + 1) * length / count]);
    let blocks = blocks.filter(|block| looks_random(block.as_bytes()));
    [&private[..most], &private[length - most..]].into_iter().chain(blocks).collect()
}

/// The characters that `form` alone decides, at each of its three alignments in a longer text.
fn inside_base64(form: &str) -> impl Iterator<Item = String> {
    (0..3).filter(|_| form.len() >= SHORTEST_DISTINCTIVE).map(|offset| {
        let encoded = STANDARD_NO_PAD.encode([&[0; 2][..offset], form.as_bytes()].concat());
        encoded[(offset * 8).div_ceil(6)..(offset + form.len()) * 8 / 6].to_owned()
    })
}

fn any_of<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    Vec::from_iter(texts.map(|text| String::from_iter(text.chars().map(any_spelling)))).join("|")
}

/// As it is, or escaped for a URL, for JSON or for HTML.
fn any_spelling(c: char) -> String {
    if c.is_ascii_alphanumeric() {
        return c.to_string();
    }
    let code = u32::from(c);
    let in_url: String = c.to_string().bytes().map(|byte| format!("%(?:25)?{byte:02x}")).collect();
    let in_html = format!("&#0{{0,3}}{code};|&#x0{{0,3}}{code:x};|&[a-z]{{2,6}};");
    let in_base64_for_urls = match c {
        '+' => "|-",
        '/' => "|_",
        _ => "",
    };
    format!(r"(?:\\?\x{{{code:x}}}|(?i-u:{in_url}|\\u{code:04x}|{in_html}){in_base64_for_urls})")
}
