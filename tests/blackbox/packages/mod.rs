//! The package broker and the commands under `pkg`.

mod adding;
mod apt;
mod clients;
mod conda;
mod gate;
mod go;
mod initialising;
mod maven;
mod more_clients;
mod pinning;
mod projects;
mod public_data;
mod python_indexes;
mod recording;
mod registries;
mod rules;
mod serving;
mod sharing;
mod store;

use std::fs;

use outgate_fixtures::{Reply, Response};
use outgate_trace::sha256_hex;
use serde_json::{Value, json};

use crate::support::*;

const PKG: &str = "pkg-broker";
const WHEEL: &str = "tidy-1.0.0-py3-none-any.whl";
/// For each ecosystem: the file at the mirror door, the file at the registry, and its contents.
const FILES: [(&str, &str, &str); 3] = [
    ("/cargo/crates/tidy/1.0.0/download", "/files/tidy-1.0.0.crate", "crate 1.0.0"),
    ("/pypi/files/tidy-1.0.0-py3-none-any.whl", "/packages/tidy-1.0.0-py3-none-any.whl", "wheel 1.0.0"),
    ("/npm/@scope/tidy/-/tidy-1.0.0.tgz", "/@scope/tidy/-/tidy-1.0.0.tgz", "tarball 1.0.0"),
];

/// Publishes 1.0.0 in 2020 and 2.0.0 in 2024 in each ecosystem, and pins the first.
fn stocked() -> World {
    stocked_at("2020-01-01T00:00:00Z")
}

fn stocked_at(first_published: &'static str) -> World {
    let mut world = World::new();
    for (version, time) in [("2.0.0", "2024-01-01T00:00:00Z"), ("1.0.0", first_published)] {
        let registry = &mut world.registry;
        registry.published = Some(time);
        let entry = json!({
            "name": "tidy",
            "vers": version,
            "deps": [{ "name": "dep" }],
            "features": { "std": [] },
        });
        let checksum = registry.add_crate(entry, format!("crate {version}").as_bytes());
        let wheel = registry.add_python_file(
            "tidy",
            &WHEEL.replace("1.0.0", version),
            format!("wheel {version}").as_bytes(),
        );
        registry.add_python_file("tidy", &format!("tidy-{version}.tar.gz"), b"source");
        let manifest = json!({
            "name": "@scope/tidy",
            "version": version,
            "bin": { "tidy": "cli.js" },
            "dependencies": { "dep": "^1" },
        });
        let integrity = registry.add_npm(manifest, format!("tarball {version}").as_bytes());

        world.write("Cargo.lock", format!("[[package]]\nname = 'tidy'\nversion = '{version}'\nsource = 'sparse+https://cargo.test/index/'\nchecksum = '{checksum}'"));
        world.write("requirements.txt", format!("Tidy==1.0 --hash=sha256:{wheel}"));
        // The lockfile's address leads to the canary, and must be ignored.
        let locked = json!({
            "version": version,
            "integrity": integrity,
            "resolved": "https://no.test/@scope/tidy/-/tidy-1.0.0.tgz",
        });
        world.write(
            "package-lock.json",
            json!({ "lockfileVersion": 3, "packages": { "node_modules/@scope/tidy": locked } }).to_string(),
        );
    }
    world
}

fn tables(keys: &str) -> String {
    format!(
        "[packages]\nlockfiles = ['Cargo.lock', 'requirements.txt', 'package-lock.json']\n{keys}\n{REGISTRIES}"
    )
}

fn fetches_of(world: &World, path: &str) -> usize {
    world.registry.origin.requests().iter().filter(|request| request.target == path).count()
}

/// With no lockfile.
fn recording(keys: &str) -> String {
    format!("[packages]\nunpinned = 'record'\n{keys}\n{REGISTRIES}")
}

fn verdict(response: &Response) -> String {
    match (response.status, response.header("outgate-reason")) {
        (_, Some(reason)) => reason.to_owned(),
        (200, None) => "served".to_owned(),
        (status, None) => status.to_string(),
    }
}
