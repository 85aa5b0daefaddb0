//! Gradle's `.module` files. One may know a file by another name than its URL has, or take it from another
//! version's folder, and the verification metadata then has that name.

use outgate_policy::Registry;
use serde::Deserialize;
use tokio::task::block_in_place;

use crate::PackageService;
use crate::fetcher::Wanted;
use crate::naming::{FileId, is_plain, is_version};
use crate::pins::Pin;

const SUFFIX: &str = ".module";

#[derive(Deserialize)]
struct Module {
    variants: Vec<Variant>,
}

#[derive(Deserialize)]
struct Variant {
    #[serde(default)]
    files: Vec<NamedFile>,
}

#[derive(Deserialize)]
struct NamedFile {
    name: String,
    url: String,
}

/// Each name in a pin's `.module` file, with the file that it stands for. Empty unless that is pinned and stored.
pub(super) async fn files(service: &PackageService, registry: &Registry, pin: &Pin) -> Vec<(String, FileId)> {
    let read = async {
        let path = pin.paths.iter().find(|path| path.ends_with(SUFFIX))?;
        let stored =
            service.fetcher.stored_file(registry, &Wanted::new(pin.id(path), pin.expected(path)?)).await?;
        block_in_place(|| serde_json::from_reader::<_, Module>(stored.reader().ok()?).ok())
    };
    let locate = |NamedFile { name, url }| {
        let elsewhere = url.strip_prefix("../").and_then(|rest| rest.split_once('/'));
        let (version, file) = elsewhere.unwrap_or((&pin.version, &url));
        let id = FileId::new(pin.ecosystem, &pin.name, version, file);
        (is_version(version) && is_plain(file, "-_.+~")).then_some((name, id))
    };
    let variants = read.await.into_iter().flat_map(|module| module.variants);
    variants.flat_map(|variant| variant.files).filter_map(locate).collect()
}

/// A POM that only sends Gradle on to a pinned `.module` file, if `id` is the POM of one.
///
/// Gradle asks for the POM first. Where it then uses the `.module` file, it records no hash of the POM.
pub(super) fn pom_for(pin: &Pin, id: &FileId) -> Option<String> {
    pin.expected(&format!("{}{SUFFIX}", id.file.strip_suffix(".pom")?))?;
    let (group, artifact) = id.name.split_once('/')?;
    Some(format!(
        "<project>\n<!-- do_not_remove: published-with-gradle-metadata -->\n<modelVersion>4.0.0</modelVersion>\n\
         <groupId>{group}</groupId><artifactId>{artifact}</artifactId><version>{}</version>\n</project>\n",
        id.version
    ))
}
