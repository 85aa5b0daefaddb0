//! What the sidecars' fence needs of a user's pod, and the changes to the user's own containers.
//!
//! The fence is a set of rules on user IDs, so it holds only for containers that can't change theirs.

use std::ops::RangeInclusive;

use outgate_launcher::api::pod::KEEP_VARIABLE;
use outgate_launcher::trust::JAVA_VARIABLE;
use serde_json::{Value, json};

use super::manifest::{append, items, set_default};

/// The users of Outgate's own containers.
const OWN_USERS: RangeInclusive<u64> = 61500..=61505;
/// For a container that names none. The image's own could be root, or one of Outgate's.
pub(super) const DEFAULT_USER: u64 = 1000;
const SHARED_NAMESPACES: [&str; 4] = ["hostNetwork", "hostPID", "hostIPC", "shareProcessNamespace"];
const PROBES: [&str; 3] = ["startupProbe", "readinessProbe", "livenessProbe"];

const POD_OBJECTS: [&str; 5] =
    ["/metadata", "/metadata/labels", "/metadata/annotations", "/spec", "/spec/securityContext"];
const POD_LISTS: [&str; 4] =
    ["/spec/containers", "/spec/initContainers", "/spec/volumes", "/spec/securityContext/sysctls"];

/// Fails unless each field that will be edited has the type that Kubernetes gives it.
pub(super) fn check_shape(pod: &Value) -> Result<(), String> {
    let check = |value: &Value, objects: &[&str], lists: &[&str]| {
        let is_not = |path: &str, is_right: fn(&Value) -> bool| {
            value.pointer(path).is_some_and(|found| !found.is_null() && !is_right(found))
        };
        let name = |path: &str| path[1..].replace('/', ".");
        if let Some(path) = objects.iter().find(|path| is_not(path, Value::is_object)) {
            return Err(format!("{} must be a mapping", name(path)));
        }
        let list = lists.iter().find(|path| is_not(path, Value::is_array));
        list.map_or(Ok(()), |path| Err(format!("{} must be a list", name(path))))
    };
    check(pod, &POD_OBJECTS, &POD_LISTS)?;
    if items(&pod["spec"]["containers"]).is_empty() {
        return Err("it has no containers".to_owned());
    }
    for container in containers(&pod["spec"]) {
        if !container["name"].is_string() {
            return Err("each container must be a mapping with a name".to_owned());
        }
        let objects = ["/securityContext", "/securityContext/capabilities"];
        check(container, &objects, &["/command", "/env", "/volumeMounts"])?;
    }
    Ok(())
}

pub(super) fn containers(spec: &Value) -> impl Iterator<Item = &Value> {
    items(&spec["initContainers"]).iter().chain(items(&spec["containers"]))
}

/// Each reason that the fence would not hold for this pod, or would break it, with its fix.
///
/// `own` is the spec of the shipped pod.
pub(super) fn faults(spec: &Value, own: &Value) -> Vec<String> {
    let mut faults = Vec::new();
    for key in SHARED_NAMESPACES.into_iter().filter(|key| spec[key] == true) {
        faults.push(format!("{key} would let it past the fence; remove that"));
    }
    if spec["runtimeClassName"].as_str().is_some_and(|name| name.contains("gvisor") || name.contains("runsc"))
    {
        faults.push("the fence's rules don't hold in gVisor's network stack; use the chart".to_owned());
    }
    let shared_group = &own["securityContext"]["fsGroup"];
    if let Some(group) = spec["securityContext"].get("fsGroup").filter(|group| *group != shared_group) {
        faults.push(format!(
            "fsGroup {group} would take the evidence volume from the other pods, whose is {shared_group}; move it to supplementalGroups"
        ));
    }
    let is_taken = |list: &str, name: &Value| items(&own[list]).iter().any(|known| known["name"] == *name);
    for volume in items(&spec["volumes"]) {
        let name = &volume["name"];
        if is_taken("volumes", name) {
            faults.push(format!("the volume {name} has the name of one of Outgate's; rename it"));
        } else if sources(volume)
            .any(|source| items(&own["volumes"]).iter().flat_map(sources).any(|own| own == source))
        {
            faults.push(format!(
                "the volume {name} would show it Outgate's keys, policy or evidence; remove it"
            ));
        }
    }
    for container in containers(spec) {
        let name = &container["name"];
        if is_taken("initContainers", name) {
            faults.push(format!("the container {name} has the name of one of Outgate's; rename it"));
        }
        let found = container_faults(container, spec).into_iter();
        faults.extend(found.map(|fault| format!("the container {name} {fault}")));
    }
    faults
}

/// The kind and name of each Secret, ConfigMap and claim that a volume shows.
fn sources(volume: &Value) -> impl Iterator<Item = (&'static str, &str)> {
    let fields = [
        ("secret", "secretName"),
        ("secret", "name"),
        ("configMap", "name"),
        ("persistentVolumeClaim", "claimName"),
    ];
    let parts = [volume].into_iter().chain(items(&volume["projected"]["sources"]));
    parts.flat_map(move |part| {
        fields.into_iter().filter_map(|(kind, key)| Some((kind, part[kind][key].as_str()?)))
    })
}

