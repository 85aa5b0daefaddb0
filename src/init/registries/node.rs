//! The registries of npm and yarn.

use outgate_launcher::settings::host_tool;
use outgate_pkg_broker::Package;
use url::Url;

use super::{Tool, ask, parse};
use crate::init::lockfiles;
use crate::output;

pub(super) fn settings(used: &[&Package]) -> Tool {
    // It is asked from the root, since it would put this host's variables into a URL that the project chose.
    let query = || {
        let mut command = host_tool("npm", None);
        command
            .args(["config", "get", "registry", "--no-update-notifier", "--no-workspaces"])
            .current_dir("/");
        command
    };
    let mut bare = query();
    bare.args(["--userconfig=/dev/null", "--globalconfig=/dev/null/none"]);
    bare.env_remove("npm_config_registry").env_remove("NPM_CONFIG_REGISTRY");
    let mut tool = Tool {
        configured: Vec::from_iter(parse(&ask(&mut query()))),
        defaults: Vec::from_iter(parse(&ask(&mut bare))),
        ..Tool::default()
    };
    add_projects_own(&mut tool.configured);
    let yarn_locks = lockfiles::named(&["yarn.lock"]);
    if yarn_locks.is_empty() {
        return tool;
    }
    let settings = yarn_locks
        .iter()
        .map(|path| lockfiles::text_of(path.with_file_name(".yarnrc.yml")))
        .collect::<String>();
    let servers = settings.lines().filter_map(|line| line.trim().strip_prefix("npmRegistryServer:"));
    tool.configured.extend(servers.filter_map(|server| parse(server.trim().trim_matches(['"', '\'']))));
    if let Some(default) = yarn_default() {
        tool.defaults.push(default);
        return tool;
    }
    // With no yarn to ask, as under corepack, yarn 1's lockfile still shows yarn's own name for npm's registry.
    let sources = used.iter().filter_map(|package| parse(package.source.as_deref()?));
    let mut own_names =
        sources.filter(|url| url.host_str().is_some_and(|host| host.starts_with("registry.yarn")));
    tool.defaults.extend(own_names.next());
    // A later yarn's doesn't, so it is told to use npm's.
    let has_own_server = settings.lines().any(|line| line.starts_with("npmRegistryServer:"));
    if let Some(url) = tool.defaults.first().or(tool.configured.first()).filter(|_| !has_own_server) {
        tool.variables.push(format!("YARN_NPM_REGISTRY_SERVER={}", url.as_str().trim_end_matches('/')));
    }
    tool
}

/// Adds the registries of the project's `.npmrc`. Its main one replaces the user's, unless a variable sets that.
fn add_projects_own(configured: &mut Vec<Url>) {
    let is_set_by_variable =
        std::env::vars_os().any(|(name, _)| name.eq_ignore_ascii_case("npm_config_registry"));
    let text = lockfiles::text_of(".npmrc");
    let settings =
        text.lines().filter_map(|line| line.split_once('=')).map(|(key, value)| (key.trim(), value));
    for (key, value) in settings.filter(|(key, _)| key.ends_with("registry") && !key.starts_with(['#', ';']))
    {
        if value.contains("${") {
            output::note(format_args!(
                ".npmrc builds {key:?} from a variable, so it is left out; add that registry under [packages.registries]"
            ));
        } else if let Some(url) = parse(value.trim().trim_matches(['"', '\''])) {
            match configured.first_mut() {
                Some(main) if key == "registry" && !is_set_by_variable => *main = url,
                _ => configured.push(url),
            }
        }
    }
}

/// yarn has a name of its own for npm's registry. It is asked from the root, since in a project it
/// would run whatever program that project names.
fn yarn_default() -> Option<Url> {
    let query = |key: &str| {
        let mut yarn = host_tool("yarn", None);
        let path = yarn.get_envs().find_map(|(_, path)| path.map(std::ffi::OsStr::to_owned));
        yarn.args(["config", "get", key]).current_dir("/").env_clear().envs(path.map(|path| ("PATH", path)));
        yarn.envs([("COREPACK_ENABLE_NETWORK", "0"), ("YARN_RC_FILENAME", "none")]);
        parse(&ask(yarn.args((key == "registry").then_some("--no-default-rc"))))
    };
    query("registry").or_else(|| query("npmRegistryServer"))
}
