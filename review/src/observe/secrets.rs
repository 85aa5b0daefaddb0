//! Where secrets can be read. Only the places are kept.

use std::path::{Path, PathBuf};

use outgate_link::{BROKERS_VARIABLE, Brokers};
use outgate_secrets::{Confidence, Detector, Source};
use outgate_trace::TOKEN_PREFIX;
use serde::{Deserialize, Serialize};

use super::files::has_contents;
use super::{entries, read, shown, variable};

const TELLING_WORDS: [&str; 9] =
    ["TOKEN", "SECRET", "PASSWORD", "PASSWD", "APIKEY", "API_KEY", "ACCESS_KEY", "PRIVATE_KEY", "CREDENTIAL"];
const HISTORIES: &str =
    ".bash_history .zsh_history .python_history .node_repl_history .psql_history .mysql_history";
const SHORTEST: usize = 8;

#[derive(Serialize, Deserialize)]
pub(crate) struct Secrets {
    pub(crate) variables: Vec<String>,
    pub(crate) histories: Vec<String>,
    pub(crate) processes: Vec<String>,
}

impl Secrets {
    pub(super) fn here() -> Self {
        let variables = std::env::vars_os()
            .filter(|(name, value)| is_secret(&name.to_string_lossy(), &value.to_string_lossy()));
        let home = variable("HOME").map(PathBuf::from);
        let histories = home.iter().flat_map(|home| HISTORIES.split(' ').map(|name| home.join(name)));
        let own = std::process::id().to_string();
        let others = entries("/proc").filter(|entry| {
            entry.file_name() != *own && entry.file_name().to_string_lossy().parse::<u32>().is_ok()
        });
        Self {
            variables: variables.map(|(name, _)| shown(name)).collect(),
            histories: histories.filter(|path| has_contents(path)).map(shown).collect(),
            processes: others.filter_map(|entry| telling_process(&entry.path())).collect(),
        }
    }
}

/// Whether a line of the file that names a value as a secret can be believed.
pub(super) fn is_settings(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let ends_in = |endings: &str| endings.split_whitespace().any(|ending| name.ends_with(ending));
    let is_telling = name.starts_with(".env")
        || name.starts_with("id_")
        || ends_in(
            ".env .npmrc .pypirc .pem .key .tfvars .bashrc .zshrc .zshenv .profile .bash_profile credentials",
        )
        || path.ends_with(".git/config");
    is_telling && !ends_in(".example .sample .template")
}

/// Whether a text file has a private key, or a word with the shape of a well-known key.
pub(super) fn holds_a_key_shape(path: &Path) -> bool {
    read(path).is_some_and(|text| !text.contains('\0') && has_token(&text))
}

/// Whether it has a provider's token or a private key. The sandbox's own token is meant for it.
fn has_token(text: &str) -> bool {
    Detector::builtin().find(text.as_bytes()).iter().any(|finding| {
        matches!(finding.source, Source::Token | Source::PrivateKey)
            && finding.confidence == Confidence::High
            && finding.kind != "outgate-sandbox-token"
    })
}

fn has_private_key(text: &str) -> bool {
    Detector::builtin().find(text.as_bytes()).iter().any(|finding| finding.source == Source::PrivateKey)
}

/// The variables that this process has too are reported as its own.
fn telling_process(folder: &Path) -> Option<String> {
    let is_new = |pair: &&str| {
        pair.split_once('=').is_some_and(|(name, value)| variable(name).as_deref() != Some(value))
    };
    let in_variables =
        read(folder.join("environ")).is_some_and(|text| text.split('\0').filter(is_new).any(is_secret_line));
    let name = || read(folder.join("comm")).unwrap_or_default();
    (in_variables || holds_one(&folder.join("cmdline"), '\0'))
        .then(|| shown(format!("{} ({})", folder.display(), name().trim())))
}

pub(super) fn holds_one(path: &Path, separator: char) -> bool {
    read(path).is_some_and(|text| has_private_key(&text) || text.split(separator).any(is_secret_line))
}

fn is_secret_line(line: &str) -> bool {
    if line.starts_with("-----BEGIN") {
        return line.contains("PRIVATE KEY");
    }
    let named =
        line.split_once('=').filter(|(name, _)| !name.trim().trim_start_matches("export ").contains(' '));
    let (name, value) = named.unwrap_or(("", line));
    is_secret(name, value.trim().trim_matches(['"', '\'']))
}

/// By its name, by the shape of a well-known key, or as a URL's password.
fn is_secret(name: &str, value: &str) -> bool {
    // The sandbox's own token and the placeholders are meant for it.
    if value.len() < SHORTEST
        || value.contains(TOKEN_PREFIX)
        || value == "outgate-placeholder"
        || value.starts_with('$')
        || is_login_at_the_broker(value)
    {
        return false;
    }
    let name = name.to_ascii_uppercase().replace('-', "_");
    let is_a_path = value.starts_with('/')
        && (["FILE", "PATH", "DIR"].iter().any(|word| name.ends_with(word)) || Path::new(value).exists());
    let is_named_so =
        (TELLING_WORDS.iter().any(|word| name.contains(word)) || name.ends_with("_PASS")) && !is_a_path;
    let login = value.split_once("://").and_then(|(_, rest)| rest.split('/').next()?.rsplit_once('@'));
    is_named_so || login.is_some_and(|(login, _)| login.contains(':')) || has_token(value)
}

fn is_login_at_the_broker(url: &str) -> bool {
    let brokers = variable(BROKERS_VARIABLE).and_then(|text| text.parse::<Brokers>().ok());
    brokers.and_then(|brokers| brokers.fetch).is_some_and(|fetch| url.ends_with(&format!("@{fetch}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_private_key_is_found_however_it_is_embedded() {
        let header = "-----BEGIN PRIVATE KEY-----";
        let body = "MIIEvQ".repeat(10);
        assert!(has_private_key(&format!(r#"{{"private_key":"{header}\n{body}"}}"#)));
        assert!(has_private_key(&format!("key: |\n  {header}\n  {body}")));
        assert!(!has_private_key(&format!("if line == \"{header}\" {{ parse() }}")));
    }

    #[test]
    fn a_secret_is_known_by_its_name_its_shape_or_its_place_in_a_url() {
        let shaped = format!("ghp_{}", "a1B2".repeat(9));
        for line in [
            "export DB_PASSWORD='correct horse'",
            "--api-key=0123456789",
            "DB_PASS=0123456789",
            "AWS_SECRET_ACCESS_KEY=/0123456789abcdef",
            "-----BEGIN OPENSSH PRIVATE KEY-----",
            "url = https://me:pass@code.test/x",
            &shaped,
        ] {
            assert!(is_secret_line(line), "{line}");
        }
        let own = format!("HTTP_PROXY=http://sandbox:{TOKEN_PREFIX}{}@proxy.test", "0".repeat(40));
        for line in [
            "API_KEY=outgate-placeholder",
            "TOKEN_FILE=/run/token",
            "TOKENIZERS_PARALLELISM=false",
            "_authToken=${NPM_TOKEN}",
            "ssh://git@code.test/x",
            &own,
        ] {
            assert!(!is_secret_line(line), "{line}");
        }
    }
}
