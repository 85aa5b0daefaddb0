//! The `outgate allow` command that answers a refusal.

use super::{FetchAttempt, GitRequest, Request};
use crate::{DEFAULT_PROFILE, Destination, Profile, Reason, Refusal};

/// How the remedy begins that is such a command. A backtick ends it.
pub const ALLOW_REMEDY: &str = "on the host, run `outgate allow ";
/// A longer path or ref is not worth pasting.
const MAX_WORD_BYTES: usize = 200;

impl Profile {
    /// Replaces the fix with a command, where a new rule is all that the attempt lacks.
    pub(super) fn with_remedy(
        &self,
        refusal: Refusal,
        destination: &Destination,
        ask: FetchAttempt<'_>,
    ) -> Refusal {
        // A new rule beside one of these would lack its credential or go round its checks.
        let has_guarded_rule = self.rules_for(&destination.host).any(|rule| rule.is_tried_first());
        let lacks_a_rule = refusal.is_for_want_of_a_rule()
            && !matches!(
                refusal.reason,
                Reason::RedirectNotGranted | Reason::BodyNotAllowed | Reason::DeleteNotAllowed
            );
        let is_private = crate::address::range_needed(&destination.host).is_some();
        if !lacks_a_rule || has_guarded_rule || is_private || self.task_hosts.is_some() {
            return refusal;
        }
        let flags = match ask {
            FetchAttempt::Tunnel => Some(String::new()),
            FetchAttempt::Request(request) => flags_for(request, refusal.reason),
        };
        match flags {
            Some(flags) => Refusal { fix: self.allow_remedy(destination, &flags), ..refusal },
            None => refusal,
        }
    }

    pub(super) fn allow_remedy(&self, destination: &Destination, flags: &str) -> String {
        let place = match destination.port {
            80 | 443 => destination.host.to_string(),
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
fn flags_for(request: Request<'_>, reason: Reason) -> Option<String> {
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
            _ if git.is_push => flags += " --push BRANCH",
            _ => {}
        }
        return Some(flags);
    }
    let mut flags = match request.method {
        "GET" | "HEAD" => " --get".to_owned(),
        method => flag("method", method)?,
    };
    if !matches!(reason, Reason::HostNotAllowed | Reason::PortNotAllowed) {
        flags += &flag("path", request.path)?;
    }
    Some(if request.is_websocket { flags + " --websocket" } else { flags })
}

fn is_plain(word: &str) -> bool {
    word.len() <= MAX_WORD_BYTES
        && !word.starts_with('-')
        && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./@+%".contains(&byte))
}
