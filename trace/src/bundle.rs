//! One sandbox's evidence in one file: a signed list of its files, and then those files end to end.
//!
//! The list also says whether the sandbox had been sealed. Without that, cutting a trace's tail and
//! its seal would look like a crash.

use std::fs::{self, File};
use std::io::{self, BufRead, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::recording::RECORDING_ROLES;
use crate::{
    Document, Evidence, Expected, Problem, PublicKey, Role, SandboxId, SigningKey, Status, Verification,
    copy_hashed, ignore_missing, timestamp,
};

/// Format 1 had no decisions, no damaged ends, no recording and no problems.
const FORMAT_VERSION: u32 = 2;
const MAX_LIST_BYTES: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
struct List {
    v: u32,
    sandbox: SandboxId,
    exported: String,
    /// The key that signs this list. A verifier must have it from elsewhere.
    #[serde(default)]
    signed_by: String,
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

/// The folders whose files are named by their digests.
fn digest_folders(sandbox: &SandboxId) -> Vec<PathBuf> {
    let relative = Evidence::new(Path::new(""));
    let recordings = RECORDING_ROLES.map(|role| relative.recording(role, sandbox).path().to_owned());
    Role::ALL.map(|role| relative.set_aside_folder(role, sandbox)).into_iter().chain(recordings).collect()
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
        let mut files = Vec::new();
        let mut measure = |path: PathBuf| {
            let measured = File::open(self.state.join(&path))
                .and_then(|mut file| copy_hashed(&mut file, &mut io::sink()));
            ignore_missing(measured.map(|(bytes, sha256)| files.push(Listed { path, bytes, sha256 })))
        };
        paths(sandbox).into_iter().try_for_each(&mut measure)?;
        // After the chains, so that each file that those name is there.
        for folder in digest_folders(sandbox) {
            let entries = fs::read_dir(self.state.join(&folder)).into_iter().flatten().flatten();
            entries
                .map(|entry| folder.join(entry.file_name()))
                .filter(|path| is_digest(path))
                .try_for_each(&mut measure)?;
        }
        let problems = found.problems.iter().filter(|_| found.status == Status::Altered);
        let list = List {
            v: FORMAT_VERSION,
            sandbox: sandbox.clone(),
            exported: timestamp(SystemTime::now()),
            signed_by: key.public().to_string(),
            expected: match found.status {
                Status::Sealed => Expected::Sealed,
                Status::Open => Expected::Running,
                Status::Torn | Status::Altered => Expected::Abandoned,
            },
            files,
            problems: problems.map(|problem| within(&self.state, problem.clone())).collect(),
        };
        out.write_all(Document::Bundle.sign(&list, key)?.as_bytes())?;
        for listed in &list.files {
            if copy_hashed(&mut File::open(self.state.join(&listed.path))?.take(listed.bytes), out)?.1
                != listed.sha256
            {
                return Err(io::Error::other(format!(
                    "{} changed while it was read; export again",
                    listed.path.display()
                )));
            }
        }
        Ok(())
    }
}

/// The key that a bundle says it is signed with. Whoever edits a bundle can put a key of their own there.
pub fn bundle_signer(bundle: impl BufRead) -> Option<PublicKey> {
    #[derive(Deserialize)]
    struct Signed {
        bundle: List,
    }
    let line = bundle.take(MAX_LIST_BYTES).split(b'\n').next()?.ok()?;
    serde_json::from_slice::<Signed>(&line).ok()?.bundle.signed_by.parse().ok()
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

    let (own_paths, own_folders) = (paths(&list.sandbox), digest_folders(&list.sandbox));
    let is_known = |path: &PathBuf| {
        own_paths.contains(path)
            || (is_digest(path) && own_folders.iter().any(|folder| path.parent() == Some(folder)))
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
