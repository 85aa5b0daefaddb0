//! Runs the built-in rules, each only where one of its anchors stands.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::{LazyLock, OnceLock};

use regex_automata::meta::Regex;
use regex_automata::util::syntax;
use regex_automata::{Anchored, Input};

use crate::anchors::{Anchor, Anchors};
use crate::private_keys::{self, KeyFormat};
use crate::tokens::{self, TokenRule};
use crate::{Finding, passwords};

/// A token can lose its first bytes to the open-ended one before it, so a rule is tried again this near a match's end.
const LONGEST_ANCHOR: usize = 16;

static TOKEN_RULES: LazyLock<Vec<TokenRule>> = LazyLock::new(|| tokens::rules().collect());
static ANCHORS: LazyLock<Anchors<Rule>> = LazyLock::new(|| {
    let anchor = |text, ignores_case, value| Anchor { text, ignores_case, value };
    let tokens = TOKEN_RULES.iter().enumerate().flat_map(|(number, rule)| {
        rule.anchors().map(move |text| anchor(text.as_bytes(), false, Rule::Token(number)))
    });
    let keys =
        private_keys::FORMATS.iter().map(|format| anchor(format.anchor, false, Rule::PrivateKey(format)));
    let passwords =
        passwords::ANCHORS.iter().map(|(text, find)| anchor(text.as_bytes(), true, Rule::Password(*find)));
    Anchors::new(tokens.chain(keys).chain(passwords))
});

enum Rule {
    Token(usize),
    PrivateKey(&'static KeyFormat),
    Password(passwords::Find),
}

/// `is_decoded` says that `bytes` came out of an encoding, and may have noise beside a secret.
pub(crate) fn find(bytes: &[u8], is_decoded: bool, findings: &mut Vec<Finding>) {
    // No rule reads the same long match again from an anchor inside it, which would take quadratic time.
    let mut token_ends: Vec<(usize, usize)> = Vec::new();
    let mut key_end = 0;
    let mut password_end = 0;
    ANCHORS.each(bytes, |start, anchor| {
        let at = start..start + anchor.text.len();
        match anchor.value {
            Rule::Token(number) => {
                token_ends.retain(|(_, end)| start + LONGEST_ANCHOR < *end);
                if token_ends.iter().any(|(known, _)| *known == number) {
                    return;
                }
                let rule = &TOKEN_RULES[number];
                if let Some(range) = rule.match_at(bytes, &at) {
                    token_ends.push((number, range.end));
                    rule.confirm(bytes, range, &at, is_decoded, findings);
                }
            }
            Rule::PrivateKey(format) if start >= key_end => {
                let key = format.find_at(bytes, at);
                key_end = key.as_ref().map_or(key_end, |key| key.range.end);
                findings.extend(key);
            }
            Rule::Password(find) if start >= password_end => {
                let password = find(bytes, at);
                password_end = password.as_ref().map_or(password_end, |password| password.range.end);
                findings.extend(password);
            }
            Rule::PrivateKey(_) | Rule::Password(_) => {}
        }
    });
}

/// A built-in regular expression over bytes. It is compiled when it is first needed, as most never are.
pub(crate) struct Pattern {
    text: &'static str,
    /// Makes the expression from `text`.
    expand: fn(&'static str) -> Cow<'static, str>,
    compiled: OnceLock<Option<Box<Regex>>>,
}

impl Pattern {
    pub(crate) const fn new(text: &'static str) -> Self {
        Self::expanded_by(text, Cow::Borrowed)
    }

    pub(crate) const fn expanded_by(
        text: &'static str,
        expand: fn(&'static str) -> Cow<'static, str>,
    ) -> Self {
        Self { text, expand, compiled: OnceLock::new() }
    }

    /// The end of the match that starts exactly at `start`.
    pub(crate) fn end_from(&self, bytes: &[u8], start: usize) -> Option<usize> {
        let input = Input::new(bytes).range(start..).anchored(Anchored::Yes);
        Some(self.regex()?.search_half(&input)?.offset())
    }

    /// The leftmost match in `bytes[within]`.
    pub(crate) fn find_in(&self, bytes: &[u8], within: Range<usize>) -> Option<Range<usize>> {
        let found = self.regex()?.find(&bytes[within.clone()])?;
        Some(within.start + found.start()..within.start + found.end())
    }

    fn regex(&self) -> Option<&Regex> {
        let compile = || {
            let compiled = Regex::builder()
                .configure(Regex::config().utf8_empty(false).onepass(false).dfa(false))
                .syntax(syntax::Config::new().unicode(false).utf8(false))
                .build(&(self.expand)(self.text));
            debug_assert!(compiled.is_ok(), "{}: {compiled:?}", self.text);
            compiled.ok().map(Box::new)
        };
        self.compiled.get_or_init(compile).as_deref()
    }
}
