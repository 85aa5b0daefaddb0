//! git's settings: which the sandbox is shown, and which the host's git may be given.

use std::collections::BTreeMap;
use std::fmt::Write as _;

use serde::{Deserialize, Serialize};

use crate::run::{without_credentials, without_url_secrets};

/// Settings of the user's own that the sandbox gets. `*` stands for any one part of a key.
const PERSONAL: &str = "
    user.name user.email author.* committer.* init.defaultbranch core.autocrlf core.eol core.safecrlf core.quotepath
    core.whitespace core.commentchar pull.* push.default push.autosetupremote push.followtags fetch.prune rebase.*
    merge.conflictstyle merge.ff diff.algorithm diff.renames rerere.* branch.autosetupmerge branch.autosetuprebase
    branch.sort color.* color.*.* advice.* filter.lfs.* url.*.insteadof url.*.pushinsteadof safe.directory alias.*";

/// Settings of a repository that the sandbox doesn't get: logins, and what needs the host's keys or daemons.
const WITHHELD: &str = "
    credential.* credential.*.* http.* http.*.* sendemail.* sendemail.*.* imap.* include.path includeif.*.path
    core.askpass core.sshcommand core.fsmonitor remote.*.proxy commit.gpgsign tag.gpgsign user.signingkey gpg.* gpg.*.*";

/// Settings that run no program and name no other file, in a repository that a sandbox made.
const INERT: &str = "
    core.repositoryformatversion core.filemode core.bare core.logallrefupdates core.ignorecase core.symlinks
    core.precomposeunicode core.autocrlf core.eol core.sparsecheckout core.sparsecheckoutcone user.name user.email
    extensions.objectformat extensions.refstorage extensions.relativeworktrees remote.*.fetch remote.*.tagopt
    remote.*.promisor remote.*.partialclonefilter branch.*.merge branch.*.rebase submodule.active submodule.*.active
    lfs.repositoryformatversion init.defaultbranch";

/// Settings whose value is a command.
const COMMANDS: &str = "
    core.fsmonitor core.editor core.pager core.sshcommand core.askpass sequence.editor diff.external diff.*.command
    diff.*.textconv filter.*.* merge.*.driver credential.helper credential.*.helper hook.*.command gpg.program gpg.*.program";

/// One key and value. The key's section and name are in lower case, as git lists them.
#[derive(Debug, Clone, PartialEq)]
pub struct Setting {
    pub key: String,
    pub value: String,
}

/// The values of each key, in order. A key with none is one that has been unset.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Config(pub BTreeMap<String, Vec<String>>);

impl Setting {
    /// From one field of `git config --list -z`. A key with no value is true.
    pub(crate) fn from_listing(field: &[u8]) -> Self {
        let text = String::from_utf8_lossy(field);
        let (key, value) = text.split_once('\n').unwrap_or((&text, "true"));
        Self { key: key.to_owned(), value: value.to_owned() }
    }

    pub fn is(&self, patterns: &str) -> bool {
        matches(&self.key, patterns)
    }

    pub(crate) fn is_command(&self) -> bool {
        self.is(COMMANDS)
    }

    /// As the sandbox gets one of the user's own settings, if it does.
    pub(crate) fn for_sandbox_home(self) -> Option<Self> {
        let is_script = self.is("alias.*") && self.value.starts_with('!');
        if self.is(PERSONAL) && !is_script { self.for_sandbox() } else { None }
    }

    /// As the sandbox gets a setting of a repository or of the system, if it does.
    pub(crate) fn for_sandbox(self) -> Option<Self> {
        let (section, subsection, name) = split(&self.key);
        if self.is(WITHHELD) {
            return None;
        }
        let value = without_credentials(name, &self.value)?;
        let key = match subsection {
            Some(subsection) => format!("{section}.{}.{name}", without_url_secrets(subsection)),
            None => self.key.clone(),
        };
        Some(Self { key, value })
    }

    /// Whether the host's git may read this in a repository that a sandbox made.
    pub(crate) fn is_inert(&self) -> bool {
        self.is(INERT)
            || (self.is("remote.*.url submodule.*.url branch.*.remote") && is_plain_url(&self.value))
    }
}

impl FromIterator<Setting> for Config {
    fn from_iter<T: IntoIterator<Item = Setting>>(settings: T) -> Self {
        let mut config = Self::default();
        for Setting { key, value } in settings {
            config.0.entry(key).or_default().push(value);
        }
        config
    }
}

impl Config {
    pub fn settings(&self) -> impl Iterator<Item = Setting> {
        self.0.iter().flat_map(|(key, values)| {
            values.iter().map(|value| Setting { key: key.clone(), value: value.clone() })
        })
    }

