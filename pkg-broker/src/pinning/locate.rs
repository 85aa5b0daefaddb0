//! Finds the registry from which `pkg pin` takes a name.

use std::sync::Arc;

use outgate_policy::{Ecosystem, Reason, Refusal, Registry};

use super::Pinner;
use crate::cache::{self, Cached};
use crate::fetcher::{self, Freshness};
use crate::naming::package_url;
use crate::pins::registries_for;
use crate::upstream::Source;

/// A name that no registry has.
const MADE_UP_NAME: &str = "outgate-no-such-package-7f3a";
/// How many names are tried for one that a registry serves.
const MAX_NAMES_TRIED: usize = 200;

impl Pinner<'_> {
    /// With several registries to choose from, it must be in just one. Taking the first would let a
    /// public package stand in for a private one of the same name.
    pub(crate) async fn locate(
        &self,
        ecosystem: Ecosystem,
        place: Option<&str>,
        name: &str,
    ) -> Result<&Registry, Refusal> {
        self.package_service.rules().decide_name(ecosystem, name)?;
        let mut candidates = self.candidates(ecosystem, place);
        candidates.retain(|registry| !registry.excludes(name));
        let mut holders = Vec::new();
        for registry in &candidates {
            if candidates.len() == 1 || self.has(registry, name).await? {
                holders.push(*registry);
            }
        }
        match holders[..] {
            [only] => Ok(only),
            [] if candidates.is_empty() => Err(fetcher::no_registry(ecosystem)),
            [] => Err(fetcher::not_found(&package_url(ecosystem, name, ""))),
            _ => {
                let names: Vec<_> = holders.iter().map(|registry| registry.name.as_str()).collect();
                let message = format!("several registries have {name}: {}", names.join(", "));
                Err(Refusal::new(
                    Reason::RegistryHostUnknown,
                    message,
                    "say which one to prefer with --registry",
                ))
            }
        }
        .or_else(|refusal| {
            holders.iter().copied().find(|registry| Some(&*registry.name) == self.registry).ok_or(refusal)
        })
    }

    pub(crate) fn candidates(&self, ecosystem: Ecosystem, place: Option<&str>) -> Vec<&Registry> {
        registries_for(ecosystem, place, &self.package_service.rules().registries)
            .into_iter()
            .map(|registry| &**registry)
            .collect()
    }

    async fn has(&self, registry: &Registry, name: &str) -> Result<bool, Refusal> {
        match self.lists(registry, name).await {
            Err(refusal)
                if refusal.reason == Reason::PackageWithheld
                    && self.withholds_what_it_lacks(registry).await =>
            {
                Ok(false)
            }
            answer => answer,
        }
    }

    /// A 401 or a 403 is [`Reason::PackageWithheld`].
    async fn lists(&self, registry: &Registry, name: &str) -> Result<bool, Refusal> {
        let source = Source { sandbox_chose_name: true, ..Source::for_operator(registry) };
        Ok(self.package_service.fetcher.catalogue(source, name, Freshness::Current).await?.is_some())
    }

    /// Whether 403 is how a registry says that it has no such name, as a public bucket does. That holds if it takes no
    /// credential, answers so for a made-up name, and serves another of the project's names to anyone.
    /// A private registry that only lacks its credential serves none.
    async fn withholds_what_it_lacks(&self, registry: &Registry) -> bool {
        let probe = async {
            let made_up = self.lists(registry, MADE_UP_NAME).await;
            if registry.credential.is_some()
                || !made_up.is_err_and(|refusal| refusal.reason == Reason::PackageWithheld)
            {
                return Ok(Arc::new(Verdict(false)));
            }
            let in_lockfiles = self.listing.packages.iter().filter(|package| package.from_registry);
            let names = in_lockfiles.map(|package| (package.ecosystem, &package.name));
            let names = self.needs.iter().map(|need| (need.ecosystem, &need.name)).chain(names);
            for (_, name) in
                names.filter(|(ecosystem, _)| *ecosystem == registry.ecosystem).take(MAX_NAMES_TRIED)
            {
                if self.lists(registry, name).await.is_ok_and(|is_listed| is_listed) {
                    return Ok(Arc::new(Verdict(true)));
                }
            }
            Ok::<_, Refusal>(Arc::new(Verdict(false)))
        };
        let key = format!("withholds {}", registry.id);
        cache::get_or_load(&key, None, |_| probe).await.is_ok_and(|verdict| verdict.0)
    }
}

/// The answer of [`Pinner::withholds_what_it_lacks`], as the cache holds it.
struct Verdict(bool);

impl Cached for Verdict {
    fn weight(&self) -> u64 {
        0
    }
}
