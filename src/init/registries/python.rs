//! The indexes of pip and uv.

use outgate_launcher::settings::host_tool;
use outgate_pkg_broker::Package;
use url::Url;

use super::{Tool, ask, parse};

pub(super) fn settings(_: &[&Package]) -> Tool {
    // An environment that uv made has no pip, so the system's Python is asked next.
    let mut pips = ["python3", "/usr/bin/python3"].into_iter().map(pip);
    let mut tool = pips.find(|tool| !tool.defaults.is_empty()).unwrap_or_default();
    let default = uv_indexes(false);
    let configured = uv_indexes(true);
    if tool.configured.is_empty()
        || (configured != default && tool.configured.first() == tool.defaults.first())
    {
        tool.configured = configured;
    } else {
        tool.configured.extend(configured.into_iter().filter(|url| !default.contains(url)));
    }
    tool.defaults.extend(default);
    tool
}

/// The indexes that uv uses, the default one first. It is offline, and resolves nothing.
fn uv_indexes(is_configured: bool) -> Vec<Url> {
    let mut uv = host_tool("uv", None);
    uv.args(["pip", "compile", "-", "--emit-index-url", "--offline", "--no-cache", "--no-header"])
        .current_dir("/");
    if !is_configured {
        uv.arg("--no-config");
        for name in ["UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL"] {
            uv.env_remove(name);
        }
    }
    ask(&mut uv).split_whitespace().filter_map(parse).collect()
}

fn pip(program: &str) -> Tool {
    // From the root and without PYTHONPATH, so that no file of the project can stand in for one of pip's modules.
    let python =
        |arguments: &[&str]| ask(host_tool(program, None).arg("-E").args(arguments).current_dir("/"));
    let script = "from pip._internal.models.index import PyPI as index; \
                  print(index.simple_url, 'https://' + index.file_storage_domain)";
    let defaults: Vec<_> = python(&["-c", script]).split_whitespace().filter_map(parse).collect();

    let settings = python(&["-m", "pip", "config", "list"]);
    let values = |key: &str| {
        let sections = [":env:", "install", "global"].iter();
        let value = sections
            .filter_map(|section| {
                settings.lines().find_map(|line| line.strip_prefix(&format!("{section}.{key}=")))
            })
            .next();
        value
            .unwrap_or_default()
            .trim_matches('\'')
            .replace("\\n", " ")
            .split_whitespace()
            .filter_map(parse)
            .collect::<Vec<_>>()
    };
    let main = values("index-url").into_iter().chain(defaults.first().cloned()).next();
    Tool {
        configured: main.into_iter().chain(values("extra-index-url")).collect(),
        defaults,
        ..Tool::default()
    }
}
