//! The four shapes in which attestations come, each read as Sigstore bundles.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value, json};
use sigstore_verify::types::{Bundle, SignatureContent};

use crate::Hash;

const SLSA_PROVENANCE: [&str; 2] = ["https://slsa.dev/provenance/v1", "https://slsa.dev/provenance/v0.2"];

pub(super) struct Attestation {
    pub(super) bundle: Bundle,
    /// `None` for a plain signature of a file.
    pub(super) statement: Option<Statement>,
}

#[derive(Deserialize)]
pub(super) struct Statement {
    #[serde(rename = "predicateType")]
    pub(super) predicate_type: String,
    subject: Vec<Subject>,
}

#[derive(Deserialize)]
struct Subject {
    #[serde(default)]
    name: String,
    digest: HashMap<String, String>,
}

impl Statement {
    pub(super) fn is_provenance(&self) -> bool {
        // PEP 740's own type is a page of the index's documentation, known here by how it ends.
        let is_publication = self.predicate_type.starts_with("https://docs.")
            && self.predicate_type.ends_with("/attestations/publish/v1");
        is_publication || SLSA_PROVENANCE.contains(&self.predicate_type.as_str())
    }

    pub(super) fn names(&self) -> impl Iterator<Item = String> {
        self.subject.iter().map(|subject| subject.name.clone())
    }

    pub(super) fn check_algorithm(&self, hash: &Hash) -> Result<(), String> {
        let mut used = self.subject.iter().flat_map(|subject| subject.digest.keys());
        match used.clone().next().filter(|_| !used.any(|name| name == hash.algorithm.name())) {
            Some(other) => Err(format!("it knows its file by {other}; give that digest, or the file")),
            None => Ok(()),
        }
    }

    pub(super) fn names_for(&self, hash: &Hash) -> Vec<&str> {
        let is_it = |subject: &&Subject| {
            subject
                .digest
                .get(hash.algorithm.name())
                .is_some_and(|digits| digits.eq_ignore_ascii_case(&hash.hex()))
        };
        self.subject.iter().filter(is_it).map(|subject| subject.name.as_str()).collect()
    }
}

pub(super) fn read(text: &str) -> Result<Vec<Attestation>, String> {
    let document: Value = serde_json::from_str(text).map_err(|error| format!("it is not JSON: {error}"))?;
    let each = |list: &'_ Value| list.as_array().cloned().ok_or("its attestations are not a list".to_owned());
    if let Some(groups) = document.get("attestation_bundles") {
        let groups =
            each(groups)?.iter().map(|group| each(&group["attestations"])).collect::<Result<Vec<_>, _>>()?;
        return groups.iter().flatten().map(from_pep_740).collect();
    }
    if let Some(list) = document.get("attestations") {
        // npm adds a record of publication, which its own key signs and no certificate.
        let is_slsa = |entry: &&Value| SLSA_PROVENANCE.iter().any(|known| entry["predicateType"] == *known);
        return each(list)?.iter().filter(is_slsa).map(|entry| of_provenance(&entry["bundle"])).collect();
    }
    match document.get("envelope") {
        Some(_) => from_pep_740(&document),
        None => from_bundle(text),
    }
    .map(|attestation| vec![attestation])
}

fn from_bundle(text: &str) -> Result<Attestation, String> {
    let bundle = Bundle::from_json(text).map_err(|error| format!("it is not a Sigstore bundle: {error}"))?;
    let statement = match &bundle.content {
        SignatureContent::DsseEnvelope(envelope) => Some(
            serde_json::from_slice(envelope.payload.as_bytes())
                .map_err(|error| format!("its statement is malformed: {error}"))?,
        ),
        _ => None,
    };
    Ok(Attestation { bundle, statement })
}

fn of_provenance(bundle: &Value) -> Result<Attestation, String> {
    let attestation = from_bundle(&bundle.to_string())?;
    match &attestation.statement {
        Some(statement) if statement.is_provenance() => Ok(attestation),
        Some(statement) => {
            Err(format!("its statement is of the type {}, which is not provenance", statement.predicate_type))
        }
        None => Err("it holds no statement".to_owned()),
    }
}

/// A PEP 740 attestation has the parts of a version 0.3 bundle, under other names.
fn from_pep_740(attestation: &Value) -> Result<Attestation, String> {
    if attestation["version"] != 1 {
        return Err(format!(
            "this Outgate reads PEP 740 attestations of version 1, not {}",
            attestation["version"]
        ));
    }
    let material = &attestation["verification_material"];
    let envelope = &attestation["envelope"];
    of_provenance(&json!({
        "mediaType": "application/vnd.dev.sigstore.bundle.v0.3+json",
        "verificationMaterial": {
            "certificate": { "rawBytes": material["certificate"] },
            "tlogEntries": material["transparency_entries"],
        },
        "dsseEnvelope": {
            "payloadType": "application/vnd.in-toto+json",
            "payload": envelope["statement"],
            "signatures": [{ "sig": envelope["signature"] }],
        },
    }))
}
