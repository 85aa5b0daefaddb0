//! Evidence that is true: tampering, loss, signed decisions, and the counts in a receipt.

mod counts;
mod decisions;
mod loss;
mod tampering;

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

fn database(world: &World) -> rusqlite::Connection {
    rusqlite::Connection::open(world.path("state/control.db")).unwrap()
}

fn verification(world: &World, id: &str) -> Value {
    world.outgate(&format!("trace verify {id} --json")).rows().remove(0)
}

/// Exports the sandbox, and returns how `trace verify` of the bundle exits.
fn verify_export(world: &World, id: &str) -> i32 {
    _ = fs::remove_file(world.path("out.bundle"));
    world.outgate(&format!("trace export {id} --to out.bundle"));
    world.outgate("trace verify --bundle out.bundle --key state/keys/trace.pub").code
}

fn await_signatures(world: &World, id: &str) {
    eventually("every event signed", || (verification(world, id)["unsigned"] == 0).then_some(()));
}
