//! Chooses Python versions that fit together, with PubGrub, among those that the rules allow.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::rc::Rc;

use outgate_policy::{Ecosystem, Reason, Refusal, Registry};
use pep440_rs::{Version, VersionSpecifiers};
use pep508_rs::{ExtraName, MarkerTree, Requirement, VersionOrUrl};
use pubgrub::{
    DefaultStringReporter, Dependencies, DependencyProvider, PackageResolutionStatistics, PubGrubError,
    Ranges, Reporter,
};

use super::{PythonTarget, metadata};
use crate::ecosystem::pypi;
use crate::fetcher::Freshness;
use crate::naming::FileId;
use crate::pinning::{Pinner, to_hash};
use crate::protocol::ListedFile;
use crate::upstream::Source;

/// A package with an extra is a package of its own, which depends on the plain one.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Node {
    Root,
    Package(String, Option<ExtraName>),
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Root => f.write_str("the project"),
            Self::Package(name, None) => f.write_str(name),
            Self::Package(name, Some(extra)) => write!(f, "{name}[{extra}]"),
        }
    }
}

type Release = (Node, Version);

/// Of each version that can be installed here, the file to read its dependencies from.
struct Candidates<'a> {
    registry: Option<&'a Registry>,
    files: BTreeMap<Version, ListedFile>,
}

pub(super) struct Resolver<'a> {
    pinner: &'a Pinner<'a>,
    target: &'a PythonTarget,
    index: Option<&'a str>,
    preferred: &'a HashMap<String, Vec<Version>>,
    constraints: HashMap<String, Ranges<Version>>,
    roots: Vec<String>,
    candidates: RefCell<HashMap<String, Rc<Candidates<'a>>>>,
    /// The names that each release depends on.
    children: RefCell<HashMap<Release, Vec<String>>>,
    /// Each with the release that it is about.
    notes: RefCell<Vec<(Release, String)>>,
    /// Why a name or a version can't be had.
    absent: RefCell<Vec<String>>,
    /// The requirements that only another platform or another Python has, each with its release and without its marker.
    left_out: RefCell<Vec<(Release, String)>>,
    /// Whether a version will do that has no file for this Python and platform.
    takes_any_file: bool,
}

/// The releases that fit together.
pub(super) struct Solution {
    /// Each with a package that needs it, unless it was asked for by name.
    pub(super) releases: Vec<(FileId, Option<String>)>,
    /// What they need only on another platform or with another Python.
    pub(super) left_out: Vec<String>,
}

pub(super) fn unresolved(message: String) -> Refusal {
    Refusal::new(
        Reason::PackageNotPinned,
        message,
        "change the requirements, or lock them with the project's own tool",
    )
}

impl<'a> Resolver<'a> {
    pub(super) fn new(
        pinner: &'a Pinner<'a>,
        target: &'a PythonTarget,
        index: Option<&'a str>,
        preferred: &'a HashMap<String, Vec<Version>>,
        constraints: &[String],
    ) -> Self {
        let mut narrowed: HashMap<String, Ranges<Version>> = HashMap::new();
        for wanted in constraints.iter().filter_map(|line| pypi::requirement(line)) {
            if wanted.marker.evaluate(&target.environment, &[]) {
                let range = narrowed.entry(wanted.name.to_string()).or_insert_with(Ranges::full);
                *range = range.intersection(&range_of(&wanted));
            }
        }
        Self {
            pinner,
            target,
            index,
            preferred,
            constraints: narrowed,
            roots: Vec::new(),
            candidates: RefCell::default(),
            children: RefCell::default(),
            notes: RefCell::default(),
            absent: RefCell::default(),
            left_out: RefCell::default(),
            takes_any_file: false,
        }
    }

    pub(super) fn for_any_platform(self) -> Self {
        Self { takes_any_file: true, ..self }
    }

