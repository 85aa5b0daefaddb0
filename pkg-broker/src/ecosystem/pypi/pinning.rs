//! Pins what Python projects leave unpinned: versions, dependencies, and whatever a source archive is built with.

use std::collections::{HashMap, HashSet};

use futures_util::StreamExt;
use outgate_policy::{Ecosystem, Reason, Refusal, Registry};
use pep440_rs::Version;
use pep508_rs::{MarkerEnvironment, MarkerEnvironmentBuilder};

use super::metadata::{self, Pyproject};
use super::resolve::{Resolver, Solution, is_about_the_package, unresolved};
use crate::ecosystem::pypi;
use crate::naming::FileId;
use crate::offer::Reach;
use crate::pinning::{PACKAGES_AT_ONCE, Pinner, Pinning, Task, to_hash};
use crate::protocol::{self, Catalogue, ListedFile};
use crate::upstream::Source;
use crate::{Listing, Need, Package, Status};

/// The interpreter that the pins are for: CPython on Linux with this processor.
#[derive(Debug, Clone)]
pub struct PythonTarget {
    pub(super) version: Version,
    pub(super) environment: MarkerEnvironment,
}

impl std::str::FromStr for PythonTarget {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const INVALID: &str = "write a version of Python 3, such as 3.12";
        let (minor, patch) = match *text.trim().parse::<Version>().map_err(|_| INVALID)?.release() {
            // With no patch level, a late one is likelier than the first.
            [3, minor] => (minor, 99),
            [3, minor, patch] => (minor, patch),
            _ => return Err(INVALID),
        };
        let short = format!("3.{minor}");
        let full = format!("3.{minor}.{patch}");
        let environment = MarkerEnvironmentBuilder {
            implementation_name: "cpython",
            implementation_version: &full,
            os_name: "posix",
            platform_machine: std::env::consts::ARCH,
            platform_python_implementation: "CPython",
            platform_release: "",
            platform_system: "Linux",
            platform_version: "",
            python_full_version: &full,
            python_version: &short,
            sys_platform: "linux",
        };
        Ok(Self {
            version: Version::new([3, minor, patch]),
            environment: environment.try_into().map_err(|_| INVALID)?,
        })
    }
}

impl PythonTarget {
    pub(crate) fn minor(&self) -> u64 {
        self.version.release().get(1).copied().unwrap_or_default()
    }
}

/// A project that is installed from its own folder, and so is built in the sandbox.
pub struct Project {
    /// Its pyproject.toml, as messages name it.
    pub file: String,
    pub text: String,
    /// Whether no lockfile covers its dependencies. Those of every extra are then pinned too.
    pub needs_dependencies: bool,
}

/// Requirements that are installed together.
struct Group {
    lines: Vec<String>,
    reason: String,
    is_build: bool,
}

