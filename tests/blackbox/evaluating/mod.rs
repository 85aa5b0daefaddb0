//! What an evaluation uses: rules for each task, recording and replay, batches, and listeners with TLS.

mod batches;
mod episode;
mod hosted;
mod python;
mod replay;
mod task_rules;

use outgate_fixtures::{Reply, Response};
use serde_json::{Value, json};

use crate::support::*;

/// The body of a response that was served, or else the reason of its refusal.
fn outcome(response: Response) -> String {
    response.header("outgate-reason").map_or_else(|| response.text(), str::to_owned)
}