    pub fn values(&self, key: &str) -> &[String] {
        self.0.get(key).map_or(&[], Vec::as_slice)
    }

    /// Whether the host's git may be given this change, which says only what a branch follows.
    /// A new remote is never given: the host's next fetch or push would go where the sandbox chose.
    pub(crate) fn may_take(&self, key: &str, values: &[String]) -> bool {
        let is_a_remote = |name: &str| name == "." || self.0.contains_key(&format!("remote.{name}.url"));
        match values {
            [] => matches(key, "branch.*.*"),
            [name] if matches(key, "branch.*.remote branch.*.pushremote") => is_a_remote(name),
            [_] => matches(key, "branch.*.merge branch.*.rebase branch.*.description"),
            _ => false,
        }
    }

    /// The text of a configuration file.
    pub fn render(&self) -> String {
        let quote = |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        let mut text = String::new();
        let mut last_header = String::new();
        for Setting { key, value } in self.settings() {
            let (section, subsection, name) = split(&key);
            let header = match subsection {
                Some(subsection) => format!("[{section} \"{}\"]\n", quote(subsection)),
                None => format!("[{section}]\n"),
            };
            if header != last_header {
                text += &header;
                last_header = header;
            }
            // Programs that read this file without git often don't expect quotes.
            let is_plain = !value.is_empty()
                && value.trim() == value
                && !value.contains(['"', '\\', '#', ';'])
                && !value.contains(char::is_control);
            let value = if is_plain { value } else { format!("\"{}\"", quote(&value)) };
            _ = writeln!(text, "\t{name} = {value}");
        }
        text
    }
}

/// The section, the subsection, which may have dots in it, and the name.
fn split(key: &str) -> (&str, Option<&str>, &str) {
    let (section, rest) = key.split_once('.').unwrap_or(("", key));
    match rest.rsplit_once('.') {
        Some((subsection, name)) => (section, Some(subsection), name),
        None => (section, None, rest),
    }
}

fn matches(key: &str, patterns: &str) -> bool {
    let (section, subsection, name) = split(key);
    patterns.split_whitespace().map(split).any(|wanted| {
        wanted.0 == section
            && (wanted.1 == subsection || (wanted.1 == Some("*") && subsection.is_some()))
            && (wanted.2 == name || wanted.2 == "*")
    })
}

/// Whether git reaches it with no remote helper, and no program takes it for an option.
fn is_plain_url(url: &str) -> bool {
    let scheme = url.split_once("://").map_or("ssh", |(scheme, _)| scheme);
    ["https", "http", "ssh", "git", "file"].contains(&scheme)
        && !url.contains("::")
        && !url.starts_with('-')
        && !url.contains(char::is_control)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn setting(line: &str) -> Setting {
        Setting::from_listing(line.replacen('=', "\n", 1).as_bytes())
    }

    #[test]
    fn the_sandbox_gets_no_login_from_a_repository() {
        let shown = |line| setting(line).for_sandbox().map(|Setting { key, value }| format!("{key}={value}"));
        assert_eq!(
            shown("remote.origin.url=https://me:pw@code.test/a.git").unwrap(),
            "remote.origin.url=https://code.test/a.git"
        );
        assert_eq!(
            shown("remote.origin.url=ssh://git@code.test/a").unwrap(),
            "remote.origin.url=ssh://git@code.test/a"
        );
        assert_eq!(
            shown("url.https://x:pw@code.test/.insteadof=c:").unwrap(),
            "url.https://code.test/.insteadof=c:"
        );
        for line in [
            "http.https://code.test/.extraheader=AUTHORIZATION: basic eA==",
            "github.token=abc",
            "credential.helper=store",
        ] {
            assert_eq!(shown(line), None);
        }
    }

    #[test]
    fn the_host_takes_only_what_a_branch_follows() {
        let host: Config = [setting("remote.origin.url=https://code.test/a")].into_iter().collect();
        let takes = |line| {
            let Setting { key, value } = setting(line);
            host.may_take(&key, &[value])
        };
        assert!(takes("branch.a.b.remote=origin") && takes("branch.x.merge=refs/heads/x"));
        for line in [
            "branch.x.remote=ext::sh",
            "branch.x.mergeoptions=-s evil",
            "remote.origin.url=https://no.test/",
            "core.pager=x",
        ] {
            assert!(!takes(line), "{line}");
        }
        assert!(
            !setting("remote.origin.url=ext::sh -c x").is_inert()
                && setting("remote.origin.url=git@code.test:a").is_inert()
        );
    }
}
