//! The presets of `init --agent`: plain tables for a policy, which are in `src/init/presets/`.

use std::sync::Arc;

use anyhow::Result;
use clap::ValueEnum;
use outgate_launcher::allowing::add_to_policy;
use outgate_launcher::policy_edit::PolicyEditor;
use outgate_launcher::settings::{PolicyFile, Settings, actor};
use outgate_policy::{DEFAULT_PROFILE, Rule};
use serde_json::json;

use crate::{CommandResult, output};

const ANTHROPIC_KEY: &str = "ANTHROPIC_API_KEY";
const OPENAI_KEY: &str = "OPENAI_API_KEY";
const ANTHROPIC: &str = include_str!("presets/anthropic.toml");
const OPENAI: &str = include_str!("presets/openai.toml");

/// An agent or a service that has a preset.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Preset {
    /// Claude Code, with ANTHROPIC_API_KEY
    Claude,
    /// Codex, with OPENAI_API_KEY
    Codex,
    /// mini-swe-agent, with ANTHROPIC_API_KEY, or with OPENAI_API_KEY if only that is set
    MiniSweAgent,
    /// Reading from GitHub, with GH_TOKEN or GITHUB_TOKEN if one is set
    Github,
    /// Downloads from Hugging Face, with HF_TOKEN if it is set
    #[value(alias = "hugging-face")]
    Huggingface,
}

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty())
}

/// A preset's lines that begin with `#key ` hold only if there is a key, whose variable takes the place of `VARIABLE`.
fn with_optional_key(text: &str, variables: &[&str]) -> String {
    let variable = variables.iter().find(|variable| is_set(variable));
    let text = text.replace("VARIABLE", variable.unwrap_or(&variables[0]));
    text.replace("#key ", if variable.is_some() { "" } else { "# " })
}

impl Preset {
    /// The variable that must hold a key, and the command that starts the agent.
    fn start(self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::Claude => Some((ANTHROPIC_KEY, "claude")),
            Self::Codex => Some((OPENAI_KEY, "codex")),
            Self::MiniSweAgent if is_set(OPENAI_KEY) && !is_set(ANTHROPIC_KEY) => Some((OPENAI_KEY, "mini")),
            Self::MiniSweAgent => Some((ANTHROPIC_KEY, "mini")),
            Self::Github | Self::Huggingface => None,
        }
    }

    fn documents(self) -> Vec<String> {
        let mini = include_str!("presets/mini-swe-agent.toml");
        match self {
            Self::Claude => vec![ANTHROPIC.into(), include_str!("presets/claude.toml").into()],
            Self::Codex => vec![OPENAI.into(), include_str!("presets/codex.toml").into()],
            Self::MiniSweAgent if self.start().is_some_and(|(key, _)| key == OPENAI_KEY) => {
                vec![OPENAI.into(), mini.replace("{model}", "openai/gpt-5")]
            }
            Self::MiniSweAgent => {
                vec![ANTHROPIC.into(), mini.replace("{model}", "anthropic/claude-sonnet-4-5")]
            }
            Self::Github => {
                vec![with_optional_key(include_str!("presets/github.toml"), &["GH_TOKEN", "GITHUB_TOKEN"])]
            }
            Self::Huggingface => {
                vec![with_optional_key(include_str!("presets/huggingface.toml"), &["HF_TOKEN"])]
            }
        }
    }
}

/// Whether the policy was given these rules before. Its user may have narrowed them since, which a second copy would undo.
fn was_added(document: &str, file: &PolicyFile) -> bool {
    let heading = document.lines().next().filter(|line| line.starts_with('#'));
    let has_its_key = |rule: &Arc<Rule>| {
        rule.credential
            .as_ref()
            .is_some_and(|key| document.contains(&format!("\n[credentials.{}]", key.name)))
    };
    heading.is_some_and(|heading| String::from_utf8_lossy(&file.bytes).contains(heading))
        || file.policy.profile(DEFAULT_PROFILE).is_ok_and(|profile| profile.rules.iter().any(has_its_key))
}

/// Their tables as one document, without the rules that `existing` has been given.
pub(super) fn tables(presets: &[Preset], existing: Option<&PolicyFile>) -> Result<String> {
    let mut documents = Vec::from_iter(presets.iter().flat_map(|preset| preset.documents()));
    // GitHub's preset has a wider rule for that host.
    if presets.contains(&Preset::Codex) && !presets.contains(&Preset::Github) {
        documents.push(include_str!("presets/codex-announcements.toml").into());
    }
    let mut all = PolicyEditor::new("")?;
    for document in documents.iter().filter(|document| existing.is_none_or(|file| !was_added(document, file)))
    {
        all.merge(&format!("\n{document}"))?;
    }
    Ok(all.text())
}

/// The commands that start each agent.
pub(super) fn next_steps(settings: &Settings, presets: &[Preset]) -> Vec<String> {
    let mut commands = Vec::new();
    // The policy may take the key from somewhere else.
    let policy = std::fs::read_to_string(&settings.policy).unwrap_or_default();
    for (key, program) in presets.iter().filter_map(|preset| preset.start()) {
        commands.extend((!is_set(key) && policy.contains(key)).then(|| format!("export {key}=…")));
        commands.push(format!("{} -- {program}", settings.policy_command("run")));
    }
    commands
}

pub(super) fn add_to_existing(settings: &Settings, presets: &[Preset]) -> Result<CommandResult> {
    let file = settings.read_policy()?;
    let by = actor(Some("outgate init --agent".to_owned()));
    let added =
        add_to_policy(settings, &settings.create_state()?, &file, &tables(presets, Some(&file))?, &by)?;
    added.notes.iter().for_each(output::note);
    if settings.json {
        return output::json(&json!({ "policy": settings.policy, "changed": added.is_changed }))
            .map(|()| CommandResult::Yes);
    }
    let shown = settings.policy.display();
    output::note(if added.is_changed {
        format!("added to {shown}")
    } else {
        format!("{shown} has that already")
    });
    for (position, command) in next_steps(settings, presets).iter().enumerate() {
        output::aside(format_args!("  {}: {command}", if position == 0 { "next" } else { "then" }));
    }
    Ok(CommandResult::Yes)
}
