//! Exchanges an OpenID token for a bucket's keys, with STS's AssumeRoleWithWebIdentity.
//!
//! The S3 client's own provider reads the token's file, which a confined worker can't, and puts the token in a URL.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::Request;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE};
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use object_store::client::HttpService;
use serde::Deserialize;
use tokio::sync::Mutex;

use super::transport::Transport;

/// Keys last an hour unless the role says otherwise, and never less than 15 minutes.
const RENEW_AFTER: Duration = Duration::from_secs(600);

pub(super) struct WebIdentityKeys {
    sts: Transport,
    /// The form that is sent. It has the token.
    form: String,
    current: Mutex<Option<(Arc<AwsCredential>, Instant)>>,
}

#[derive(Deserialize)]
struct Response {
    #[serde(rename = "AssumeRoleWithWebIdentityResult")]
    result: AssumedRole,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AssumedRole {
    credentials: Keys,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Keys {
    access_key_id: String,
    secret_access_key: String,
    session_token: String,
}

/// STS has answered, and gave no keys.
#[derive(Debug)]
pub(super) struct TokenRefused(pub(super) String);

impl WebIdentityKeys {
    pub(super) fn new(sts: Transport, role_arn: &str, token: &str) -> Self {
        let fields = [
            ("Action", "AssumeRoleWithWebIdentity"),
            ("Version", "2011-06-15"),
            ("RoleArn", role_arn),
            ("RoleSessionName", "outgate"),
            ("WebIdentityToken", token),
        ];
        let form = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
        Self { sts, form, current: Mutex::default() }
    }

    /// `text` without the keys, which a server's refusal may quote.
    pub(super) fn scrub(&self, text: String) -> String {
        let Some((keys, _)) = self.current.try_lock().ok().and_then(|current| current.clone()) else {
            return text;
        };
        let secrets = [&keys.secret_key].into_iter().chain(&keys.token).filter(|secret| !secret.is_empty());
        secrets.fold(text, |text, secret| text.replace(secret, "***"))
    }

    async fn exchange(&self) -> Result<AwsCredential, Box<dyn Error + Send + Sync>> {
        let request = Request::post("/")
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
            .header(CONTENT_LENGTH, self.form.len())
            .body(self.form.clone().into())?;
        let (head, body) = self.sts.call(request).await?.into_parts();
        let body = body.bytes().await?;
        if !head.status.is_success() {
            let why = super::error_in(&String::from_utf8_lossy(&body)).unwrap_or(head.status.to_string());
            return Err(TokenRefused(why).into());
        }
        // The parser's own message could quote a key.
        let unreadable = |_| TokenRefused("with something other than keys".to_owned());
        let keys =
            quick_xml::de::from_reader::<_, Response>(&body[..]).map_err(unreadable)?.result.credentials;
        Ok(AwsCredential {
            key_id: keys.access_key_id,
            secret_key: keys.secret_access_key,
            token: Some(keys.session_token),
        })
    }
}

#[async_trait::async_trait]
impl CredentialProvider for WebIdentityKeys {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut current = self.current.lock().await;
        if let Some((keys, _)) = current.as_ref().filter(|(_, made)| made.elapsed() < RENEW_AFTER) {
            return Ok(keys.clone());
        }
        let keys =
            self.exchange().await.map_err(|source| object_store::Error::Generic { store: "STS", source })?;
        Ok(current.insert((Arc::new(keys), Instant::now())).0.clone())
    }
}

impl fmt::Debug for WebIdentityKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "keys from {:?}", self.sts)
    }
}

impl fmt::Display for TokenRefused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the token was not exchanged for keys: STS answered {}", self.0)
    }
}

impl Error for TokenRefused {}