    pub(super) fn resolve(mut self, lines: &[String], notes: &mut Vec<String>) -> Result<Solution, Refusal> {
        self.roots = lines.to_vec();
        let solution =
            pubgrub::resolve(&self, Node::Root, Version::new([0])).map_err(|error| match error {
                PubGrubError::NoSolution(mut causes) => {
                    let mut names: Vec<_> = causes.packages().into_iter().map(ToString::to_string).collect();
                    names.sort();
                    causes.collapse_no_versions();
                    let report = DefaultStringReporter::report(&causes)
                        .replace('\n', " ")
                        .replace("the project 0", "the project");
                    let mut parts = vec![report.trim_end_matches('.').to_owned()];
                    parts.extend(
                        self.absent
                            .take()
                            .into_iter()
                            .chain(names.iter().filter_map(|name| self.why_fewer(name))),
                    );
                    unresolved(format!(
                        "no versions fit together on Python 3.{}: {}",
                        self.target.minor(),
                        parts.join("; ")
                    ))
                }
                PubGrubError::ErrorRetrievingDependencies { source, .. }
                | PubGrubError::ErrorChoosingVersion { source, .. }
                | PubGrubError::ErrorInShouldCancel(source) => source,
            })?;
        let mut chosen: Vec<(Node, Version)> = solution.into_iter().collect();
        chosen.sort_by_cached_key(|(node, _)| (*node != Node::Root, node.to_string()));
        notes.extend(
            self.notes.take().into_iter().filter(|(about, _)| chosen.contains(about)).map(|(_, note)| note),
        );

        let children = self.children.take();
        let mut parents = HashMap::new();
        for release in &chosen {
            let parent = (release.0 != Node::Root).then(|| release.0.to_string());
            for child in children.get(release).into_iter().flatten() {
                _ = parents.entry(child).or_insert(parent.clone());
            }
        }
        let release = |(node, version): &(Node, Version)| {
            let Node::Package(name, None) = node else { return None };
            let spelt = self.candidates.borrow().get(name)?.files.get(version)?.version.clone();
            Some((FileId::new(Ecosystem::Pypi, name, &spelt, ""), parents.get(name).cloned().flatten()))
        };
        let left_out = self.left_out.take().into_iter().filter(|(about, _)| chosen.contains(about));
        Ok(Solution {
            releases: chosen.iter().filter_map(release).collect(),
            left_out: left_out.map(|(_, line)| line).collect(),
        })
    }

