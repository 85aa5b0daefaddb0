//! What a client installs together with an npm package.

use outgate_policy::Ecosystem;
use serde_json::Value;

use crate::Need;
use crate::protocol::ListedFile;

pub(super) fn of(listed: &ListedFile) -> Vec<Need> {
    let manifest: Value = listed.read_metadata();
    let is_bundled = |name: &str| {
        let lists = [&manifest["bundleDependencies"], &manifest["bundledDependencies"]];
        lists
            .iter()
            .any(|list| **list == true || list.as_array().is_some_and(|names| names.contains(&name.into())))
    };
    let mut needs = Vec::new();
    for kind in ["dependencies", "optionalDependencies", "peerDependencies"] {
        for (name, range) in manifest[kind].as_object().into_iter().flatten() {
            let is_optional_peer =
                kind == "peerDependencies" && manifest["peerDependenciesMeta"][name]["optional"] == true;
            if is_bundled(name) || is_optional_peer {
                continue;
            }
            let range = range.as_str().unwrap_or_default();
            let need = match range.strip_prefix("npm:") {
                Some(aliased) => Need::of_spec(Ecosystem::Npm, aliased),
                None => Need::new(Ecosystem::Npm, name, range),
            };
            needs.push(Need { is_optional: manifest["optionalDependencies"].get(name).is_some(), ..need });
        }
    }
    needs
}
