//! The commands that print Kubernetes manifests: `sidecars` and `sandbox pod`.

mod agents;
mod manifest;
mod sidecars;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail};
use outgate_control::{BadInput, Shards};
use outgate_launcher::api::pod::Agent;
use outgate_launcher::settings::{Settings, read_lockfiles};
use outgate_policy::decode_text;
use serde_json::json;

pub(crate) use self::sidecars::add_sidecars;
use crate::cli::Pod;
use crate::output;

/// The command `sandbox pod`.
pub(crate) fn open_pod(settings: &Settings, options: &Pod) -> Result<()> {
    if !options.shards.exists() {
        bail!(BadInput(format!(
            "there is no {}; run this in a shard with `kubectl exec`, or name the shards' file with --shards",
            options.shards.display()
        )));
    }
    let shards = Shards::read(&options.shards)?;
    let sandbox = &options.sandbox;
    // By their whole paths, so that one still finds another that it includes.
    let files = read_lockfiles(&sandbox.pins.lockfiles, None)?.files;
    let lockfiles = files
        .iter()
        .map(|(path, bytes)| (path.strip_prefix(Path::new("/")).unwrap_or(path), decode_text(bytes)));
    let agent = Agent {
        image: options.image.clone(),
        command: options.command.clone(),
        env: options.variables.iter().cloned().collect(),
    };
    let opened = shards.open(&json!({
        "id": options.id,
        "profile": sandbox.pins.choice.profile,
        "labels": BTreeMap::from_iter(sandbox.labels.iter().cloned()),
        "ttl": options.ttl.map(|ttl| format!("{}ms", ttl.as_millis())),
        "lockfiles": BTreeMap::from_iter(lockfiles),
        "offline": sandbox.offline,
        "pod": agent,
    }))?;
    let pod = &opened["pod"];
    if !settings.json {
        let shard = pod["metadata"]["labels"]["outgate/shard"].as_str().unwrap_or("its shard");
        output::note(format_args!(
            "sandbox {} is open on {shard}",
            opened["id"].as_str().unwrap_or_default()
        ));
    }
    manifest::print(std::slice::from_ref(pod), settings.json)
}
