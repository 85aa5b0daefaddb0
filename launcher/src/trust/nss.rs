//! NSS's certificate database, where Chromium looks for roots beside its own.
//!
//! It is SQLite, with a row for each PKCS #11 object and a column for each attribute. NSS makes the
//! key database beside it, and signs the trust objects, when it first opens the folder.

use anyhow::Result;
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use md5::{Digest, Md5};
use rusqlite::{Connection, MAIN_DB, params_from_iter};
use x509_cert::Certificate;
use x509_cert::der::{Decode, Encode};

/// In the home folder. Chromium prefers this place to its newer one, if it exists.
pub(crate) const NSS_DATABASE: &str = ".pki/nssdb/cert9.db";
pub const NSS_DATABASE_NAME: &str = "cert9.db";

const CLASS: u32 = 0;
const IS_ON_TOKEN: u32 = 1;
const IS_PRIVATE: u32 = 2;
const LABEL: u32 = 3;
const VALUE: u32 = 0x11;
const CERTIFICATE_TYPE: u32 = 0x80;
const ISSUER: u32 = 0x81;
const SERIAL_NUMBER: u32 = 0x82;
const SUBJECT: u32 = 0x101;
const ID: u32 = 0x102;
const IS_MODIFIABLE: u32 = 0x170;
const TRUST_FOR_SERVERS: u32 = 0xce53_6358;
const TRUST_FOR_OTHERS: [u32; 3] = [0xce53_6359, 0xce53_635a, 0xce53_635b];
const IS_STEP_UP: u32 = 0xce53_6360;
const SHA1_HASH: u32 = 0xce53_63b4;
const MD5_HASH: u32 = 0xce53_63b5;

const CERTIFICATE_CLASS: u32 = 1;
const TRUST_CLASS: u32 = 0xce53_4353;
const TRUSTED_AUTHORITY: u32 = 0xce53_4352;
const MUST_VERIFY: u32 = 0xce53_4353;

/// A query fails if a column is missing, so these hold all that NSS asks of either kind of object.
const COLUMNS: [(u32, u32); 7] = [
    (0, 0x12),
    (0x80, 0x90),
    (0x100, 0x111),
    (0x170, 0x172),
    (0x62c, 0x635),
    (0xce53_4351, 0xce53_4374),
    (0xce53_6351, 0xce53_6360),
];

type Object = Vec<(u32, Vec<u8>)>;

pub fn nss_database(roots_pem: &str) -> Result<Vec<u8>> {
    let database = Connection::open_in_memory()?;
    let columns = COLUMNS.into_iter().flat_map(|(first, last)| first..=last).chain([SHA1_HASH, MD5_HASH]);
    database.execute(
        &format!("CREATE TABLE nssPublic (id PRIMARY KEY UNIQUE ON CONFLICT ABORT, {})", names(columns)),
        [],
    )?;
    let certificates = super::certificates(roots_pem);
    for (position, object) in certificates.iter().filter_map(|der| objects(der)).flatten().enumerate() {
        let columns = names(object.iter().map(|(attribute, _)| *attribute));
        let marks = ", ?".repeat(object.len());
        let insert = format!("INSERT INTO nssPublic (id, {columns}) VALUES ({}{marks})", position + 1);
        database.execute(&insert, params_from_iter(object.iter().map(|(_, value)| value)))?;
    }
    Ok(database.serialize(MAIN_DB)?.to_vec())
}

fn names(attributes: impl Iterator<Item = u32>) -> String {
    attributes.map(|attribute| format!("a{attribute:x}")).collect::<Vec<_>>().join(", ")
}

/// The certificate, and the trust in it. `None` if it doesn't parse.
fn objects(der: &[u8]) -> Option<[Object; 2]> {
    let fields = Certificate::from_der(der).ok()?.tbs_certificate;
    let number = |value: u32| value.to_be_bytes().to_vec();
    let sha1 = digest(&SHA1_FOR_LEGACY_USE_ONLY, der);
    let common = vec![
        (IS_ON_TOKEN, vec![1]),
        (IS_PRIVATE, vec![0]),
        (IS_MODIFIABLE, vec![1]),
        (LABEL, fields.subject.to_string().into_bytes()),
        (ISSUER, fields.issuer.to_der().ok()?),
        (SERIAL_NUMBER, fields.serial_number.to_der().ok()?),
    ];
    let certificate = vec![
        (CLASS, number(CERTIFICATE_CLASS)),
        (CERTIFICATE_TYPE, number(0)),
        (VALUE, der.to_vec()),
        (SUBJECT, fields.subject.to_der().ok()?),
        (ID, sha1.as_ref().to_vec()),
    ];
    let mut trust = vec![
        (CLASS, number(TRUST_CLASS)),
        (TRUST_FOR_SERVERS, number(TRUSTED_AUTHORITY)),
        (IS_STEP_UP, vec![0]),
        (SHA1_HASH, sha1.as_ref().to_vec()),
        (MD5_HASH, Md5::digest(der).to_vec()),
    ];
    trust.extend(TRUST_FOR_OTHERS.map(|purpose| (purpose, number(MUST_VERIFY))));
    Some([certificate, trust].map(|own| [common.clone(), own].concat()))
}