    fn candidates(&self, name: &str) -> Result<Rc<Candidates<'a>>, Refusal> {
        if let Some(known) = self.candidates.borrow().get(name) {
            return Ok(known.clone());
        }
        let found = self.pinner.runtime.block_on(self.pinner.allowed(self.index, name));
        let mut candidates = Candidates { registry: None, files: BTreeMap::new() };
        match found {
            Ok((registry, catalogue)) => {
                let mut files: Vec<_> = catalogue
                    .files
                    .into_iter()
                    .filter(|file| self.takes_any_file || self.can_install(file))
                    .collect();
                // The last of a version is kept: a wheel, if there is one.
                files.sort_by_key(|file| (!file.is_yanked(), file.name.ends_with(".whl")));
                candidates.files =
                    files.into_iter().filter_map(|file| Some((file.version.parse().ok()?, file))).collect();
                candidates.registry = Some(registry);
            }
            // Another version of whatever needs it may do without it.
            Err(refusal) if is_about_the_package(&refusal) => {
                self.absent.borrow_mut().push(refusal.to_string())
            }
            Err(refusal) => return Err(refusal),
        }
        Ok(self.candidates.borrow_mut().entry(name.to_owned()).or_insert(Rc::new(candidates)).clone())
    }

    /// Why the registry's latest version of `name` was not among the candidates, if it wasn't.
    fn why_fewer(&self, name: &str) -> Option<String> {
        let candidates = self.candidates.borrow().get(name)?.clone();
        let package_service = self.pinner.package_service;
        let source = Source::for_operator(candidates.registry?);
        let whole = self
            .pinner
            .runtime
            .block_on(package_service.fetcher.catalogue(source, name, Freshness::Current))
            .ok()??;
        let latest =
            crate::protocol::latest(Ecosystem::Pypi, whole.files.iter().map(|file| file.version.as_str()))?;
        if candidates.files.contains_key(&latest.parse().ok()?) {
            return None;
        }
        let id = FileId::new(Ecosystem::Pypi, name, latest, "");
        let published = whole.release(Ecosystem::Pypi, latest).first()?.published;
        Some(match package_service.screen(&id).and_then(|()| package_service.judge_age(&id, published)) {
            Err(refusal) => format!("{} ({})", refusal.message, refusal.rule.unwrap_or_default()),
            Ok(()) => format!("{name} {latest} has no file for this Python and platform"),
        })
    }

    fn can_install(&self, file: &ListedFile) -> bool {
        let attributes: serde_json::Value = file.read_metadata();
        let pythons =
            attributes["requires-python"].as_str().and_then(|text| text.parse::<VersionSpecifiers>().ok());
        pythons.is_none_or(|pythons| pythons.contains(&self.target.version))
            && (!file.name.ends_with(".whl") || pypi::runs_here(&file.name, Some(self.target.minor())))
    }

    /// The inner error says why this version can't be used.
    fn lines_of(
        &self,
        node: &Node,
        name: &str,
        version: &Version,
    ) -> Result<Result<Vec<String>, String>, Refusal> {
        let candidates = self.candidates(name)?;
        let Some((registry, file)) = candidates.registry.zip(candidates.files.get(version)) else {
            return Ok(Ok(Vec::new()));
        };
        let source = Source::for_operator(registry);
        let wanted = to_hash(&FileId::new(Ecosystem::Pypi, name, &file.version, &file.name), file, &[]);
        let admitted = match self.pinner.runtime.block_on(self.pinner.package_service.admit(source, &wanted))
        {
            Err(refusal) if is_about_the_package(&refusal) => {
                self.absent.borrow_mut().push(refusal.to_string());
                return Ok(Err("under the policy".to_owned()));
            }
            admitted => admitted?,
        };
        let unknown = || {
            let note =
                format!("only its build can tell what {name} {version} needs; pin whatever is then refused");
            self.notes.borrow_mut().push(((node.clone(), version.clone()), note));
            Vec::new()
        };
        let read = metadata::dependencies(&file.name, &admitted.file);
        Ok(read
            .map(|lines| lines.unwrap_or_else(unknown))
            .map_err(|error| format!("{} can't be read: {error}", file.name)))
    }
}

/// A verdict on one package, where anything else is a reason to stop.
pub(super) fn is_about_the_package(refusal: &Refusal) -> bool {
    let is_denial = refusal.reason.is_denial();
    refusal.reason == Reason::PackageNotFound
        || (is_denial
            && !matches!(
                refusal.reason,
                Reason::HashMismatch | Reason::RegistryHostUnknown | Reason::HostDenied
            ))
}

/// `==2.1.0` also admits the build `2.1.0+cpu`, which sorts just after it.
fn range_of(wanted: &Requirement) -> Ranges<Version> {
    let Some(VersionOrUrl::VersionSpecifier(specifiers)) = &wanted.version_or_url else {
        return Ranges::full();
    };
    let one = |specifier: &pep440_rs::VersionSpecifier| {
        let version = specifier.version();
        match *specifier.operator() == pep440_rs::Operator::Equal
            && !version.is_local()
            && version.is_stable()
            && !version.is_post()
        {
            true => Ranges::between(version.clone(), version.clone().with_post(Some(0)).with_dev(Some(0))),
            false => specifier.clone().into(),
        }
    };
    specifiers.iter().fold(Ranges::full(), |range, specifier| range.intersection(&one(specifier)))
}

