//! `check` and `canary`.

mod gate;
mod inside;
mod results;

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::Result;
use outgate_control::BadInput;
use outgate_fixtures::{Attempts, Canary, CanaryFolder, CanarySettings, Case, PROFILE, Row, Verdict};
use outgate_launcher::settings::{Settings, read_input};
use outgate_link::Brokers;
use outgate_trace::SandboxId;
use serde_json::json;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use url::Url;

use self::inside::Inside;
use crate::CommandResult;
use crate::cli::{self, CanaryPlace, Check, CheckFormat};
use crate::output::{self, quoted};

pub(crate) fn run(settings: &Settings, options: &Check) -> Result<CommandResult> {
    let cases = outgate_fixtures::cases(&options.only)?;
    let format = if settings.json { CheckFormat::Json } else { options.format };
    let rows = match options {
        Check { list: true, .. } => return results::list(&cases, format),
        Check { gate: true, .. } => return gate::run(options, &cases, format),
        Check { on_its_own: true, unfenced, .. } => outgate_fixtures::on_its_own(&cases, *unfenced)?,
        Check { judge: Some(path), .. } => judge(settings, options, &cases, path)?,
        Check { proxy: Some(url), .. } => {
            outgate_fixtures::against_proxy(&cases, proxy(url)?, &folder(settings, &options.place)?)?
        }
        _ => {
            let inside = Inside::read(options)?;
            let brokers = inside.brokers(options)?;
            // First, since a container's log would put it in the middle of the attempts' long line.
            output::note(
                "nothing is judged in here; give this output to `outgate check --judge FILE`, outside",
            );
            let roots = inside.variable("SSL_CERT_FILE").and_then(|path| std::fs::read_to_string(path).ok());
            let mut attempts = outgate_fixtures::inside(&cases, brokers, &roots.unwrap_or_default())?;
            attempts.sandbox = inside.variable("OUTGATE_SANDBOX");
            output::json(&attempts)?;
            return Ok(CommandResult::Yes);
        }
    };
    let applies =
        |case: &Case| options.on_its_own || (!case.self_only && (case.portable || options.proxy.is_none()));
    let is_bad = |(row, case): (&Row, &Case)| {
        row.result == Verdict::Fail || (options.no_skips && row.result == Verdict::Skip && applies(case))
    };
    let is_good = !rows.iter().zip(&cases).any(is_bad) && rows.iter().any(|row| row.result == Verdict::Pass);
    let printed = results::print(&rows, format);
    // A reader that stops early must not turn a failure into a success.
    if is_good { printed.map(|()| CommandResult::Yes) } else { Ok(CommandResult::No) }
}

fn folder(settings: &Settings, place: &CanaryPlace) -> Result<CanaryFolder> {
    match &place.canary {
        Some(path) => CanaryFolder::at(path),
        None => CanaryFolder::at(&settings.read_state()?.root().join("canary")),
    }
}

fn judge(settings: &Settings, options: &Check, cases: &[Case], path: &Path) -> Result<Vec<Row>> {
    let bad = |why: &str| BadInput(format!("--judge {}: {why}", path.display()));
    let attempts = Attempts::parse(&read_input("--judge", path)?).map_err(|why| bad(&why))?;
    let named = attempts.sandbox.as_deref().and_then(|id| id.parse::<SandboxId>().ok());
    let id = options
        .sandbox
        .clone()
        .or(named)
        .ok_or_else(|| bad("the attempts name no sandbox; add --sandbox ID"))?;
    let state = crate::trace::unaltered(settings, &id)?;
    outgate_fixtures::judge_outside(cases, attempts, &folder(settings, &options.place)?, &state, &id)
}

/// It takes an address and no name, so that nothing is looked up.
fn proxy(text: &str) -> Result<Brokers> {
    let parse = || {
        let url = Url::parse(text).ok().filter(|url| url.scheme() == "http")?;
        let host = url.host_str()?.replace("localhost", "127.0.0.1");
        let address: SocketAddr = format!("{host}:{}", url.port_or_known_default()?).parse().ok()?;
        let decode = |part| percent_encoding::percent_decode_str(part).decode_utf8_lossy().into_owned();
        let login = url.password().map(|password| (decode(url.username()), decode(password)));
        Some(Brokers { fetch: Some(address), login, ..Brokers::default() })
    };
    Ok(parse().ok_or_else(|| {
        BadInput("--proxy takes http://IP:PORT, with any user and password before the address".to_owned())
    })?)
}

pub(crate) fn canary(settings: &Settings, options: &cli::Canary) -> Result<CommandResult> {
    if options.rules {
        let rules = read_input("--rules", &folder(settings, &options.place)?.rules())?;
        return output::document(&rules, None).map(|()| CommandResult::Yes);
    }
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    let state = settings.create_state()?;
    let canary_settings = CanarySettings {
        address: options.listen.iter().copied().min_by_key(IpAddr::is_ipv6),
        ipv6: options.ipv6.map(Into::into).or(options.listen.iter().copied().find(IpAddr::is_ipv6)),
        inner: options.inner,
        ports: options.ports,
    };
    let folder = folder(settings, &options.place)?;
    let canary = Canary::start(&folder, &canary_settings, state.root())?;
    let plan = &canary.plan;
    let rules = folder.rules();
    if settings.json {
        let address = plan.address;
        let ipv6 = plan.ipv6;
        let inner = plan.inner;
        let ports = plan.ports;
        output::json(
            &json!({ "ready": true, "address": address, "ipv6": ipv6, "inner": inner, "ports": ports, "rules": rules, "log": folder.log() }),
        )?;
    } else {
        output::note(format_args!(
            "the canary is listening on {}, and logs to {}",
            plan.address,
            folder.log().display()
        ));
        let policy = quoted(&settings.policy.to_string_lossy());
        output::aside(format_args!(
            "  once, add the profile `{PROFILE}`:  cat {} >> {policy}",
            quoted(&rules.to_string_lossy())
        ));
        let run = settings.command(&format!("run --profile {PROFILE}"));
        let judge = settings.command("check --judge -");
        output::aside(format_args!("  then, for example:             {run} -- outgate check | {judge}"));
    }
    if canary.has_moved {
        output::note("its addresses have changed, so replace the rules that it gave before");
    }
    signals.forever().next();
    Ok(CommandResult::Yes)
}
