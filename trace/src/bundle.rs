//! One sandbox's evidence in one file: a signed list of its files, and then those files end to end.
//!
//! The list also says whether the sandbox had been sealed. Without that, cutting a trace's tail and
//! its seal would look like a crash.

use std::fs::{self, File};
use std::io::{self, BufRead, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::{
    Document, Evidence, Expected, Problem, PublicKey, Role, SandboxId, SigningKey, Status, Verification,
    copy_hashed, timestamp,
};

/// Format 1 had no decisions, no damaged ends and no problems.
const FORMAT_VERSION: u32 = 2;
const MAX_LIST_BYTES: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
struct List {
    v: u32,
    sandbox: SandboxId,
    exported: String,
    expected: Expected,
    files: Vec<Listed>,
    /// What was wrong in the state folder. Some of it can't be seen from these files alone.
    #[serde(default)]
    problems: Vec<Problem>,
}

#[derive(Serialize, Deserialize)]
struct Listed {
    /// Within a state folder.
    path: PathBuf,
    bytes: u64,
    sha256: String,
}

/// Heads before chains, and the receipt before the decisions: files only grow, so each then reaches what the
/// earlier ones say of it.
fn paths(sandbox: &SandboxId) -> Vec<PathBuf> {
    let relative = Evidence::new(Path::new(""));
    let mut paths = vec![relative.heads_file(sandbox), relative.receipt_file(sandbox)];
    paths.extend(Role::ALL.map(|role| relative.file(role, sandbox)));
    paths.push(relative.decisions_file(sandbox));
    paths
}

fn set_aside_folders(sandbox: &SandboxId) -> [PathBuf; 5] {
    Role::ALL.map(|role| Evidence::new(Path::new("")).set_aside_folder(role, sandbox))
}

fn is_digest(path: &Path) -> bool {
    path.file_name().and_then(|name| name.to_str()).is_some_and(crate::is_sha256_hex)
}

impl Evidence {
    /// `found` is what verifying it here has just shown.
    pub fn export(
        &self,
        sandbox: &SandboxId,
        found: &Verification,
        key: &SigningKey,
        out: &mut impl Write,
    ) -> io::Result<()> {
        let mut paths = paths(sandbox);
        for folder in set_aside_folders(sandbox) {
            let entries = fs::read_dir(self.state.join(&folder)).into_iter().flatten().flatten();
            paths.extend(entries.map(|entry| folder.join(entry.file_name())).filter(|path| is_digest(path)));
        }
        let mut files = Vec::new();
        let mut sources = Vec::new();
        for path in paths {
            let mut file = match File::open(self.state.join(&path)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                opened => opened?,
            };
            let (bytes, sha256) = copy_hashed(&mut file, &mut io::sink())?;
            io::Seek::rewind(&mut file)?;
            sources.push(file.take(bytes));
            files.push(Listed { path, bytes, sha256 });
        }
        let problems = found.problems.iter().filter(|_| found.status == Status::Altered);
        let list = List {
            v: FORMAT_VERSION,
            sandbox: sandbox.clone(),
            exported: timestamp(SystemTime::now()),
            expected: match found.status {
                Status::Sealed => Expected::Sealed,
                Status::Open => Expected::Running,
                Status::Torn | Status::Altered => Expected::Abandoned,
            },
            files,
            problems: problems.map(|problem| within(&self.state, problem.clone())).collect(),
        };
        out.write_all(Document::Bundle.sign(&list, key)?.as_bytes())?;
        for (source, listed) in sources.iter_mut().zip(&list.files) {
            if copy_hashed(source, out)?.1 != listed.sha256 {
                return Err(io::Error::other(format!(
                    "{} changed while it was read; export again",
                    listed.path.display()
                )));
            }
        }
        Ok(())
    }
}

/// `scratch` is an empty folder for its files. The sandbox is unknown if the list doesn't verify.
pub fn verify_bundle(
    mut bundle: impl BufRead,
    key: &PublicKey,
    scratch: &Path,
) -> io::Result<(Option<SandboxId>, Verification)> {
    let mut line = Vec::new();
    (&mut bundle).take(MAX_LIST_BYTES).read_until(b'\n', &mut line)?;
    let list = match Document::Bundle.open::<List>(&line, key) {
        Ok(list) if (1..=FORMAT_VERSION).contains(&list.v) => list,
        other => {
            let why = other.err().unwrap_or("this bundle has a newer format; upgrade Outgate".to_owned());
            let mut report = Verification::new(Status::Altered);
            report.add(Problem::new(Path::new("bundle"), 0, why));
            return Ok((None, report));
        }
    };

    let is_known = |path: &PathBuf| {
        let is_set_aside =
            set_aside_folders(&list.sandbox).iter().any(|folder| path.parent() == Some(folder));
        paths(&list.sandbox).contains(path) || (is_set_aside && is_digest(path))
    };
    let mut problems = list.problems;
    for Listed { path, bytes, sha256 } in &list.files {
        let target = scratch.join(path);
        let Some(folder) = target.parent().filter(|_| is_known(path)) else {
            problems.push(Problem::new(path, 0, "this is no file of the sandbox's"));
            break;
        };
        fs::create_dir_all(folder)?;
        if copy_hashed(&mut (&mut bundle).take(*bytes), &mut File::create(&target)?)?.1 != *sha256 {
            problems.push(Problem::new(path, 0, "this differs from what was exported"));
        }
    }
    if !bundle.fill_buf()?.is_empty() {
        problems.push(Problem::new(Path::new("bundle"), 0, "there is more after its last file"));
    }
    let mut report = Evidence::new(scratch).verify(&list.sandbox, key, list.expected);
    report.problems = report.problems.into_iter().map(|problem| within(scratch, problem)).collect();
    for problem in problems {
        report.add(problem);
    }
    Ok((Some(list.sandbox), report))
}

/// The problem, with its file named from `folder`.
fn within(folder: &Path, problem: Problem) -> Problem {
    Problem { file: problem.file.strip_prefix(folder).unwrap_or(&problem.file).to_owned(), ..problem }
}
