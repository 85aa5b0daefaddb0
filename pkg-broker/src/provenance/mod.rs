//! Checks Sigstore signatures, offline. This is the one module that uses sigstore-verify.
//!
//! The library proves who signed which digest. Whether that signer is the expected one, and what the
//! statement claims, is checked here.

mod document;

use std::fs::File;
use std::io::Seek;

use serde::Serialize;
use sigstore_verify::trust_root::{self, SIGSTORE_PRODUCTION_TRUSTED_ROOT};
use sigstore_verify::types::{ArtifactDigest, Bundle, HashAlgorithm};
use sigstore_verify::{VerificationPolicy, VerificationResult, Verifier};

use self::document::{Attestation, Statement};
use crate::Hash;
use crate::ecosystem::adapter;
use crate::hash::Algorithm;
use crate::naming::FileId;

const GITHUB_ISSUER: &str = "https://token.actions.githubusercontent.com";

/// The Sigstore roots that signatures are verified against.
pub struct TrustedRoot(Verifier);

/// What a signature must be of.
#[derive(Clone, Copy)]
pub enum Signed<'a> {
    File(&'a File),
    Digest(&'a Hash),
}

/// The identity that a signature must have.
#[derive(Debug, Clone, Copy)]
pub enum Signer<'a> {
    Identity {
        identity: &'a str,
        issuer: &'a str,
    },
    /// Any workflow of this repository.
    Repository(&'a str),
    Anyone,
}

/// What a valid signature says.
#[derive(Debug, Clone, Serialize)]
pub struct Attested {
    pub identity: Option<String>,
    pub issuer: Option<String>,
    pub repository: Option<String>,
    pub commit: Option<String>,
    pub predicate_type: Option<String>,
    /// The names that its statement gives to what was signed.
    pub subjects: Vec<String>,
}

impl TrustedRoot {
    /// With no `json`, Sigstore's public root as this build knows it.
    pub fn new(json: Option<&str>) -> Result<Self, String> {
        let invalid =
            |error: &dyn std::fmt::Display| format!("it is not a valid Sigstore trusted root: {error}");
        let root = trust_root::TrustedRoot::from_json(json.unwrap_or(SIGSTORE_PRODUCTION_TRUSTED_ROOT));
        Verifier::new(&root.map_err(|error| invalid(&error))?).map(Self).map_err(|error| invalid(&error))
    }

    /// `document` is a Sigstore bundle, a PEP 740 attestation or provenance object, or npm's list of
    /// attestations. All of its signatures must be valid, and one must be `signer`'s.
    pub fn verify(&self, document: &str, signed: Signed<'_>, signer: Signer<'_>) -> Result<Attested, String> {
        self.verify_all(&document::read(document)?, signed, signer)?
            .ok_or("it holds no provenance".to_owned())
    }

    /// `None` if `document` holds no provenance. It must also name `package`, or an honest signature
    /// of the same bytes under another name would do.
    pub(crate) fn verify_package(
        &self,
        document: &str,
        package: &FileId,
        digest: &Hash,
        signer: Signer<'_>,
    ) -> Result<Option<Attested>, String> {
        let attestations = document::read(document)?;
        for attestation in &attestations {
            let statement = attestation.statement.as_ref().filter(|statement| statement.is_provenance());
            let names = statement.ok_or("it is not a statement of provenance")?.names_for(digest);
            if !names.iter().any(|name| adapter(package.ecosystem).is_attested_subject(package, name)) {
                return Err(match names.first() {
                    Some(name) => format!("it is about {name}"),
                    None => "it is about a file with another hash".to_owned(),
                });
            }
        }
        self.verify_all(&attestations, Signed::Digest(digest), signer)
    }

    fn verify_all(
        &self,
        all: &[Attestation],
        signed: Signed<'_>,
        signer: Signer<'_>,
    ) -> Result<Option<Attested>, String> {
        let verify = |attestation: &Attestation| {
            if let (Signed::Digest(hash), Some(statement)) = (signed, &attestation.statement) {
                statement.check_algorithm(hash)?;
            }
            self.check(&attestation.bundle, signed)
                .map(|result| attested(&result, attestation.statement.as_ref()))
        };
        let valid = all.iter().map(verify).collect::<Result<Vec<_>, _>>()?;
        let mut verdicts = valid.into_iter().map(|attested| signer.check(&attested).map(|()| attested));
        let first = verdicts.next();
        first
            .map(|first| verdicts.fold(first, |best, next| best.or_else(|why| next.or(Err(why)))))
            .transpose()
    }

    fn check(&self, bundle: &Bundle, signed: Signed<'_>) -> Result<VerificationResult, String> {
        let policy = VerificationPolicy::any_identity();
        let result = match signed {
            Signed::File(mut file) => {
                file.rewind().map_err(|error| error.to_string())?;
                self.0.verify_reader(file, bundle, &policy)
            }
            Signed::Digest(hash) => {
                let algorithm = match hash.algorithm {
                    Algorithm::Sha256 => HashAlgorithm::Sha2256,
                    Algorithm::Sha384 => HashAlgorithm::Sha2384,
                    Algorithm::Sha512 => HashAlgorithm::Sha2512,
                    _ => return Err("Sigstore signs only SHA-256, SHA-384 and SHA-512 digests".to_owned()),
                };
                let digest =
                    ArtifactDigest::new(algorithm, hash.bytes.clone()).map_err(|error| error.to_string())?;
                self.0.verify(digest, bundle, &policy)
            }
        };
        result.map_err(|error| error.to_string())
    }
}

/// The repository comes from the certificate. The statement's own word on it is the signer's to choose.
fn attested(result: &VerificationResult, statement: Option<&Statement>) -> Attested {
    let claims = result.certificate().map(|certificate| certificate.ci_claims.clone()).unwrap_or_default();
    // Certificates from before 2023 have only GitHub's own field.
    let older =
        claims.deprecated_github.workflow_repository.filter(|_| result.issuer() == Some(GITHUB_ISSUER));
    Attested {
        identity: result.identity().map(|identity| identity.as_str().to_owned()),
        issuer: result.issuer().map(str::to_owned),
        repository: claims.source_repository_uri.or(older.map(|name| format!("https://github.com/{name}"))),
        commit: claims.source_repository_digest.or(claims.deprecated_github.workflow_sha),
        predicate_type: statement.map(|statement| statement.predicate_type.clone()),
        subjects: statement.into_iter().flat_map(Statement::names).collect(),
    }
}

impl Signer<'_> {
    fn check(self, attested: &Attested) -> Result<(), String> {
        let compare =
            |what: &str, found: &Option<String>, expected: &str, plain: fn(&str) -> String| match found {
                Some(found) if plain(found) == plain(expected) => Ok(()),
                Some(found) => Err(format!("its {what} is {found}, not {expected}")),
                None => Err(format!("its certificate names no {what}")),
            };
        match self {
            Self::Identity { identity, issuer } => {
                compare("identity", &attested.identity, identity, str::to_owned)
                    .and_then(|()| compare("issuer", &attested.issuer, issuer, str::to_owned))
            }
            Self::Repository(repository) => compare("repository", &attested.repository, repository, |url| {
                url.trim_start_matches("git+")
                    .trim_end_matches('/')
                    .trim_end_matches(".git")
                    .to_ascii_lowercase()
            }),
            Self::Anyone => Ok(()),
        }
    }
}
