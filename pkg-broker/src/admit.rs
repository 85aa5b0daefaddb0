//! The policy's rules, applied to what the fetcher brings. Every file that a sandbox, `pkg stage` or
//! `pkg pin` gets passes through [`PackageService::admit`], stored or not.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use outgate_net::{Dialler, Vault};
use outgate_policy::{Ecosystem, Packages, Profile, ProvenanceNeed, Reason, Refusal, Registry};
use tokio::task::block_in_place;

use crate::ecosystem::{adapter, properties};
use crate::fetcher::{CachingFetcher, Slots, Supplied, Wanted};
use crate::naming::FileId;
use crate::pins::{Pin, PinSet};
use crate::store::Verified;
use crate::upstream::Source;
use crate::{Advisories, Attested, Hash, PackageConfig, Signer, TrustedRoot};

/// The store and the registries, under one profile's rules.
pub struct PackageService {
    pub(crate) profile: Arc<Profile>,
    pub(crate) pins: PinSet,
    pub(crate) fetcher: CachingFetcher,
    pub(crate) advisories: Arc<Advisories>,
    trusted_root: Option<String>,
    verifier: OnceLock<Result<TrustedRoot, String>>,
    attested: Slots<Option<Attested>>,
}

/// A file that has passed every rule.
pub(crate) struct Admitted {
    pub(crate) file: Verified,
    pub(crate) was_stored: bool,
    pub(crate) attested: Option<Attested>,
}

impl Admitted {
    pub(crate) fn pin(&self, id: &FileId) -> Vec<Hash> {
        native_hashes(&self.file, id).cloned().collect()
    }
}

/// A file's hashes of the kind that its ecosystem's own tools pin and attest it by.
fn native_hashes<'a>(file: &'a Verified, id: &FileId) -> impl Iterator<Item = &'a Hash> {
    let algorithm = adapter(id.ecosystem).pin_algorithm(&id.file);
    file.seen.record.hashes.iter().filter(move |hash| hash.algorithm == algorithm)
}

impl PackageService {
    /// With no `dialler` it is offline.
    pub fn new(
        profile: Arc<Profile>,
        dialler: Option<Dialler>,
        vault: Arc<Vault>,
        store: PathBuf,
        package_config: PackageConfig,
    ) -> Self {
        let PackageConfig { pins, advisories, trusted_root } = package_config;
        let fetcher = CachingFetcher::new(profile.clone(), dialler, store, vault);
        Self {
            profile,
            pins: PinSet { of_profile: pins, own: None },
            fetcher,
            advisories,
            trusted_root,
            verifier: OnceLock::new(),
            attested: Slots::default(),
        }
    }

    pub(crate) fn rules(&self) -> &Packages {
        &self.profile.packages
    }

    pub(crate) fn registry(&self, name: &str) -> Option<&Registry> {
        self.rules().sources().map(|registry| &**registry).find(|registry| registry.name == name)
    }

    /// The rules that need nothing from the registry. go reads the `go.mod` of versions that it
    /// never installs, so those pass.
    pub(crate) fn screen(&self, id: &FileId) -> Result<(), Refusal> {
        if !id.is_package_file() {
            return Ok(());
        }
        self.rules().decide_version(id.subject())?;
        // apt's advisories depend on the archive's release, so they are applied where that is known.
        if id.ecosystem == Ecosystem::Apt {
            Ok(())
        } else {
            self.advisories.decide(self.rules(), id.subject(), &[])
        }
    }

    pub(crate) fn needs_date(&self, id: &FileId) -> bool {
        adapter(id.ecosystem).has_age(id) && self.rules().needs_date(id.subject())
    }

    pub(crate) fn judge_age(&self, id: &FileId, published: Option<Timestamp>) -> Result<(), Refusal> {
        self.rules().decide_age(id.subject(), published, Timestamp::now())
    }

    /// A refusal names the version as it was `asked` for, and not a newer one that the sandbox must not learn of.
    pub(crate) fn judge_age_as(
        &self,
        id: &FileId,
        asked: &str,
        published: Option<Timestamp>,
    ) -> Result<(), Refusal> {
        let as_asked = || self.judge_age(&FileId { version: asked.to_owned(), ..id.clone() }, published);
        self.judge_age(id, published).map_err(|refusal| as_asked().err().unwrap_or(refusal))
    }

