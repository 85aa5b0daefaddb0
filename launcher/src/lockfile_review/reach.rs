//! Holds back a repository's own policy that uses the host's files, credentials or private addresses, until an operator accepts it. A cloned repository can bring its own
//! policy, so one that `--policy` didn't name may use them only once an operator has accepted it.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail};
use outgate_control::{BadInput, Database, State, read_command_files};
use outgate_policy::{BucketLogin, DestinationKind, SecretSource, WebIdentity};
use outgate_trace::sha256_hex;

use super::real;
use crate::console;
use crate::run::Project;
use crate::settings::{PolicyFile, Settings};

/// Fails, having listed them, if the policy has such keys that have not been accepted.
pub(crate) fn check_reach(settings: &Settings, state: &State, file: &PolicyFile) -> Result<()> {
    if settings.is_policy_named() {
        return Ok(());
    }
    let reach = reach_of(settings, file)?;
    if reach.is_empty() {
        return Ok(());
    }
    let unaccepted =
        Database::open(state)?.unaccepted_reach(&real(&file.path), &sha256_hex(&file.bytes), &reach)?;
    if unaccepted.is_empty() {
        return Ok(());
    }
    console::note(format_args!("{} reaches outside the project:", file.path.display()));
    for line in unaccepted.iter() {
        console::aside(format_args!("  {line}"));
    }
    bail!(BadInput(format!(
        "a repository can bring its own policy, so this takes your word; if you mean it, run `{}`",
        settings.command("policy accept")
    )))
}

/// One line for each such key's value. A path is given as the place that it really leads to.
pub fn reach_of(settings: &Settings, file: &PolicyFile) -> Result<BTreeSet<String>> {
    let project = Project::around(settings)?;
    let outside = |path: &Path| {
        let place = real(&file.resolve(path));
        (!place.starts_with(&project.root)).then(|| place.display().to_string())
    };
    let run = &file.policy.run;
    let mut reach = BTreeSet::new();
    reach.extend(
        run.read.iter().filter_map(|path| outside(path)).map(|path| format!("run.read shows {path}")),
    );
    reach.extend(
        run.write
            .iter()
            .filter_map(|path| outside(path))
            .map(|path| format!("run.write opens {path} for writing")),
    );
    reach.extend(
        run.env
            .iter()
            .filter(|entry| !entry.contains('='))
            .map(|name| format!("run.env passes on the host's {name}")),
    );
    reach.extend(run.forward.iter().map(|port| format!("run.forward leads to the host's port {port}")));
    reach.extend(run.publish.iter().map(|port| format!("run.publish listens on the host's port {port}")));

    // People write these keys in every policy of their own, so they count only in one that came with a clone.
    let mut borrowed = BTreeSet::new();
    for credential in &file.policy.credentials {
        let source = match &credential.source {
            SecretSource::Variable(name) => Some(name.clone()),
            SecretSource::File(path) => outside(path),
            _ => None,
        };
        let name = &credential.name;
        match (&credential.source, source) {
            (SecretSource::Command(words), _) => {
                reach.insert(format!("credentials.{name} runs {words:?} on the host"));
                // A file that can't be read stops the command later, with the reason.
                for used in read_command_files(credential, file.folder()).unwrap_or_default() {
                    let digest = sha256_hex(&used.contents);
                    reach.insert(format!("credentials.{name} uses {}, whose SHA-256 is {digest}", used.word));
                }
            }
            (SecretSource::Oauth(client), _) => {
                let parts = Vec::from_iter(
                    credential.parts().iter().map(|part| format!("credentials.{}", part.name)),
                );
                borrowed.insert(format!(
                    "credentials.{name} sends {} to {}",
                    parts.join(" and "),
                    client.token_url
                ));
            }
            (SecretSource::Aws(keys), _) => {
                borrowed
                    .insert(format!("credentials.{name} signs with credentials.{}", keys.secret_key.name));
            }
            (_, Some(source)) => _ = borrowed.insert(format!("credentials.{name} reads the host's {source}")),
            (_, None) => continue,
        }
        for profile in file.policy.profiles.values() {
            let rules = profile.rules.iter().filter(|rule| rule.credential.as_ref() == Some(credential));
            let sources =
                profile.packages.sources().filter(|source| source.credential.as_ref() == Some(credential));
            let hosts = rules
                .map(|rule| rule.host.to_string())
                .chain(sources.map(|source| source.destination.host.to_string()));
            // Whoever accepts a command must also accept where its secret goes.
            let list = if matches!(credential.source, SecretSource::Command(_)) {
                &mut reach
            } else {
                &mut borrowed
            };
            list.extend(hosts.map(|host| format!("credentials.{name} is sent to {host}")));
        }
    }
    for rule in file.policy.profiles.values().flat_map(|profile| &profile.rules) {
        borrowed.extend(
            rule.addresses
                .iter()
                .map(|range| format!("the rule for {} opens the private range {range}", rule.host)),
        );
    }
    for release_destination in &file.policy.artifacts.release_destinations {
        if let DestinationKind::Bucket(bucket) = &release_destination.place
            && let BucketLogin::WebIdentity(WebIdentity { token, sts, .. }) = &bucket.login
        {
            borrowed.insert(format!("credentials.{} is sent to {}", token.name, sts.destination.host));
        }
        if let DestinationKind::Folder(path) = &release_destination.place {
            borrowed.extend(
                outside(path).map(|path| {
                    format!("artifacts.destinations.{} writes in {path}", release_destination.name)
                }),
            );
        }
    }
    if !borrowed.is_empty() && project.came_by_clone(&file.path) {
        reach.append(&mut borrowed);
    }
    Ok(reach)
}
