//! Harbor's `task.toml`. A bare name is exact, and `*.x` is any depth below `x`.
//!
//! The environment's policy becomes the default profile, and each phase a profile of its own.

use outgate_policy::DEFAULT_PROFILE;
use serde_json::Value;

use super::{Draft, Effect, Imported, note_misspelt, strings};

const KEYS: [&str; 3] = ["network_mode", "allowed_hosts", "allow_internet"];

pub(super) fn read(text: &str, imported: &mut Imported) -> Result<(), String> {
    let task: toml::Table = toml::from_str(text).map_err(|error| {
        let line = 1 + text[..text.floor_char_boundary(error.span().unwrap_or_default().start)]
            .matches('\n')
            .count();
        format!("it is not TOML, at line {line}: {}", error.message())
    })?;
    let task = serde_json::to_value(task).map_err(|error| error.to_string())?;
    if ["environment", "agent", "verifier", "steps"].iter().all(|table| task[table].is_null()) {
        return Err("it has no [environment], [agent] or [verifier], so it is no Harbor task.toml".to_owned());
    }
    let agent = &task["agent"];
    let verifier = &task["verifier"];
    let environment = &task["environment"];
    phase(DEFAULT_PROFILE, &[], environment, imported)?;
    let mut phases = |prefix: &str, step: &Value| {
        // A verifier with an environment of its own starts from that one's policy, unless its step shares the agent's.
        let verifiers = [&step["verifier"], verifier].into_iter();
        let own = verifiers
            .take_while(|table| table["environment_mode"] != "shared")
            .map(|table| &table["environment"]);
        let baseline = own.into_iter().find(|table| table.is_object()).unwrap_or(environment);
        phase(&format!("{prefix}agent"), &[&step["agent"], agent], environment, imported)?;
        phase(&format!("{prefix}verifier"), &[&step["verifier"], verifier], baseline, imported)
    };
    phases("", &Value::Null)?;
    let steps = task["steps"].as_array().into_iter().flatten().zip(1..);
    steps.into_iter().try_for_each(|(step, number)| phases(&format!("step{number}-"), step))
}

/// The first of `overrides` that has a mode takes the place of `baseline`.
fn phase(
    profile: &str,
    overrides: &[&Value],
    baseline: &Value,
    imported: &mut Imported,
) -> Result<(), String> {
    for table in overrides.iter().chain([&baseline]) {
        note_misspelt(table, &KEYS, imported);
        let mode = &table["network_mode"];
        if !mode.is_null() && !["public", "no-network", "allowlist"].iter().any(|known| mode == known) {
            return Err(format!(
                "{mode} is no network_mode; write \"public\", \"no-network\" or \"allowlist\""
            ));
        }
        if !strings(table, "allowed_hosts")?.is_empty() && mode != "allowlist" {
            return Err(
                "`allowed_hosts` counts only beside network_mode = \"allowlist\"; add that".to_owned()
            );
        }
    }
    let table = overrides.iter().copied().find(|table| !table["network_mode"].is_null()).unwrap_or(baseline);
    imported.rules.entry(profile.to_owned()).or_default();
    let unstated = if table["allow_internet"] == false { "no-network" } else { "public" };
    if table["network_mode"].as_str().unwrap_or(unstated) == "public" {
        let why = "it has the whole internet, which is not imported; name its hosts, or add a rule with host = \"*\"";
        imported.note(Effect::LeftOut, format!("the profile {profile}"), why);
    }
    for entry in strings(table, "allowed_hosts")?.iter() {
        allow(profile, entry, imported);
    }
    Ok(())
}

fn allow(profile: &str, entry: &str, imported: &mut Imported) {
    let is_a_range = entry.parse::<ipnet::IpNet>().is_ok();
    if let Some(host) = if is_a_range { imported.address(entry) } else { imported.pattern(entry, entry) } {
        imported.note(
            Effect::Narrowed,
            "every host",
            "Harbor opens any port, and these rules only 80 and 443",
        );
        imported.allow(profile, entry, Draft::new(&host));
    }
}
