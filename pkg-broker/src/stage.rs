//! Fills the store ahead of a run, so that the run needs no registry and its timing shows nothing.

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::StreamExt;
use outgate_brokers::{Dialler, Recorded};
use outgate_policy::{Ecosystem, Profile, Reason, Refusal, Registry};

use crate::Pins;
use crate::pins::Pin;
use crate::protocol::{self, pypi};
use crate::supply::Supply;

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
}

/// Reports each pin as it finishes. One failure doesn't stop the rest.
pub async fn stage(
    profile: Arc<Profile>,
    dialler: Dialler,
    store: PathBuf,
    pins: Pins,
    platforms: Platforms,
    mut report: impl FnMut(Staged),
) {
    let stager =
        Arc::new(Stager { supply: Supply::new(profile.clone(), dialler, store), profile, pins, platforms });
    let start = |pin: &Pin| {
        let (stager, pin, package) = (stager.clone(), pin.clone(), pin.url());
        let task = tokio::spawn(async move { stager.stage(&pin).await });
        async move {
            let result =
                task.await.unwrap_or_else(|error| Err(outgate_brokers::storage_failed(error.into())));
            Staged {
                package,
                ..result.unwrap_or_else(|refusal| Staged { refusal: Some(refusal), ..Staged::default() })
            }
        }
    };
    let mut results = futures_util::stream::iter(stager.pins.all()).map(start).buffer_unordered(PINS_AT_ONCE);
    while let Some(staged) = results.next().await {
        report(staged);
    }
}

struct Stager {
    supply: Supply,
    profile: Arc<Profile>,
    pins: Pins,
    platforms: Platforms,
}

impl Stager {
    async fn stage(&self, pin: &Pin) -> Result<Staged, Refusal> {
        let mut first_refusal = None;
        let named =
            |name: &String| self.profile.packages.registries.iter().find(|registry| registry.name == *name);
        for registry in pin.registries.iter().filter_map(named) {
            match self.stage_from(registry, pin).await {
                Ok(staged) => return Ok(staged),
                Err(refusal) => _ = first_refusal.get_or_insert(refusal),
            }
        }
        let fix = format!("add [packages.registries.{}] with its url", pin.ecosystem);
        Err(first_refusal.unwrap_or(Refusal::new(
            Reason::RegistryHostUnknown,
            "the policy names no registry for it",
            fix,
        )))
    }

    async fn stage_from(&self, registry: &Registry, pin: &Pin) -> Result<Staged, Refusal> {
        self.profile.decide_registry(registry)?;
        let (recorded, versions) = (Recorded::not_for_a_sandbox(), self.pins.versions(registry, &pin.name));
        let releases = self.supply.releases(&recorded, registry, &versions).await?;
        let release = releases.get(&pin.version).ok_or_else(|| protocol::unlisted(pin))?;
        let mut names: Vec<_> = release.candidates(pin).map(|file| file.name.as_str()).collect();
        if names.is_empty() {
            return Err(protocol::mismatch(pin, release.files.first().and_then(|file| file.hash.as_ref())));
        }
        if pin.ecosystem == Ecosystem::Pypi && self.platforms == Platforms::This {
            names = pypi::for_this_platform(names);
        }

        let mut staged = Staged::default();
        for name in names {
            let supplied = self.supply.file(&recorded, registry, &versions, pin, name).await?;
            staged.bytes += supplied.file.size;
            *(if supplied.was_stored { &mut staged.already_stored } else { &mut staged.fetched }) += 1;
        }
        Ok(staged)
    }
}
