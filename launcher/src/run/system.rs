//! The system's folders as the sandbox sees them: read-only, without their secrets, and with its own network settings.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use outgate_fence::{Mount, OWN_FOLDER, Source};
use outgate_policy::decode_text;

use super::scrubbing::without_secret_values;
use super::tool_settings::{CONDA, Filter, NPM, PIP, UV};
use crate::client_settings::BUNDLE_NAME;
use crate::network::FENCED_RESOLVER;
use crate::workspace::{Config, Git};

/// Of /var, only the records of installed packages and what the system derives from them.
const FOLDERS: &str = "
    /usr /bin /sbin /lib /lib32 /lib64 /libx32 /etc /nix/store /nix/var/nix/profiles /gnu/store /var/empty
    /var/lib/dpkg /var/lib/apt /var/lib/rpm /var/lib/pacman /var/lib/alternatives /var/lib/ca-certificates
    /var/lib/texmf /var/cache/fontconfig /var/cache/man";

/// In these, whatever the public can't read is hidden, so that root sees no more than any other user.
const CONFIGURATION: [&str; 2] = ["/etc", "/usr/local/etc"];
/// Secrets that are often readable by all, other projects, and package caches.
const HIDDEN: &str = "
    /etc/environment /etc/outgate /etc/kubernetes /etc/rancher /etc/docker /etc/apt/auth.conf /etc/apt/auth.conf.d
    /etc/ssl/private /etc/pki/tls/private /usr/local/src /usr/src/app /usr/local/share/.cache
    /usr/local/cargo/registry /usr/local/cargo/git /usr/local/cargo/credentials.toml";

const SETTINGS: [(&str, Filter); 8] = [
    ("/etc/npmrc", NPM),
    ("/usr/etc/npmrc", NPM),
    ("/usr/local/etc/npmrc", NPM),
    ("/etc/pip.conf", PIP),
    ("/etc/xdg/pip/pip.conf", PIP),
    ("/etc/uv/uv.toml", UV),
    ("/etc/conda/.condarc", CONDA),
    ("/etc/conda/condarc", CONDA),
];
/// Files, and folders of files, in which administrators put tokens and the passwords of mirrors.
const SCRUBBED: &str = "/etc/profile /etc/profile.d /etc/bash.bashrc /etc/apt/sources.list /etc/apt/sources.list.d /etc/apt/apt.conf.d";

const LOOPBACK_NAMES: &str = "localhost.localdomain localhost4 localhost4.localdomain4";
const LOOPBACK_NAMES_IPV6: &str = "ip6-localhost ip6-loopback localhost6 localhost6.localdomain6";

/// The system's folders that this host has, by the names that programs use.
pub(super) fn folders() -> Vec<PathBuf> {
    FOLDERS.split_whitespace().map(PathBuf::from).filter(|path| path.is_dir()).collect()
}

pub(super) fn hidden() -> Vec<PathBuf> {
    let mut hidden: Vec<_> = HIDDEN.split_whitespace().map(PathBuf::from).collect();
    let mut pending = Vec::from(CONFIGURATION.map(PathBuf::from));
    while let Some(folder) = pending.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let Some(found) = entry
                .file_type()
                .is_ok_and(|kind| !kind.is_symlink())
                .then(|| entry.metadata().ok())
                .flatten()
            else {
                continue;
            };
            let public = if found.is_dir() { 0o001 } else { 0o004 };
            if found.mode() & public != 0 {
                pending.extend(found.is_dir().then(|| entry.path()));
            } else if rustix::fs::access(entry.path(), rustix::fs::Access::READ_OK).is_ok() {
                hidden.extend(entry.path().to_str().map(PathBuf::from));
            }
        }
    }
    hidden
}

