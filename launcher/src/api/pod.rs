//! Makes a sandbox's pod from the policy's `api.pod_template`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail};
use outgate_control::{BadInput, Conflict, Opened};
use outgate_policy::Profile;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::reloader::ConfigReloader;

/// Lists, with commas, the variables that a pod sets itself. The gate leaves those as they are.
pub const KEEP_VARIABLE: &str = "OUTGATE_KEEP";

/// What an operator chooses of the agent's container.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    pub image: String,
    pub command: Vec<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
}

/// A pod that lacks only its sandbox.
pub(super) struct PodDraft(Value);

impl PodDraft {
    /// It fails before a sandbox is opened, if at all.
    pub(super) fn new(reloader: &ConfigReloader, profile: &str, agent: Agent) -> Result<Self> {
        if agent.image.is_empty() || agent.command.is_empty() {
            bail!(BadInput("a pod needs an image, and the command that the gate is to start".to_owned()));
        }
        let held = reloader.held.lock();
        let policy = held.policy.clone();
        let folder = held.launch.config.policy_file.parent().map(Path::to_owned).unwrap_or_default();
        drop(held);
        let Some(path) = policy.api.pod_template.as_ref().map(|path| folder.join(path)) else {
            bail!(Conflict("the policy has no api.pod_template; install Outgate with its chart".to_owned()));
        };
        let mut pod = read_template(&path)
            .map_err(|error| Conflict(format!("api.pod_template, {}: {error}", path.display())))?;
        fill_in(&mut pod["spec"]["containers"][0], policy.profile(profile).map_err(BadInput)?, agent);
        Ok(Self(pod))
    }

    pub(super) fn finish(self, opened: &Opened) -> Value {
        let Self(mut pod) = self;
        let id = opened.id.as_str();
        let metadata = &mut pod["metadata"];
        metadata["annotations"]["outgate/claim"] = json!(opened.claim);
        metadata["annotations"]["outgate/sandbox"] = json!(id);
        // Any other ID can't be a pod's name, and the template's `generateName` holds.
        let is_a_label = |label: &str| {
            let is_plain = label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
            is_plain && !label.is_empty() && label.trim_matches('-') == label
        };
        if id.split('.').all(is_a_label) {
            metadata["name"] = json!(id);
        }
        pod
    }
}

fn read_template(path: &Path) -> Result<Value> {
    let pod: Value = serde_json::from_slice(&std::fs::read(path)?)?;
    let is_an_object = |pointer| pod.pointer(pointer).is_some_and(Value::is_object);
    if !is_an_object("/metadata/annotations") || !is_an_object("/spec/containers/0") {
        bail!("it must be a pod with annotations, whose first container is the agent's");
    }
    Ok(pod)
}

fn fill_in(container: &mut Value, profile: &Profile, agent: Agent) {
    // The kubelet expands `$(NAME)`, and reads `$$` as `$`.
    let literal = |text: &str| text.replace('$', "$$");
    let placeholders = profile.placeholders().map(|(name, value)| (name.to_owned(), value));
    let kept = Vec::from_iter(agent.env.keys().cloned()).join(",");
    let variables: BTreeMap<_, _> =
        placeholders.chain(agent.env).chain([(KEEP_VARIABLE.to_owned(), kept)]).collect();
    let mut env = container["env"].as_array().cloned().unwrap_or_default();
    // The template's own come last and win, since the gate relies on them.
    env.splice(..0, variables.iter().map(|(name, value)| json!({ "name": name, "value": literal(value) })));
    container["env"] = env.into();
    container["image"] = agent.image.into();
    container["args"] = agent.command.iter().map(|word| literal(word)).collect();
}
