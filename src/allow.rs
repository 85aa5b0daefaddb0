//! `allow`: adds rules to the policy.

use anyhow::{Result, bail};
use outgate_control::{BadInput, State};
use outgate_launcher::allowing::add_to_policy;
use outgate_launcher::settings::{PolicyFile, Settings, actor};
use outgate_launcher::suggest::{Draft, Git, Suggestions};
use outgate_policy::{
    AllowedHost, BRANCH_TO_FILL_IN, Destination, FetchAttempt, HostPattern, Policy, Request, Target,
    TaskRules,
};
use outgate_trace::SandboxId;
use serde_json::json;

use crate::CommandResult;
use crate::cli::Allow;
use crate::output::{self, count};

pub(crate) fn run(settings: &Settings, options: &Allow) -> Result<CommandResult> {
    let file = settings.read_policy_quietly()?;
    let state = settings.create_state()?;
    let rules = match &options.from {
        Some(id) => {
            let mut id = id.clone();
            crate::pkg::destination::resolve_last(settings, &mut id)?;
            rules_needed_by(settings, &state, &file, &id)?
        }
        None => vec![(options.choice.profile.clone(), rule_of(&file, options)?)],
    };
    if rules.is_empty() {
        output::note("there is no rule to add");
        return Ok(CommandResult::Yes);
    }
    let tables =
        Vec::from_iter(rules.iter().map(|(profile, rule)| format!("\n{}\n", rule.lines(profile).join("\n"))))
            .concat();
    // By themselves first, so that a mistake is shown in the new rule.
    let alone = format!("version = 1\n{tables}");
    if let Err(error) = Policy::parse(&alone) {
        bail!(BadInput(format!("nothing was added: {}; {}", error.message, error.fix)));
    }
    let added = add_to_policy(settings, &state, &file, &tables, &actor(Some("outgate allow".to_owned())))?;
    added.notes.iter().for_each(output::note);
    let shown = settings.policy.display();
    if settings.json {
        let keys = |(_, rule): &(String, Draft)| std::collections::BTreeMap::from_iter(rule.keys());
        let rules = Vec::from_iter(rules.iter().map(keys));
        output::json(
            &json!({ "policy": file.path, "rules": rules, "changed": added.is_changed, "reloaded": added.reloaded }),
        )?;
    } else if added.is_changed {
        output::note(format_args!("added to {shown}:"));
        tables.trim().lines().for_each(|line| output::aside(format!("  {line}").trim_end()));
    } else {
        output::note(format_args!("{shown} has that already"));
    }
    if added.reloaded > 0 && !settings.json {
        output::note(format_args!("reloaded {}", count(added.reloaded, "running instance")));
    }
    Ok(CommandResult::Yes)
}

/// From the trace and not from `outgate.learned.toml`, which a later sandbox could have edited.
fn rules_needed_by(
    settings: &Settings,
    state: &State,
    file: &PolicyFile,
    id: &SandboxId,
) -> Result<Vec<(String, Draft)>> {
    crate::trace::unaltered(settings, id)?;
    let found = Suggestions::read(&file.policy, state, id)?;
    for command in found.package_commands() {
        output::note(format_args!(
            "to pin the packages that it needed: {}",
            settings.policy_command(&command)
        ));
    }
    if !found.notes.is_empty() || found.rules.keys().any(|(_, rule)| rule.withheld.is_some()) {
        let command = settings.policy_command(&format!("policy suggest {id}"));
        output::note(format_args!("some of its requests get no rule; `{command}` says which, and why"));
    }
    let mut rules = Vec::new();
    for ((profile, rule), remarks) in found.rules {
        if let Some(why) = rule.withheld {
            output::note(format_args!("a rule for {} is left out, since {why}", rule.host));
            continue;
        }
        remarks.iter().for_each(|remark| output::note(format_args!("{}: {remark}", rule.host)));
        rules.push((profile, rule));
    }
    Ok(rules)
}

