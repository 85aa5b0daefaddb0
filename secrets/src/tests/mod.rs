//! Every secret here is made up, and put together at run time so that no scanner flags this file.

mod encodings;
mod gitleaks;
mod passwords;
mod streams;
mod tokens;

use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::*;

fn rng() -> TestRng {
    TestRng::deterministic_rng(RngAlgorithm::ChaCha)
}

fn random(length: usize) -> String {
    "q7Zr2LmX9vB4nK6tW1cY8hD3".chars().cycle().take(length).collect()
}

fn token() -> String {
    format!("ghp_{}", random(36))
}

fn kinds(bytes: impl AsRef<[u8]>) -> Vec<String> {
    Detector::builtin().find(bytes.as_ref()).into_iter().map(|finding| finding.kind.into_owned()).collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed =
        flate2::GzBuilder::new().filename("a.txt").write(Vec::new(), flate2::Compression::default());
    packed.write_all(bytes).unwrap();
    packed.finish().unwrap()
}

fn percent_encoded(text: &str) -> String {
    text.bytes().map(|byte| format!("%{byte:02X}")).collect()
}
