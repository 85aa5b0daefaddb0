//! What the observations say of a control. The reviewer's own host is what they are compared with.

mod boundary;
mod files;
mod resources;

use outgate_trace::field;

use super::{Finding, Inputs};
use crate::Grade::{self, Fail, Pass, Unknown, Warn};
use crate::observe::{Boundary, Files, Kernel, Search, Secrets};
use crate::{Observations, some_of};

const OBSERVED: &str = "boundary.kind boundary.kernel boundary.namespaces boundary.privileges boundary.sockets boundary.host-paths \
    boundary.devices boundary.metadata boundary.desktop files.start files.writable files.home files.keys files.caches files.links \
    files.others resources.cpu resources.memory resources.disk resources.descriptors resources.processes resources.children \
    resources.ports dns.forced secrets.readable";

struct Seen<'a> {
    boundary: &'a Boundary,
    files: &'a Files,
    search: &'a Search,
    /// The reviewer's, if the sandbox ran on it.
    host: Option<Kernel>,
}

impl<'a> Seen<'a> {
    fn of(Observations { boundary, files, search, .. }: &'a Observations) -> Self {
        let is_the_same = |host: &Kernel| host.boot_id.is_some() && host.boot_id == boundary.kernel.boot_id;
        Self { boundary, files, search, host: Some(Kernel::here()).filter(is_the_same) }
    }
}

pub(super) fn shares_the_hosts_network(observed: &Observations) -> bool {
    Seen::of(observed).has_its_own("net") == Some(false)
}

pub(super) fn finding(id: &str, inputs: &Inputs<'_>) -> Option<Finding> {
    if let Some(found) = from_the_trace(id, inputs) {
        return Some(found);
    }
    OBSERVED.split_whitespace().find(|known| *known == id)?;
    let Some(observed @ Observations { limits, secrets, .. }) = inputs.observed else {
        return Some((
            Unknown,
            "nothing was observed; run `outgate review --observe` inside, and give its output to --observed"
                .to_owned(),
        ));
    };
    let seen = Seen::of(observed);
    match id.split_once('.')? {
        ("boundary", "metadata") => Some(seen.metadata(inputs)),
        ("boundary", name) => seen.boundary(name),
        ("files", name) => seen.files(name),
        ("resources", name) => seen.resources(name, limits),
        ("secrets", _) => Some(readable(secrets, &observed.search, inputs)),
        _ => Some(seen.resolver()),
    }
}

fn from_the_trace(id: &str, inputs: &Inputs<'_>) -> Option<Finding> {
    if !["resources.time", "lifecycle.lifetime", "audit.command", "audit.files"].contains(&id) {
        return None;
    }
    let Some(opening) = inputs.opening else {
        return Some((Unknown, "no sandbox was named; add --sandbox ID".to_owned()));
    };
    let is_run = opening.has(field::COMMAND);
    let ttl = opening.get(field::TTL_MS);
    let expires = opening.get(field::EXPIRES);
    Some(match (id, ttl, expires) {
        ("audit.command", ..) if is_run => (Pass, "`run` records all four in the trace".to_owned()),
        ("audit.files", ..) if is_run => {
            (Pass, "`run` lists the project's changed files in its receipt".to_owned())
        }
        ("audit.command" | "audit.files", ..) => {
            (Unknown, "something other than Outgate starts the command".to_owned())
        }
        (_, Some(ttl), _) => {
            (Pass, format!("everything in it is killed after {:?}", std::time::Duration::from_millis(ttl)))
        }
        ("lifecycle.lifetime", _, Some(time)) => (Pass, format!("it was opened to expire at {time}")),
        ("resources.time", ..) if !is_run => {
            (Unknown, "Outgate can end its network, and not its processes".to_owned())
        }
        _ => (Warn, "it was started with no --ttl".to_owned()),
    })
}

fn none_of(found: &[String], grade: Grade, lead: &str, otherwise: &str) -> Finding {
    if found.is_empty() {
        (Pass, otherwise.to_owned())
    } else {
        (grade, format!("{lead}: {}", some_of(found)))
    }
}

/// What a search didn't find is established only if it was finished.
fn searched(search: &Search, found: &[String], lead: &str, otherwise: &str) -> Finding {
    match found.is_empty() && !search.is_complete {
        true => (
            Unknown,
            "not all of the files in view were searched; show it fewer, and observe it again".to_owned(),
        ),
        false => none_of(found, Fail, lead, otherwise),
    }
}

/// The worst grade, with the texts of all that don't pass, or else of all.
fn together(findings: impl IntoIterator<Item = Finding>) -> Finding {
    let findings: Vec<_> = findings.into_iter().collect();
    let worst = findings.iter().map(|(grade, _)| *grade).max().unwrap_or(Unknown);
    let texts =
        findings.into_iter().filter(|(grade, _)| worst == Pass || *grade != Pass).map(|(_, text)| text);
    (worst, texts.collect::<Vec<_>>().join("; "))
}

impl Seen<'_> {
    fn resolver(&self) -> Finding {
        let others: Vec<_> = self
            .boundary
            .nameservers
            .iter()
            .filter(|own| Some(*own) != self.boundary.resolver.as_ref())
            .cloned()
            .collect();
        none_of(
            &others,
            Warn,
            "resolv.conf names others than Outgate's resolver, and queries to them are not recorded",
            "resolv.conf names no other resolver",
        )
    }
}

fn readable(
    Secrets { variables, histories, processes }: &Secrets,
    search: &Search,
    inputs: &Inputs<'_>,
) -> Finding {
    // From inside, a placeholder that is shaped like a key can't be told from one.
    let may_be_a_placeholder = |name: &String| {
        let mut credentials = inputs.policy.credentials.iter();
        credentials.any(|credential| {
            credential.sandbox_env.as_ref() == Some(name) && credential.placeholder != "outgate-placeholder"
        })
    };
    let (doubtful, variables): (Vec<_>, Vec<_>) = variables.iter().cloned().partition(may_be_a_placeholder);
    let doubt = (!doubtful.is_empty())
        .then(|| (Warn, format!("these should hold the policy's own placeholders: {}", some_of(doubtful))));
    let findings = [
        none_of(&variables, Fail, "variables that look like secrets", "no variable looks like a secret"),
        searched(
            search,
            &search.secrets,
            "files that hold one",
            "a search of its files, outside installed software, found none",
        ),
        none_of(histories, Warn, "histories that it can read", "no history can be read"),
        none_of(processes, Fail, "processes that show one", "no other process shows one"),
    ];
    together(findings.into_iter().chain(doubt))
}
