//! The flags that every command takes, and the policy and state folder that they name.

use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Result, bail};
use clap::Args;
use outgate_control::{Actor, BadInput, Database, Record, State};
use outgate_net::Secrets;
use outgate_pkg_broker::{Listing, LockfileError, Package, Pins, Status};
use outgate_policy::{Credential, Policy, Profile, SecretSource, UnknownHosts, decode_text};
use outgate_trace::{Event, Role, SandboxId, field};
use outgate_workers::UploadPolicy;

use crate::console::{self, count, quoted};
use crate::options::{PinChoice, ProfileChoice};
use crate::policy_edit::PolicyEditor;

pub(crate) const DEFAULT_POLICY: &str = "outgate.toml";
/// Where `pkg pin` writes, beside the policy.
pub const PINS_FILE: &str = "outgate-pins.toml";

// The flags that every command takes. clap would show a doc comment here as the help of the program.
#[derive(Args, Clone)]
#[command(next_help_heading = "Options of every command")]
pub struct Settings {
    /// The policy file [default: outgate.toml, in this folder or the nearest above it]
    #[arg(long = "policy", global = true, value_name = "FILE")]
    pub named_policy: Option<PathBuf>,
    /// The one that was named, or else the one that [`Settings::locate_policy`] found.
    #[arg(skip)]
    pub policy: PathBuf,
    #[arg(skip)]
    pub overrides: Option<Overrides>,
    /// The folder for traces, packages and artifacts [default: $XDG_STATE_HOME/outgate]
    #[arg(long, global = true, value_name = "DIR")]
    pub state: Option<PathBuf>,
    /// Print JSON; a list is one object a line
    #[arg(long, global = true)]
    pub json: bool,
}

/// The keys of one profile that the flags of `run` set, through every reload.
#[derive(Clone)]
pub struct Overrides {
    pub profile: String,
    /// `packages.unpinned`.
    pub unpinned: Option<String>,
    /// `fetch.unknown`.
    pub unknown: Option<&'static str>,
}

/// A policy and where it came from.
#[derive(Clone)]
pub struct PolicyFile {
    pub policy: Arc<Policy>,
    pub text: String,
    /// As they were read, whatever their encoding.
    pub bytes: Vec<u8>,
    /// It is the one that is in force, whatever its file holds by now. It has no `bytes`.
    pub is_kept: bool,
    /// Absolute, with its links unresolved.
    pub path: PathBuf,
}

pub(crate) fn default_state_folder() -> Option<PathBuf> {
    let from_variable =
        std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    from_variable
        .or_else(|| Some(std::env::home_dir()?.join(".local/state")))
        .map(|base| base.join("outgate"))
}

/// Who is recorded as having made a decision.
pub fn operator() -> String {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let user = variable("USER").or_else(|| variable("LOGNAME")).unwrap_or("unnamed".to_owned());
    let behind = variable("SUDO_USER").map(|name| format!(", by sudo from {name}")).unwrap_or_default();
    format!("{user} (uid {}{behind})", rustix::process::getuid().as_raw())
}

pub fn actor(note: Option<String>) -> Actor {
    Actor { operator: operator(), note }
}

impl Settings {
    /// With `looks_above`, a policy that this folder lacks is looked for in those above it.
    pub fn locate_policy(&mut self, looks_above: bool) {
        self.policy = self.named_policy.clone().unwrap_or(DEFAULT_POLICY.into());
        if self.is_policy_named() || !looks_above || self.policy.symlink_metadata().is_ok() {
            return;
        }
        let here = std::env::current_dir().unwrap_or_default();
        // Anyone can put a file in /tmp, so it must be this user's, root's or that of this folder's owner.
        let owners = [rustix::process::geteuid().as_raw(), 0, here.metadata().map_or(0, |found| found.uid())];
        let mut above = here.ancestors().skip(1).map(|folder| folder.join(DEFAULT_POLICY));
        if let Some(found) =
            above.find(|path| path.symlink_metadata().is_ok_and(|found| owners.contains(&found.uid())))
        {
            self.policy = found;
        }
    }

    pub fn is_policy_named(&self) -> bool {
        self.named_policy.is_some()
    }

    /// The places nearer than the policy that was found, at which one would have been taken first.
    pub(crate) fn policies_passed_over(&self) -> Vec<PathBuf> {
        let Some(folder) =
            self.policy.parent().filter(|folder| folder.is_absolute() && !self.is_policy_named())
        else {
            return Vec::new();
        };
        let here = std::env::current_dir().unwrap_or_default();
        here.ancestors()
            .take_while(|nearer| *nearer != folder)
            .map(|nearer| nearer.join(DEFAULT_POLICY))
            .collect()
    }

