//! Reads the rules of a gitleaks configuration, as its version 8 writes them.

use std::sync::Arc;

use serde::Deserialize;

use crate::custom::{Exception, ExceptionTarget, LazyRegex, SecretPart};
use crate::{Confidence, CustomRule, Source};

/// gitleaks ignores the case of keys, so they are put in lower case before they are read as this.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Configuration {
    rules: Vec<Rule>,
    allowlist: Option<Allowlist>,
    allowlists: Vec<Allowlist>,
    extend: Extend,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Extend {
    path: String,
    usedefault: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Rule {
    id: String,
    description: String,
    regex: String,
    secretgroup: usize,
    entropy: f64,
    path: String,
    keywords: Vec<String>,
    skipreport: bool,
    required: Vec<toml::Value>,
    allowlist: Option<Allowlist>,
    allowlists: Vec<Allowlist>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Allowlist {
    condition: String,
    regextarget: String,
    regexes: Vec<String>,
    stopwords: Vec<String>,
    paths: Vec<String>,
    commits: Vec<String>,
    targetrules: Vec<String>,
}

/// Also returns the path of the configuration that this one extends, if it names one. The error says what is wrong.
pub fn read_gitleaks(text: &str) -> Result<(Vec<CustomRule>, Option<String>), String> {
    let table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
        let line = error.span().map_or(1, |span| 1 + text[..span.start].matches('\n').count());
        format!("it is not TOML, at line {line}: {}", error.message())
    })?;
    let configuration: Configuration = with_lower_case_keys(table.into()).try_into().map_err(|error| {
        format!("it is not a gitleaks configuration: {}", error.to_string().trim().replace('\n', " "))
    })?;

    let extends = configuration.extend.usedefault || !configuration.extend.path.is_empty();
    if !extends && configuration.rules.is_empty() {
        return Err("it has no [[rules]], and extends no other".to_owned());
    }
    let is_empty = |rule: &&Rule| !extends && rule.regex.is_empty() && rule.path.is_empty();
    if let Some(rule) = configuration.rules.iter().find(is_empty) {
        return Err(format!("the rule `{}` has neither `regex` nor `path`", rule.id));
    }

    let shared = configuration.allowlist.iter().chain(&configuration.allowlists);
    let shared = Vec::from_iter(shared.filter_map(|list| Some((&list.targetrules, list.exception()?))));
    let mut rules = Vec::new();
    // A rule with no expression is about a file's name, or adds to one of gitleaks' own.
    for rule in configuration.rules.iter().filter(|rule| !rule.regex.is_empty() && !rule.skipreport) {
        let name = if rule.id.is_empty() { &rule.description } else { &rule.id };
        if name.is_empty() {
            return Err("a rule has no `id`".to_owned());
        }
        let own = rule.allowlist.iter().chain(&rule.allowlists).filter_map(Allowlist::exception);
        let applying = shared.iter().filter(|(targets, _)| targets.is_empty() || targets.contains(name));
        // The rules that it requires are not looked for, so its match alone proves little.
        let is_vague = name.starts_with("generic") || !rule.required.is_empty();
        rules.push(CustomRule {
            confidence: if is_vague { Confidence::Low } else { Confidence::High },
            keywords: rule.keywords.clone(),
            secret: if rule.secretgroup > 0 {
                SecretPart::Group(rule.secretgroup)
            } else {
                SecretPart::FirstGroup
            },
            min_entropy: rule.entropy,
            file_name: (!rule.path.is_empty()).then(|| from_go(&rule.path)),
            exceptions: own.chain(applying.map(|(_, exception)| exception.clone())).collect(),
            ..CustomRule::plain(name, Source::Pattern, from_go(&rule.regex))
        });
    }
    Ok((rules, Some(configuration.extend.path).filter(|path| !path.is_empty())))
}

impl Allowlist {
    /// A sandbox chooses its files' names, so no path or commit excuses a match.
    fn exception(&self) -> Option<Arc<Exception>> {
        let needs_all = self.condition.eq_ignore_ascii_case("and");
        if needs_all && !(self.paths.is_empty() && self.commits.is_empty()) {
            return None;
        }
        Some(Arc::new(Exception {
            target: match self.regextarget.as_str() {
                "match" => ExceptionTarget::Match,
                "line" => ExceptionTarget::Line,
                _ => ExceptionTarget::Secret,
            },
            patterns: self.regexes.iter().map(|text| from_go(text)).collect(),
            stop_words: self.stopwords.iter().map(|word| word.to_lowercase()).collect(),
            needs_all,
        }))
    }
}

fn with_lower_case_keys(value: toml::Value) -> toml::Value {
    match value {
        toml::Value::Table(table) => {
            let entries =
                table.into_iter().map(|(key, value)| (key.to_lowercase(), with_lower_case_keys(value)));
            toml::Value::Table(entries.collect())
        }
        toml::Value::Array(items) => {
            toml::Value::Array(items.into_iter().map(with_lower_case_keys).collect())
        }
        other => other,
    }
}

/// Escapes what Go's expressions take as plain characters and Rust's don't.
fn from_go(expression: &str) -> LazyRegex {
    let mut translated = String::new();
    let mut rest = expression;
    let mut is_in_class = false;
    while let Some(first) = rest.chars().next() {
        let through = |end: &str| rest.find(end).map_or(rest, |position| &rest[..position + end.len()]);
        let mut taken = &rest[..first.len_utf8()];
        let mut replacement = None;
        match first {
            '\\' if rest.starts_with(r"\Q") => {
                taken = through(r"\E");
                replacement = Some(regex::escape(taken[2..].trim_end_matches(r"\E")));
            }
            '\\' if [r"\p{", r"\P{", r"\x{"].iter().any(|start| rest.starts_with(start)) => {
                taken = through("}")
            }
            '\\' => {
                taken = &rest[..rest.ceil_char_boundary(2)];
                if matches!(taken, r"\<" | r"\>") {
                    replacement = Some(taken[1..].to_owned());
                }
            }
            '[' if is_in_class && rest.starts_with("[:") => taken = through(":]"),
            '[' | '&' | '~' if is_in_class => replacement = Some(format!("\\{first}")),
            '-' if is_in_class
                && [r"\w", r"\d", r"\s", ":]"].iter().any(|class| translated.ends_with(class)) =>
            {
                replacement = Some(r"\-".to_owned());
            }
            '[' => {
                is_in_class = true;
                taken = ["[^]", "[]", "["].into_iter().find(|start| rest.starts_with(start)).unwrap_or(taken);
            }
            ']' => is_in_class = false,
            '{' if !is_in_class && !is_repetition(through("}")) => replacement = Some(r"\{".to_owned()),
            _ => {}
        }
        translated += replacement.as_deref().unwrap_or(taken);
        rest = &rest[taken.len()..];
    }
    LazyRegex::new(translated)
}

/// Whether `text` is `{3}`, `{3,}` or `{3,5}`.
fn is_repetition(text: &str) -> bool {
    let Some(bounds) = text.strip_prefix('{').and_then(|text| text.strip_suffix('}')) else { return false };
    let (least, most) = bounds.split_once(',').unwrap_or((bounds, ""));
    !least.is_empty() && least.chars().chain(most.chars()).all(|digit| digit.is_ascii_digit())
}
