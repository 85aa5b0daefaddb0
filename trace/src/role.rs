//! The five processes that write a trace.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// One of the processes that write a trace: `control` or a broker.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    Control,
    DnsResolver,
    PkgBroker,
    FetchBroker,
    UploadBroker,
}

impl Role {
    pub const BROKERS: [Self; 4] =
        [Self::DnsResolver, Self::PkgBroker, Self::FetchBroker, Self::UploadBroker];
    pub const ALL: [Self; 5] =
        [Self::Control, Self::DnsResolver, Self::PkgBroker, Self::FetchBroker, Self::UploadBroker];

    pub fn name(self) -> &'static str {
        match self {
            Self::Control => "control",
            Self::DnsResolver => "dns-resolver",
            Self::PkgBroker => "pkg-broker",
            Self::FetchBroker => "fetch-broker",
            Self::UploadBroker => "upload-broker",
        }
    }

    /// `dns` for `dns-resolver`, and so on.
    pub fn short_name(self) -> &'static str {
        self.name().split('-').next().unwrap_or_default()
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Role {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let role = Self::ALL.into_iter().find(|role| role.name() == text);
        role.ok_or_else(|| format!("a role is one of: {}", Self::ALL.map(Self::name).join(", ")))
    }
}
