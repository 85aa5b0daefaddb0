//! Trust stores for the clients that read no variable that names a bundle.

mod java;
mod nss;
mod system;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

pub(crate) use self::java::java_option;
pub use self::java::{JAVA_STORE_NAME, JAVA_VARIABLE, java_store};
pub(crate) use self::nss::NSS_DATABASE;
pub use self::nss::{NSS_DATABASE_NAME, nss_database};
pub use self::system::Roots;
pub(crate) use self::system::{SystemStore, pem_blocks};

fn certificates(pem: &str) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect()
}
