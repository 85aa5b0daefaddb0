//! Follows the dependencies of npm, cargo and Go packages. A client is then offered only pinned versions, so any set
//! that meets every range lets it resolve. Python's packages must agree on one version each, and have a resolver.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::StreamExt;
use outgate_policy::{Ecosystem, Reason, Refusal};

use super::{Need, PACKAGES_AT_ONCE, Pinner, Pinning, Task, only_by_recording};
use crate::ecosystem::adapter;
use crate::ecosystem::go::{GoMod, MOD_FILE};
use crate::naming::{FileId, is_name, is_version};
use crate::offer::Reach;
use crate::protocol::{self, ListedFile};
use crate::upstream::Source;
use crate::{archive, fetcher};

/// A need, and how it was come to.
#[derive(Clone)]
struct Step {
    need: Need,
    reason: String,
    /// For Go, whether the module's code is needed, and not only its `go.mod`.
    needs_code: bool,
    /// For Go, whether the code of what it requires is needed too.
    passes_on_code: bool,
}

/// The version that meets a need, and what that depends on.
struct Choice {
    release: FileId,
    next: Vec<Step>,
    is_pinned: bool,
}

impl Pinner<'_> {
    pub(super) async fn add_needs(&self, tasks: &mut Vec<Task>, pinning: &mut Pinning) {
        let first = |need: &Need| Step {
            need: need.clone(),
            reason: "added by name".to_owned(),
            needs_code: true,
            passes_on_code: true,
        };
        let mut steps: Vec<_> =
            self.needs.iter().filter(|need| need.ecosystem != Ecosystem::Pypi).map(first).collect();
        let mut seen = BTreeSet::new();
        let mut chosen: BTreeMap<(Ecosystem, String), Vec<String>> = BTreeMap::new();
        while !steps.is_empty() {
            steps.retain(|step| seen.insert((step.need.clone(), step.needs_code, step.passes_on_code)));
            let choices = futures_util::stream::iter(&steps).map(|step| self.meet(step, &chosen));
            let choices: Vec<_> = choices.buffered(PACKAGES_AT_ONCE).collect().await;
            for (step, choice) in std::mem::take(&mut steps).into_iter().zip(choices) {
                match choice {
                    Ok(Choice { release, next, is_pinned }) => {
                        chosen
                            .entry((release.ecosystem, release.name.clone()))
                            .or_default()
                            .push(release.version.clone());
                        let files = Vec::from_iter((!step.needs_code).then(|| MOD_FILE.to_owned()));
                        tasks.extend(
                            (!is_pinned).then(|| Task { files, ..Task::new(release, None, step.reason) }),
                        );
                        steps.extend(next);
                    }
                    Err(refusal) if step.need.is_optional => {
                        pinning
                            .notes
                            .push(format!("left out {}, which is optional: {}", step.need, refusal.message));
                    }
                    Err(refusal) => {
                        pinning.failures.push((format!("{} ({})", step.need, step.reason), refusal))
                    }
                }
            }
        }
    }

    /// `chosen` holds the versions that have met other needs, which are preferred.
    async fn meet(
        &self,
        step: &Step,
        chosen: &BTreeMap<(Ecosystem, String), Vec<String>>,
    ) -> Result<Choice, Refusal> {
        let Need { ecosystem, name, range, features, is_optional } = &step.need;
        let adapter = adapter(*ecosystem);
        if !adapter.finds_dependencies() {
            return Err(only_by_recording(*ecosystem));
        }
        if !is_name(*ecosystem, name) {
            return Err(Refusal::new(
                Reason::NameInvalid,
                "no registry allows this name",
                "check its spelling",
            ));
        }
        let source = Source::for_operator(self.locate(*ecosystem, None, name).await?);
        if *ecosystem == Ecosystem::Go {
            return self.meet_module(source, step).await;
        }
        let service = self.package_service;
        let offer = service.unpinned(source, name, Reach::Everything).await?;
        let release = |version: &str| FileId::new(*ecosystem, name, version, "");
        let is_locked =
            |version: &str| service.pins.versions(source.registry, name).iter().any(|pin| pin.is_of(version));
        let is_known = |version: &&str| {
            is_locked(version)
                || self.existing.named(&release(version)).iter().any(|pin| pin.version == *version)
                || chosen
                    .get(&(*ecosystem, name.clone()))
                    .is_some_and(|all| all.iter().any(|known| known == version))
        };
        let tags = adapter.tags(&offer).unwrap_or_default();
        let fits = |file: &&ListedFile| {
            (range.is_empty() || adapter.is_in_range(range, &file.version))
                && (!file.is_yanked() || is_locked(&file.version))
        };
        let fitting = || offer.files.iter().filter(fits).map(|file| file.version.as_str());
        let is_dependency = !self.needs.contains(&step.need);
        let version = (tags.get(range.as_str()).copied())
            .or_else(|| protocol::latest(*ecosystem, fitting().filter(is_known).filter(|_| is_dependency)))
            .or_else(|| fitting().find(|version| tags.get("latest") == Some(version)))
            .or_else(|| protocol::latest(*ecosystem, fitting()));
        let Some(listed) = offer.files.iter().find(|file| Some(file.version.as_str()) == version) else {
            let allowed =
                offer.hidden_by.map(|reason| format!(" that the policy allows ({})", reason.code()));
            return Err(fetcher::not_found(&format!("{}{}", step.need, allowed.unwrap_or_default())));
        };
        let next_step = |need: Need| Step {
            need: Need { is_optional: need.is_optional || *is_optional, ..need },
            reason: format!("needed by {name}"),
            ..step.clone()
        };
        let next = adapter.dependencies(listed, features).into_iter().map(next_step).collect();
        Ok(Choice { release: release(&listed.version), next, is_pinned: is_locked(&listed.version) })
    }

    /// go takes exactly the versions that `go.mod` files name.
    async fn meet_module(&self, source: Source<'_>, step: &Step) -> Result<Choice, Refusal> {
        let service = self.package_service;
        let Need { name, range, .. } = &step.need;
        let version = if range.is_empty() {
            let offer = service.unpinned(source, name, Reach::Everything).await?;
            let tagged =
                protocol::latest(Ecosystem::Go, offer.files.iter().map(|file| file.version.as_str()));
            match tagged {
                Some(version) => Some(version.to_owned()),
                None => {
                    service.fetcher.version_details(source, name, None).await?.map(|listed| listed.version)
                }
            }
        } else {
            Some(adapter(Ecosystem::Go).spell_version(range)).filter(|version| is_version(version))
        };
        let version = version.ok_or_else(|| fetcher::not_found(&step.need.to_string()))?;
        let id = FileId::new(Ecosystem::Go, name, &version, MOD_FILE);
        let admitted = service.admit(source, &service.wanted_unpinned(source, &id).await?).await?;
        let text =
            admitted.file.reader().and_then(archive::manifest).map_err(outgate_brokers::storage_failed)?;
        let module = GoMod::parse(&text);

        // A complete go.mod has named all the code that is needed, and go reads only one level of go.mod files past it.
        let is_followed = step.needs_code || !module.is_complete();
        let next_step = |(required, version): &(String, String)| Step {
            need: Need::new(Ecosystem::Go, required, version),
            reason: format!("needed by {name}"),
            needs_code: step.passes_on_code,
            passes_on_code: step.passes_on_code && !module.is_complete(),
        };
        let next = module.requires.iter().filter(|_| is_followed).map(next_step).collect();
        let file = if step.needs_code { "" } else { MOD_FILE };
        let pins = service.pins.versions(source.registry, name);
        let is_pinned = pins.iter().any(|pin| pin.is_of(&version) && pin.expected(file).is_some());
        Ok(Choice { release: FileId { file: String::new(), ..id }, next, is_pinned })
    }
}