/// The files that the sandbox gets in place of the host's.
pub(super) fn replacements(git: Option<&Git>, home: &Path) -> Vec<Mount> {
    let read = |path: &Path| fs::read(path).ok().map(|bytes| decode_text(&bytes));
    let host_name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    // A name that has only one kind of address is looked up for the other, and would be refused.
    let first_label = host_name.split_once('.').map(|(label, _)| format!(" {label}")).unwrap_or_default();
    let names = format!("localhost {LOOPBACK_NAMES} {host_name}{first_label}");
    let hosts = format!("127.0.0.1 {names}\n::1 {names} {LOOPBACK_NAMES_IPV6}\n");
    // The fence takes the domain off the machine's name, so no search list is implied, and no name is asked for twice.
    let resolver = format!("nameserver {FENCED_RESOLVER}\noptions edns0\n");
    let mut texts = vec![(PathBuf::from("/etc/resolv.conf"), resolver), ("/etc/hosts".into(), hosts)];

    // Any other source of names would go past the resolver.
    let switch = read(Path::new("/etc/nsswitch.conf")).unwrap_or_default();
    let others: String = switch
        .lines()
        .filter(|line| !line.trim_start().starts_with("hosts:"))
        .map(|line| format!("{line}\n"))
        .collect();
    texts.push(("/etc/nsswitch.conf".into(), others + "hosts: files dns\n"));
    // An account from a directory service is out of reach, and ssh won't start without one.
    let accounts = read(Path::new("/etc/passwd")).unwrap_or_default();
    if own_account(&accounts).is_none() {
        let name = std::env::var("USER")
            .ok()
            .filter(|name| !name.contains([':', '\n']))
            .unwrap_or("sandbox".to_owned());
        let ids = format!("{}:{}", rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        texts.push((
            "/etc/passwd".into(),
            format!("{}\n{name}:x:{ids}::{}:/bin/sh\n", accounts.trim_end(), home.display()),
        ));
    }

    texts.extend(
        SETTINGS.iter().filter_map(|(path, filter)| Some((path.into(), filter.copy_of(Path::new(path))?))),
    );
    for path in SCRUBBED.split_whitespace().flat_map(|path| files_at(Path::new(path))) {
        let Some(text) = read(&path) else { continue };
        texts.extend(
            Some(without_secret_values(&text)).filter(|clean| *clean != text).map(|clean| (path, clean)),
        );
    }
    if Path::new("/etc/gitconfig").exists() {
        let text =
            git.zip(fs::read("/etc/gitconfig").ok()).and_then(|(git, text)| git.parse_config(&text).ok());
        let shown: Config =
            text.unwrap_or_default().settings().filter_map(|setting| setting.for_sandbox()).collect();
        texts.push(("/etc/gitconfig".into(), shown.render()));
    }
    ssh_includes(Path::new("/etc/ssh/ssh_config"), &mut texts);

    let bundle = Path::new(OWN_FOLDER).join(BUNDLE_NAME);
    let bundles =
        outgate_control::host_bundles().into_iter().map(|path| (path, Source::Link(bundle.clone())));
    let in_real_folder = |(path, source): (PathBuf, Source)| {
        Some(Mount { target: path.parent()?.canonicalize().ok()?.join(path.file_name()?.to_str()?), source })
    };
    texts
        .into_iter()
        .map(|(path, text)| (path, Source::Text(text)))
        .chain(bundles)
        .filter_map(in_real_folder)
        .collect()
}

/// This user's line in the text of `/etc/passwd`.
pub(super) fn own_account(accounts: &str) -> Option<&str> {
    let uid = rustix::process::geteuid().as_raw().to_string();
    accounts.lines().find(|account| account.split(':').nth(2) == Some(&uid))
}

/// The file itself, or the files in a folder.
fn files_at(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| entry.path()).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

/// ssh refuses an included file unless root or the user owns it. Inside, root's files have no known
/// owner, so the sandbox gets copies of its own.
fn ssh_includes(config: &Path, copies: &mut Vec<(PathBuf, String)>) {
    let text = fs::read(config).map(|bytes| decode_text(&bytes)).unwrap_or_default();
    for line in text.lines() {
        let mut words =
            line.split(|c: char| c.is_whitespace() || c == '=' || c == '"').filter(|word| !word.is_empty());
        if !words.next().is_some_and(|keyword| keyword.eq_ignore_ascii_case("include")) {
            continue;
        }
        for pattern in words.map(|word| Path::new("/etc/ssh").join(word)) {
            let is_pattern = pattern.to_string_lossy().contains(['*', '?', '[']);
            for path in files_at(pattern.parent().filter(|_| is_pattern).unwrap_or(&pattern)) {
                let is_public =
                    path.metadata().is_ok_and(|found| found.is_file() && found.mode() & 0o004 != 0);
                if is_public && !copies.iter().any(|(known, _)| *known == path) {
                    copies.push((path.clone(), decode_text(&fs::read(&path).unwrap_or_default())));
                    ssh_includes(&path, copies);
                }
            }
        }
    }
}
