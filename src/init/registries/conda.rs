//! The channels of conda, micromamba and pixi.

use outgate_launcher::settings::host_tool;
use outgate_pkg_broker::Package;
use serde_json::Value;
use url::Url;

use super::{Tool, ask, parse};
use crate::init::lockfiles;

pub(super) const MANIFESTS: &[&str] = &["environment.yml", "environment.yaml", "pixi.toml"];

/// A lockfile has its channels' URLs. A manifest has their names, which conda or micromamba turns into URLs.
pub(super) fn settings(used: &[&Package]) -> Tool {
    if !used.is_empty() {
        return Tool::default();
    }
    let mut names = Vec::new();
    for path in lockfiles::named(MANIFESTS) {
        let text = lockfiles::text_of(&path);
        let manifest: Value =
            toml::from_str(&text).ok().or_else(|| serde_saphyr::from_str(&text).ok()).unwrap_or_default();
        let lists =
            [&manifest["channels"], &manifest["workspace"]["channels"], &manifest["project"]["channels"]];
        let channels = lists.into_iter().filter_map(Value::as_array).flatten();
        names.extend(
            channels
                .filter_map(|channel| channel.as_str().or(channel["channel"].as_str()))
                .map(str::to_owned),
        );
    }
    // conda would put this host's variables into a name that has a `$`.
    names.retain(|name| name != "nodefaults" && !name.contains('$'));
    let mut configured = Vec::from_iter(names.iter().filter_map(|name| parse(name)));
    let mut answers =
        ["micromamba", "mamba", "conda"].into_iter().map(|program| channels_of(program, &names));
    configured.extend(answers.find(|urls| !urls.is_empty()).unwrap_or_default());
    Tool { configured, ..Tool::default() }
}

/// With no `names`, the channels that the program is set to use.
fn channels_of(program: &str, names: &[String]) -> Vec<Url> {
    let mut command = host_tool(program, None);
    command.args(["info", "--json"]).current_dir("/");
    command.envs((!names.is_empty()).then(|| ("CONDA_CHANNELS", names.join(","))));
    let info: Value = serde_json::from_str(&ask(&mut command)).unwrap_or_default();
    let urls = info["channels"].as_array().into_iter().flatten().filter_map(Value::as_str);
    // A private channel's token is left out with the channel, which needs a credential in the policy.
    urls.filter(|url| !url.contains("/t/")).filter_map(|url| parse(url.strip_suffix("/noarch")?)).collect()
}
