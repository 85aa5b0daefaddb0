//! Gathers each control's evidence from the four sources.

mod from_policy;
mod observed;
mod tested;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::time::SystemTime;

use outgate_fixtures::Row;
use outgate_policy::{Policy, Profile, RunSettings};
use outgate_trace::{Data, Event, Field, field, timestamp};

use crate::catalogue::{Catalogue, Question};
use crate::{
    Answers, Area, Control, Evidence, FORMAT_VERSION, Grade, Observations, Review, Source, summing_up,
};

/// All that a review is made from.
pub struct Inputs<'a> {
    pub policy: &'a Policy,
    pub profile: &'a Profile,
    pub observed: Option<&'a Observations>,
    pub results: &'a [Row],
    pub answers: &'a Answers,
    /// The first event of the sandbox that was observed.
    pub opening: Option<&'a Event>,
    /// The public key that will sign it.
    pub key: String,
    /// Turns the words after `outgate` into a command that works for this deployment.
    pub command: &'a dyn Fn(&str) -> String,
}

impl Inputs<'_> {
    pub(crate) fn is_learning(&self) -> bool {
        self.opening.is_some_and(|event| event.has(field::LEARN))
    }

    /// The ports that are joined to the host's: those of the observed `run`, whose flags count too, or the policy's.
    pub(crate) fn ports(&self) -> RunSettings {
        let of_run =
            |ports: Field<Data<BTreeSet<u16>>>| Some(self.opening?.get(ports)?.into_iter().collect());
        RunSettings {
            forward: of_run(field::FORWARDED).unwrap_or_else(|| self.policy.run.forward.clone()),
            publish: of_run(field::PUBLISHED).unwrap_or_else(|| self.policy.run.publish.clone()),
            ..RunSettings::default()
        }
    }
}

type Finding = (Grade, String);

pub fn review(inputs: &Inputs<'_>) -> anyhow::Result<Review> {
    let catalogue = Catalogue::read()?;
    let cases = outgate_fixtures::cases(&[])?;
    let control = |question: &Question| {
        let id = question.id.as_str();
        let found = [
            (Source::Observed, observed::finding(id, inputs)),
            (Source::Tested, tested::finding(id, &cases, inputs)),
            (Source::Policy, from_policy::finding(id, inputs)),
        ];
        let evidence = found
            .into_iter()
            .filter_map(|(source, found)| found.map(|(result, text)| Evidence { source, result, text }));
        weigh(question, evidence.collect(), inputs.answers.evidence(id))
    };
    let area = |(area, number): (&crate::catalogue::Area, _)| Area {
        number,
        title: area.title.clone(),
        controls: area.control.iter().map(control).collect(),
    };
    let areas: Vec<_> = catalogue.area.iter().zip(1..).map(area).collect();
    let (mut verdict, mut because) = summing_up::verdict(&areas);
    if inputs.is_learning() {
        verdict = crate::Verdict::NotFit;
        because.insert(0, "This sandbox ran with --learn, which admits every public host.".to_owned());
    }
    let tested_in: std::collections::BTreeSet<_> =
        inputs.results.iter().filter_map(|row| row.sandbox.as_ref()).collect();
    Ok(Review {
        v: FORMAT_VERSION,
        time: timestamp(SystemTime::now()),
        deployment: inputs.answers.deployment.clone().filter(|name| !name.is_empty()),
        sandbox: inputs.opening.map(|event| event.sandbox.to_string()),
        tested: Some(crate::some_of(tested_in)).filter(|names| !names.is_empty()),
        policy: inputs.policy.digest.clone(),
        profile: inputs.profile.name.clone(),
        key: inputs.key.clone(),
        isolated: summing_up::isolated(&catalogue, &areas),
        can_leave: summing_up::can_leave(inputs, &areas),
        evidence_remains: summing_up::evidence_remains(inputs.policy, &areas),
        verdict,
        because,
        threats: summing_up::threats(&catalogue, &areas),
        runbook: summing_up::runbook(inputs),
        areas,
    })
}

/// A claim stands in for what couldn't be seen. It never stands in for a test, nor outweighs a finding.
fn weigh(question: &Question, mut evidence: Vec<Evidence>, claim: Option<Evidence>) -> Control {
    let is_unseen = |found: &Evidence| found.result == Grade::Unknown && found.source != Source::Tested;
    let is_claimed = claim.is_some();
    let takes_a_claim = question.declared && evidence.iter().all(|found| found.source == Source::Tested);
    let missing = || Evidence {
        source: Source::Declared,
        result: Grade::Unknown,
        text: "the operator has not answered".to_owned(),
    };
    evidence.extend(claim.or(takes_a_claim.then(missing)));
    let counted = evidence.iter().filter(|found| !(is_claimed && is_unseen(found)));
    let result = counted.map(|found| found.result).max().unwrap_or(Grade::Unknown);
    Control {
        id: question.id.clone(),
        question: question.question.clone(),
        result,
        evidence,
        remedy: question.remedy.clone(),
    }
}
