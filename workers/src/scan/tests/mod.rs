//! Every key here is made up, and put together at run time so that no scanner flags this file.

mod archives;
mod secret_text;

use std::io::{Cursor, Seek, Write};

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use zip::CompressionMethod::{Deflated, Stored};
use zip::write::SimpleFileOptions;

use super::*;

fn random(length: usize) -> String {
    "q7Zr2LmX9vB4nK6tW1cY8hD3".chars().cycle().take(length).collect()
}

fn token() -> String {
    format!("ghp_{}", random(36))
}

fn scanner(tables: &str) -> Scanner {
    Scanner::new(Arc::new(Policy::parse(&format!("version = 1\n{tables}")).unwrap()))
}

fn contents(bytes: &[u8]) -> Contents {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    Contents::new(file).unwrap()
}

fn subject(name: &str) -> Subject {
    Subject { name: name.into(), profile: "default".into(), kind: "artifacts".into(), sha256: None }
}

fn scan_under(tables: &str, bytes: impl AsRef<[u8]>) -> Report {
    scanner(tables).scan(&subject("file"), &contents(bytes.as_ref()), None)
}

fn scan(bytes: impl AsRef<[u8]>) -> Report {
    scan_under("", bytes)
}

fn found(report: &Report) -> Vec<String> {
    report.findings.iter().map(|finding| format!("{} at {}", finding.rule, finding.place)).collect()
}

#[track_caller]
fn assert_uninspected(report: Report, why: &str) {
    assert_eq!(report.verdict(), Verdict::Uninspected, "{report:?}");
    assert!(report.gaps.iter().any(|gap| gap.why.contains(why)), "{report:?}");
}

fn redacted(text: &str) -> String {
    let mut out = tempfile::tempfile().unwrap();
    scanner("").redact(&subject("file"), &contents(text.as_bytes()), out.try_clone().unwrap()).unwrap();
    out.rewind().unwrap();
    io::read_to_string(out).unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(bytes).unwrap();
    packed.finish().unwrap()
}

fn tar_of(members: &[(tar::EntryType, &str, &[u8])]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (kind, name, bytes) in members {
        let mut header = tar::Header::new_ustar();
        header.set_entry_type(*kind);
        header.set_size(bytes.len() as u64);
        builder.append_data(&mut header, name, *bytes).unwrap();
    }
    builder.into_inner().unwrap()
}

fn tar_with(name: &str, bytes: &[u8]) -> Vec<u8> {
    tar_of(&[(tar::EntryType::Regular, name, bytes)])
}

fn zip_of(method: zip::CompressionMethod, members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in members {
        zip.start_file(*name, SimpleFileOptions::default().compression_method(method)).unwrap();
        zip.write_all(bytes).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

/// Long enough to be compressed, so that the token is not there to be read as it is.
fn config() -> Vec<u8> {
    format!("{}key = {}\n", "# padding\n".repeat(20), token()).into_bytes()
}

fn replaced(bytes: &[u8], old: &[u8], new: &[u8]) -> Vec<u8> {
    let mut changed = bytes.to_vec();
    for at in memchr::memmem::find_iter(bytes, old) {
        changed[at..at + new.len()].copy_from_slice(new);
    }
    changed
}

fn pem() -> String {
    let lines: String = (0..5).map(|_| random(64) + "\n").collect();
    format!("-----BEGIN RSA {0}-----\n{lines}-----END RSA {0}-----\n", "PRIVATE KEY")
}
