//! The operator's word on what can't be seen.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::catalogue::Catalogue;
use crate::{Evidence, FORMAT_VERSION, Grade, Source};

/// An operator's answers to the questions that Outgate can't observe.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Answers {
    #[serde(rename = "version")]
    _version: u32,
    pub(crate) deployment: Option<String>,
    #[serde(default)]
    answers: BTreeMap<String, Answer>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Answer {
    result: Grade,
    #[serde(default)]
    claim: String,
}

impl Answers {
    pub fn parse(text: &str) -> Result<Self, String> {
        let version = text
            .parse::<toml::Table>()
            .map_err(|error| error.to_string())?
            .get("version")
            .and_then(toml::Value::as_integer);
        if version != Some(FORMAT_VERSION.into()) {
            return Err(format!(
                "it must begin with `version = {FORMAT_VERSION}`; `outgate review --questions` prints one to fill in"
            ));
        }
        let read: Self = toml::from_str(text).map_err(|error| error.to_string())?;
        let catalogue = Catalogue::read().map_err(|error| error.to_string())?;
        for (id, answer) in &read.answers {
            let open =
                catalogue.questions().filter(|question| question.declared).map(|question| &question.id);
            match open.min_by_key(|known| strsim::levenshtein(known, id)) {
                Some(known) if known == id => {}
                _ if catalogue.questions().any(|question| question.id == *id) => {
                    return Err(format!(
                        "{id} is observed, tested or read from the policy, and can't be declared; remove it"
                    ));
                }
                nearest => {
                    return Err(format!(
                        "there is no control {id:?}; did you mean {:?}?",
                        nearest.cloned().unwrap_or_default()
                    ));
                }
            }
            if answer.result != Grade::Unknown && answer.claim.trim().is_empty() {
                return Err(format!("the answer to {id} has a result and no claim; say what makes it so"));
            }
        }
        Ok(read)
    }

    /// A file to fill in.
    pub fn blank() -> anyhow::Result<String> {
        let mut text = format!(
            "version = {FORMAT_VERSION}\ndeployment = \"\"\n\n# Set each result to pass, warn or fail, and say why. An answer stands in only for what could not be seen.\n"
        );
        for question in Catalogue::read()?.questions().filter(|question| question.declared) {
            text += &format!(
                "\n# {}\n[answers.\"{}\"]\nresult = \"unknown\"\nclaim = \"\"\n",
                question.question, question.id
            );
        }
        Ok(text)
    }

    pub(crate) fn evidence(&self, id: &str) -> Option<Evidence> {
        let answer = self.answers.get(id).filter(|answer| answer.result != Grade::Unknown)?;
        Some(Evidence {
            source: Source::Declared,
            result: answer.result,
            text: answer.claim.split_whitespace().collect::<Vec<_>>().join(" "),
        })
    }
}
