//! The text of a question, and the keys that answer it.

use outgate_control::Approval;
use outgate_policy::HoldKind;
use outgate_trace::escape;

use super::answer::Answer;

/// Digits, which are less likely than letters to be the start of something typed for the agent.
fn key_of(answer: Answer) -> (char, &'static str) {
    match answer {
        Answer::Once => ('1', "once"),
        Answer::Sandbox => ('2', "for this sandbox"),
        Answer::Always => ('3', "always (adds the host to the policy)"),
        Answer::No => ('n', "no"),
    }
}

pub(super) fn answer_of(question: &Approval, key: char) -> Option<Answer> {
    Answer::all_for(question).into_iter().find(|answer| key_of(*answer).0 == key)
}

pub(super) fn choices(question: &Approval) -> String {
    let choice = |(key, meaning)| format!("[{key}] {meaning}");
    Vec::from_iter(Answer::all_for(question).into_iter().map(key_of).map(choice)).join("  ")
}

/// What is asked, and all that the broker saw. Each is a line with no control character.
pub(super) fn lines(question: &Approval) -> Vec<String> {
    let wish = match question.kind {
        HoldKind::Host | HoldKind::Repository | HoldKind::BreakGlass => "reach",
        HoldKind::Request => "send",
        HoldKind::Push => "push",
        HoldKind::PackageName | HoldKind::Package | HoldKind::Install => "install",
        HoldKind::Release => "release",
    };
    let mut lines = vec![format!("Sandbox {} wants to {wish} {}", question.sandbox, question.target)];
    let known = [("credential", &question.credential), ("step", &question.step)];
    lines.extend(known.iter().filter_map(|(name, text)| Some(format!("  {name:12} {}", text.as_ref()?))));
    // The previews are long, and the first to be cut on a small screen.
    let (previews, facts): (Vec<_>, Vec<_>) =
        question.facts.iter().partition(|(name, _)| ["query", "body"].contains(&name.as_str()));
    for (name, value) in facts.into_iter().chain(previews) {
        lines
            .push(format!("  {name:12} {}", value.as_str().map_or_else(|| value.to_string(), str::to_owned)));
    }
    lines.iter().map(|line| escape(line).into_owned()).collect()
}
