//! The Helm values of Inspect's Kubernetes sandbox. Its names are Cilium's patterns: `*.x` is one
//! label below `x`, and `**.x` any number.

use outgate_policy::DEFAULT_PROFILE;
use serde::Deserialize;
use serde_json::Value;

use super::{Draft, Effect, Imported, note_misspelt, strings};

const KEYS: [&str; 4] = ["allowDomains", "allowDomainsPorts", "allowCIDR", "allowEntities"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ExtraPort {
    port: u16,
    protocol: Option<String>,
    domain: Option<String>,
}

pub(super) fn read(text: &str, imported: &mut Imported) -> Result<(), String> {
    let values: Value = serde_saphyr::from_str(text).map_err(|error| {
        format!("it is not YAML: {}", error.to_string().lines().next().unwrap_or_default())
    })?;
    note_misspelt(&values, &KEYS, imported);
    if KEYS.iter().chain(&["services"]).all(|key| values.get(key).is_none()) {
        return Err(
            "it has no `allowDomains` or `services`, so it holds no Helm values of Inspect's".to_owned()
        );
    }
    let extra_ports: Option<Vec<ExtraPort>> = serde_json::from_value(values["allowDomainsPorts"].clone())
        .map_err(|error| {
            format!("allowDomainsPorts: {error}; write entries such as {{ port: 22, domain: code.test }}")
        })?;
    let domains = strings(&values, "allowDomains")?;
    for ExtraPort { port, domain, .. } in extra_ports.iter().flatten() {
        if let Some(domain) = domain.as_ref().filter(|domain| !domains.contains(domain)) {
            imported.note(
                Effect::LeftOut,
                format!("port {port} of {domain}"),
                "the domain is not in allowDomains",
            );
        }
    }
    for entry in &domains {
        let applying = extra_ports
            .iter()
            .flatten()
            .filter(|extra| extra.domain.as_ref().is_none_or(|domain| domain == entry));
        allow(entry, applying, imported);
    }
    for entry in strings(&values, "allowCIDR")? {
        if let Some(host) = imported.address(&entry) {
            imported.note(
                Effect::Narrowed,
                &entry,
                "Inspect opens any port of it, and the rule only 80 and 443",
            );
            imported.allow(DEFAULT_PROFILE, &entry, Draft::new(&host));
        }
    }
    for entity in strings(&values, "allowEntities")? {
        imported.note(
            Effect::LeftOut,
            format!("the entity {entity}"),
            "rules name hosts; name those that are needed",
        );
    }
    for key in ["x-inspect_k8s_sandbox", "x-k8s"].into_iter().filter(|key| values.get(key).is_some()) {
        imported.note(
            Effect::LeftOut,
            key,
            "this is a Compose file; import the Helm values that it stands for",
        );
    }
    let allows_any = !imported.rules.is_empty();
    let services = values["services"].as_object().into_iter().flatten();
    for (name, _) in services.filter(|(_, service)| service["networkIsolated"] == true && allows_any) {
        imported.note(
            Effect::LeftOut,
            format!("the service {name}"),
            "it is isolated, so give it no broker or an empty profile",
        );
    }
    Ok(())
}

fn allow<'a>(entry: &str, extra_ports: impl Iterator<Item = &'a ExtraPort>, imported: &mut Imported) {
    let any_depth = entry.strip_prefix('*').filter(|rest| rest.starts_with("*."));
    let Some(host) = imported.pattern(entry, any_depth.unwrap_or(entry)) else { return };
    let rule =
        Draft { max_depth: (host.is_wildcard() && any_depth.is_none()).then_some(1), ..Draft::new(&host) };
    if !rule.addresses.is_empty() || entry.parse::<std::net::IpAddr>().is_ok() {
        return imported.note(
            Effect::LeftOut,
            entry,
            "Inspect matches it as a name, so it opens no address there",
        );
    }
    imported.allow(DEFAULT_PROFILE, entry, rule.clone());

    let mut more = Draft { protocol: (!host.is_wildcard()).then_some("tcp"), ..rule };
    for ExtraPort { port, protocol, .. } in extra_ports {
        let subject = format!("port {port} of {entry}");
        let protocol = protocol.as_deref().unwrap_or("ANY").to_uppercase();
        match protocol.as_str() {
            "TCP" | "ANY" if matches!(port, 80 | 443) => {
                imported.note(Effect::LeftOut, subject, "Inspect refuses it too")
            }
            "TCP" | "ANY" => {
                more.ports.insert(*port);
                if host.is_wildcard() {
                    imported.note(Effect::Narrowed, subject, "under a wildcard it carries only HTTP and TLS");
                } else if protocol == "ANY" {
                    imported.note(Effect::Narrowed, subject, "it carries TCP, and no UDP");
                }
            }
            _ => imported.note(Effect::LeftOut, subject, format!("Outgate carries no {protocol}")),
        }
    }
    if !more.ports.is_empty() {
        imported.allow(DEFAULT_PROFILE, entry, more);
    }
}
