//! Tests of the binary, from outside. Every upstream is a server on loopback that the test starts.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a test fails by panicking")]

mod apis;
mod commands;
mod console;
mod deploying;
mod diagnostics;
mod dns;
mod evaluating;
mod evidence;
mod faults;
mod fence;
mod fetch;
mod first_policy;
mod integrity;
mod limits;
mod messages;
mod operating;
mod packages;
mod policy_tools;
mod processes;
mod proving;
mod real_clients;
mod run;
mod running;
mod support;
mod uploads;
