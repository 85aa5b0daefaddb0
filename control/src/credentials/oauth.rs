//! Gets an access token from an OAuth server, with the client's credentials or a refresh token (RFC 6749).

use std::fs::{File, TryLockError};
use std::io::{Read, Seek, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http_body_util::{BodyExt, Limited};
use hyper::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use hyper::{Request, StatusCode};
use outgate_net::{Dialler, Vault};
use outgate_policy::{Credential, OauthClient, SecretSource, decode_text};
use serde_json::Value;
use url::form_urlencoded;

use super::renewal::Inputs;
use crate::telemetry::poster;

const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_RESPONSE_BYTES: usize = 256 << 10;

/// A value that has just been made.
pub(super) struct Token {
    pub(super) secret: String,
    pub(super) lifetime: Option<Duration>,
}

/// `replaced` holds the refresh token that a response gave, where that is not in a file. It is set even if this fails.
///
/// Many servers let a refresh token be used once. So its file is locked meanwhile, and gets the next one.
pub(super) fn fetch_token(
    client: &OauthClient,
    inputs: &Inputs,
    replaced: &mut Option<String>,
) -> Result<Token, String> {
    let value = |part: &Credential| {
        inputs
            .secrets
            .value(part)
            .map(str::to_owned)
            .ok_or(format!("the credential `{}` has no value", part.name))
    };
    let secret = client.client_secret.as_ref().map(value).transpose()?;
    let in_file = client.refresh_token.as_ref().filter(|_| replaced.is_none());
    let mut stored = in_file.and_then(|part| TokenFile::lock(part, inputs)).transpose()?;
    let refresh_token = match (&*replaced, &stored) {
        (Some(token), _) => Some(token.to_owned()),
        (None, Some(stored)) => Some(stored.token.clone()),
        (None, None) => client.refresh_token.as_ref().map(value).transpose()?,
    };
    // The caller may be on a runtime of its own.
    let ask = || exchange(client, inputs, secret.as_deref(), refresh_token.as_deref());
    let response = std::thread::scope(|scope| scope.spawn(ask).join())
        .map_err(|_| "the request failed".to_owned())??;

    let next = response["refresh_token"]
        .as_str()
        .filter(|next| refresh_token.as_deref().is_some_and(|used| used != *next));
    let unsaved = next.filter(|next| stored.as_mut().is_none_or(|stored| stored.replace(next).is_err()));
    if unsaved.is_some() && replaced.is_none() {
        tracing::warn!(
            "the OAuth server replaced the refresh token; to keep it beyond this run, hold it in a writable from_file"
        );
    }
    *replaced = unsaved.map(str::to_owned).or(replaced.take());
    let seconds = response["expires_in"].as_f64().or_else(|| response["expires_in"].as_str()?.parse().ok());
    Ok(Token {
        secret: response["access_token"]
            .as_str()
            .ok_or("its server's response has no access_token")?
            .to_owned(),
        lifetime: seconds
            .filter(|seconds| *seconds > 0.0)
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()),
    })
}

/// A refresh token's file, locked against other runs.
struct TokenFile {
    file: File,
    token: String,
}

impl TokenFile {
    /// `None` unless the token is in a plain file that can be written.
    fn lock(credential: &Credential, inputs: &Inputs) -> Option<Result<Self, String>> {
        let SecretSource::File(path) = &credential.source else { return None };
        let path = Some(inputs.folder.join(path)).filter(|path| path.is_file())?;
        let mut file = File::options().read(true).write(true).open(path).ok()?;
        let deadline = Instant::now() + 2 * TIMEOUT;
        while let Err(TryLockError::WouldBlock) = file.try_lock() {
            if Instant::now() > deadline {
                return Some(Err(format!("another process keeps the file of `{}` locked", credential.name)));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok()?;
        Some(Ok(Self { file, token: decode_text(&bytes).trim().to_owned() }))
    }

    /// In place, since a running sandbox has this very file hidden.
    fn replace(&mut self, token: &str) -> std::io::Result<()> {
        self.file.rewind()?;
        self.file.write_all(format!("{token}\n").as_bytes())?;
        self.file.set_len(token.len() as u64 + 1)?;
        self.file.sync_all()
    }
}

fn exchange(
    client: &OauthClient,
    inputs: &Inputs,
    secret: Option<&str>,
    refresh_token: Option<&str>,
) -> Result<Value, String> {
    let vault = Arc::new(Vault::new(inputs.secrets.clone()));
    let dialler = Dialler::new(inputs.policy.clone(), inputs.host_network.clone(), vault);
    let ask = async |basic: Option<&str>| {
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.append_pair(
            "grant_type",
            if refresh_token.is_some() { "refresh_token" } else { "client_credentials" },
        );
        form.extend_pairs(refresh_token.map(|token| ("refresh_token", token))).extend_pairs(&client.fields);
        let mut head = Request::builder()
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
            .header(ACCEPT, "application/json");
        if let Some(secret) = basic {
            let pair = [&client.client_id, secret]
                .map(|part| String::from_iter(form_urlencoded::byte_serialize(part.as_bytes())));
            head = head.header(AUTHORIZATION, format!("Basic {}", STANDARD.encode(pair.join(":"))));
        } else {
            form.append_pair("client_id", &client.client_id)
                .extend_pairs(secret.map(|secret| ("client_secret", secret)));
        }
        let (response, _connection) = poster::send(&dialler, &client.token_url, head, form.finish().into())
            .await
            .map_err(|error| error.to_string())?;
        let status = response.status();
        let body = Limited::new(response.into_body(), MAX_RESPONSE_BYTES)
            .collect()
            .await
            .map_err(|error| error.to_string())?;
        Ok::<_, String>((status, serde_json::from_slice::<Value>(&body.to_bytes()).unwrap_or_default()))
    };
    let both_ways = async {
        let (status, response) = ask(secret).await?;
        // The standard has every server take the secret in a header, and many take it only in the form.
        let is_refused = status.is_client_error() || response["error"].is_string();
        let may_want_form = secret.is_some()
            && response["error"] != "invalid_grant"
            && status != StatusCode::TOO_MANY_REQUESTS;
        if is_refused && may_want_form { ask(None).await } else { Ok((status, response)) }
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| error.to_string())?;
    let answered = runtime.block_on(async { tokio::time::timeout(TIMEOUT, both_ways).await });
    let host = &client.token_url.destination.host;
    let (status, response) = answered.map_err(|_| format!("{host} did not answer in {TIMEOUT:?}"))??;
    // Its description may quote a secret, so only the standard's own codes are shown.
    let is_code = |code: &&str| {
        ["invalid_", "unauthorized_", "unsupported_", "access_"].iter().any(|start| code.starts_with(start))
            && code.len() <= 24
            && code.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
    };
    match response["error"].as_str().filter(is_code) {
        Some(code) => Err(format!("{host} answered {code}")),
        None if status.is_success() => Ok(response),
        None => Err(format!("{host} answered {status}")),
    }
}
