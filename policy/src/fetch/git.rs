//! Git's smart HTTP: which request is which, and who may push what.

use std::str::FromStr;

use super::Request;
use super::deny::fold;
use crate::path::{PathPattern, glob, is_ambiguous};
use crate::{Reason, Refusal, Size};

/// What a rule lets git do.
#[derive(Debug)]
pub struct GitRule {
    pub max_pack: Size,
    pub(crate) repositories: Vec<RepositoryPattern>,
    pub(crate) may_fetch: bool,
    pub(crate) pushable: Vec<RefPattern>,
    pub(crate) may_delete: bool,
    pub(crate) needs_approval: bool,
}

/// One of the four requests of the protocol.
#[derive(Debug, Clone, Copy)]
pub struct GitRequest<'a> {
    /// With no leading slash and no `.git`.
    pub repository: &'a str,
    pub is_push: bool,
    /// The GET that lists the refs, and not the POST that does the work.
    pub is_discovery: bool,
}

/// The commands at the start of a push.
#[derive(Debug, Default, Clone)]
pub struct Push {
    pub updates: Vec<RefUpdate>,
    pub has_options: bool,
}

/// One ref that a push changes.
#[derive(Debug, Clone)]
pub struct RefUpdate {
    pub name: String,
    /// What it is to point at.
    pub commit: String,
    pub is_delete: bool,
}

impl<'a> GitRequest<'a> {
    /// Only the exact forms that git sends, so that an origin can't take one for another.
    pub fn read(method: &str, path: &'a str, query: Option<&str>) -> Option<Self> {
        let (ending, is_push) = match (method, query) {
            ("GET", Some("service=git-upload-pack")) => ("/info/refs", false),
            ("GET", Some("service=git-receive-pack")) => ("/info/refs", true),
            ("POST", None) if path.ends_with("/git-upload-pack") => ("/git-upload-pack", false),
            ("POST", None) => ("/git-receive-pack", true),
            _ => return None,
        };
        let repository = path.strip_suffix(ending)?.strip_prefix('/')?;
        let repository = repository.strip_suffix(".git").unwrap_or(repository);
        let is_plain = !repository.contains(';') && !repository.split('/').any(str::is_empty);
        is_plain.then_some(Self { repository, is_push, is_discovery: method == "GET" })
    }
}

/// Whether some origin might take a POST to `path` for a push.
pub fn could_be_a_push(path: &str) -> bool {
    fold(path).is_none_or(|path| path.ends_with("/git-receive-pack"))
}

impl GitRule {
    pub(crate) fn admits(&self, request: GitRequest<'_>, push: Option<&Push>) -> Result<(), Refusal> {
        let repository = request.repository;
        if !self.has_repository(repository) {
            let fix = format!("add \"{repository}\" to the rule's git.repositories");
            let message = format!("the repository {repository} is not allowed");
            return Err(Refusal::new(Reason::RepositoryNotAllowed, message, fix));
        }
        if !request.is_push && !self.may_fetch {
            let message = format!("{repository} may be pushed to, but not fetched");
            return Err(Refusal::new(Reason::RepositoryNotAllowed, message, "remove the rule's git.fetch"));
        }
        if request.is_push && self.pushable.is_empty() {
            let message = format!("{repository} may be fetched, but not pushed to");
            return Err(Refusal::new(
                Reason::PushNotAllowed,
                message,
                "list the refs in the rule's git.push",
            ));
        }
        push.map_or(Ok(()), |push| self.admits_push(push))
    }

    fn has_repository(&self, repository: &str) -> bool {
        let path = format!("/{repository}");
        self.repositories.iter().any(|pattern| pattern.0.matches(&path))
    }

    /// Whether the rule is about this request. For a push, one of its refs is enough.
    pub(super) fn concerns(&self, request: GitRequest<'_>, push: Option<&Push>) -> bool {
        let is_named = |update: &RefUpdate| self.pushable.iter().any(|pattern| pattern.matches(&update.name));
        self.admits(request, None).is_ok()
            && push.is_none_or(|push| push.updates.is_empty() || push.updates.iter().any(is_named))
    }

