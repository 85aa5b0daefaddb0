//! Small packages that real clients can install.

use std::io::{Cursor, Write};

use base64::Engine;
use outgate_trace::sha256_hex;

pub(crate) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(bytes).unwrap();
    packed.finish().unwrap()
}

pub(crate) fn tar_gz(files: &[(&str, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (path, text) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o755);
        builder.append_data(&mut header, path, text.as_bytes()).unwrap();
    }
    gzip(&builder.into_inner().unwrap())
}

pub(crate) fn zip_of(files: &[(&str, &str)]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (path, text) in files {
        zip.start_file(*path, zip::write::SimpleFileOptions::default()).unwrap();
        zip.write_all(text.as_bytes()).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

/// Its file name and its bytes.
pub(crate) fn wheel(name: &str, version: &str, requires: &[&str]) -> (String, Vec<u8>) {
    let requires: String = requires.iter().map(|line| format!("Requires-Dist: {line}\n")).collect();
    let info = |file: &str| format!("{name}-{version}.dist-info/{file}");
    let bytes = zip_of(&[
        (&format!("{name}.py"), &format!("version = '{version}'")),
        (&info("METADATA"), &format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}")),
        (&info("WHEEL"), "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"),
        (&info("RECORD"), ""),
    ]);
    (format!("{name}-{version}-py3-none-any.whl"), bytes)
}

/// The `h1:` hash of go.sum.
pub(crate) fn go_hash(files: &[(&str, &str)]) -> String {
    let mut files = files.to_vec();
    files.sort();
    let list: String =
        files.iter().map(|(name, text)| format!("{}  {name}\n", sha256_hex(text.as_bytes()))).collect();
    format!(
        "h1:{}",
        base64::engine::general_purpose::STANDARD.encode(hex::decode(sha256_hex(list.as_bytes())).unwrap())
    )
}