    /// Reads the registry's listing only where the file's address or its date is needed.
    pub(crate) async fn wanted(&self, source: Source<'_>, pin: &Pin, file: &str) -> Result<Wanted, Refusal> {
        let id = pin.id(file);
        let mut wanted = Wanted::new(id.clone(), pin.expected(file).ok_or_else(|| other_file(pin))?);
        let adapter = adapter(pin.ecosystem);
        if adapter.needs_listing(self.needs_date(&id)) {
            let pins = self.pins.versions(source.registry, &pin.name);
            let catalogue = Box::pin(self.fetcher.releases(source, &pins)).await?;
            wanted.listed = adapter.listed_file(pin, file, catalogue.release(pin.ecosystem, &pin.version))?;
        }
        Ok(wanted)
    }

    pub(crate) async fn admit(&self, source: Source<'_>, wanted: &Wanted) -> Result<Admitted, Refusal> {
        let id = &wanted.id;
        self.screen(id)?;
        let published = wanted.listed.as_ref().and_then(|listed| listed.published);
        if published.is_some() && self.needs_date(id) {
            self.judge_age(id, published)?;
        }
        let Supplied { file, was_stored } = self.fetcher.file(source, wanted).await?;
        if published.is_none() && self.needs_date(id) {
            // A date by which the registry had it can show that it is old enough, but not that it isn't.
            let dated = file.seen.record.dated.into_iter().chain(wanted.dated).min();
            self.judge_age(id, dated).or_else(|_| self.judge_age(id, None))?;
        }
        self.rules().decide_scripts(id.subject(), &file.seen.record.scripts)?;
        let attested = match self.rules().provenance_need(id.subject()) {
            Some(need) => {
                let key = format!("{} {} {}", source.registry.name, id.url(), file.seen.record.sha256);
                self.attested.once(&key, self.check_provenance(source, wanted, &file, need)).await?
            }
            None => None,
        };
        Ok(Admitted { file, was_stored, attested })
    }

    async fn check_provenance(
        &self,
        source: Source<'_>,
        Wanted { id, listed, .. }: &Wanted,
        file: &Verified,
        need: ProvenanceNeed<'_>,
    ) -> Result<Option<Attested>, Refusal> {
        let document = self.fetcher.attestations(source, id, listed.as_ref(), !need.is_required).await?;
        let verify = |document: &String| {
            let verifier =
                self.verifier.get_or_init(|| TrustedRoot::new(self.trusted_root.as_deref())).as_ref()?;
            let digest = native_hashes(file, id).next();
            let signer = need.repository.map_or(Signer::Anyone, Signer::Repository);
            verifier.verify_package(document, id, digest.ok_or("the file's hash is not known")?, signer)
        };
        let subject = id.subject();
        let attested =
            block_in_place(|| document.as_ref().map(verify).transpose()).map_err(|why: String| {
                let message = format!("the provenance of {subject} is not valid: {why}");
                Refusal::new(
                    Reason::ProvenanceInvalid,
                    message,
                    "nothing was served; find out who built this file",
                )
                .by(need.rule)
            })?;
        self.fetcher.keep_attestations(source.registry, id, document.as_deref())?;
        if attested.as_ref().is_none_or(Option::is_none) && need.is_required {
            let fix = match need.repository {
                Some(_) => {
                    "use a version that has it, or remove its line from packages.repositories".to_owned()
                }
                None => format!(
                    "check that the registry passes it on, or add \"{subject}\" to packages.provenance_exceptions"
                ),
            };
            return Err(Refusal::new(Reason::ProvenanceMissing, format!("{subject} has no provenance"), fix)
                .by(need.rule));
        }
        Ok(attested.flatten())
    }
}

pub(crate) fn other_file(pin: &Pin) -> Refusal {
    let message = format!("{} is pinned, but not this file of it", pin.url());
    let fix = match properties(pin.ecosystem).addresses_by_path {
        true => "run it once with `outgate run --unpinned record`, then run `outgate pkg pin --from last`",
        false => "add the file's hash to the lockfile",
    };
    Refusal::new(Reason::PackageNotPinned, message, fix)
}