    /// Replaces `last` with the newest sandbox's ID, unless a sandbox has that name.
    pub fn resolve_last(&self, id: &mut SandboxId) -> Result<()> {
        if id.as_str() != "last" {
            return Ok(());
        }
        let Some(database) = Database::existing(&self.read_state()?)? else { return Ok(()) };
        if let (None, Some(newest)) = (database.find(id)?, database.newest(1)?.pop()) {
            *id = newest;
        }
        Ok(())
    }

    /// Prints the policy's warnings.
    pub fn read_policy(&self) -> Result<PolicyFile> {
        self.read_policy_with(console::block)
    }

    /// For a command that prints the warnings by reading the policy at another point.
    pub fn read_policy_quietly(&self) -> Result<PolicyFile> {
        self.read_policy_with(|_| {})
    }

    fn read_policy_with(&self, warn: fn(&str)) -> Result<PolicyFile> {
        let shown = self.policy.display().to_string();
        let bytes = match std::fs::read(&self.policy) {
            Ok(bytes) => bytes,
            Err(error) if error.kind() == ErrorKind::NotFound => {
                bail!(BadInput(format!(
                    "there is no policy at {shown}; write one with `outgate init`, or name one with --policy"
                )))
            }
            Err(error) => bail!(BadInput(format!("the policy {shown} can't be read: {error}"))),
        };
        let mut text = decode_text(&bytes);
        let parse = |text: &str| Policy::parse(text).map_err(|error| BadInput(error.render(text, &shown)));
        let mut policy = parse(&text)?;
        while let Some(path) = &policy.gitleaks.missing {
            let contents =
                read_input("scan.gitleaks", &self.policy.parent().unwrap_or(Path::new("")).join(path))?;
            text = Policy::text_with_file(&text, path, &contents);
            policy = parse(&text)?;
        }
        for rule in policy.detector.custom_rules() {
            rule.check()
                .map_err(|why| BadInput(format!("scan.gitleaks: {why}; correct it, or remove it")))?;
        }
        for warning in policy.warnings.iter() {
            warn(&warning.render(&text, &shown));
        }
        if let Some(profile) =
            policy.profiles.values().find(|profile| profile.unknown_hosts == UnknownHosts::Learn)
        {
            let key = profile.key("fetch.unknown");
            bail!(BadInput(format!(
                "{shown}: {key} is \"deny\" or \"ask\"; to learn a policy, use `outgate run --learn`"
            )));
        }
        if let Some(overrides) =
            self.overrides.as_ref().filter(|set| policy.profiles.contains_key(&set.profile))
        {
            let mut editor = PolicyEditor::new(&text)?;
            editor.apply(overrides)?;
            text = editor.text();
            policy = parse(&text)?;
        }
        Ok(PolicyFile {
            policy: Arc::new(policy),
            text,
            bytes,
            is_kept: false,
            path: std::path::absolute(&self.policy)?,
        })
    }

    fn state_folder(&self) -> Result<PathBuf> {
        let folder = self.state.clone().or_else(default_state_folder);
        Ok(folder.ok_or_else(|| {
            BadInput("there is no home folder to keep state in; name a folder with --state".to_owned())
        })?)
    }

    pub fn read_state(&self) -> Result<State> {
        State::at(&self.state_folder()?)
    }

    pub fn create_state(&self) -> Result<State> {
        State::create(&self.state_folder()?)
    }

    /// The record is missing for evidence that was copied here without its database.
    pub fn find_sandbox(&self, id: &SandboxId) -> Result<(State, Option<Record>)> {
        let state = self.read_state()?;
        let record = Database::look_up(&state, id)?;
        let evidence = state.evidence();
        if record.is_none() && !Role::ALL.iter().any(|role| evidence.file(*role, id).exists()) {
            let folder = state.root().display();
            bail!(BadInput(format!(
                "there is no sandbox {id} in {folder}; `outgate sandbox list` shows those there are"
            )));
        }
        Ok((state, record))
    }

    pub fn find_trace(&self, id: &SandboxId) -> Result<(State, Option<Record>)> {
        let (state, record) = self.find_sandbox(id)?;
        record.as_ref().map_or(Ok(()), |record| record.check_not_purged(&state)).map(|()| (state, record))
    }

    /// The policy and the profile that a sandbox last had. One that an appliance opened has the appliance's policy.
    pub(crate) fn of_sandbox(&self, state: &State, id: &SandboxId) -> Result<SandboxPolicy> {
        let own = LastPolicy::of(state, id)?;
        let naming = match (own.naming, own.appliance) {
            (None, Some(appliance)) => LastPolicy::of(state, &appliance)?.naming,
            (naming, _) => naming,
        };
        let found = naming.and_then(|event| Some((event.get(field::POLICY_FILE)?, event, own.profile?)));
        let Some((policy, event, profile)) = found else {
            bail!(BadInput(format!("the trace of {id} doesn't name its policy")))
        };
        let is_ours = std::path::absolute(&self.policy).is_ok_and(|ours| ours == policy);
        let named_policy = if is_ours { self.named_policy.clone() } else { Some(policy.clone()) };
        Ok(SandboxPolicy {
            settings: Self { policy, named_policy, overrides: None, ..self.clone() },
            sha256: event.get(field::POLICY_SHA256).unwrap_or_default().to_owned(),
            profile,
        })
    }

