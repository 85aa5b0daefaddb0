//! What an operator does to sandboxes, and what `control` tells the outside.

mod api;
mod approvals;
mod identity;
mod inside_run;
mod lifecycle;
mod many;
mod receipts;
mod reload;
mod stop;
mod telemetry;

use std::io::Read;

use outgate_fixtures::Connection;
use serde_json::{Value, json};

use crate::support::*;

fn is_cut(connection: &mut Connection) -> bool {
    let read = connection.read(&mut [0]);
    read.map_or_else(|error| error.kind() == std::io::ErrorKind::ConnectionReset, |count| count == 0)
}

/// Whether a byte still passes from the origin to the client.
fn still_carries((client, origin): &mut (Connection, Peer)) -> bool {
    origin.send("x");
    client.read(&mut [0]).is_ok_and(|count| count == 1)
}

/// Answers it while `request` waits. `words` has ID in the place of the question's.
fn answering<T: Send>(world: &World, words: &str, request: impl FnOnce() -> T + Send) -> (T, Value) {
    std::thread::scope(|scope| {
        let waiting = scope.spawn(request);
        let asked = question(world);
        world.outgate(&format!("approvals {}", words.replace("ID", asked["id"].as_str().unwrap()))).exits(0);
        (waiting.join().unwrap(), asked)
    })
}

#[test]
fn every_role_carries_the_last_step_through_any_restart() {
    let world = World::new();
    let policy = format!("{ALLOW_OK}[upload]");
    let mut up = world.up(&policy);
    up.put("/before", b"1");
    world.outgate("sandbox mark box build").exits(0);
    up.put("/built", b"2");
    up.crash("upload-broker");
    up.put("/restarted", b"3");
    world.outgate("sandbox mark box test").exits(0);
    up.crash("control");
    up.get("http://ok.test/");
    up.stop();
    world.outgate("sandbox mark box late").exits(2).says("is not running");
    world.up(&policy).put("/resumed", b"4");

    let steps: Vec<_> =
        world.outgate("artifacts list box --json").rows().iter().map(|row| row["step"].to_string()).collect();
    assert_eq!(steps, ["null", "\"build\"", "\"build\"", "\"test\""]);
    assert_eq!(world.event(FETCH, "allowed")["step"], "test");
    world.outgate(&format!("sandbox mark box {}", "x".repeat(257))).exits(2).says("256 bytes");
}
