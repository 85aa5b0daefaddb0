//! What the package broker is given beside the policy. It can read none of these files itself.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use outgate_link::PinsText;
use outgate_policy::Profile;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::pins::{OwnPinsTable, PinSet};
use crate::{Advisories, Pins};

/// What the package broker needs for one profile, beside the policy.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PackageConfig {
    pub pins: Arc<Pins>,
    pub advisories: Arc<Advisories>,
    /// The text of `packages.trusted_root`.
    pub trusted_root: Option<String>,
}

/// A [`PackageConfig`] for each profile that a sandbox can have.
#[derive(Default, Serialize, Deserialize)]
pub struct PackageConfigs {
    pub by_profile: HashMap<String, PackageConfig>,
    /// By profile.
    #[serde(skip)]
    own_pins: Mutex<HashMap<String, Arc<OwnPinsTable>>>,
}

impl PackageConfigs {
    /// A profile's configuration, and its pins together with a sandbox's `own`, which come with their digest.
    pub(crate) fn of(
        &self,
        profile: &Arc<Profile>,
        own: Option<(String, PinsText)>,
    ) -> io::Result<(PackageConfig, PinSet)> {
        let config =
            self.by_profile.get(&profile.name).ok_or_else(|| io::Error::other("control sent no pins"))?;
        let new_table = || OwnPinsTable::new(profile.clone(), config.pins.clone());
        let table = self.own_pins.lock().entry(profile.name.clone()).or_insert_with(new_table).clone();
        let own = own.and_then(|(digest, text)| table.pins(digest, text));
        Ok((config.clone(), PinSet { of_profile: config.pins.clone(), own }))
    }
}