fn rule_of(file: &PolicyFile, options: &Allow) -> Result<Draft> {
    let profile = file.profile(&options.choice)?;
    let (host, port, path) = read_place(options.host.as_deref().unwrap_or_default())?;
    let advice = match &path {
        _ if options.tcp && port.is_none() => Some(format!("--tcp needs a port, as in {host}:22")),
        _ if options.pushed.iter().any(|name| name == BRANCH_TO_FILL_IN) => Some(format!(
            "put the branch's name, or a pattern such as 'agent/*', in place of {BRANCH_TO_FILL_IN}"
        )),
        Some(path) if path.ends_with(".git") => {
            Some(format!("for a repository, write `{host} --git {}`", path.trim_start_matches('/')))
        }
        _ => None,
    };
    advice.map_or(Ok(()), |advice| Err(BadInput(advice)))?;
    let mut rule = Draft::new(&host);
    rule.ports.extend(port);
    rule.protocol = options.tcp.then_some("tcp");
    rule.websocket = options.websocket;
    rule.methods.extend(options.methods.iter().map(|method| method.to_ascii_uppercase()));
    rule.methods.extend(options.get.then(|| "GET".to_owned()));
    rule.paths.extend(options.paths.iter().cloned());
    match &options.git {
        Some(_) if path.is_some() => bail!(BadInput("with --git, give the host with no path".to_owned())),
        Some(repository) => {
            let repository = repository.trim_matches('/').trim_end_matches(".git").to_owned();
            rule.git = Some(Git {
                repositories: [repository],
                push: options.pushed.iter().cloned().collect(),
                ..Git::default()
            });
        }
        None => rule.paths.extend(path),
    }
    if let HostPattern::Exact(host) = host {
        if let Some(known) = profile.guarded_rule_for(&host) {
            output::note(format_args!(
                "the new rule won't have the credential, checks or budget of {}; to keep those, edit that rule instead",
                known.id
            ));
        }
        let destination = Destination { host, port: port.unwrap_or(443) };
        let requests = rule
            .paths
            .iter()
            .map(|path| FetchAttempt::Request(Request { method: "GET", path, ..Request::default() }));
        for attempt in requests.chain([FetchAttempt::Tunnel]) {
            if let Err(refusal) = profile.check_not_barred(&destination, attempt) {
                let fix = match refusal.reason {
                    outgate_policy::Reason::RegistryHost => "pin what you need with `outgate pkg add`",
                    _ => &refusal.fix,
                };
                bail!(BadInput(format!("no rule can allow that: {}; {fix}", refusal.message)));
            }
        }
    }
    Ok(rule)
}

/// Reads `HOST`, `HOST:PORT` or a URL.
fn read_place(text: &str) -> Result<(HostPattern, Option<u16>, Option<String>)> {
    let bad = |why: &str| BadInput(format!("{text:?} is not a host or a URL: {}", why.replace('\n', "; ")));
    if text.contains('/') {
        let has_scheme = text.contains("://");
        let url = if has_scheme { text.to_owned() } else { format!("https://{text}") };
        let target = Target::parse(url.split(['?', '#']).next().unwrap_or_default())
            .map_err(|_| bad("write it as in https://docs.test/guide, with --websocket for a WebSocket"))?;
        let Destination { host, port } = target.destination;
        let path = match target.path.as_str() {
            "" | "/" => None,
            folder if folder.ends_with('/') => Some(format!("{folder}**")),
            path => Some(path.to_owned()),
        };
        return Ok((HostPattern::Exact(host), Some(port).filter(|port| has_scheme || *port != 443), path));
    }
    let rule = TaskRules::parse_rule(text).ok().filter(|_| !text.starts_with('{'));
    let Some(rule) = rule else { bail!(bad("write it as in docs.test, docs.test:8443 or '*.docs.test'")) };
    let AllowedHost(host) =
        rule["host"].as_str().unwrap_or_default().parse().map_err(|why: String| bad(&why))?;
    let port = rule.get("ports").and_then(|ports| ports.get(0)?.as_integer()?.try_into().ok());
    Ok((host, port, None))
}
