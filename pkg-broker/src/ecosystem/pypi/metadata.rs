//! What a Python package needs in order to run and to be built, read from its files.

use std::collections::BTreeMap;
use std::io;

use serde::Deserialize;

use crate::archive::text_of;
use crate::ecosystem::pypi;
use crate::store::Verified;

/// What pip and uv assume of a project that doesn't say.
const USUAL_BUILD: [&str; 1] = ["setuptools>=40.8.0"];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct Pyproject {
    build_system: BuildSystem,
    project: Option<ProjectTable>,
    /// An item may also be a table that includes another group.
    dependency_groups: BTreeMap<String, Vec<toml::Value>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct BuildSystem {
    requires: Option<Vec<String>>,
    build_backend: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct ProjectTable {
    name: String,
    dependencies: Vec<String>,
    optional_dependencies: BTreeMap<String, Vec<String>>,
    dynamic: Vec<String>,
}

impl Pyproject {
    pub(super) fn parse(text: &str) -> io::Result<Self> {
        toml::from_str(text).map_err(|error| {
            io::Error::other(format!("its pyproject.toml is not valid: {}", error.message()))
        })
    }

    /// Whether its dependencies are all written out, and none left to its build or to a tool's own table.
    pub(super) fn states_dependencies(&self) -> bool {
        self.project
            .as_ref()
            .is_some_and(|project| !project.dynamic.iter().any(|field| field.ends_with("dependencies")))
    }

    /// With every extra and group. One may ask for an extra of the project itself, which no registry has.
    pub(super) fn dependencies(&self) -> Vec<String> {
        let own = self.project.iter().flat_map(|project| {
            project.dependencies.iter().chain(project.optional_dependencies.values().flatten())
        });
        let in_groups = self.dependency_groups.values().flatten().filter_map(toml::Value::as_str);
        let name = self.project.as_ref().map(|project| pypi::normalise(&project.name));
        let is_itself = |line: &&str| {
            pypi::requirement(line).is_some_and(|wanted| Some(wanted.name.as_ref()) == name.as_deref())
        };
        own.map(String::as_str).chain(in_groups).filter(|line| !is_itself(line)).map(str::to_owned).collect()
    }

    /// With what the common backends ask for only once they run.
    pub(super) fn build_requirements(&self, is_editable: bool) -> Vec<String> {
        let BuildSystem { requires, build_backend } = &self.build_system;
        let mut lines = requires.clone().unwrap_or_else(|| USUAL_BUILD.map(str::to_owned).into());
        match build_backend.as_deref().unwrap_or("setuptools").split('.').next() {
            Some("setuptools") => lines.push("wheel".to_owned()),
            Some("hatchling") if is_editable => lines.push("editables~=0.3".to_owned()),
            _ => {}
        }
        lines
    }
}

pub(super) fn build_requirements(file_name: &str, file: &Verified) -> io::Result<Vec<String>> {
    let text = text_of(file_name, file.reader()?, |path| matches!(path, [_, "pyproject.toml"]))?;
    Ok(Pyproject::parse(&text.unwrap_or_default())?.build_requirements(false))
}

/// The text of a wheel's METADATA file.
pub(super) fn of_wheel(file_name: &str, file: &Verified) -> io::Result<String> {
    let is_it = |path: &[&str]| matches!(path, [folder, "METADATA"] if folder.ends_with(".dist-info"));
    text_of(file_name, file.reader()?, is_it)?.ok_or_else(|| io::Error::other("it has no METADATA"))
}

/// `None` for a source archive whose dependencies only its build can tell.
pub(super) fn dependencies(file_name: &str, file: &Verified) -> io::Result<Option<Vec<String>>> {
    let read = |is_wanted: fn(&[&str]) -> bool| text_of(file_name, file.reader()?, is_wanted);
    if file_name.ends_with(".whl") {
        return Ok(Some(fields(&of_wheel(file_name, file)?, "Requires-Dist")));
    }
    let metadata = read(|path| matches!(path, [_, "PKG-INFO"]))?.unwrap_or_default();
    let stated = fields(&metadata, "Requires-Dist");
    let is_modern = fields(&metadata, "Metadata-Version")
        .first()
        .and_then(|version| version.parse::<f32>().ok())
        .is_some_and(|version| version > 2.15);
    let is_computed =
        fields(&metadata, "Dynamic").iter().any(|field| field.eq_ignore_ascii_case("requires-dist"));
    if !stated.is_empty() || (is_modern && !is_computed) {
        return Ok(Some(stated));
    }
    if let Some(listed) = read(|path| is_in_egg_info(path, "requires.txt"))? {
        return Ok(Some(from_egg_info(&listed)));
    }
    // setuptools leaves that file out where there is nothing to list.
    Ok(read(|path| is_in_egg_info(path, "PKG-INFO"))?.map(|_| Vec::new()))
}

fn is_in_egg_info(path: &[&str], file: &str) -> bool {
    matches!(path, [_, folder, name] | [_, _, folder, name] if folder.ends_with(".egg-info") && *name == file)
}

/// The values of one header of a metadata file, whose body starts at the first empty line.
fn fields(metadata: &str, name: &str) -> Vec<String> {
    let headers =
        metadata.lines().take_while(|line| !line.is_empty()).filter_map(|line| line.split_once(':'));
    headers
        .filter(|(header, _)| header.eq_ignore_ascii_case(name))
        .map(|(_, value)| value.trim().to_owned())
        .collect()
}

/// setuptools' older form, in which a section's title is `[extra:marker]`.
fn from_egg_info(text: &str) -> Vec<String> {
    let mut lines = Vec::new();
    let mut condition = String::new();
    for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
        match line.strip_prefix('[').and_then(|title| title.strip_suffix(']')) {
            Some(title) => {
                condition = match title.split_once(':').unwrap_or((title, "")) {
                    ("", "") => String::new(),
                    ("", marker) => format!(" ; {marker}"),
                    (extra, "") => format!(" ; extra == '{extra}'"),
                    (extra, marker) => format!(" ; extra == '{extra}' and ({marker})"),
                }
            }
            None => lines.push(format!("{line}{condition}")),
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_egg_info_section_becomes_a_marker() {
        let listed =
            "six\n\n[:python_version<'3']\nenum34\n\n[socks:os_name=='nt']\nwin_inet\n[test]\npytest>=7\n";
        let expected = [
            "six",
            "enum34 ; python_version<'3'",
            "win_inet ; extra == 'socks' and (os_name=='nt')",
            "pytest>=7 ; extra == 'test'",
        ];
        assert_eq!(from_egg_info(listed), expected);
    }

    #[test]
    fn a_description_can_not_add_a_dependency() {
        assert_eq!(fields("Name: a\nrequires-dist: b>=1\n\nRequires-Dist: c\n", "Requires-Dist"), ["b>=1"]);
    }
}
