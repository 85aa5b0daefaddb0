//! The proxies of go, and the modules that it keeps from them.

use outgate_launcher::settings::host_tool;
use outgate_pkg_broker::Package;

use super::{Tool, ask, parse};

pub(super) fn settings(_: &[&Package]) -> Tool {
    let configured = setting("GOPROXY").split([',', '|']).filter_map(parse).collect();
    Tool { configured, private: private_go_modules(), ..Tool::default() }
}

/// The patterns of the modules that the host's go never asks a proxy for.
pub(crate) fn private_go_modules() -> Vec<String> {
    // go reports `GOPRIVATE` as `GONOPROXY`, unless that one is set too. A host that only stages may have no go.
    let variables = ["GONOPROXY", "GOPRIVATE"].map(|name| std::env::var(name).unwrap_or_default());
    let private = [setting("GONOPROXY")].into_iter().chain(variables).find(|value| !value.trim().is_empty());
    let patterns =
        private.iter().flat_map(|all| all.split(',')).map(|pattern| pattern.trim().trim_end_matches('/'));
    patterns.filter(|pattern| !["", "none"].contains(pattern)).map(with_only_stars).collect()
}

fn setting(name: &str) -> String {
    ask(host_tool("go", None).args(["env", name]).current_dir("/"))
}

/// Replaces each segment that has other pattern characters than `*` with `*`, which keeps at least as many names private.
fn with_only_stars(pattern: &str) -> String {
    let is_plain = |part: &str| part.chars().all(|c| c.is_ascii_alphanumeric() || "*@-_.+~".contains(c));
    let segments = pattern.split('/').filter(|part| !part.is_empty());
    Vec::from_iter(segments.map(|part| if is_plain(part) { part } else { "*" })).join("/")
}
