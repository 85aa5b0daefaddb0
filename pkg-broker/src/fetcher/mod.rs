//! Gets what is wanted: from the store if it is there, and otherwise from the registry into it.
//! It checks hashes and nothing else. The policy's rules are [`crate::PackageService`]'s.

mod files;
mod listings;
mod slots;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

pub(crate) use files::{Supplied, Wanted};
pub(crate) use listings::Freshness;
use outgate_fence::Capacity;
use outgate_net::{Dialler, Secrets, Vault};
use outgate_policy::{Ecosystem, Profile, Reason, Refusal, Registry, Size};
use parking_lot::Mutex;
pub(crate) use slots::Slots;

use crate::Hash;
use crate::ecosystem::adapter;
use crate::naming::FileId;
use crate::protocol::ListedFile;
use crate::store::{Key, Store};
use crate::upstream::Upstream;

pub(crate) struct CachingFetcher {
    profile: Arc<Profile>,
    store: Store,
    pub(crate) upstream: Upstream,
    /// What is being fetched, so that the sandbox's other requests for it share the result or the failure.
    pub(crate) turns: Slots<()>,
    /// When the sandbox last became active. No listing that it gets is older.
    active_since: Mutex<Option<Instant>>,
    version_details: Slots<Option<ListedFile>>,
    /// For each registry that has one, the pattern of its download URLs.
    pub(crate) download_templates: Slots<String>,
    /// What is stored stays under these, so that a rotation doesn't make it all be fetched again.
    first_secrets: Arc<Secrets>,
}

impl CachingFetcher {
    /// With no `dialler` it has only the store.
    pub(crate) fn new(
        profile: Arc<Profile>,
        dialler: Option<Dialler>,
        folder: PathBuf,
        vault: Arc<Vault>,
    ) -> Self {
        let max_size = profile.packages.max_store.unwrap_or(Size(Capacity::current().disk_share()));
        Self {
            store: Store { folder: folder.clone(), max_size },
            first_secrets: vault.current(),
            upstream: Upstream::new(dialler, profile.clone(), vault, folder),
            profile,
            turns: Slots::default(),
            active_since: Mutex::default(),
            version_details: Slots::default(),
            download_templates: Slots::default(),
        }
    }

    /// All of it can be had again, from the store or the registry.
    pub(crate) fn forget(&self) {
        *self.active_since.lock() = None;
        self.version_details.forget_all();
        self.upstream.hang_up();
    }

    pub(crate) fn active_since(&self) -> Instant {
        *self.active_since.lock().get_or_insert_with(Instant::now)
    }

    pub(crate) fn max_store(&self) -> Size {
        self.store.max_size
    }

    pub(crate) fn holds(&self, sha256: &str) -> bool {
        self.store.holds(sha256)
    }

    /// It covers the credential itself, since two policies may give one name to different secrets.
    pub(crate) fn key(&self, registry: &Registry, id: &FileId) -> Key {
        let secret =
            registry.credential.as_ref().and_then(|known| self.first_secrets.header_value(known).ok());
        let credential =
            &*String::from_utf8_lossy(secret.as_ref().map_or(&[][..], |secret| secret.as_bytes()));
        let file = adapter(id.ecosystem).stored_name(id);
        let name = id.ecosystem.canonical_name(&id.name);
        let parts = [registry.url.as_str(), credential, &name, &id.version, file];
        Key { package: id.clone(), digest: outgate_trace::sha256_hex(parts.join("\n").as_bytes()) }
    }
}

pub(crate) fn no_registry(ecosystem: Ecosystem) -> Refusal {
    let fix = format!("add [packages.registries.{ecosystem}] with its url");
    Refusal::new(Reason::RegistryHostUnknown, "the policy names no registry for it", fix)
}

pub(crate) fn unlisted(package: &str) -> Refusal {
    let message = format!("{package} is pinned, but the registry doesn't list it");
    Refusal::new(Reason::UpstreamFailed, message, "check the registry's url in the policy")
}

pub(crate) fn not_found(package: &str) -> Refusal {
    Refusal::new(
        Reason::PackageNotFound,
        format!("the registry has no {package}"),
        "check its name and version, and the registry's url",
    )
}

pub(crate) fn mismatch(package: &str, found: Option<&Hash>) -> Refusal {
    let found = found.map(|hash| format!(": the registry's is {hash}")).unwrap_or_default();
    let fix = "nothing was served; find out why the file changed before you pin it again";
    Refusal::new(Reason::HashMismatch, format!("{package} doesn't match its pinned hash{found}"), fix)
}
