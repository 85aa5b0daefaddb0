//! Trust stores for the clients that read no variable that names a bundle.

mod java;
mod nss;
mod system;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

pub(crate) use self::java::{JAVA_STORE_NAME, JAVA_VARIABLE, java_option, java_store};
pub(crate) use self::nss::{NSS_DATABASE, NSS_DATABASE_NAME, nss_database};
pub(crate) use self::system::{Roots, SystemStore, pem_blocks};

fn certificates(pem: &str) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect()
}
