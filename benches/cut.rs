//! How long a stop takes to cut an open stream, under each fault: `cargo bench --bench cut`. It needs strace and python3.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "it shares the tests' helpers")]

#[allow(dead_code, unused_imports, reason = "it needs only some of the tests' helpers")]
#[path = "../tests/blackbox/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use support::faults::*;
use support::{Peer, Process};

const RUNS: usize = 5;
const TARGET: Duration = Duration::from_millis(100);
const NO_FAULT: Fault = Fault::new("no fault", |_, _| Box::new(()));

/// From just before `outgate stop` is started until the origin sees its connection end.
fn time_to_cut(fault: &Fault) -> Duration {
    let (world, up, script) = appliance_for_faults(fault);
    let (_tunnel, mut origin) = script.tunnel(up.from(STOPPED));
    origin.take(Peer::hello().len());
    let _under_way = (fault.begin)(&world, &up);
    let start = Instant::now();
    let mut stopping = Process::start(world.command("stop stopped"));
    origin.rest();
    let elapsed = start.elapsed();
    assert!(stopping.child.wait().unwrap().success());
    elapsed
}

fn main() {
    let faults = [
        NO_FAULT,
        LOCKED_DATABASE,
        MASS_EXPIRY,
        SLOW_DISK,
        HUNG_CREDENTIAL,
        HUNG_BROKER,
        JSON_BOMBS,
        SLOW_SCANS,
        DNS_FLOOD,
        LOST_TRACE,
        HUNG_CONTROL,
    ];
    println!("| Fault | Median, ms | Slowest of {RUNS}, ms | Within {TARGET:?} |\n|---|---|---|---|");
    for fault in &faults {
        let mut times = [(); RUNS].map(|()| time_to_cut(fault));
        times.sort();
        let [median, slowest] = [times[RUNS / 2], times[RUNS - 1]].map(|time| time.as_secs_f64() * 1000.0);
        let is_within = if times[RUNS - 1] <= TARGET { "yes" } else { "no" };
        println!("| {} | {median:.0} | {slowest:.0} | {is_within} |", fault.name);
    }
}