impl Pinner<'_> {
    pub(crate) fn add_python(&self, projects: &[Project], tasks: &mut Vec<Task>, pinning: &mut Pinning) {
        let listing = self.listing;
        let added = self.needs.iter().filter(|need| need.ecosystem == Ecosystem::Pypi);
        let mut wanted: Vec<_> = added.map(Need::requirement).collect();
        let is_python = |package: &&Package| package.ecosystem == Ecosystem::Pypi && package.from_registry;
        let packages: Vec<_> = listing.packages.iter().filter(is_python).collect();
        let has_tasks = tasks.iter().any(|task| task.release.ecosystem == Ecosystem::Pypi);
        if (packages.is_empty() || !self.completes_listing)
            && projects.is_empty()
            && !has_tasks
            && wanted.is_empty()
        {
            return;
        }
        let Some(target) = &self.python else {
            let refusal = Refusal::new(
                Reason::BadRequest,
                "there is no python3 to take the version from",
                "name it with --python",
            );
            return pinning.failures.push(("the Python packages".to_owned(), refusal));
        };

        // uv, Poetry and PDM lock for every platform at once. pip, which reads requirements files, doesn't.
        let may_be_locked_inside =
            !wanted.is_empty() || projects.iter().any(|project| project.needs_dependencies);
        let mut groups = Vec::new();
        wanted.extend(self.incomplete().filter(is_python).flat_map(|package| package.requirements.clone()));
        for Project { file, text, needs_dependencies } in projects {
            match Pyproject::parse(text) {
                Ok(parsed) => {
                    groups.push(Group {
                        lines: parsed.build_requirements(true),
                        reason: format!("builds {file}"),
                        is_build: true,
                    });
                    wanted.extend(needs_dependencies.then(|| parsed.dependencies()).into_iter().flatten());
                    if *needs_dependencies && !parsed.states_dependencies() {
                        let message = "it leaves its dependencies to its build or to another tool";
                        let fix =
                            "lock them with that tool, or run once with unpinned = \"record\" and use --from";
                        pinning.failures.push((
                            format!("all that {file} needs"),
                            Refusal::new(Reason::PackageNotPinned, message, fix),
                        ));
                    }
                }
                Err(error) => pinning.failures.push((file.clone(), unresolved(error.to_string()))),
            }
        }
        groups.extend((!wanted.is_empty()).then(|| Group {
            lines: wanted,
            reason: "required".to_owned(),
            is_build: false,
        }));
        groups.reverse();

        // pip takes every package from the one index that a requirements file names.
        let index = packages
            .iter()
            .find(|package| !package.requirements.is_empty())
            .and_then(|package| package.source.clone());
        let mut preferred: HashMap<String, Vec<Version>> = HashMap::new();
        let locked: Vec<_> = packages
            .iter()
            .filter(|package| package.status == Status::Pinned)
            .filter_map(|package| Task::of(package))
            .collect();
        let written = self
            .existing
            .pins
            .iter()
            .filter(|pin| pin.ecosystem == Ecosystem::Pypi)
            .map(|pin| (&pin.name, &pin.version));
        for (name, version) in
            locked.iter().map(|task| (&task.release.name, &task.release.version)).chain(written)
        {
            preferred.entry(name.clone()).or_default().extend(version.parse().ok());
        }
        let is_locked: HashSet<_> = locked.iter().map(|task| task.release.clone()).collect();

        let mut inspected = HashSet::new();
        let mut resolved = HashSet::new();
        let mut left_out = Vec::new();
        loop {
            for Group { lines, reason, is_build } in
                groups.drain(..).filter(|group| resolved.insert(group.lines.clone()))
            {
                let constraints = if is_build { &[][..] } else { &listing.constraints[..] };
                let resolver = Resolver::new(self, target, index.as_deref(), &preferred, constraints);
                match resolver.resolve(&lines, &mut pinning.notes) {
                    Ok(Solution { releases: chosen, left_out: lines }) => {
                        left_out.extend(lines.into_iter().filter(|_| may_be_locked_inside && !is_build));
                        for (release, parent) in
                            chosen.into_iter().filter(|(release, _)| !is_locked.contains(release))
                        {
                            preferred
                                .entry(release.name.clone())
                                .or_default()
                                .extend(release.version.parse().ok());
                            let reason =
                                parent.map_or(reason.clone(), |parent| format!("needed by {parent}"));
                            tasks.push(Task::new(release, index.clone(), reason));
                        }
                    }
                    Err(refusal) => pinning.failures.push((
                        if is_build { format!("what {reason}") } else { "the requirements".to_owned() },
                        refusal,
                    )),
                }
            }
            let is_new = |task: &&Task| {
                task.release.ecosystem == Ecosystem::Pypi && inspected.insert(task.release.clone())
            };
            let fresh: Vec<_> =
                locked.iter().filter(|_| self.completes_listing).chain(&*tasks).filter(is_new).collect();
            if fresh.is_empty() {
                if !resolved.is_empty() {
                    pinning
                        .notes
                        .push(format!("resolved for Python 3.{}; --python names another", target.minor()));
                }
                let for_others =
                    self.for_other_platforms(target, index.as_deref(), &preferred, left_out, pinning);
                for release in for_others.into_iter().filter(|release| !is_locked.contains(release)) {
                    if !tasks.iter().any(|task| task.release == release) {
                        tasks.push(Task::new(release, index.clone(), "needed on other platforms".to_owned()));
                    }
                }
                return self.add_other_platforms(listing, target, tasks, pinning);
            }
            let builds = futures_util::stream::iter(&fresh)
                .map(|task| self.build_of(task, target))
                .buffered(PACKAGES_AT_ONCE);
            for (task, lines) in fresh.iter().zip(self.runtime.block_on(builds.collect::<Vec<_>>())) {
                let subject = format!("{} {}", task.release.name, task.release.version);
                match lines {
                    Ok(lines) => groups.extend(lines.map(|lines| Group {
                        lines,
                        reason: format!("builds {subject}"),
                        is_build: true,
                    })),
                    // The rules will stop it at its download, so it is never built.
                    Err(refusal) if refusal.reason.is_denial() && refusal.reason != Reason::HashMismatch => {}
                    Err(refusal) => pinning.failures.push((format!("what builds {subject}"), refusal)),
                }
            }
        }
    }

    /// The releases for `lines`, which only other platforms need. Each is resolved alone, since they may rule each other out.
    fn for_other_platforms(
        &self,
        target: &PythonTarget,
        index: Option<&str>,
        preferred: &HashMap<String, Vec<Version>>,
        mut lines: Vec<String>,
        pinning: &mut Pinning,
    ) -> Vec<FileId> {
        let mut seen = HashSet::new();
        let mut releases = Vec::new();
        while let Some(line) = lines.pop() {
            if !seen.insert(line.clone()) {
                continue;
            }
            let resolver = Resolver::new(self, target, index, preferred, &self.listing.constraints);
            match resolver.for_any_platform().resolve(std::slice::from_ref(&line), &mut Vec::new()) {
                Ok(solution) => {
                    releases.extend(solution.releases.into_iter().map(|(release, _)| release));
                    lines.extend(solution.left_out);
                }
                Err(_) => pinning.notes.push(format!("left out {line:?}, which is not for this platform")),
            }
        }
        releases
    }

    /// A line whose marker leaves it out here is pinned by itself, so that its file has no gap.
    fn add_other_platforms(
        &self,
        listing: &Listing,
        target: &PythonTarget,
        tasks: &mut Vec<Task>,
        pinning: &mut Pinning,
    ) {
        let is_left_out = |line: &&String| {
            pypi::requirement(line).is_some_and(|wanted| !wanted.marker.evaluate(&target.environment, &[]))
        };
        for package in self.incomplete().filter(|package| package.version.is_none()) {
            for line in package.requirements.iter().filter(is_left_out) {
                let release = |version: &str| FileId::new(Ecosystem::Pypi, &package.name, version, "");
                let chosen = tasks
                    .iter()
                    .map(|task| &task.release)
                    .filter(|id| (id.ecosystem, &id.name) == (Ecosystem::Pypi, &package.name));
                let written = self.existing.named(&release("")).iter().map(|pin| &pin.version);
                if chosen.map(|id| &id.version).chain(written).any(|version| pypi::admits(line, version)) {
                    continue;
                }
                let files =
                    match self.runtime.block_on(self.allowed(package.source.as_deref(), &package.name)) {
                        Ok((_, catalogue)) => catalogue.files,
                        Err(refusal) if is_about_the_package(&refusal) => Vec::new(),
                        Err(refusal) => return pinning.failures.push((package.name.clone(), refusal)),
                    };
                let is_its = |line: &&String| {
                    pypi::requirement(line).is_some_and(|limit| limit.name.as_ref() == package.name)
                };
                let limits: Vec<_> = listing.constraints.iter().filter(is_its).chain([line]).collect();
                let versions = files.iter().map(|file| file.version.as_str());
                let fitting =
                    versions.filter(|version| limits.iter().all(|limit| pypi::admits(limit, version)));
                match protocol::latest(Ecosystem::Pypi, fitting) {
                    Some(version) => tasks.push(Task::new(
                        release(version),
                        package.source.clone(),
                        "required on other platforms".to_owned(),
                    )),
                    None => pinning.notes.push(format!("left out {line:?}, which is not for this platform")),
                }
            }
        }
    }

    /// The registry that has a Python package, and those of its files that the rules allow.
    pub(super) async fn allowed(
        &self,
        place: Option<&str>,
        name: &str,
    ) -> Result<(&Registry, Catalogue), Refusal> {
        let registry = self.locate(Ecosystem::Pypi, place, name).await?;
        let source = Source::for_operator(registry);
        Ok((registry, self.package_service.unpinned(source, name, Reach::Everything).await?))
    }

    /// `None` if a wheel will be installed, or nothing on this platform.
    async fn build_of(
        &self,
        Task { release, place, .. }: &Task,
        target: &PythonTarget,
    ) -> Result<Option<Vec<String>>, Refusal> {
        let registry = self.locate(Ecosystem::Pypi, place.as_deref(), &release.name).await?;
        let source = Source::for_operator(registry);
        let mut files = self.package_service.fetcher.current_release(source, release).await?;
        let pins = self.package_service.pins.versions(registry, &release.name);
        let pin = pins.iter().find(|pin| pin.is_of(&release.version));
        let is_too_new = |file: &ListedFile| {
            file.published.is_some() && self.package_service.judge_age(release, file.published).is_err()
        };
        files.retain(|file| pin.is_none_or(|pin| pin.may_match(file)) && !is_too_new(file));
        let has_wheel = files.iter().any(|file| pypi::runs_here(&file.name, Some(target.minor())));
        let Some(sdist) =
            files.iter().find(|file| !file.name.ends_with(".whl")).filter(|_| self.builds_all || !has_wheel)
        else {
            return Ok(None);
        };
        let id = FileId { file: sdist.name.clone(), ..release.clone() };
        let admitted = self
            .package_service
            .admit(source, &to_hash(&id, sdist, pin.map_or(&[], |pin| &pin.hashes)))
            .await?;
        let unreadable = |error| {
            crate::upstream::failed(
                &registry.url,
                &format!("has a {} that can't be read: {error}", sdist.name),
            )
        };
        metadata::build_requirements(&sdist.name, &admitted.file).map(Some).map_err(unreadable)
    }
}
