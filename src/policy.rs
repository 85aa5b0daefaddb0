//! `policy check` and `explain`.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use outgate_control::BadInput;
use outgate_pkg_broker::Pins;
use outgate_policy::{
    Ask, Guard, NameDecision, OwnAddresses, Policy, Profile, Reason, Refusal, Rule, Target,
};
use serde_json::json;

use crate::cli::PolicyCommand;
use crate::output::{self, count};
use crate::settings::{PolicyFile, Settings, missing_registries};
use crate::{Answer, brief};

pub(crate) fn run(settings: &Settings, command: &PolicyCommand) -> Result<Answer> {
    let file = settings.read_policy()?;
    match command {
        PolicyCommand::Check => check(settings, &file),
        PolicyCommand::Explain { url, method, address, choice } => {
            explain(settings, &file, file.profile(choice)?, url, method, *address)
        }
    }
}

fn check(settings: &Settings, file: &PolicyFile) -> Result<Answer> {
    // The policy can be sound on a machine that lacks the files that it names, so these only warn.
    let would_stop = |error: anyhow::Error| format!("a sandbox would not start: {error}");
    let mut warnings = Vec::from_iter(
        outgate_control::survey(&file.policy, file.folder(), Vec::new()).err().map(would_stop),
    );
    let (mut lines, mut rows) = (Vec::new(), Vec::new());
    for profile in file.policy.profiles.values() {
        let listing =
            file.listing(profile, &[]).map_err(|error| warnings.push(would_stop(error))).unwrap_or_default();
        let pins = Pins::new(&listing, &profile.packages);
        warnings.extend(missing_registries(&pins));
        let others = [brief::secrets(file, profile).err(), brief::trusted_root(file, profile).err()];
        warnings.extend(others.into_iter().flatten().map(would_stop));
        let missing = profile.packages.advisories.iter().filter(|path| !file.folder().join(path).exists());
        warnings.extend(
            missing.map(|path| would_stop(anyhow::anyhow!("there are no advisories at {}", path.display()))),
        );
        let (pins, registries) = (pins.count(), &profile.packages.registries);
        let names: Vec<_> = registries.iter().map(|registry| registry.name.as_str()).collect();
        let uploads = profile
            .upload
            .map_or("no uploads".to_owned(), |caps| format!("uploads of up to {} each", caps.max_file));
        let from = if names.is_empty() { "no registry".to_owned() } else { names.join(", ") };
        lines.push(format!(
            "  {}: {}; {} from {from}; {uploads}",
            profile.name,
            count(profile.rules.len(), "fetch rule"),
            count(pins, "pin")
        ));
        rows.push(json!({
            "name": profile.name,
            "rules": profile.rules.len(),
            "pins": pins,
            "registries": names,
            "uploads": profile.upload.is_some(),
        }));
    }
    let mut seen = std::collections::HashSet::new();
    warnings.retain(|warning| seen.insert(warning.clone()));
    warnings.iter().for_each(|warning| output::aside(format_args!("warning: {warning}")));
    if settings.json {
        let in_file = file
            .policy
            .warnings
            .iter()
            .map(|warning| format!("line {}: {}", warning.line(&file.text), warning.message));
        let warnings: Vec<_> = in_file.chain(warnings).collect();
        output::json(
            &json!({ "ok": true, "digest": file.policy.digest, "profiles": rows, "warnings": warnings }),
        )?;
    } else {
        let warned = warnings.len() + file.policy.warnings.len();
        let caveat = if warned == 0 { String::new() } else { format!(", with {}", count(warned, "warning")) };
        output::line(format_args!("{} is valid{caveat}", settings.policy.display()))?;
        lines.iter().try_for_each(output::line)?;
    }
    Ok(Answer::Yes)
}

fn explain(
    settings: &Settings,
    file: &PolicyFile,
    profile: &Profile,
    url: &str,
    method: &str,
    address: Option<IpAddr>,
) -> Result<Answer> {
    let listeners: Vec<_> = file.policy.listen.all().collect();
    let own = outgate_control::own_addresses(listeners)?;
    let target = match Target::parse(url) {
        Err(refusal) if refusal.reason == Reason::BadRequest => {
            return Err(BadInput(format!("{}; {}", refusal.message, refusal.fix)).into());
        }
        parsed => parsed,
    };
    let shown = target.as_ref().map_or_else(|_| url.to_owned(), Target::to_string);
    let method = method.to_ascii_uppercase();
    match target.as_ref().map(|target| profile.decide_name(&target.destination.host)) {
        Ok(Ok(NameDecision::Packages(_))) => output::note(
            "this is the fetch broker's answer; the package broker serves that name, for pinned packages",
        ),
        Ok(Ok(NameDecision::Upload)) => output::note(
            "this is the fetch broker's answer; the upload broker serves that name, under [upload]",
        ),
        _ => {}
    }
    let decision = target.and_then(|target| decide(&file.policy, profile, &own, &target, &method, address));

    let (outcome, reason, rule, message, fix) = match &decision {
        Ok(rule) => ("allow", "allowed", Some(&rule.id), None, None),
        Err(refusal) => {
            ("deny", refusal.reason.code(), refusal.rule.as_ref(), Some(&refusal.message), Some(&refusal.fix))
        }
    };
    let printed = if settings.json {
        output::json(&json!({
            "target": shown,
            "method": method,
            "profile": profile.name,
            "outcome": outcome,
            "reason": reason,
            "rule": rule,
            "message": message,
            "fix": fix,
        }))
    } else {
        let why = message.map(|message| format!("{reason}: {message}")).unwrap_or_default();
        output::line(format_args!("{outcome} {method} {shown}")).and_then(|()| {
            output::explanation(&why, rule.map_or("", String::as_str), fix.map_or("", String::as_str))
        })
    };
    if decision.is_ok() { printed.map(|()| Answer::Yes) } else { Ok(Answer::No) }
}

fn decide<'a>(
    policy: &Policy,
    profile: &'a Profile,
    own: &OwnAddresses,
    target: &Target,
    method: &str,
    address: Option<IpAddr>,
) -> Result<&'a Arc<Rule>, Refusal> {
    let ask = if method == "CONNECT" {
        Ask::Tunnel
    } else {
        Ask::Request { method, path: &target.path, has_body: false }
    };
    let rule = profile.decide_fetch(&target.destination, ask)?;
    let guard = Guard::for_rule(profile, rule, own);
    guard.without_lookup(policy, &target.destination).transpose()?;
    address.map(|ip| guard.vet(SocketAddr::new(ip, target.destination.port))).transpose().map(|_| rule)
}