    /// The file of the policy's `trace.signing_key`, if there is a policy and it has one.
    pub fn signing_key_file(&self) -> Option<PathBuf> {
        let file = self.read_policy().ok()?;
        file.policy.signing_key.as_ref().map(|path| file.folder().join(path))
    }

    /// A command for the user to paste, with the state folder that they are using.
    pub fn command(&self, words: &str) -> String {
        let state = self.state.as_ref().map(|state| format!(" --state {}", quoted(&state.to_string_lossy())));
        format!("outgate {words}{}", state.unwrap_or_default())
    }

    /// A refusal's fix, with the policy and the state folder added if it is an `outgate allow`.
    pub fn remedy(&self, fix: &str) -> String {
        match fix.strip_prefix(outgate_policy::ALLOW_REMEDY).and_then(|rest| rest.strip_suffix('`')) {
            Some(words) => self.policy_command(&format!("allow {words}")),
            None => fix.to_owned(),
        }
    }

    /// The same as [`Settings::command`], for a command that reads the policy.
    pub fn policy_command(&self, words: &str) -> String {
        let named =
            self.named_policy.as_ref().map(|path| format!(" --policy {}", quoted(&path.to_string_lossy())));
        self.command(&format!("{words}{}", named.unwrap_or_default()))
    }
}

/// Which policy a sandbox has, as its trace says.
pub(crate) struct SandboxPolicy {
    /// They name that policy's file.
    pub settings: Settings,
    /// What the file held then.
    pub sha256: String,
    pub profile: String,
}

/// What `control`'s events about one sandbox last said of its policy.
#[derive(Default)]
struct LastPolicy {
    profile: Option<String>,
    /// The event that names the policy's file.
    naming: Option<Event>,
    appliance: Option<SandboxId>,
}

impl LastPolicy {
    fn of(state: &State, id: &SandboxId) -> Result<Self> {
        let mut last = Self::default();
        for event in state.evidence().events(id, &[Role::Control])? {
            let event = event?;
            last.profile = Some(event.profile.clone());
            if let Some(appliance) = event.get(field::APPLIANCE) {
                last.appliance = appliance.parse().ok();
            }
            if event.get(field::POLICY_FILE).is_some() {
                last.naming = Some(event);
            }
        }
        Ok(last)
    }
}

