//! Sends a file to clamd, over a connection that the worker is given.

use std::fs::File;
use std::io::{self, Read, Write};

use super::report::{Category, Finding, Report, WHOLE};

const MAX_ANSWER_BYTES: u64 = 4096;

pub(super) fn ask(mut clamd: File, mut contents: impl Read, report: &mut Report) {
    // clamd answers and hangs up when a file is too large for it, so its answer says more than our error.
    let sent = send(&mut clamd, &mut contents);
    let mut answer = Vec::new();
    let heard = clamd.take(MAX_ANSWER_BYTES).read_to_end(&mut answer);
    let answer = String::from_utf8_lossy(&answer);
    let answer = answer.split('\0').next().unwrap_or_default().trim().trim_start_matches("stream: ");
    let mut gap = |why: String| report.add_gap(WHOLE.to_owned(), why);
    match answer.strip_suffix(" FOUND") {
        Some(limit) if limit.starts_with("Heuristics.Limits.Exceeded") => {
            gap(format!("clamd stopped at one of its limits, {limit}; raise it in clamd.conf"));
        }
        Some(signature) => {
            let rule = "clamd".to_owned();
            let place = WHOLE.to_owned();
            let value = super::setup(signature);
            report
                .findings
                .insert(0, Finding { category: Category::Malware, rule, place, value, fingerprint: None });
            report.clamd = true;
        }
        None if answer == "OK" && sent.is_ok() => report.clamd = true,
        None if answer.contains("size limit") => {
            gap("it is too large for clamd; raise StreamMaxLength in clamd.conf".to_owned());
        }
        None if answer.is_empty() => {
            let cause = sent.and(heard).err().map_or("it hung up".to_owned(), |error| error.to_string());
            gap(format!("clamd gave no answer: {cause}"));
        }
        None => gap(format!("clamd answered: {answer}")),
    }
}

fn send(clamd: &mut File, contents: &mut impl Read) -> io::Result<()> {
    clamd.write_all(b"zINSTREAM\0")?;
    let mut block = vec![0; 256 << 10];
    loop {
        let (prefix, rest) = block.split_at_mut(4);
        let length = contents.read(rest)?;
        prefix.copy_from_slice(&(length as u32).to_be_bytes());
        clamd.write_all(&block[..4 + length])?;
        if length == 0 {
            return Ok(());
        }
    }
}