fn container_faults(container: &Value, spec: &Value) -> Vec<String> {
    let context = &container["securityContext"];
    let mut faults = Vec::new();
    match user_of(container, spec) {
        Some(0) => faults.push(
            "runs as root, which could remove the fence; set another runAsUser, or use the chart".to_owned(),
        ),
        Some(user) if OWN_USERS.contains(&user) => {
            faults.push(format!("runs as {user}, which is one of Outgate's users; set another runAsUser"));
        }
        _ => {}
    }
    for key in ["privileged", "allowPrivilegeEscalation"].into_iter().filter(|key| context[key] == true) {
        faults
            .push(format!("has {key}, with which it could remove the fence; remove that, or use the chart"));
    }
    if !items(&context["capabilities"]["add"]).is_empty() {
        faults.push("adds capabilities; remove them, or use the chart".to_owned());
    }
    for probe in PROBES {
        if ["httpGet", "tcpSocket", "grpc"].iter().any(|kind| container[probe][kind].is_object()) {
            faults.push(format!("has a {probe} from the node, which the fence stops; make it an exec probe"));
        }
    }
    for hook in ["postStart", "preStop"]
        .into_iter()
        .filter(|hook| container["lifecycle"][hook]["httpGet"].is_object())
    {
        faults.push(format!("has a {hook} hook from the node, which the fence stops; make it an exec hook"));
    }
    for mount in items(&container["volumeMounts"]) {
        let path = mount["mountPath"].as_str().unwrap_or_default().trim_end_matches('/');
        if [outgate_fence::OWN_FOLDER, "/etc/resolv.conf"].contains(&path) {
            faults.push(format!("has a mount at {path}, which Outgate needs; remove it"));
        }
    }
    faults
}

pub(super) fn user_of(container: &Value, spec: &Value) -> Option<u64> {
    container["securityContext"]["runAsUser"].as_u64().or(spec["securityContext"]["runAsUser"].as_u64())
}

/// What the user should know of a pod that can be fenced.
pub(super) fn notes(spec: &Value) -> Vec<String> {
    let mut notes = Vec::new();
    for container in containers(spec) {
        let name = &container["name"];
        if user_of(container, spec).is_none() {
            notes.push(format!(
                "the container {name} now runs as user {DEFAULT_USER}; set runAsUser for another"
            ));
        }
        if !items(&container["ports"]).is_empty() {
            notes.push(format!("nothing outside the pod can reach the ports of the container {name}"));
        }
    }
    for volume in items(&spec["volumes"]).iter().filter(|volume| volume["hostPath"].is_object()) {
        notes.push(format!(
            "the volume {} is the node's, and a socket in it would be a way out",
            volume["name"]
        ));
    }
    for volume in items(&spec["volumes"]).iter().filter(|volume| volume["persistentVolumeClaim"].is_object())
    {
        notes.push(format!(
            "the kubelet may give the files of the volume {} to Outgate's fsGroup",
            volume["name"]
        ));
    }
    notes
}

/// Takes a container's privileges away, and mounts its settings. `model` is the shipped pod's agent.
pub(super) fn confine(container: &mut Value, user: Option<u64>, model: &Value) {
    let context = &mut container["securityContext"];
    context["runAsUser"] = user.unwrap_or(DEFAULT_USER).into();
    if user.is_none() {
        set_default(&mut context["runAsGroup"], DEFAULT_USER);
    }
    context["allowPrivilegeEscalation"] = false.into();
    context["capabilities"]["drop"] = json!(["ALL"]);
    append(&mut container["volumeMounts"], items(&model["volumeMounts"]).iter().cloned());
}

/// Has the gate start the container's command, with the settings of the pod's own policy.
pub(super) fn start_through_gate(container: &mut Value, model: &Value) {
    container["command"] = [items(&model["command"]), items(&container["command"])].concat().into();
    let own: Vec<_> =
        items(&container["env"]).iter().filter_map(|variable| variable["name"].as_str()).collect();
    let kept = (!own.is_empty()).then(|| json!({ "name": KEEP_VARIABLE, "value": own.join(",") }));
    append(&mut container["env"], kept.into_iter().chain(items(&model["env"]).iter().cloned()));
}

/// Gives variables to a container whose command is its image's. Those that it sets itself stay, and Java's
/// options are joined.
pub(super) fn set_variables(container: &mut Value, variables: &[(&str, String)]) {
    let mut env = items(&container["env"]).to_vec();
    for (name, value) in variables {
        match env.iter_mut().find(|own| own["name"] == *name).map(|own| own.get_mut("value")) {
            None => env.push(json!({ "name": name, "value": value })),
            Some(Some(Value::String(own))) if *name == JAVA_VARIABLE => *own = format!("{value} {own}"),
            Some(_) => {}
        }
    }
    container["env"] = env.into();
}