impl PolicyFile {
    /// What the policy's paths are relative to.
    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new("/"))
    }

    /// A path of `[run]`, which may start with `~`.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        match (path.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => self.folder().join(path),
        }
    }

    /// The roots, advisories, trusted roots and gitleaks configurations that it names. Some are folders.
    pub fn rule_files(&self) -> Vec<PathBuf> {
        let packages = self.policy.profiles.values().map(|profile| &profile.packages);
        let rules = packages.flat_map(|packages| packages.advisories.iter().chain(&packages.trusted_root));
        let rules = rules.chain(&self.policy.gitleaks.paths);
        rules.chain(&self.policy.upstream.ca_files).map(|path| self.folder().join(path)).collect()
    }

    pub fn terms(&self) -> UploadPolicy {
        UploadPolicy {
            policy: self.policy.clone(),
            text: self.text.clone(),
            folder: self.folder().to_owned(),
        }
    }

    pub fn profile(&self, choice: &ProfileChoice) -> Result<&Arc<Profile>> {
        Ok(self.policy.profile(&choice.profile).map_err(BadInput)?)
    }

    /// Their values. A command is run only if no sandbox has changed the policy, and an operator has named or accepted it.
    pub fn secrets(
        &self,
        settings: &Settings,
        state: &State,
        credentials: &[&Credential],
    ) -> Result<Secrets> {
        let has_command =
            self.policy.credentials.iter().any(|known| matches!(known.source, SecretSource::Command(_)));
        if has_command && !self.is_kept {
            crate::lockfile_review::check(settings, state, self, &Default::default())?;
            crate::lockfile_review::check_reach(settings, state, self)?;
        }
        outgate_control::read_secrets(credentials, &self.policy, self.folder())
    }

    /// Reads the secrets of a profile that are in variables and files. It runs no command, and asks no server.
    pub fn check_stored_secrets(&self, profile: &Profile) -> Result<()> {
        let mut credentials = outgate_control::credentials_of(Role::Control, &self.policy, profile);
        credentials.retain(|credential| !credential.is_renewed());
        outgate_control::read_secrets(&credentials, &self.policy, self.folder()).map(drop)
    }

    /// The proxy password of `up`, if it has one.
    pub fn token(&self) -> Result<Option<String>> {
        let Some(path) = self.policy.token_file.as_ref().map(|path| self.folder().join(path)) else {
            return Ok(None);
        };
        let bad = |why: &dyn std::fmt::Display| {
            let path = path.display();
            BadInput(format!(
                "listen.token_file, {path}: {why}; write one with `openssl rand -hex 16 > {path}`"
            ))
        };
        let token = decode_text(&std::fs::read(&path).map_err(|error| bad(&error))?).trim().to_owned();
        let is_plain = token.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        if !is_plain || !(16..=255).contains(&token.len()) {
            bail!(bad(&"a token is 16 to 255 letters, digits, `-`, `_` and `.`"));
        }
        Ok(Some(token))
    }

    pub fn lockfiles(&self, profile: &Profile) -> Vec<PathBuf> {
        profile.packages.lockfiles.iter().map(|path| self.folder().join(path)).collect()
    }

    pub fn lockfiles_of_every_profile(&self) -> impl Iterator<Item = PathBuf> {
        self.policy.profiles.values().flat_map(|profile| self.lockfiles(profile))
    }

    pub fn names_lockfile(&self, path: &Path) -> bool {
        self.lockfiles_of_every_profile().any(|named| is_same_file(&named, path))
    }

    pub fn listing(&self, profile: &Profile, extra: &[PathBuf]) -> Result<Listing> {
        read_lockfiles(&[&self.lockfiles(profile), extra].concat(), Some(self.folder()))
    }

    /// Says what the lockfiles hold that will be refused.
    pub fn pins(&self, choice: &PinChoice) -> Result<(Listing, Pins)> {
        let profile = self.profile(&choice.choice)?;
        let listing = self.listing(profile, &choice.lockfiles)?;
        let pins = Pins::new(&listing, &profile.packages);
        note_left_out(&listing, |package| {
            let is_recorded = profile.packages.records_unpinned && package.can_be_pinned();
            !package.is_usable(profile.packages.weak_hashes)
                && !is_recorded
                && !package.is_provided_for(profile)
        });
        missing_registries(&pins).for_each(console::note);
        let written = self.folder().join(PINS_FILE);
        if written.exists() && !listing.files.contains_key(&written) && !self.names_lockfile(&written) {
            console::note(format_args!(
                "{PINS_FILE} is not in use; add it to the policy's packages.lockfiles"
            ));
        }
        Ok((listing, pins))
    }
}

pub(crate) fn note_left_out(listing: &Listing, is_refused: impl Fn(&Package) -> bool) {
    let mut left_out =
        listing.packages.iter().filter(|package| package.status != Status::Local && is_refused(package));
    if let Some(first) = left_out.next() {
        let others = Some(left_out.count())
            .filter(|others| *others > 0)
            .map(|others| format!(" and {}", count(others, "other package")));
        console::note(format_args!(
            "not pinned, so refused: {}{}; `outgate pkg list` says why",
            first.name,
            others.unwrap_or_default()
        ));
    }
}

pub fn missing_registries(pins: &Pins) -> impl Iterator<Item = String> {
    pins.without_registry().into_iter().map(|ecosystem| {
        format!(
            "the lockfiles pin {ecosystem} packages, but no registry supplies them; \
             add [packages.registries.{ecosystem}], not an allow rule"
        )
    })
}

/// The folders that a sandbox is likely to have had, inside which includes must stay.
pub fn projects(policy_folder: Option<&Path>) -> Vec<PathBuf> {
    std::env::current_dir().into_iter().chain(policy_folder.map(Path::to_owned)).collect()
}

/// One of the host's own programs, and never one of the project's.
pub fn host_tool(name: &str, policy_folder: Option<&Path>) -> Command {
    let mut command = Command::new(name);
    command.env("PATH", outgate_control::host_path(policy_folder));
    command
}

pub fn read_lockfiles(paths: &[PathBuf], policy_folder: Option<&Path>) -> Result<Listing> {
    Ok(Listing::read(paths, &projects(policy_folder)).map_err(bad_lockfile)?)
}

pub fn bad_lockfile(error: LockfileError) -> BadInput {
    BadInput(outgate_trace::escape(&error.to_string()).into_owned())
}

/// The file that `flag` names, where `-` is standard input.
pub fn read_input(flag: &str, path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = match path.as_os_str() == "-" {
        true => std::io::stdin().read_to_end(&mut bytes),
        false => std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
    };
    read.map_err(|error| BadInput(format!("{flag} {}: {error}", path.display())))?;
    Ok(decode_text(&bytes))
}

pub fn is_same_file(a: &Path, b: &Path) -> bool {
    let real = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
    real(a) == real(b)
}
