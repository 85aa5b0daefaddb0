//! A Java trust store in the JKS format, which every version of Java reads.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

pub const JAVA_STORE_NAME: &str = "cacerts";
/// Every JVM reads it, wherever it was installed from.
pub const JAVA_VARIABLE: &str = "JAVA_TOOL_OPTIONS";

const MAGIC: u32 = 0xFEED_FEED;
const VERSION: u32 = 2;
const TRUSTED_CERTIFICATE: u32 = 2;
/// The password of Java's own store, which tools assume, and the fixed salt of the checksum.
const PASSWORD: &str = "changeit";
const SALT: &[u8] = b"Mighty Aphrodite";

pub(crate) fn java_option(store: &str) -> String {
    let quote = if store.contains(' ') { "\"" } else { "" };
    format!("-Djavax.net.ssl.trustStore={quote}{store}{quote}")
}

pub fn java_store(roots_pem: &str) -> Vec<u8> {
    let certificates = super::certificates(roots_pem);
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [MAGIC, VERSION, certificates.len() as u32].map(u32::to_be_bytes).concat();
    for (number, certificate) in certificates.iter().enumerate() {
        let added_at = 0u64;
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        store.extend(text(&format!("root-{number}")));
        store.extend(added_at.to_be_bytes());
        store.extend(text("X.509"));
        store.extend((certificate.len() as u32).to_be_bytes());
        store.extend(certificate.iter());
    }
    let password: Vec<_> = PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let checksum = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&password, SALT, &store].concat());
    [&store, checksum.as_ref()].concat()
}
