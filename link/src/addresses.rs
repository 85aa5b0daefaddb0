//! The brokers' addresses, as a sandbox is told them.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The variable that holds the brokers' addresses. `run` and `env` set it, so that nothing has to be looked up or guessed.
pub const BROKERS_VARIABLE: &str = "OUTGATE_BROKERS";

/// The address at which a sandbox reaches each broker.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Brokers {
    pub dns: Option<SocketAddr>,
    pub fetch: Option<SocketAddr>,
    pub packages: Option<SocketAddr>,
    pub upload: Option<SocketAddr>,
    /// The user and password that a proxy asks for.
    #[serde(skip)]
    pub login: Option<(String, String)>,
}

impl FromStr for Brokers {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut brokers = Self::default();
        for pair in text.split(',') {
            let bad = || "write dns=IP:PORT,fetch=IP:PORT,packages=IP:PORT,upload=IP:PORT".to_owned();
            let (name, address) = pair.trim().split_once('=').ok_or_else(bad)?;
            *match name {
                "dns" => &mut brokers.dns,
                "fetch" => &mut brokers.fetch,
                "packages" => &mut brokers.packages,
                "upload" => &mut brokers.upload,
                _ => return Err(bad()),
            } = Some(address.parse().map_err(|_| bad())?);
        }
        Ok(brokers)
    }
}

impl fmt::Display for Brokers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named =
            [("dns", self.dns), ("fetch", self.fetch), ("packages", self.packages), ("upload", self.upload)];
        let pairs: Vec<_> =
            named.iter().filter_map(|(name, address)| Some(format!("{name}={}", (*address)?))).collect();
        f.write_str(&pairs.join(","))
    }
}
