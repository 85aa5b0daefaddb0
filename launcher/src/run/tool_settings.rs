//! Copies of the user's tool settings. Each has only the keys that are listed here, and no secret in them.

use std::path::{Path, PathBuf};

use outgate_policy::decode_text;
use serde_json::Value;

use super::own_folders::Base::{self, CargoHome, ConfigHome, Home, RustupHome};
use super::project::Project;
use super::scrubbing::without_credentials;
use crate::workspace::Config;

#[derive(Clone, Copy)]
enum Format {
    /// `key = value` or `key value` on each line, under any `[section]`.
    Lines,
    Toml,
    Yaml,
}

/// A file's format, and the keys of it that are kept. One that starts with `*` stands for any that ends so.
#[derive(Clone, Copy)]
pub(super) struct Filter(Format, &'static str);

pub(super) const NPM: Filter = Filter(
    Format::Lines,
    "*registry save-exact save-prefix legacy-peer-deps engine-strict ignore-scripts fund audit node-linker nodedir min-release-age",
);
pub(super) const PIP: Filter =
    Filter(Format::Lines, "index-url extra-index-url trusted-host require-virtualenv break-system-packages");
pub(super) const UV: Filter = Filter(
    Format::Toml,
    "index index-url extra-index-url index-strategy python-preference exclude-newer pip",
);
pub(super) const CONDA: Filter =
    Filter(Format::Yaml, "channels channel_alias default_channels custom_channels channel_priority");
const CARGO: Filter = Filter(Format::Toml, "source registries registry target profile alias term");
const YARN: Filter =
    Filter(Format::Yaml, "npmRegistryServer npmScopes nodeLinker enableTelemetry unsafeHttpWhitelist");

const FILES: [(Base, &str, Filter); 18] = [
    (Home, ".npmrc", NPM),
    (Home, ".yarnrc", NPM),
    (ConfigHome, "pnpm/rc", NPM),
    (Home, ".yarnrc.yml", YARN),
    (Home, ".bunfig.toml", Filter(Format::Toml, "install")),
    (Home, ".pip/pip.conf", PIP),
    (ConfigHome, "pip/pip.conf", PIP),
    (ConfigHome, "uv/uv.toml", UV),
    (ConfigHome, "pypoetry/config.toml", Filter(Format::Toml, "virtualenvs repositories installer")),
    (Home, ".condarc", CONDA),
    (ConfigHome, "conda/.condarc", CONDA),
    (CargoHome, "config.toml", CARGO),
    (CargoHome, "config", CARGO),
    (
        RustupHome,
        "settings.toml",
        Filter(Format::Toml, "version default_toolchain default_host_triple profile overrides"),
    ),
    (
        ConfigHome,
        "go/env",
        Filter(Format::Lines, "GOFLAGS GOPRIVATE GONOPROXY GOTOOLCHAIN GOPROXY GONOSUMDB"),
    ),
    (ConfigHome, "mise/config.toml", Filter(Format::Toml, "tools")),
    (Home, ".tool-versions", Filter(Format::Lines, "*")),
    (Home, ".python-version", Filter(Format::Lines, "*")),
];

/// Each copy, by its path in the sandbox.
pub(super) fn copies(project: &Project, home: &Path) -> Vec<(PathBuf, String)> {
    let mut copies = Vec::new();
    for (base, name, filter) in FILES {
        let path = base.path(home).join(name);
        copies.extend(filter.copy_of(&path).filter(|text| !text.trim().is_empty()).map(|text| (path, text)));
    }
    let folder = project.repository.as_ref().map(|repository| repository.folder.as_path());
    let settings = project.git.as_ref().and_then(|git| git.settings(folder).ok()).unwrap_or_default();
    let global: Vec<_> =
        settings.into_iter().filter(|found| found.scope == "global").map(|found| found.setting).collect();

    // Without the user's list of ignored files, `git add .` would commit what the host's git leaves out.
    let ignored = ConfigHome.path(home).join("git/ignore");
    let named = global.iter().rfind(|setting| setting.is("core.excludesfile"));
    let source = named.map_or(ignored.clone(), |setting| home.join(setting.value.trim_start_matches("~/")));
    copies.extend(std::fs::read(source).ok().map(|bytes| (ignored, decode_text(&bytes))));
    let personal: Config = global.into_iter().filter_map(|setting| setting.for_sandbox_home()).collect();
    if !personal.0.is_empty() {
        copies.push((home.join(".gitconfig"), personal.render()));
    }
    copies
}

impl Filter {
    /// `None` if there is no such file. One that its own tool couldn't read gives an empty copy.
    pub(super) fn copy_of(self, path: &Path) -> Option<String> {
        Some(self.apply(&decode_text(&outgate_fence::read_lockfile(path).ok()?)).unwrap_or_default())
    }

    fn apply(self, text: &str) -> Option<String> {
        let keep = |mut tree: Value| {
            tree.as_object_mut()?.retain(|key, _| self.keeps(key));
            scrubbed("", tree)
        };
        match self.0 {
            Format::Lines => Some(self.lines(text)),
            Format::Toml => toml::to_string(&keep(toml::from_str(text).ok()?)?).ok(),
            // JSON is YAML too.
            Format::Yaml => Some(format!("{:#}\n", keep(serde_saphyr::from_str(text).ok()?)?)),
        }
    }

    fn keeps(self, key: &str) -> bool {
        let key = key.trim_matches('"').replace('_', "-");
        self.1.split_whitespace().map(|wanted| wanted.replace('_', "-")).any(|wanted| {
            match wanted.strip_prefix('*') {
                Some(ending) => key.ends_with(ending),
                None => key == wanted,
            }
        })
    }

    /// Comments go too, since people leave old tokens in them.
    fn lines(self, text: &str) -> String {
        let mut copy = String::new();
        // pip's value goes on in the lines that are indented further than its key.
        let mut last_key: Option<(usize, bool)> = None;
        for line in
            text.lines().filter(|line| !line.trim().is_empty() && !line.trim_start().starts_with(['#', ';']))
        {
            let indent = line.len() - line.trim_start().len();
            let key =
                line.trim_start().split(['=', ' ', '\t']).next().unwrap_or_default().trim_end_matches(':');
            let is_kept = match last_key {
                _ if key.starts_with('[') => {
                    last_key = None;
                    true
                }
                Some((key_indent, is_kept)) if indent > key_indent && !line.contains('=') => is_kept,
                _ => last_key.insert((indent, self.keeps(key))).1,
            };
            let line = line.split(" #").next().and_then(|line| line.split(" ;").next()).unwrap_or(line);
            if let Some(clean) =
                without_credentials(if key.contains("://") { "" } else { key }, line).filter(|_| is_kept)
            {
                copy += &clean;
                copy.push('\n');
            }
        }
        copy
    }
}

/// `None` if nothing of the value can be kept.
fn scrubbed(name: &str, value: Value) -> Option<Value> {
    without_credentials(name, "").filter(|_| name != "username")?;
    Some(match value {
        Value::String(text) => without_credentials(name, &text)?.into(),
        Value::Array(items) => items.into_iter().filter_map(|item| scrubbed(name, item)).collect(),
        Value::Object(table) => {
            table.into_iter().filter_map(|(key, value)| Some((key.clone(), scrubbed(&key, value)?))).collect()
        }
        plain => plain,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_has_the_mirror_and_no_secret_however_the_file_is_written() {
        for (filter, text) in [
            (
                NPM,
                "; old=MARK\r\n@a:registry=https://me:MARK@mirror.test/ # MARK\r\n//mirror.test/:_authToken=MARK\r\nother=MARK",
            ),
            (NPM, "registry \"https://MARK@mirror.test/\"\n\"//mirror.test/:_password\" \"MARK\""),
            (
                PIP,
                "[global]\nproxy = http://a:MARK@p.test\n  MARK\nextra_index_url =\n    https://me:MARK@mirror.test/simple\n",
            ),
            (PIP, "[global]\nindex-url: https://mirror.test/simple?key=MARK"),
            (
                CARGO,
                "[env]\nA = 'MARK'\n[registry]\ntoken = 'MARK'\n[registries.a]\nindex = 'sparse+https://u:MARK@mirror.test/'\ntoken = 'MARK'",
            ),
            (UV, "[[index]]\nurl = 'https://u:MARK@mirror.test/' # MARK"),
            (
                YARN,
                "npmAuthToken: MARK\nnpmScopes:\n  a:\n    npmRegistryServer: https://mirror.test/\n    npmAuthIdent: me:MARK",
            ),
            (CONDA, "channels:\n  - https://mirror.test/t/MARK/main"),
        ] {
            let copy = filter.apply(text).unwrap();
            assert!(copy.contains("://mirror.test/") && !copy.contains("MARK"), "{copy}");
        }
    }
}
