//! How the time to read a lockfile grows with its size: `cargo bench --bench lockfiles`.

use std::error::Error;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outgate_trace::sha256_hex;

const SIZES: [usize; 2] = [5_000, 50_000];
const RUNS: usize = 15;

/// The file's name, its start, one entry, and its end.
const FORMATS: [(&str, &str, &str, &str); 10] = [
    (
        "Cargo.lock",
        "version = 4\n",
        "[[package]]\nname = 'NAME'\nversion = '1.0.0'\nsource = 'sparse+https://cargo.test/'\nchecksum = 'HEX'\n",
        "",
    ),
    ("requirements.txt", "", "NAME==1.0 \\\n    --hash=sha256:HEX\n", ""),
    (
        "uv.lock",
        "version = 1\n",
        "[[package]]\nname = 'NAME'\nversion = '1.0'\nsource = { registry = 'https://python.test/' }\nwheels = [{ hash = 'sha256:HEX' }]\n",
        "",
    ),
    (
        "poetry.lock",
        "",
        "[[package]]\nname = 'NAME'\nversion = '1.0'\nfiles = [{ hash = 'sha256:HEX' }]\n",
        "[metadata]\ncontent-hash = ''",
    ),
    (
        "pylock.toml",
        "lock-version = '1.0'\n",
        "[[packages]]\nname = 'NAME'\nversion = '1.0'\nwheels = [{ url = 'https://python.test/a.whl', hashes = { sha256 = 'HEX' } }]\n",
        "",
    ),
    (
        "package-lock.json",
        "{\"lockfileVersion\":3,\"packages\":{\n",
        "\"node_modules/NAME\":{\"version\":\"1.0.0\",\"integrity\":\"sha256-BASE64\"},\n",
        "\"\":{}}}",
    ),
    (
        "pnpm-lock.yaml",
        "lockfileVersion: '9.0'\npackages:\n",
        "  NAME@1.0.0:\n    resolution: {integrity: sha256-BASE64}\n",
        "",
    ),
    ("yarn.lock", "# yarn lockfile v1\n", "NAME@^1:\n  version \"1.0.0\"\n  integrity sha256-BASE64\n\n", ""),
    (
        "berry.lock",
        "__metadata:\n  version: 8\n",
        "\"NAME@npm:^1\":\n  resolution: \"NAME@npm:1.0.0\"\n  checksum: 10/HEXHEX\n",
        "",
    ),
    ("go.sum", "", "code.test/NAME v1.0.0 h1:BASE64\n", ""),
];

fn main() -> Result<(), Box<dyn Error>> {
    let folder = tempfile::tempdir()?;
    println!("{:18} {:>8} {:>8} {:>6}", "pkg list --json", SIZES[0], SIZES[1], "ratio");
    for (name, start, entry, end) in FORMATS {
        let path = |size: usize| folder.path().join(format!("{size}-{name}"));
        for size in SIZES {
            let mut text = start.to_owned();
            for number in 0..size {
                let digits = sha256_hex(&number.to_le_bytes());
                let named = entry.replace("NAME", &format!("p{digits:.12}")).replace("HEX", &digits);
                text += &named.replace("BASE64", &STANDARD.encode(hex::decode(&digits)?));
            }
            fs::write(path(size), text + end)?;
        }
        // The sizes take turns, so that a slow spell of the machine falls on both.
        let mut times = [Duration::MAX; 2];
        for (column, size) in (0..RUNS).flat_map(|_| SIZES.into_iter().enumerate()) {
            times[column] = times[column].min(time_listing(&path(size), size)?);
        }
        let small = times[0].as_millis();
        let large = times[1].as_millis();
        let ratio = times[1].div_duration_f64(times[0]);
        println!("{name:18} {small:>5} ms {large:>5} ms {ratio:>6.1}");
    }
    Ok(())
}

fn time_listing(path: &Path, rows: usize) -> Result<Duration, Box<dyn Error>> {
    let started = Instant::now();
    let output =
        Command::new(env!("CARGO_BIN_EXE_outgate")).args(["pkg", "list", "--json"]).arg(path).output()?;
    let elapsed = started.elapsed();
    match output.stdout.iter().filter(|byte| **byte == b'\n').count() == rows {
        true => Ok(elapsed),
        false => Err(format!("rows are missing: {}", String::from_utf8_lossy(&output.stderr)).into()),
    }
}
