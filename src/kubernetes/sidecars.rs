//! `sidecars`: adds the containers and volumes of `deploy/sidecars/pod.yaml` to a user's own pods.

use std::io::IsTerminal;
use std::path::Path;

use anyhow::{Context, Result, bail};
use outgate_control::BadInput;
use outgate_fence::OWN_FOLDER;
use outgate_launcher::client_settings;
use outgate_launcher::settings::{Settings, read_input};
use outgate_policy::DEFAULT_PROFILE;
use serde_json::{Value, json};

use super::agents;
use super::manifest::{self, PodTemplate, append, items, set_default};
use crate::cli::Sidecars;
use crate::{CommandResult, output};

const SHIPPED_POD: &str = include_str!("../../deploy/sidecars/pod.yaml");
const LABEL: &str = "outgate/sidecars";
/// The init container that proves the fence for containers whose command is not in the manifest.
const GATE_CONTAINER: &str = "outgate-gate";
/// What `control` needs of a pod's grace period, to seal the trace.
const SEALING_SECONDS: u64 = 3;
const MAX_ID_BYTES: usize = 64;

/// All that is added to each pod.
struct Additions<'a> {
    options: &'a Sidecars,
    /// The shipped pod's spec, with the options applied.
    spec: Value,
    /// For a container that doesn't start through the gate.
    variables: Vec<(&'a str, String)>,
    knows_policy: bool,
}

pub(crate) fn add_sidecars(settings: &Settings, options: &Sidecars) -> Result<CommandResult> {
    if std::io::stdin().is_terminal() {
        bail!(BadInput("give it a manifest: outgate sidecars < job.yaml | kubectl apply -f -".to_owned()));
    }
    let mut documents = manifest::parse(&read_input("the manifest", Path::new("-"))?)?;
    let has_policy = settings.is_policy_named() || settings.policy.exists();
    let file = has_policy.then(|| settings.read_policy()).transpose()?;
    let plain = client_settings::plain_policy()?;
    let profile = match &file {
        Some(file) => file.profile(&options.choice)?,
        None => plain.profile(DEFAULT_PROFILE).map_err(anyhow::Error::msg)?,
    };
    let mut variables = client_settings::for_steered_files(OWN_FOLDER);
    variables.extend(profile.steered_variables());
    let additions = Additions { options, spec: shipped_spec(options)?, variables, knows_policy: has_policy };

    let mut pods = 0;
    for document in &mut documents {
        for template in manifest::templates(document)? {
            additions.check(&template)?;
            additions.add_to(template);
            pods += 1;
        }
    }
    if pods == 0 {
        bail!(BadInput("the manifest has no pod; give a Pod, a Job or a Deployment".to_owned()));
    }
    manifest::print(&documents, settings.json).map(|()| CommandResult::Yes)
}

/// The spec of the shipped pod, with the images, the profile and the credentials of `options`.
fn shipped_spec(options: &Sidecars) -> Result<Value> {
    let mut spec = manifest::parse(SHIPPED_POD)?.pop().context("the shipped pod is empty")?["spec"].take();
    let fence_image = options.fence_image.clone().map_or_else(|| fence_image_beside(&options.image), Ok)?;
    let mut secrets = Vec::new();
    if let Some(name) = &options.credentials {
        secrets.push(
            json!({ "name": "outgate-credentials", "secret": { "secretName": name, "defaultMode": 0o440 } }),
        );
    }
    if let Some(audience) = &options.web_identity {
        let token = json!({ "serviceAccountToken": { "audience": audience, "path": "token" } });
        secrets.push(json!({ "name": "outgate-identity", "projected": { "sources": [token] } }));
    }
    for container in spec["initContainers"].as_array_mut().into_iter().flatten() {
        container["image"] = json!(if container["name"] == "fence" { &fence_image } else { &options.image });
        if container["name"] != "settings" && container["name"] != "control" {
            continue;
        }
        if options.choice.profile != DEFAULT_PROFILE {
            append(&mut container["args"], [json!(format!("--profile={}", options.choice.profile))]);
        }
        let mount = |volume: &Value| {
            let name = volume["name"].as_str().unwrap_or_default();
            json!({ "name": name, "mountPath": format!("/etc/{name}"), "readOnly": true })
        };
        append(&mut container["volumeMounts"], secrets.iter().map(mount));
    }
    append(&mut spec["volumes"], secrets);
    Ok(spec)
}

fn fence_image_beside(image: &str) -> Result<String> {
    if image.contains('@') {
        bail!(BadInput("--image has a digest, so name the other image too, with --fence-image".to_owned()));
    }
    Ok(match image.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')) {
        Some((name, tag)) => format!("{name}-fence:{tag}"),
        None => format!("{image}-fence"),
    })
}

