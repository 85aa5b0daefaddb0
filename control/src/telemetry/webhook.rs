//! Announces questions and their answers, signed as the Standard Webhooks specification has it.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::Request;
use hyper::header::CONTENT_TYPE;
use outgate_net::ThreadPool;
use outgate_trace::{random_hex, to_json};
use parking_lot::Mutex;

use super::Deliveries;
use super::poster::HttpPoster;
use crate::supervisor::Current;

/// Past this a message is dropped. `approvals list` has every question either way.
const MAX_WAITING: u64 = 10_000;
/// Before each try.
const PAUSES: [Duration; 3] = [Duration::ZERO, Duration::from_secs(1), Duration::from_secs(4)];

pub(crate) struct Webhook {
    current: Current,
    /// Of one, so that an answer never overtakes its question.
    thread_pool: ThreadPool,
    poster: Arc<Mutex<HttpPoster>>,
    deliveries: Arc<Mutex<Deliveries>>,
}

impl Webhook {
    pub(crate) fn new(current: Current) -> Self {
        Self { current, thread_pool: ThreadPool::new(1), poster: Arc::default(), deliveries: Arc::default() }
    }

    pub(crate) fn announce(&self, message: &serde_json::Value) {
        if self.current.policy().approvals.webhook.is_none() {
            return;
        }
        let mut deliveries = self.deliveries.lock();
        let room = (deliveries.waiting < MAX_WAITING).then(|| to_json(message).ok().zip(random_hex(12).ok()));
        let Some((body, id)) = room.flatten() else { return deliveries.dropped += 1 };
        deliveries.waiting += 1;
        let current = self.current.clone();
        let poster = self.poster.clone();
        let deliveries = self.deliveries.clone();
        self.thread_pool.run(move || {
            let attempt = |pause| {
                std::thread::sleep(pause);
                post(&mut poster.lock(), &current, &format!("msg_{id}"), &body)
                    .inspect_err(|_| deliveries.lock().failed_attempts += 1)
            };
            let [first, later @ ..] = PAUSES;
            let posted =
                later.into_iter().fold(attempt(first), |posted, pause| posted.or_else(|_| attempt(pause)));
            let mut deliveries = deliveries.lock();
            deliveries.waiting -= 1;
            *(if posted.is_ok() { &mut deliveries.delivered } else { &mut deliveries.dropped }) += 1;
            posted
                .err()
                .inspect(|error| tracing::warn!("a message for approvals.webhook was dropped: {error:#}"));
        });
    }

    pub(crate) fn deliveries(&self) -> Deliveries {
        *self.deliveries.lock()
    }

    pub(crate) fn drain(&self, deadline: Instant) {
        while self.deliveries().waiting > 0 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

fn post(poster: &mut HttpPoster, current: &Current, id: &str, body: &str) -> Result<()> {
    let in_force = current.get();
    let webhook = in_force.terms.policy.approvals.webhook.as_ref().context("the policy no longer has it")?;
    let secret = webhook.credential.as_ref().and_then(|credential| in_force.secrets.value(credential));
    let time = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
    let head = Request::builder()
        .header(CONTENT_TYPE, "application/json")
        .header("webhook-id", id)
        .header("webhook-timestamp", time)
        .header(
            "webhook-signature",
            sign(secret.context("its credential is gone")?, &format!("{id}.{time}.{body}")),
        );
    let status = poster.post(&in_force, &webhook.url, head, body.into())?;
    ensure!(status.is_success(), "it answered {status}");
    Ok(())
}

/// A secret in the specification's own form stands for the bytes that it encodes.
fn sign(secret: &str, message: &str) -> String {
    let decoded = secret.strip_prefix("whsec_").and_then(|encoded| STANDARD.decode(encoded).ok());
    let key = hmac::Key::new(hmac::HMAC_SHA256, decoded.as_deref().unwrap_or(secret.as_bytes()));
    format!("v1,{}", STANDARD.encode(hmac::sign(&key, message.as_bytes())))
}
