//! The secret detector's speed on one core, for a request's body: `cargo bench --bench detector -- FOLDER`.
//!
//! FOLDER has the ordinary text, such as the sources that `cargo vendor` writes.

use std::error::Error;
use std::fs;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outgate_secrets::{Detector, StreamScan};

const SAMPLE_BYTES: usize = 64 << 20;
/// A TLS record, which is how a body arrives.
const PIECE_BYTES: usize = 16 << 10;
/// Larger source files are generated tables, and would be most of the sample.
const LARGEST_FILE: u64 = 128 << 10;
const RUNS: usize = 7;

fn main() -> Result<(), Box<dyn Error>> {
    let folder =
        std::env::args().skip(1).find(|word| !word.starts_with('-')).ok_or("name a folder of sources")?;
    let started = Instant::now();
    Detector::builtin().find(b"https://docs.test/a/page");
    println!("first use: {:.2?}", started.elapsed());

    let source = files(Path::new(&folder), "rs")?;
    let prose = files(Path::new(&folder), "md")?;
    let mut random = vec![0; SAMPLE_BYTES / 4];
    aws_lc_rs::rand::fill(&mut random).map_err(|_| "no random bytes")?;
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    packed.write_all(&source)?;
    let samples = [
        ("Markdown", prose),
        ("Rust in a JSON string", serde_json::to_vec(&String::from_utf8_lossy(&source))?),
        ("Rust", source),
        ("gzipped Rust", packed.finish()?),
        ("base64 of random bytes", STANDARD.encode(&random).into_bytes()),
        ("random bytes", random),
    ];
    println!("{:24} {:>6} {:>6}", "", "MiB", "MiB/s");
    for (name, bytes) in samples {
        let mib = bytes.len() as f64 / f64::from(1 << 20);
        let stream = median(|| {
            let mut scan = StreamScan::default();
            for piece in bytes.chunks(PIECE_BYTES) {
                scan.push(piece);
                while scan.step(Detector::builtin()).is_some() {}
            }
        });
        println!("{name:24} {mib:6.0} {:6.0}", mib / stream.as_secs_f64());
    }
    Ok(())
}

fn median(work: impl Fn()) -> Duration {
    let time = |_| {
        let started = Instant::now();
        work();
        started.elapsed()
    };
    let mut times = Vec::from_iter((0..RUNS).map(time));
    times.sort();
    times[RUNS / 2]
}

/// The files below `folder` that have this extension, joined in the order of their paths.
fn files(folder: &Path, extension: &str) -> std::io::Result<Vec<u8>> {
    let mut joined = Vec::new();
    let mut waiting = vec![folder.to_owned()];
    while let Some(path) = waiting.pop().filter(|_| joined.len() < SAMPLE_BYTES) {
        if path.is_dir() {
            let mut inside =
                fs::read_dir(&path)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
            inside.sort();
            waiting.extend(inside.into_iter().rev());
        } else if path.extension().is_some_and(|own| own == extension)
            && path.metadata()?.len() <= LARGEST_FILE
        {
            joined.extend(fs::read(&path)?);
        }
    }
    Ok(joined)
}
