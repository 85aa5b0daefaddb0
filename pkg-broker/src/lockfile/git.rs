//! The repository and the commit of a dependency from git, as the different lockfiles spell them.

use serde::Serialize;
use url::Url;

use crate::naming::is_path;

/// The host that serves GitHub's repositories as archives, which npm, pnpm and yarn take in place of a clone.
const GITHUB_ARCHIVES: &str = "codeload.github.com";
/// The short forms that npm allows for a host.
const SHORT_HOSTS: [(&str, &str); 3] =
    [("github", "github.com"), ("gitlab", "gitlab.com"), ("bitbucket", "bitbucket.org")];

/// Where a dependency from git is.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct GitSource {
    pub host: String,
    /// The port for https, if it is not the usual one.
    pub port: Option<u16>,
    /// Its path on the host, without `.git`.
    pub repository: String,
    /// `None` if the lockfile gives only a branch or a tag.
    pub commit: Option<String>,
}

impl GitSource {
    pub(crate) fn parse(source: &str) -> Option<Self> {
        let source = source.trim().trim_start_matches("git+");
        let (before, after) = source.split_once(':')?;
        let short_host = SHORT_HOSTS.iter().find(|(short, _)| *short == before).map(|(_, host)| *host);
        let url: Url = match short_host {
            _ if after.starts_with("//") => source.parse().ok()?,
            // `git@HOST:PATH` is short for ssh.
            host => format!("ssh://{}/{after}", host.unwrap_or(before)).parse().ok()?,
        };
        // pip writes the revision after an `@`.
        let (path, revision) = url.path().split_once('@').unwrap_or((url.path(), ""));
        let in_fragment = url.fragment().unwrap_or_default().split(['&', '=']);
        let commit = in_fragment.chain([revision]).find(|word| is_commit(word));
        let repository = path.trim_matches('/').trim_end_matches(".git");
        is_path(repository).then_some(Self {
            host: url.host_str()?.to_ascii_lowercase(),
            port: url.port().filter(|_| url.scheme().starts_with("http")),
            repository: repository.to_owned(),
            commit: commit.map(str::to_owned),
        })
    }

    /// The source that an archive's URL stands for, if that is the archive of a commit on GitHub.
    pub(crate) fn of_archive(url: &str) -> Option<Self> {
        let path = url.strip_prefix("https://")?.strip_prefix(GITHUB_ARCHIVES)?.strip_prefix('/')?;
        let (repository, commit) = path.split_once("/tar.gz/")?;
        Self::parse(&format!("github:{repository}#{commit}")).filter(|source| source.commit.is_some())
    }

    pub fn url(&self) -> String {
        let port = self.port.map(|port| format!(":{port}")).unwrap_or_default();
        format!("https://{}{port}/{}", self.host, self.repository)
    }

    /// The host and the path of the commit's archive, for a repository on GitHub.
    pub fn archive(&self) -> Option<(&'static str, String)> {
        let commit = self.commit.as_ref().filter(|_| self.host == SHORT_HOSTS[0].1)?;
        Some((GITHUB_ARCHIVES, format!("/{}/tar.gz/{commit}", self.repository)))
    }
}

pub(super) fn is_commit(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_lockfiles_spelling_gives_the_repository_and_the_commit() {
        let commit = "ab".repeat(20);
        for spelling in [
            "git+https://code.test/team/lib?branch=main#COMMIT",
            "https://code.test/team/lib.git?subdirectory=a&rev=v1#COMMIT",
            "git+ssh://git@code.test:2222/team/lib.git#COMMIT",
            "git@code.test:team/lib.git#commit=COMMIT",
            "https://code.test/team/lib.git#workspace=a&commit=COMMIT",
            "git+https://code.test/team/lib.git@COMMIT#egg=lib",
        ] {
            let source = GitSource::parse(&spelling.replace("COMMIT", &commit)).unwrap();
            assert_eq!(
                (source.url().as_str(), source.commit),
                ("https://code.test/team/lib", Some(commit.clone()))
            );
        }
        assert_eq!(GitSource::parse("git+https://code.test/team/lib@main").unwrap().commit, None);
        assert_eq!(GitSource::parse("git+https://code.test/team/*"), None);
        let short = GitSource::parse(&format!("github:team/lib#{commit}")).unwrap();
        let (host, path) = short.archive().unwrap();
        assert_eq!(GitSource::of_archive(&format!("https://{host}{path}")), Some(short));
    }
}
