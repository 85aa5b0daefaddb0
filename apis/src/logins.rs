//! The tickets that an origin issues in the first step of a two-step login: Git LFS's batch API, and the bearer
//! tokens of a container registry.

use std::collections::BTreeMap;

use serde::Deserialize;
use url::Url;

/// How the path of Git LFS's batch API ends.
pub const LFS_BATCH: &str = "/info/lfs/objects/batch";

/// A transfer that an LFS server has told its client to make.
#[derive(Deserialize)]
pub struct LfsAction {
    pub href: String,
    #[serde(default)]
    pub header: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct Batch {
    objects: Vec<LfsObject>,
}

#[derive(Deserialize)]
struct LfsObject {
    actions: Option<BTreeMap<String, Option<LfsAction>>>,
}

#[derive(Deserialize)]
struct TokenResponse {
    token: Option<String>,
    access_token: Option<String>,
}

/// The actions in a response of the batch API.
pub fn lfs_actions(response: &[u8]) -> impl Iterator<Item = LfsAction> {
    let objects = serde_json::from_slice::<Batch>(response).into_iter().flat_map(|batch| batch.objects);
    objects.flat_map(|object| object.actions).flat_map(BTreeMap::into_values).flatten()
}

/// The token service that a `WWW-Authenticate: Bearer` challenge names.
pub fn realm(challenge: &str) -> Option<Url> {
    let (scheme, parameters) = challenge.split_once(' ')?;
    let (_, rest) = parameters.split_once("realm=\"").filter(|_| scheme.eq_ignore_ascii_case("bearer"))?;
    Url::parse(rest.split('"').next()?).ok()
}

/// The tokens in that service's response.
pub fn bearer_tokens(response: &[u8]) -> impl Iterator<Item = String> {
    serde_json::from_slice::<TokenResponse>(response)
        .into_iter()
        .flat_map(|read| [read.token, read.access_token])
        .flatten()
}
