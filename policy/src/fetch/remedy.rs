//! The `outgate allow` command that answers a refusal.

use super::{FetchAttempt, GitRequest, Request, Rule};
use crate::{DEFAULT_PROFILE, Destination, Host, Profile, Reason, Refusal};

/// How the remedy begins that is such a command. A backtick ends it.
pub const ALLOW_REMEDY: &str = "on the host, run `outgate allow ";
/// Stands in such a command for a branch that the broker never saw.
pub const BRANCH_TO_FILL_IN: &str = "BRANCH";
/// A longer path or ref is not worth pasting.
const MAX_WORD_BYTES: usize = 200;

impl Profile {
    /// A rule for `host` with a credential, a check or a budget, which a second rule there would not have.
    pub fn guarded_rule_for(&self, host: &Host) -> Option<&Rule> {
        let mut rules = self.rules_for(host).map(|rule| &**rule);
        rules.find(|rule| rule.is_tried_first() || rule.max_bytes_out.is_some())
    }

    /// Replaces the fix with a command, where a new rule is all that the attempt lacks.
    pub(super) fn with_remedy(
        &self,
        refusal: Refusal,
        destination: &Destination,
        ask: FetchAttempt<'_>,
    ) -> Refusal {
        let lacks_a_rule = refusal.is_for_want_of_a_rule()
            && !matches!(
                refusal.reason,
                Reason::RedirectNotGranted | Reason::BodyNotAllowed | Reason::DeleteNotAllowed
            );
        if !lacks_a_rule
            || self.guarded_rule_for(&destination.host).is_some()
            || crate::address::range_needed(&destination.host).is_some()
            || self.task_hosts.is_some()
        {
            return refusal;
        }
        let is_new_host = refusal.reason == Reason::HostNotAllowed;
        let is_narrow = |rule: &Rule| rule.methods.is_some() || rule.paths.is_some() || rule.git.is_some();
        let flags = match ask {
            // A rule for the whole port would undo what the host's rules limit.
            FetchAttempt::Tunnel if self.rules_for(&destination.host).any(|rule| is_narrow(rule)) => None,
            FetchAttempt::Tunnel => Some(String::new()),
            FetchAttempt::Request(request) => flags_for(request, is_new_host),
        };
        let is_new_port = refusal.reason == Reason::PortNotAllowed;
        match flags {
            Some(flags) => Refusal { fix: self.allow_remedy(destination, is_new_port, &flags), ..refusal },
            None => refusal,
        }
    }

    pub(super) fn allow_remedy(&self, destination: &Destination, is_new_port: bool, flags: &str) -> String {
        let place = match destination.port {
            80 | 443 if !is_new_port => destination.host.to_string(),
            _ => destination.to_string(),
        };
        // An IPv6 address has brackets, and a name could look like a flag.
        let place = if place.starts_with('-') { format!("https://{place}") } else { place };
        let place = if is_plain(&place.replace(':', "")) { place } else { format!("'{place}'") };
        let profile =
            if self.name == DEFAULT_PROFILE { String::new() } else { format!(" --profile {}", self.name) };
        format!("{ALLOW_REMEDY}{place}{flags}{profile}`")
    }
}

/// `None` if the sandbox chose a word that is not safe to paste.
fn flags_for(request: Request<'_>, is_new_host: bool) -> Option<String> {
    let flag = |name: &str, value: &str| is_plain(value).then(|| format!(" --{name} {value}"));
    if let Some(git) = GitRequest::read(request.method, request.path, request.query) {
        let mut flags = flag("git", git.repository)?;
        match request.push {
            Some(push) if push.has_options || push.updates.len() > 10 => return None,
            Some(push) if !push.updates.is_empty() => {
                for update in &push.updates {
                    flags += &flag("push", &update.name)?;
                }
            }
            _ if git.is_push => flags += &format!(" --push {BRANCH_TO_FILL_IN}"),
            _ => {}
        }
        return Some(flags);
    }
    let mut flags = match request.method {
        "GET" | "HEAD" => " --get".to_owned(),
        method => flag("method", method)?,
    };
    if !is_new_host {
        flags += &flag("path", request.path)?;
    }
    Some(if request.is_websocket { flags + " --websocket" } else { flags })
}

fn is_plain(word: &str) -> bool {
    word.len() <= MAX_WORD_BYTES
        && !word.starts_with('-')
        && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./@+%".contains(&byte))
}
