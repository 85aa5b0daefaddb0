//! Release to an S3 bucket. A key has the digest in it, so no release can replace other contents.

use std::error::Error;
use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder, AwsCredential, AwsCredentialProvider, Checksum};
use object_store::path::Path;
use object_store::{
    Attribute, Attributes, MultipartUpload, ObjectStore, RetryConfig, StaticCredentialProvider,
};
use outgate_net::{Dialler, HostNetworkConfig, Secrets, Vault};
use outgate_policy::{Bucket, BucketLogin, Credential, Policy, Refusal, WebIdentity};
use outgate_trace::LogError;
use tokio::runtime::Runtime;

use super::transport::Transport;
use super::web_identity::{TokenRefused, WebIdentityKeys};
use crate::ReleaseFile;
use crate::verified::Verified;

const SMALLEST_PART: u64 = 16 << 20;
const MAX_PARTS: u64 = 10_000;
const MAX_RETRIES: usize = 4;

pub(crate) struct Remote {
    bucket: Bucket,
    store: AmazonS3,
    secrets: Secrets,
    identity_keys: Option<Arc<WebIdentityKeys>>,
    runtime: Runtime,
}

impl Remote {
    pub(crate) fn new(
        policy: Arc<Policy>,
        bucket: Bucket,
        host_network: HostNetworkConfig,
        secrets: Secrets,
    ) -> io::Result<Self> {
        let value = |credential: &Credential| {
            let missing = || io::Error::other(format!("the credential `{}` is unavailable", credential.name));
            secrets.value(credential).ok_or_else(missing)
        };
        let dialler = Arc::new(Dialler::new(policy, host_network, Arc::new(Vault::new(secrets.clone()))));
        let mut identity_keys = None;
        // Given either, the client never asks a metadata service for keys.
        let keys: AwsCredentialProvider = match &bucket.login {
            BucketLogin::Keys { access_key, secret_key, session_token } => {
                Arc::new(StaticCredentialProvider::new(AwsCredential {
                    key_id: value(access_key)?.to_owned(),
                    secret_key: value(secret_key)?.to_owned(),
                    token: session_token.as_deref().map(value).transpose()?.map(str::to_owned),
                }))
            }
            BucketLogin::WebIdentity(WebIdentity { token, role_arn, sts }) => {
                let sts = Transport::new(dialler.clone(), sts.scheme, sts.destination.clone());
                identity_keys.insert(Arc::new(WebIdentityKeys::new(sts, role_arn, value(token)?))).clone()
            }
        };
        let builder = AmazonS3Builder::new()
            .with_credentials(keys)
            // A bucket with Object Lock takes nothing that has no checksum.
            .with_checksum_algorithm(Checksum::SHA256)
            .with_endpoint(format!("{}://{}", bucket.scheme, bucket.endpoint.authority(bucket.scheme)))
            .with_allow_http(true)
            .with_bucket_name(&bucket.name)
            .with_region(&bucket.region)
            .with_retry(RetryConfig {
                max_retries: MAX_RETRIES,
                retry_timeout: Duration::from_secs(300),
                ..Default::default()
            })
            .with_http_connector(Transport::new(dialler, bucket.scheme, bucket.endpoint.clone()));
        let store = builder.build().map_err(io::Error::other)?;
        Ok(Self {
            bucket,
            store,
            secrets,
            identity_keys,
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
        })
    }

    /// Returns the object's `s3://` address.
    pub(crate) fn release(&self, release_file: &ReleaseFile, contents: File) -> io::Result<String> {
        let Bucket { name, prefix, .. } = &self.bucket;
        let key = format!(
            "{prefix}{}/{}/{}",
            release_file.folders.join("/"),
            release_file.sha256,
            super::file_name(&release_file.name)
        );
        let sent = self.runtime.block_on(self.send(&key, release_file, contents));
        // A server's refusal may quote the request.
        let scrub =
            |text| self.identity_keys.iter().fold(self.secrets.scrub(text), |text, keys| keys.scrub(text));
        sent.map_err(|error| io::Error::other(scrub(explain(&*error))))?;
        Ok(format!("s3://{name}/{key}"))
    }

    /// The object appears only after the last byte has matched the digest.
    async fn send(
        &self,
        key: &str,
        release_file: &ReleaseFile,
        contents: File,
    ) -> Result<(), Box<dyn Error>> {
        let size = contents.metadata()?.len();
        let key = Path::parse(key)?;
        let part_size = SMALLEST_PART.max(size.div_ceil(MAX_PARTS));
        let mut contents = Verified::new(contents, Some(&release_file.sha256));
        let mut next_part = |limit| {
            let mut part = Vec::with_capacity(size.min(part_size) as usize);
            (&mut contents).take(limit).read_to_end(&mut part).map(|_| part)
        };
        // Whatever the file is, a browser that is sent to it must not run it.
        let attributes = Attributes::from_iter([
            (Attribute::ContentType, "application/octet-stream".to_owned()),
            (Attribute::Metadata("sha256".into()), release_file.sha256.clone()),
        ]);
        if size <= part_size {
            self.store.put_opts(&key, next_part(u64::MAX)?.into(), attributes.into()).await?;
            return Ok(());
        }
        let mut upload = self.store.put_multipart_opts(&key, attributes.into()).await?;
        let sent = send_parts(&mut *upload, || next_part(part_size)).await;
        if sent.is_err() {
            upload.abort().await.or_log("an unfinished upload to a bucket was not aborted");
        }
        sent
    }
}

/// The client's own text has the whole URL, its retries and the server's XML.
fn explain(error: &(dyn Error + 'static)) -> String {
    for cause in std::iter::successors(Some(error), |error| (*error).source()) {
        if let Some(refusal) = cause.downcast_ref::<Refusal>() {
            return refusal.message.clone();
        }
        if cause.is::<TokenRefused>() {
            return cause.to_string();
        }
    }
    let text = error.to_string();
    super::error_in(&text).map_or(text, |error| format!("the S3 server answered {error}"))
}

async fn send_parts(
    upload: &mut dyn MultipartUpload,
    mut next_part: impl FnMut() -> io::Result<Vec<u8>>,
) -> Result<(), Box<dyn Error>> {
    while let Some(part) = Some(next_part()?).filter(|part| !part.is_empty()) {
        upload.put_part(part.into()).await?;
    }
    Ok(upload.complete().await.map(drop)?)
}