impl Additions<'_> {
    fn check(&self, PodTemplate { owner, value: pod, .. }: &PodTemplate<'_>) -> Result<()> {
        agents::check_shape(pod).map_err(|why| BadInput(format!("{owner}: {why}")))?;
        let spec = &pod["spec"];
        if pod["metadata"]["labels"][LABEL].is_string()
            && items(&spec["initContainers"]).iter().any(|one| one["name"] == "fence")
        {
            bail!(BadInput(format!("{owner} has the sidecars already; give the manifest as it was before")));
        }
        let mut faults = agents::faults(spec, &self.spec);
        if pod["kind"] == "Pod"
            && pod["metadata"]["name"].as_str().is_some_and(|name| name.len() > MAX_ID_BYTES)
        {
            faults.push(format!("its name is its sandbox's ID, so shorten it to {MAX_ID_BYTES} characters"));
        }
        if !faults.is_empty() {
            bail!(BadInput(format!("{owner} can't be given the sidecars:\n{}", faults.join("\n"))));
        }
        for note in agents::notes(spec).iter() {
            output::note(format_args!("{owner}: {note}"));
        }
        Ok(())
    }

    fn add_to(&self, PodTemplate { owner, reuses_names, value: pod }: PodTemplate<'_>) {
        pod["metadata"]["labels"][LABEL] = "true".into();
        let first = pod["spec"]["containers"][0]["name"].clone();
        set_default(&mut pod["metadata"]["annotations"]["kubectl.kubernetes.io/default-container"], first);
        let spec = &mut pod["spec"];
        for key in ["automountServiceAccountToken", "enableServiceLinks", "terminationGracePeriodSeconds"] {
            set_default(&mut spec[key], self.spec[key].clone());
        }
        let own_context = &self.spec["securityContext"];
        for key in ["fsGroup", "fsGroupChangePolicy", "seccompProfile"] {
            set_default(&mut spec["securityContext"][key], own_context[key].clone());
        }
        let sysctls = &mut spec["securityContext"]["sysctls"];
        let is_ours =
            |sysctl: &&Value| items(&own_context["sysctls"]).iter().any(|own| own["name"] == sysctl["name"]);
        *sysctls = items(sysctls)
            .iter()
            .filter(|sysctl| !is_ours(sysctl))
            .chain(items(&own_context["sysctls"]))
            .cloned()
            .collect();
        append(&mut spec["volumes"], items(&self.spec["volumes"]).iter().cloned());

        let gate = self.adapt_containers(spec, &owner);
        let grace_period = spec["terminationGracePeriodSeconds"].as_u64().unwrap_or_default();
        let grace = self.options.grace.as_secs().min(grace_period.saturating_sub(SEALING_SECONDS));
        if grace < self.options.grace.as_secs() {
            output::note(format_args!(
                "{owner}: once deleted, it keeps its network for only {grace} s; raise terminationGracePeriodSeconds"
            ));
        }
        let sidecars = self.sidecars(reuses_names, grace);
        // Before the user's own init containers, which are no more trusted than the agent.
        spec["initContainers"] =
            sidecars.into_iter().chain(gate).chain(items(&spec["initContainers"]).to_vec()).collect();
    }

    /// Confines the user's containers and gives them their settings. Returns the gate's own container, if one is needed.
    fn adapt_containers(&self, spec: &mut Value, owner: &str) -> Option<Value> {
        let model = &self.spec["containers"][0];
        let original = spec.clone();
        let mut gate = None;
        let lists = spec
            .as_object_mut()?
            .iter_mut()
            .filter(|(key, _)| ["initContainers", "containers"].contains(&key.as_str()));
        for container in lists.filter_map(|(_, list)| list.as_array_mut()).flatten() {
            let user = agents::user_of(container, &original);
            agents::confine(container, user, model);
            if !items(&container["command"]).is_empty() {
                agents::start_through_gate(container, model);
                continue;
            }
            agents::set_variables(container, &self.variables);
            gate.get_or_insert_with(|| self.gate_container(user));
            if !self.knows_policy {
                output::note(format_args!(
                    "{owner}: the container {} gets no credential's placeholder; give it a `command`, or name the policy with --policy",
                    container["name"]
                ));
            }
        }
        gate
    }

    fn gate_container(&self, user: Option<u64>) -> Value {
        let model = &self.spec["containers"][0];
        let resources = &self.spec["initContainers"][0]["resources"];
        let mut gate = json!({ "name": GATE_CONTAINER, "image": self.options.image, "resources": resources });
        agents::confine(&mut gate, user, model);
        agents::start_through_gate(&mut gate, model);
        gate
    }

    /// Outgate's own containers, for one pod.
    fn sidecars(&self, reuses_names: bool, grace: u64) -> Vec<Value> {
        let mut sidecars = items(&self.spec["initContainers"]).to_vec();
        for container in &mut sidecars {
            if let Some(Value::Array(words)) = container.pointer_mut("/lifecycle/preStop/exec/command") {
                words.retain(|word| !word.as_str().is_some_and(|word| word.starts_with("--after=")));
                words.push(format!("--after={grace}s").into());
            }
            if reuses_names {
                keep_state_by_uid(container);
            }
        }
        sidecars
    }
}

/// Adds the pod's UID to the name of its state folder, since an ID can be used once in a folder.
fn keep_state_by_uid(container: &mut Value) {
    let mounts = container.get_mut("volumeMounts").and_then(Value::as_array_mut).into_iter().flatten();
    let mut has_state = false;
    for path in mounts.filter_map(|mount| mount.get_mut("subPathExpr")) {
        *path = path.as_str().unwrap_or_default().replace("$(POD)", "$(POD).$(POD_UID)").into();
        has_state = true;
    }
    if has_state {
        let uid = json!({ "name": "POD_UID", "valueFrom": { "fieldRef": { "fieldPath": "metadata.uid" } } });
        append(&mut container["env"], [uid]);
    }
}
