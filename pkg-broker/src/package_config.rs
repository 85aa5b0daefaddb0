//! What the package broker is given beside the policy. It can read none of these files itself.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, Weak};

use outgate_policy::Profile;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{Advisories, Listing, Pins};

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
    /// By profile and digest. The same task is run thousands of times, with the same lockfiles.
    #[serde(skip)]
    joined: Mutex<HashMap<(String, String), Weak<Pins>>>,
}

impl PackageConfigs {
    /// `own` is the digest and text of a sandbox's own pins.
    pub(crate) fn of(&self, profile: &Profile, own: Option<(String, Arc<str>)>) -> io::Result<PackageConfig> {
        let package_config =
            self.by_profile.get(&profile.name).ok_or_else(|| io::Error::other("control sent no pins"))?;
        let Some((digest, text)) = own else { return Ok(package_config.clone()) };
        let mut joined = self.joined.lock();
        let key = (profile.name.clone(), digest);
        if let Some(pins) = joined.get(&key).and_then(Weak::upgrade) {
            return Ok(PackageConfig { pins, ..package_config.clone() });
        }
        let listing = Listing::read_as(Path::new("outgate-pins.toml"), text.as_bytes(), &[]);
        let mut pins = Pins::clone(&package_config.pins);
        pins.extend(&listing.map_err(io::Error::other)?, &profile.packages);
        if joined.len() == joined.capacity() {
            joined.retain(|_, pins| pins.strong_count() > 0);
        }
        let pins = Arc::new(pins);
        joined.insert(key, Arc::downgrade(&pins));
        Ok(PackageConfig { pins, ..package_config.clone() })
    }
}
