//! The files in `deploy/`, and `attach`. Each Python program builds its own network out of namespaces.

mod action;
mod attach;
mod claims;
mod install;
mod lab;
mod manifests;

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::*;

const LAB_TOOLS: &str = "/opt/outgate-test-lab";

fn in_the_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn release() -> PathBuf {
    let path = in_the_project("target/test-release");
    assert!(path.join("from-git").exists(), "there is no {}; run tests/build-release", path.display());
    path
}

/// Runs a program of this folder in new namespaces, which have no route out and end with it.
fn run_in_namespaces(program: &str) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    let here = in_the_project("tests/blackbox/deploying");
    let ran = Command::new("unshare")
        .args(["--mount", "--net", "--pid", "--uts", "--fork", "--mount-proc", "--kill-child"])
        .args(["/usr/bin/python3", "-B"])
        .arg(here.join(program))
        .current_dir(folder.path())
        .env_clear()
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .envs([
            ("HOME", folder.path()),
            ("OUTGATE", Path::new(OUTGATE)),
            ("RELEASE", &release()),
            ("DEPLOY", &in_the_project("deploy")),
            ("PYTHONPATH", &here.join("programs")),
        ])
        .output();
    Ran::from(ran.unwrap())
}

#[test]
#[ignore = "needs root, nftables, systemd-analyze, and tests/build-release"]
fn on_a_subnet_every_machine_passes_the_check_and_none_can_pass_as_another() {
    run_in_namespaces("programs/subnet.py").exits(0);
}
