//! Reads and prints manifests as kubectl understands them, and finds the pods in them.

use anyhow::{Result, bail};
use outgate_control::BadInput;
use serde_json::Value;

use crate::output;

/// For each kind that has pods, the path of their template.
const TEMPLATES: [(&str, &str); 9] = [
    ("Pod", ""),
    ("PodTemplate", "/template"),
    ("Job", "/spec/template"),
    ("CronJob", "/spec/jobTemplate/spec/template"),
    ("Deployment", "/spec/template"),
    ("ReplicaSet", "/spec/template"),
    ("ReplicationController", "/spec/template"),
    ("StatefulSet", "/spec/template"),
    ("DaemonSet", "/spec/template"),
];

/// A pod, or the template of a workload's pods.
pub(super) struct PodTemplate<'a> {
    /// Its object's kind and name, for messages.
    pub(super) owner: String,
    /// Whether a later pod can have the same name.
    pub(super) reuses_names: bool,
    /// It has `metadata` and `spec`.
    pub(super) value: &'a mut Value,
}

/// Every document in `text`, which is YAML or JSON. kubectl reads YAML 1.1, where `0440` is octal.
pub(super) fn parse(text: &str) -> Result<Vec<Value>> {
    let budget =
        serde_saphyr::budget! { max_documents: 100_000, max_nodes: 10_000_000, max_events: 40_000_000 };
    let options = serde_saphyr::options! { budget: budget, legacy_octal_numbers: true, with_snippet: false };
    let documents = serde_saphyr::from_multiple_with_options(text, options);
    Ok(documents.map_err(|error| BadInput(format!("the manifest is not YAML or JSON: {error}")))?)
}

pub(super) fn print(documents: &[Value], as_json: bool) -> Result<()> {
    if as_json {
        return documents.iter().try_for_each(output::json);
    }
    let texts = documents.iter().map(serde_saphyr::to_string).collect::<Result<Vec<_>, _>>()?;
    output::document(&texts.join("---\n"), None)
}

/// The pods of one object, or of a list's items.
pub(super) fn templates(object: &mut Value) -> Result<Vec<PodTemplate<'_>>> {
    let Some(kind) = object["kind"].as_str().map(str::to_owned) else {
        bail!(BadInput(
            "a document has no `kind`; give Kubernetes objects, as for `kubectl apply`".to_owned()
        ));
    };
    if kind.ends_with("List") && object["items"].is_array() {
        let items = object["items"].as_array_mut().into_iter().flatten();
        return Ok(items.map(templates).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect());
    }
    let name = object["metadata"]["name"].as_str();
    let reuses_names = kind == "StatefulSet" || (kind == "Pod" && name.is_some());
    let owner =
        format!("{kind} {}", name.or(object["metadata"]["generateName"].as_str()).unwrap_or_default());
    let Some((_, path)) = TEMPLATES.iter().find(|(known, _)| *known == kind) else {
        // Passing it on would start its pods with no fence.
        if kind != "CustomResourceDefinition" && has_containers(object) {
            bail!(BadInput(format!(
                "{owner} has containers, and is of a kind that can't be given sidecars; use a Pod, Job or Deployment"
            )));
        }
        return Ok(Vec::new());
    };
    match object.pointer_mut(path) {
        Some(value) => Ok(vec![PodTemplate { owner, reuses_names, value }]),
        None => {
            bail!(BadInput(format!("{owner} has no {}; add its pod's template", path[1..].replace('/', "."))))
        }
    }
}

fn has_containers(value: &Value) -> bool {
    match value {
        Value::Object(fields) => {
            let is_a_list_of_them = |list: &Value| list[0]["image"].is_string();
            fields.get("containers").is_some_and(is_a_list_of_them) || fields.values().any(has_containers)
        }
        Value::Array(items) => items.iter().any(has_containers),
        _ => false,
    }
}

/// The items of a list that may be missing.
pub(super) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Adds to a list that may be missing.
pub(super) fn append(list: &mut Value, more: impl IntoIterator<Item = Value>) {
    *list = items(list).iter().cloned().chain(more).collect();
}

/// Sets a field unless the user has.
pub(super) fn set_default(field: &mut Value, default: impl Into<Value>) {
    if field.is_null() {
        *field = default.into();
    }
}
