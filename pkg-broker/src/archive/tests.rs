use std::io::{Cursor, Write};

use outgate_policy::Ecosystem;

use super::*;
use crate::ecosystem::go::go_module_hash;
use crate::naming::FileId;

fn tar_gz(files: &[(&str, &str)]) -> Vec<u8> {
    let mut builder =
        tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
    for (path, text) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        builder.append_data(&mut header, path, text.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap().finish().unwrap()
}

fn zip_of(files: &[(&str, &str)]) -> Vec<u8> {
    let mut zip = ::zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (path, text) in files {
        zip.start_file(*path, ::zip::write::SimpleFileOptions::default()).unwrap();
        zip.write_all(text.as_bytes()).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

fn scripts(ecosystem: Ecosystem, bytes: &[u8]) -> Vec<String> {
    install_scripts(&FileId::new(ecosystem, "a", "1.0.0", ""), std::io::Cursor::new(bytes))
}

#[test]
fn npm_scripts_are_found_wherever_npm_would_run_them() {
    let quiet = r#"{"scripts":{"test":"x"}}"#;
    let loud = r#"{"scripts":{"postinstall":"x"}}"#;
    for (other, expected) in [
        (("package/docs/package.json", loud), &[][..]),
        (("package/package.json", loud), &["postinstall"]),
        (("package/node_modules/@s/b/package.json", loud), &["postinstall"]),
        (("package/binding.gyp", ""), &["binding.gyp"]),
        (("package/package.json", "{"), &["uninspected"]),
    ] {
        assert_eq!(
            scripts(Ecosystem::Npm, &tar_gz(&[("package/package.json", quiet), other])),
            expected,
            "{other:?}"
        );
    }
}

#[test]
fn a_build_script_counts_as_its_manifest_says() {
    for (setting, file, expected) in [
        ("", "a/build.rs", 1),
        ("", "a/src/build.rs", 0),
        ("build = false", "a/build.rs", 0),
        ("build = 'x.rs'", "a/x.rs", 1),
    ] {
        let packed = tar_gz(&[("a/Cargo.toml", &format!("[package]\n{setting}")), (file, "")]);
        assert_eq!(scripts(Ecosystem::Cargo, &packed), vec!["build.rs"; expected], "{setting} {file}");
    }
}

#[test]
fn what_passes_a_bound_or_breaks_off_is_uninspected() {
    let huge = tar_gz(&[("package/package.json", &format!("{{{}}}", " ".repeat(MAX_MANIFEST.0 as usize)))]);
    let whole = tar_gz(&[("package/package.json", "{}")]);
    for bytes in [&huge[..], &whole[..whole.len() / 2], b"no archive"] {
        assert_eq!(scripts(Ecosystem::Npm, bytes), ["uninspected"]);
    }
}

#[test]
fn a_modules_hash_covers_names_and_contents_but_not_their_order() {
    let hash = |files: &[(&str, &str)]| go_module_hash(Cursor::new(zip_of(files))).unwrap();
    let a = ("m@v1/a.go", "a");
    let b = ("m@v1/b.go", "b");
    assert_eq!(hash(&[a, b]), hash(&[b, a]));
    assert_ne!(hash(&[a, b]), hash(&[a, ("m@v1/b.go", "c")]));
    assert_ne!(hash(&[a, b]), hash(&[a, ("m@v1/c.go", "b")]));
}

#[test]
fn a_second_entry_of_one_name_can_not_ride_along_in_a_module() {
    let mut bytes = zip_of(&[("m@v1/a.go", "hidden"), ("m@v1/b.go", "a")]);
    while let Some(at) = bytes.windows(4).position(|window| window == b"b.go") {
        bytes[at] = b'a';
    }
    assert!(go_module_hash(Cursor::new(bytes)).is_err());
}