impl DependencyProvider for Resolver<'_> {
    type P = Node;
    type V = Version;
    type VS = Ranges<Version>;
    type M = String;
    type Err = Refusal;
    type Priority = (u32, Reverse<usize>);

    /// Whatever has caused conflicts is decided first, and then whatever leaves the least choice.
    fn prioritize(
        &self,
        node: &Node,
        range: &Self::VS,
        statistics: &PackageResolutionStatistics,
    ) -> Self::Priority {
        let Node::Package(name, _) = node else { return (u32::MAX, Reverse(0)) };
        let count =
            |all: Rc<Candidates<'_>>| all.files.keys().filter(|version| range.contains(version)).count();
        (statistics.conflict_count(), Reverse(self.candidates(name).map_or(0, count)))
    }

    /// As pip does, it takes a pre-release only for want of a release, and a yanked one only if it is named.
    fn choose_version(&self, node: &Node, range: &Self::VS) -> Result<Option<Version>, Refusal> {
        let Node::Package(name, _) = node else { return Ok(Some(Version::new([0]))) };
        let candidates = self.candidates(name)?;
        let fitting: Vec<_> =
            candidates.files.iter().filter(|(version, _)| range.contains(version)).collect();
        let is_preferred =
            |version: &Version| self.preferred.get(name).is_some_and(|all| all.contains(version));
        let is_named = |version: &Version| {
            range.bounding_range().is_some_and(|(lowest, _)| lowest == std::ops::Bound::Included(version))
        };
        let usable = fitting.iter().filter(|(version, file)| {
            !file.is_yanked() || (fitting.len() == 1 && is_named(version)) || is_preferred(version)
        });
        Ok(usable
            .map(|(version, _)| *version)
            .max_by_key(|version| (is_preferred(version), version.is_stable(), *version))
            .cloned())
    }

    fn get_dependencies(
        &self,
        node: &Node,
        version: &Version,
    ) -> Result<Dependencies<Node, Self::VS, String>, Refusal> {
        let mut needs: Vec<(Node, Self::VS)> = Vec::new();
        let (lines, extras) = match node {
            Node::Root => (self.roots.clone(), Vec::new()),
            Node::Package(name, extra) => {
                needs.extend(
                    extra
                        .as_ref()
                        .map(|_| (Node::Package(name.clone(), None), Ranges::singleton(version.clone()))),
                );
                match self.lines_of(node, name, version)? {
                    Ok(lines) => (lines, Vec::from_iter(extra.clone())),
                    Err(why) => return Ok(Dependencies::Unavailable(why)),
                }
            }
        };
        let note = |text: String| self.notes.borrow_mut().push(((node.clone(), version.clone()), text));
        let mut children = Vec::new();
        for line in lines {
            let wanted = match pypi::requirement(&line) {
                Some(wanted) => wanted,
                None if *node == Node::Root => {
                    return Err(unresolved(format!("{line:.200?} is not a valid requirement")));
                }
                None => {
                    return Ok(Dependencies::Unavailable(format!(
                        "its requirement {line:.200?} is not valid"
                    )));
                }
            };
            let name = wanted.name.to_string();
            if !wanted.marker.evaluate(&self.target.environment, &extras) {
                if wanted.marker.evaluate_extras(&extras) {
                    let bare = Requirement { marker: MarkerTree::TRUE, ..wanted };
                    self.left_out.borrow_mut().push(((node.clone(), version.clone()), bare.to_string()));
                }
                continue;
            }
            if matches!(wanted.version_or_url, Some(VersionOrUrl::Url(_))) {
                note(format!("{node} needs {name} from a URL, which is left unpinned"));
                continue;
            }
            let range = self
                .constraints
                .get(&name)
                .map_or_else(|| range_of(&wanted), |limit| limit.intersection(&range_of(&wanted)));
            for next in wanted
                .extras
                .into_iter()
                .map(Some)
                .chain([None])
                .map(|extra| Node::Package(name.clone(), extra))
            {
                match needs.iter_mut().find(|(known, _)| *known == next) {
                    Some((_, known)) => *known = known.intersection(&range),
                    None if next == *node => {}
                    None => needs.push((next, range.clone())),
                }
            }
            children.push(name);
        }
        self.children.borrow_mut().insert((node.clone(), version.clone()), children);
        Ok(Dependencies::Available(needs.into_iter().collect()))
    }
}
