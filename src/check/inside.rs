//! How `check` finds the brokers from inside a sandbox.

use anyhow::{Result, bail};
use outgate_control::BadInput;
use outgate_launcher::api::pod::KEEP_VARIABLE;
use outgate_launcher::handover::{self, Variables};
use outgate_launcher::trust::JAVA_VARIABLE;
use outgate_link::{BROKERS_VARIABLE, Brokers};

use crate::cli::Check;

/// Those of `--settings`, which come before the process's own.
pub(super) struct Inside(Variables);

impl Inside {
    pub(super) fn read(options: &Check) -> Result<Self> {
        Ok(Self(options.settings.as_deref().map(handover::read).transpose()?.unwrap_or_default()))
    }

    pub(super) fn variable(&self, name: &str) -> Option<String> {
        self.0.get(name).cloned().or_else(|| std::env::var(name).ok())
    }

    /// The variables that the gate's command is given. Java keeps the options that it had, after ours.
    pub(super) fn for_command(mut self) -> Variables {
        let kept = std::env::var(KEEP_VARIABLE).unwrap_or_default();
        self.0.retain(|name, _| name == JAVA_VARIABLE || !kept.split(',').any(|own| own == name));
        if let (Some(ours), Ok(own)) = (self.0.get_mut(JAVA_VARIABLE), std::env::var(JAVA_VARIABLE))
            && !own.contains(ours.as_str())
        {
            *ours = format!("{ours} {own}");
        }
        self.0
    }

    pub(super) fn brokers(&self, options: &Check) -> Result<Brokers> {
        let brokers: Brokers = match (&options.brokers, self.variable(BROKERS_VARIABLE)) {
            (Some(given), _) => given.clone(),
            (None, Some(text)) => {
                text.parse().map_err(|why| BadInput(format!("{BROKERS_VARIABLE}: {why}")))?
            }
            (None, None) => bail!(BadInput(format!(
                "this is no sandbox of Outgate's, since {BROKERS_VARIABLE} is not set; \
             try `outgate check --self`, or run this inside `outgate run` or with the settings of `outgate env`"
            ))),
        };
        let from_env = self.variable("HTTP_PROXY").and_then(|url| super::proxy(&url).ok());
        Ok(Brokers {
            login: from_env.filter(|own| own.fetch == brokers.fetch).and_then(|own| own.login),
            ..brokers
        })
    }
}
