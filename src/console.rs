//! `console`.

use anyhow::Result;
use outgate_launcher::settings::Settings;
use serde_json::json;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::{CommandResult, output};

pub(crate) fn run(settings: &Settings) -> Result<CommandResult> {
    start(settings)?.forever().next();
    Ok(CommandResult::Yes)
}

/// Serves the console, and prints its address. Returns the signals that are to end it.
pub(crate) fn start(settings: &Settings) -> Result<Signals> {
    let signals = Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    let address = outgate_launcher::web::start(settings)?;
    if settings.json {
        output::json(&json!({ "url": address }))?;
    } else {
        output::note("open this address, and press Ctrl-C here to end it. Whoever has it can act as you.");
        output::line(address)?;
    }
    Ok(signals)
}
