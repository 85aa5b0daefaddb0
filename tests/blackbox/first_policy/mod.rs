//! The way to a first policy: `run --learn`, `allow`, `run --ask` and the presets.

mod allow;
mod asking;
mod learning;
mod presets;

use outgate_fixtures::{Origin, Reply};
use serde_json::{Value, json};

use crate::support::*;
