//! Gradle's `verification-metadata.xml`.

use outgate_policy::Ecosystem;
use serde::Deserialize;

use crate::Hash;
use crate::lockfile::syntax::Text;
use crate::lockfile::{Fault, Package};

#[derive(Deserialize)]
struct Metadata {
    components: Components,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Components {
    #[serde(default)]
    component: Vec<Component>,
}

#[derive(Deserialize)]
struct Component {
    #[serde(rename = "@group")]
    group: String,
    #[serde(rename = "@name")]
    name: String,
    #[serde(rename = "@version")]
    version: String,
    #[serde(default)]
    artifact: Vec<Artifact>,
}

#[derive(Deserialize)]
struct Artifact {
    #[serde(rename = "@name")]
    name: String,
    sha512: Option<Checksum>,
    sha256: Option<Checksum>,
    sha1: Option<Checksum>,
    md5: Option<Checksum>,
}

#[derive(Deserialize)]
struct Checksum {
    #[serde(rename = "@value")]
    value: String,
    #[serde(default, rename = "also-trust")]
    others: Vec<Checksum>,
}

pub(super) fn parse(text: &str) -> Result<Vec<Package>, Fault> {
    let advice = Text { text, writer: "gradle --write-verification-metadata sha256 build" };
    let metadata: Metadata =
        quick_xml::de::from_str(text).map_err(|error| advice.fault(None, &error.to_string()))?;
    let row = |component: &Component| {
        let line =
            || advice.line_of(&format!("name=\"{}\" version=\"{}\"", component.name, component.version));
        package(component).and_then(Package::checked).map_err(|what| advice.fault(line(), &what))
    };
    metadata.components.component.iter().map(row).collect()
}

fn package(Component { group, name, version, artifact: artifacts }: &Component) -> Result<Package, String> {
    let name = format!("{}/{}", group.trim(), name.trim());
    let mut package = Package::in_registry(Ecosystem::Maven, &name, Some(version), None, Vec::new());
    for Artifact { name, sha512, sha256, sha1, md5 } in artifacts {
        let stated = [("sha256", sha256), ("sha512", sha512), ("sha1", sha1), ("md5", md5)];
        let best = stated.into_iter().find_map(|(algorithm, checksum)| Some((algorithm, checksum.as_ref()?)));
        if let Some((algorithm, checksum)) = best {
            for Checksum { value, .. } in [checksum].into_iter().chain(&checksum.others) {
                package.hashes.push(
                    Hash::from_hex(algorithm, value)
                        .ok_or(format!("the {algorithm} of {name:?} is not a whole hash"))?,
                );
            }
        }
        package.has_unhashed_files |= sha256.is_none() && sha512.is_none();
        package.paths.push(name.trim().to_owned());
    }
    Ok(package)
}
