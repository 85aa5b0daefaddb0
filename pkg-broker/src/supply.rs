//! Gets what a pin needs: from the store if it is there, and otherwise from the registry into it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use outgate_brokers::{Dialler, Recorded, storage_failed};
use outgate_policy::{Ecosystem, Profile, Reason, Refusal, Registry};
use parking_lot::Mutex;
use tokio::task::block_in_place;
use url::Url;

use crate::pins::Pin;
use crate::protocol::{self, Release, cargo, npm, pypi};
use crate::store::{self, Seen, Store, Verified};
use crate::upstream::{self, Answer, Upstream};

pub(crate) struct Supply {
    profile: Arc<Profile>,
    store: Store,
    upstream: Upstream,
    files: Slots<Seen>,
    releases: Slots<Releases>,
    cargo_templates: Slots<String>,
}

/// By version. A pinned version that the registry doesn't list is absent.
pub(crate) type Releases = Arc<HashMap<String, Release>>;

/// One lock for each key, so that however many ask at once, one fetches and the rest wait.
/// Keys come from pins, so there is a fixed number of them.
struct Slots<T>(Mutex<HashMap<String, Arc<tokio::sync::Mutex<Option<T>>>>>);

impl<T> Slots<T> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    async fn lock(&self, key: String) -> tokio::sync::OwnedMutexGuard<Option<T>> {
        let slot = self.0.lock().entry(key).or_default().clone();
        slot.lock_owned().await
    }
}

pub(crate) struct Supplied {
    pub(crate) file: Verified,
    pub(crate) was_stored: bool,
}

impl Supply {
    pub(crate) fn new(profile: Arc<Profile>, dialler: Dialler, folder: PathBuf) -> Self {
        let upstream = Upstream::new(dialler, profile.clone());
        Self {
            profile,
            store: Store(folder),
            upstream,
            files: Slots::new(),
            releases: Slots::new(),
            cargo_templates: Slots::new(),
        }
    }

    /// `versions` are all the pins of one name in `registry`.
    pub(crate) async fn releases(
        &self,
        recorded: &Recorded,
        registry: &Registry,
        versions: &[&Pin],
    ) -> Result<Releases, Refusal> {
        let Some(name) = versions.first().map(|pin| &pin.name) else { return Ok(Releases::default()) };
        let mut slot = self.releases.lock(format!("{} {name}", registry.name)).await;
        if let Some(known) = &*slot {
            return Ok(known.clone());
        }
        let stored =
            versions.iter().map(|pin| Some((pin.version.clone(), self.store.release(registry, pin)?)));
        if let Some(stored) = stored.collect::<Option<HashMap<_, _>>>() {
            return Ok(slot.insert(Arc::new(stored)).clone());
        }

        let (url, accept) = protocol::listing_request(registry, name)?;
        let document = self.upstream.document(recorded, registry, url, accept).await?;
        let releases = block_in_place(|| protocol::narrow(registry.ecosystem, &document, versions))?;
        // A listing that contradicts its pin is not kept, so that a registry's mistake doesn't outlive it.
        let mut is_sound = true;
        for pin in versions {
            match releases.get(&pin.version).filter(|release| release.candidates(pin).next().is_some()) {
                Some(release) => self.store.put_release(registry, pin, release).map_err(storage_failed)?,
                None => is_sound = false,
            }
        }
        let releases = Arc::new(releases);
        *slot = is_sound.then(|| releases.clone());
        Ok(releases)
    }

    /// `file_name` picks among a Python release's files, and must be one that the registry lists.
    pub(crate) async fn file(
        &self,
        recorded: &Recorded,
        registry: &Registry,
        versions: &[&Pin],
        pin: &Pin,
        file_name: &str,
    ) -> Result<Supplied, Refusal> {
        let listed = match registry.ecosystem {
            Ecosystem::Pypi => {
                Some(pypi::locate(&*self.releases(recorded, registry, versions).await?, pin, file_name)?)
            }
            _ => None,
        };
        let key = store::file_key(registry, pin, file_name);
        let mut slot = self.files.lock(key.clone()).await;
        let stored = slot
            .as_ref()
            .and_then(|seen| self.store.open_again(seen))
            .or_else(|| block_in_place(|| self.store.open(&key, pin)));
        let was_stored = stored.is_some();
        let file = match stored {
            Some(file) => file,
            None => {
                self.download(self.find(recorded, registry, versions, pin, listed).await?, &key, pin).await?
            }
        };
        *slot = Some(file.seen.clone());
        Ok(Supplied { file, was_stored })
    }

    async fn find(
        &self,
        recorded: &Recorded,
        registry: &Registry,
        versions: &[&Pin],
        pin: &Pin,
        listed: Option<Url>,
    ) -> Result<Answer<'_>, Refusal> {
        let url = match (listed, registry.ecosystem) {
            (Some(url), _) => url,
            (None, Ecosystem::Cargo) => {
                cargo::download_url(registry, &self.cargo_template(recorded, registry).await?, pin)?
            }
            // Nearly every npm registry has it at the usual path, which saves reading a large listing.
            (None, _) => {
                let usual = protocol::join(&registry.url, &npm::tarball_path(pin))?;
                if let Some(answer) = self.upstream.get(recorded, registry, usual.clone(), None).await? {
                    return Ok(answer);
                }
                let releases = self.releases(recorded, registry, versions).await?;
                releases
                    .get(&pin.version)
                    .and_then(|release| release.files.first()?.url.clone())
                    .ok_or_else(|| upstream::missing(&usual))?
            }
        };
        self.upstream.get(recorded, registry, url.clone(), None).await?.ok_or_else(|| upstream::missing(&url))
    }

    async fn cargo_template(&self, recorded: &Recorded, registry: &Registry) -> Result<String, Refusal> {
        let mut slot = self.cargo_templates.lock(registry.name.clone()).await;
        if let Some(known) = &*slot {
            return Ok(known.clone());
        }
        let config = self
            .upstream
            .document(recorded, registry, protocol::join(&registry.url, "config.json")?, "application/json")
            .await?;
        Ok(slot.insert(cargo::download_template(&config)?).clone())
    }

    async fn download(&self, mut answer: Answer<'_>, key: &str, pin: &Pin) -> Result<Verified, Refusal> {
        let max_file = self.profile.packages.max_file;
        let check_size = |size: u64| match size > max_file.0 {
            false => Ok(()),
            true => {
                let key = self.profile.key("packages.max_file");
                Err(Refusal::new(
                    Reason::PackageTooLarge,
                    format!("{} is over {max_file}", pin.url()),
                    format!("raise {key}"),
                )
                .by(key))
            }
        };
        check_size(answer.declared_size())?;
        let (mut incoming, mut size) = (self.store.receive(pin).map_err(storage_failed)?, 0);
        while let Some(chunk) = answer.chunk().await? {
            size += chunk.len() as u64;
            check_size(size)?;
            incoming.write(&chunk).map_err(storage_failed)?;
        }
        let committed = self.store.commit(incoming, key, pin).map_err(storage_failed)?;
        committed.map_err(|computed| protocol::mismatch(pin, computed.last()))
    }
}