    /// Whether `request` is a push to one of the repositories, or with `holds_fetches` a fetch, in another spelling.
    pub(super) fn is_dodged_by(&self, request: Request<'_>, holds_fetches: bool) -> bool {
        let as_written = GitRequest::read(request.method, request.path, request.query);
        if as_written.is_some_and(|git| self.has_repository(git.repository)) {
            return false;
        }
        let Some(path) = fold(request.path) else { return true };
        let fetched = path.strip_suffix("/git-upload-pack").filter(|_| holds_fetches);
        path.strip_suffix("/git-receive-pack").or(fetched).is_some_and(|repository| {
            let mut patterns = self.repositories.iter().filter_map(|pattern| fold(pattern.0.as_str()));
            patterns.any(|pattern| PathPattern::unchecked(pattern).matches(repository))
        })
    }

    fn admits_push(&self, push: &Push) -> Result<(), Refusal> {
        for RefUpdate { name, is_delete, .. } in &push.updates {
            if !is_ref_name(name) || !self.pushable.iter().any(|pattern| pattern.matches(name)) {
                let allowed: Vec<_> = self.pushable.iter().map(|pattern| pattern.0.as_str()).collect();
                let fix = format!("push to {}, or add it to the rule's git.push", allowed.join(" or "));
                return Err(Refusal::new(Reason::RefNotAllowed, format!("{name} may not be pushed"), fix));
            }
            if *is_delete && !self.may_delete {
                let message = format!("{name} may not be deleted");
                return Err(Refusal::new(
                    Reason::DeleteNotAllowed,
                    message,
                    "set the rule's git.delete to true",
                ));
            }
        }
        // Forges take options as orders, such as to merge the branch into another.
        if push.has_options && !self.pushable.iter().any(|pattern| pattern.0 == "refs/*") {
            let message = "push options can change other refs than those that the rule names";
            return Err(Refusal::new(Reason::PushNotAllowed, message, "push without -o"));
        }
        Ok(())
    }
}

/// Git's own rules, less the ones that can't make a name mean another.
fn is_ref_name(name: &str) -> bool {
    let is_special = |c: char| c.is_control() || " ~^:?*[\\%".contains(c);
    name.starts_with("refs/")
        && !name.contains(is_special)
        && !name.contains("..")
        && !name.contains("@{")
        && name.split('/').all(|part| !part.is_empty() && !part.starts_with('.'))
}

#[derive(Debug, PartialEq)]
pub(crate) struct RepositoryPattern(pub(crate) PathPattern);

impl FromStr for RepositoryPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim_matches('/');
        let name = name.strip_suffix(".git").unwrap_or(name);
        if name.is_empty() || !name.is_ascii() || name.contains([':', '?', '#', ' ']) || is_ambiguous(name) {
            let advice = "write the path that follows the host in its URL, such as \"team/app\"";
            return Err(format!("this is not a repository's path\n{advice}"));
        }
        Ok(Self(PathPattern::unchecked(format!("/{name}"))))
    }
}

/// As in a refspec, `*` matches across slashes. A name without `refs/` is a branch.
#[derive(Debug, PartialEq)]
pub(crate) struct RefPattern(pub(crate) String);

impl FromStr for RefPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let whole = if text.starts_with("refs/") { text.to_owned() } else { format!("refs/heads/{text}") };
        if !is_ref_name(&whole.replace('*', "x")) {
            return Err(format!(
                "{text:?} is not a ref\nwrite one such as \"main\", \"agent/*\" or \"refs/tags/v*\""
            ));
        }
        Ok(Self(whole))
    }
}

impl RefPattern {
    pub(crate) fn matches(&self, name: &str) -> bool {
        glob(self.0.as_bytes(), name.as_bytes(), |byte| *byte == b'*', |a, b| a == b)
    }
}
