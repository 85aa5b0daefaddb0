//! Metrics, trace shipping and the webhook. Each sender has a thread of its own, so nothing waits for a recipient.

mod metrics;
mod otlp;
pub(crate) mod poster;
mod shipper;
mod webhook;

use serde::{Deserialize, Serialize};

pub use self::metrics::METRICS_TYPE;
pub(crate) use self::metrics::metrics;
pub(crate) use self::shipper::Shipper;
pub(crate) use self::webhook::Webhook;

/// Of events for the collector, and of messages for the webhook.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Deliveries {
    pub(crate) delivered: u64,
    pub(crate) waiting: u64,
    pub(crate) dropped: u64,
    pub(crate) failed_attempts: u64,
}
