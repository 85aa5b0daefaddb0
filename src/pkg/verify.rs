//! `pkg verify`.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Result, bail};
use outgate_control::BadInput;
use outgate_launcher::settings::Settings;
use outgate_pkg_broker::{Attested, Signed, Signer, TrustedRoot};
use outgate_policy::decode_text;
use serde::Serialize;

use crate::cli::Verify;
use crate::{CommandResult, output};

#[derive(Serialize)]
struct Verdict<'a> {
    ok: bool,
    message: Option<&'a String>,
    #[serde(flatten)]
    attested: Option<&'a Attested>,
}

/// A file that can't be read is bad input. Whatever is wrong inside one is a failed verification.
pub(super) fn run(settings: &Settings, options: &Verify) -> Result<CommandResult> {
    let unreadable =
        |path: &Path, error| BadInput(format!("{} can't be read: {error}; check the path", path.display()));
    let read = |path: &Path| {
        fs::read(path).map(|bytes| decode_text(&bytes)).map_err(|error| unreadable(path, error))
    };
    let bundle = read(&options.bundle)?;
    let root = options.trusted_root.as_deref().map(read).transpose()?;
    let open = |path: &Path| {
        let file =
            if path.is_dir() { Err(std::io::ErrorKind::IsADirectory.into()) } else { File::open(path) };
        file.map_err(|error| unreadable(path, error))
    };
    let file = options.file.as_deref().map(open).transpose()?;
    let signed = file.as_ref().map(Signed::File).or(options.digest.as_ref().map(Signed::Digest));
    let by_identity = options
        .identity
        .as_deref()
        .zip(options.issuer.as_deref())
        .map(|(identity, issuer)| Signer::Identity { identity, issuer });
    let Some((signed, signer)) =
        signed.zip(by_identity.or(options.repository.as_deref().map(Signer::Repository)))
    else {
        bail!(BadInput("name a file or a digest, and an identity or a repository".to_owned()));
    };

    let root = TrustedRoot::new(root.as_deref()).map_err(|why| format!("the trusted root: {why}"));
    let result = root.and_then(|root| root.verify(&bundle, signed, signer));
    let printed = match &result {
        _ if settings.json => output::json(&Verdict {
            ok: result.is_ok(),
            message: result.as_ref().err(),
            attested: result.as_ref().ok(),
        }),
        Ok(attested) => describe(attested),
        Err(why) => output::line(format_args!("FAILED: {}: {why}", options.bundle.display())),
    };
    if result.is_ok() { printed.map(|()| CommandResult::Yes) } else { Ok(CommandResult::No) }
}

fn describe(
    Attested { identity, issuer, repository, commit, predicate_type, subjects }: &Attested,
) -> Result<()> {
    output::line("verified")?;
    let facts = [
        ("identity", identity),
        ("issuer", issuer),
        ("repository", repository),
        ("commit", commit),
        ("statement", predicate_type),
    ];
    let facts = facts.into_iter().filter_map(|(label, value)| Some((label, value.as_ref()?)));
    facts
        .chain(subjects.iter().map(|subject| ("subject", subject)))
        .try_for_each(|(label, value)| output::line(format_args!("  {label:10}  {value}")))
}
