//! The system trust stores of the distributions that containers are made from.

use anyhow::Result;
use outgate_control::State;

use crate::settings::PolicyFile;

const PEM_BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const PEM_END: &str = "-----END CERTIFICATE-----";

/// Where one family of distributions keeps its roots.
pub(crate) struct SystemStore {
    /// The file that clients read. The distribution's update tool replaces it.
    pub bundle: &'static str,
    /// The folder of the certificates that the tool adds to each new bundle.
    pub anchors: &'static str,
}

/// The last is that of Debian and Alpine, and stands in where an image has no store. Some of the
/// others have a link at its path.
const SYSTEM_STORES: [SystemStore; 4] = [
    SystemStore {
        bundle: "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
        anchors: "/etc/pki/ca-trust/source/anchors",
    },
    SystemStore { bundle: "/var/lib/ca-certificates/ca-bundle.pem", anchors: "/etc/pki/trust/anchors" },
    SystemStore {
        bundle: "/etc/ca-certificates/extracted/tls-ca-bundle.pem",
        anchors: "/etc/ca-certificates/trust-source/anchors",
    },
    SystemStore { bundle: "/etc/ssl/certs/ca-certificates.crt", anchors: "/usr/local/share/ca-certificates" },
];

/// The certificates that a sandbox of `up` or `attach` must trust, in PEM.
pub struct Roots {
    /// Outgate's CA, and the policy's `ca_files`. No image has these.
    pub own: String,
    /// Outgate's CA, and all that the brokers trust.
    pub all: String,
}

impl SystemStore {
    /// The store that a container has, and what `read` gave for its bundle.
    pub(crate) fn find<T>(mut read: impl FnMut(&str) -> Option<T>) -> (&'static Self, Option<T>) {
        let [.., usual] = &SYSTEM_STORES;
        let found = SYSTEM_STORES.iter().find_map(|store| Some((store, Some(read(store.bundle)?))));
        found.unwrap_or((usual, None))
    }
}

impl Roots {
    pub fn read(file: &PolicyFile, state: &State) -> Result<Self> {
        let authority = outgate_control::lasting_authority(state)?.certificate_pem().to_owned();
        let named = outgate_control::named_roots(&file.policy, file.folder())?;
        let trusted = outgate_control::survey(&file.policy, file.folder(), Vec::new())?.roots;
        Ok(Self { own: format!("{authority}{named}"), all: authority + &trusted })
    }

    /// A name and a text for each of [`Self::own`]. The update tools take one certificate from a file.
    pub(crate) fn anchors(&self) -> Vec<(String, String)> {
        let numbered = pem_blocks(&self.own).enumerate();
        numbered.map(|(number, block)| (format!("outgate-{number}.crt"), format!("{block}\n"))).collect()
    }

    /// An image's bundle, followed by the certificates that it lacks.
    pub(crate) fn added_to(&self, bundle: &[u8]) -> Vec<u8> {
        let text = String::from_utf8_lossy(bundle);
        let known: std::collections::HashSet<_> = pem_blocks(&text).collect();
        let lacking: String = pem_blocks(&self.all)
            .filter(|block| !known.contains(block))
            .flat_map(|block| ["\n", block])
            .collect();
        [bundle, lacking.as_bytes(), b"\n"].concat()
    }
}

/// Each certificate in `pem`, from its first dash to its last.
pub(crate) fn pem_blocks(pem: &str) -> impl Iterator<Item = &str> {
    let pieces = pem.split_inclusive(PEM_END).filter(|piece| piece.ends_with(PEM_END));
    pieces.filter_map(|piece| Some(&piece[piece.rfind(PEM_BEGIN)?..]))
}
