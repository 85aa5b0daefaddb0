//! Fills the store ahead of a run, so that the run needs no registry and its timing shows nothing.

use std::sync::Arc;

use futures_util::StreamExt;
use outgate_policy::{Reason, Refusal, Registry};

use crate::ecosystem::{Listings, adapter, properties};
use crate::naming::package_url;
use crate::offer::Reach;
use crate::pins::Pin;
use crate::protocol::ListedFile;
use crate::upstream::Source;
use crate::{PackageService, fetcher};

const PINS_AT_ONCE: usize = 16;

/// Which of a Python release's files to stage.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Platforms {
    /// The wheels for Linux on this processor, or the source if there are none.
    This,
    All,
}

/// The result for one pin.
#[derive(Debug, Default)]
pub struct Staged {
    pub package: String,
    pub fetched: u64,
    pub already_stored: u64,
    pub bytes: u64,
    pub refusal: Option<Refusal>,
    /// Their SHA-256.
    files: Vec<String>,
}

/// Reports each pin as it finishes, and each frozen listing that fails. One failure doesn't stop the rest.
pub async fn stage(
    package_service: Arc<PackageService>,
    platforms: Platforms,
    mut report: impl FnMut(Staged),
) {
    let start = |pin: &Pin| {
        let (package_service, pin, package) = (package_service.clone(), pin.clone(), pin.url());
        let task = tokio::spawn(async move { stage_pin(&package_service, &pin, platforms).await });
        async move {
            let result =
                task.await.unwrap_or_else(|error| Err(outgate_brokers::storage_failed(error.into())));
            Staged {
                package,
                ..result.unwrap_or_else(|refusal| Staged { refusal: Some(refusal), ..Staged::default() })
            }
        }
    };
    let mut results = futures_util::stream::iter(package_service.pins.of_profile.all())
        .map(start)
        .buffer_unordered(PINS_AT_ONCE);
    let mut files = Vec::new();
    while let Some(mut staged) = results.next().await {
        files.append(&mut staged.files);
        report(staged);
    }

    let listing = async |(name, registry): (&str, &str)| {
        let registry = package_service.registry(registry)?;
        // Only a listing that is kept whole has anything to fetch.
        let registry = Some(registry).filter(|registry| properties(registry.ecosystem).freezes_listings)?;
        let reach = Reach::Frozen(package_service.pins.frozen(registry, name)?);
        let refusal = package_service.unpinned(Source::for_operator(registry), name, reach).await.err()?;
        Some(Staged {
            package: package_url(registry.ecosystem, name, ""),
            refusal: Some(refusal),
            ..Staged::default()
        })
    };
    let failures: Vec<_> = futures_util::stream::iter(package_service.pins.of_profile.frozen_names())
        .map(listing)
        .buffered(PINS_AT_ONCE)
        .collect()
        .await;
    failures.into_iter().flatten().for_each(&mut report);

    let evicted = files.iter().filter(|sha256| !package_service.fetcher.holds(sha256)).count();
    if evicted > 0 {
        let key = package_service.profile.key("packages.max_store");
        let message = format!(
            "{evicted} of the staged files had to make room for others, within {}",
            package_service.fetcher.max_store()
        );
        let refusal = Refusal::new(Reason::PackageTooLarge, message, format!("raise {key}")).by(key);
        report(Staged { package: "the store".to_owned(), refusal: Some(refusal), ..Staged::default() });
    }
}

async fn stage_pin(
    package_service: &PackageService,
    pin: &Pin,
    platforms: Platforms,
) -> Result<Staged, Refusal> {
    let mut first_refusal = None;
    for registry in pin.registries.iter().filter_map(|name| package_service.registry(name)) {
        match stage_from(package_service, registry, pin, platforms).await {
            Ok(staged) => return Ok(staged),
            Err(refusal) => _ = first_refusal.get_or_insert(refusal),
        }
    }
    Err(first_refusal.unwrap_or_else(|| fetcher::no_registry(pin.ecosystem)))
}

async fn stage_from(
    package_service: &PackageService,
    registry: &Registry,
    pin: &Pin,
    platforms: Platforms,
) -> Result<Staged, Refusal> {
    let source = Source::for_operator(registry);
    let properties = properties(pin.ecosystem);
    let mut names = match properties.listings {
        Listings::None if properties.addresses_by_path => pin.paths.clone(),
        Listings::None => vec![String::new()],
        Listings::Versions { files } => {
            files.iter().filter(|file| pin.expected(file).is_some()).map(|file| (*file).to_owned()).collect()
        }
        Listings::Files if properties.addresses_by_path => {
            let paths = Vec::from_iter(
                pin.paths.iter().map(|path| ListedFile { name: path.clone(), ..ListedFile::default() }),
            );
            let for_here = adapter(pin.ecosystem).for_this_platform(&paths, None);
            // A client that resolves needs the records too.
            if !for_here.is_empty() {
                package_service
                    .fetcher
                    .releases(source, &package_service.pins.versions(registry, &pin.name))
                    .await?;
            }
            match platforms {
                Platforms::This => for_here.into_iter().map(|file| file.name.clone()).collect(),
                Platforms::All => pin.paths.clone(),
            }
        }
        Listings::Files => {
            package_service.screen(&pin.id(""))?;
            listed_files(package_service, source, pin, platforms).await?
        }
    };
    let mut staged = Staged::default();
    // What describes a package comes first, since it may say where the rest is.
    names.sort_by_key(|name| pin.id(name).is_package_file());
    for name in names {
        package_service.screen(&pin.id(&name))?;
        let mut wanted = package_service.wanted(source, pin, &name).await?;
        if let Some(id) = adapter(pin.ecosystem).real_file(package_service, registry, pin, &name).await {
            wanted.id = id;
        }
        let admitted = package_service.admit(source, &wanted).await?;
        staged.files.push(admitted.file.seen.record.sha256.clone());
        staged.bytes += admitted.file.size;
        *(if admitted.was_stored { &mut staged.already_stored } else { &mut staged.fetched }) += 1;
    }
    Ok(staged)
}

async fn listed_files(
    package_service: &PackageService,
    source: Source<'_>,
    pin: &Pin,
    platforms: Platforms,
) -> Result<Vec<String>, Refusal> {
    let catalogue = package_service
        .fetcher
        .releases(source, &package_service.pins.versions(source.registry, &pin.name))
        .await?;
    let (mut files, others): (Vec<_>, Vec<_>) =
        catalogue.release(pin.ecosystem, &pin.version).into_iter().partition(|file| pin.may_match(file));
    if files.is_empty() {
        return Err(others.first().map_or_else(
            || fetcher::unlisted(&pin.url()),
            |file| fetcher::mismatch(&pin.url(), file.hash.as_ref()),
        ));
    }
    if platforms == Platforms::This {
        files = adapter(pin.ecosystem).for_this_platform(&files, None).into_iter().cloned().collect();
    }
    Ok(files.into_iter().map(|file| file.name).collect())
}
