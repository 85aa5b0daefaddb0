//! Ed25519 keys, in the PEM forms that OpenSSL reads and writes.

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

/// What precedes the 32 key bytes in an Ed25519 SubjectPublicKeyInfo.
const PUBLIC_KEY_PREFIX: [u8; 12] = [0x30, 0x2a, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x03, 0x21, 0x00];

/// Keeps a signature over one kind of document from being taken for one over another.
fn in_context(kind: &str, message: &[u8]) -> Vec<u8> {
    [format!("outgate {kind} v1\n").as_bytes(), message].concat()
}

/// The private key that signs heads and documents.
pub struct SigningKey(Ed25519KeyPair);

impl SigningKey {
    pub fn generate_pem() -> Result<String, &'static str> {
        let document = Ed25519KeyPair::generate().and_then(|key| key.to_pkcs8v1());
        Ok(to_pem("PRIVATE KEY", document.map_err(|_| "a key could not be generated")?.as_ref()))
    }

    pub fn from_pem(text: &str) -> Result<Self, &'static str> {
        let key = from_pem(text).and_then(|der| Ed25519KeyPair::from_pkcs8_maybe_unchecked(&der).ok());
        key.map(Self)
            .ok_or("this is not an Ed25519 private key; make one with `openssl genpkey -algorithm ed25519`")
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.0.public_key().as_ref().to_vec())
    }

    pub(crate) fn sign(&self, kind: &str, message: &[u8]) -> String {
        hex::encode(self.0.sign(&in_context(kind, message)))
    }
}

/// The key that verifies a [`SigningKey`]'s signatures.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PublicKey(Vec<u8>);

impl PublicKey {
    pub fn to_pem(&self) -> String {
        to_pem("PUBLIC KEY", &[&PUBLIC_KEY_PREFIX, self.0.as_slice()].concat())
    }

    pub(crate) fn signed(&self, kind: &str, message: &[u8], signature: &str) -> bool {
        let key = UnparsedPublicKey::new(&ED25519, &self.0);
        hex::decode(signature)
            .is_ok_and(|signature| key.verify(&in_context(kind, message), &signature).is_ok())
    }
}

/// Reads PEM or hex.
impl FromStr for PublicKey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let pem = || from_pem(text)?.strip_prefix(&PUBLIC_KEY_PREFIX).map(<[u8]>::to_vec);
        let bytes = hex::decode(text.trim()).ok().or_else(pem).filter(|bytes| bytes.len() == 32);
        bytes.map(Self).ok_or("this is not an Ed25519 public key; give it as PEM or as 64 hex digits")
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(&self.0))
    }
}

/// Both kinds of key fit on one line of 64 characters.
fn to_pem(label: &str, der: &[u8]) -> String {
    format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", STANDARD.encode(der))
}

fn from_pem(text: &str) -> Option<Vec<u8>> {
    let body: String = text.split("-----").nth(2)?.split_whitespace().collect();
    STANDARD.decode(body).ok()
}
