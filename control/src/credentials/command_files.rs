//! The files that a `from_command` names. Those in the project are read once, and each run of the command gets copies,
//! so that a sandbox which can write there can't change what the host runs.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use outgate_net::CommandFile;
use outgate_policy::{Credential, SecretSource};

const READERS: [&str; 2] = ["cat", "head"];
const MAX_FILE_BYTES: u64 = 1 << 20;

/// A path in a command.
#[derive(Clone, Copy)]
pub struct NamedFile<'a> {
    /// The program that it is given to, or `None` if it is itself the program.
    pub program: Option<&'a str>,
    pub word: &'a str,
}

impl NamedFile<'_> {
    /// Whether it is the secret itself, which is never run and may be replaced.
    pub fn is_only_printed(&self) -> bool {
        self.program
            .and_then(|program| program.rsplit('/').next())
            .is_some_and(|name| READERS.contains(&name))
    }
}

/// Each path in a credential's command. A word that is no file may be a shell's command line, whose absolute paths count too.
pub fn named_files<'a>(credential: &'a Credential, policy_folder: &Path) -> Vec<NamedFile<'a>> {
    let SecretSource::Command(words) = &credential.source else { return Vec::new() };
    let mut named = Vec::new();
    for (position, word) in words.iter().enumerate() {
        let is_path = credential.command_paths().any(|path| path == word);
        if is_path && (!word.starts_with('/') || policy_folder.join(word).exists()) {
            named.push(NamedFile {
                program: words.first().filter(|_| position > 0).map(String::as_str),
                word,
            });
            continue;
        }
        for part in word.split([';', '|', '&', '(', ')', '`', '\n', '>']) {
            let tokens = Vec::from_iter(
                part.split([' ', '\t', '\'', '"', '=', '<']).filter(|token| !token.is_empty()),
            );
            for (place, word) in tokens.iter().enumerate().filter(|(_, token)| token.starts_with('/')) {
                named.push(NamedFile { program: tokens.first().copied().filter(|_| place > 0), word });
            }
        }
    }
    named
}

/// The working folder and the policy's, which a sandbox is likely to be able to write.
pub(super) struct Projects(Vec<PathBuf>);

impl Projects {
    pub(super) fn around(policy_folder: Option<&Path>) -> Self {
        let folders = std::env::current_dir().into_iter().chain(policy_folder.map(Path::to_owned));
        let real = folders.filter_map(|folder| folder.canonicalize().ok());
        Self(real.filter(|folder| folder.parent().is_some()).collect())
    }

    /// Whether `path`, or a folder on the way to it, is in one. `./../tool` is not.
    pub(super) fn contain(&self, path: &Path) -> bool {
        let after_last_step_up = path.ancestors().take_while(|step| !step.ends_with(".."));
        let mut real_steps = after_last_step_up.filter_map(|step| step.canonicalize().ok());
        real_steps.any(|real| self.0.iter().any(|project| real.starts_with(project)))
    }
}

/// Reads the project's files that the command may run or take settings from.
pub fn read_command_files(credential: &Credential, policy_folder: &Path) -> Result<Vec<CommandFile>, String> {
    let projects = Projects::around(Some(policy_folder));
    let mut files = Vec::new();
    for named in named_files(credential, policy_folder) {
        let path = policy_folder.join(named.word);
        if named.is_only_printed() || !projects.contain(&path) {
            continue;
        }
        let contents = read_small_file(&path).map_err(|why| {
            format!("it uses {}, in the project, and {why}; move it outside the project", named.word)
        })?;
        files.push(CommandFile { word: named.word.to_owned(), contents });
    }
    Ok(files)
}

fn read_small_file(path: &Path) -> Result<Vec<u8>, String> {
    if !path.is_file() {
        return Err("that is not a file".to_owned());
    }
    let mut contents = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut contents));
    match read.map_err(|error| format!("that can't be read: {error}"))? as u64 {
        ..=MAX_FILE_BYTES => Ok(contents),
        _ => Err("that is over 1 MiB".to_owned()),
    }
}

/// Copies of a command's files, in a private folder that is removed when this is dropped.
pub(super) struct Copies {
    _folder: Option<tempfile::TempDir>,
    /// Each word, with the path of its copy.
    paths: Vec<(String, String)>,
}

impl Copies {
    pub(super) fn write(files: &[CommandFile]) -> io::Result<Self> {
        if files.is_empty() {
            return Ok(Self { _folder: None, paths: Vec::new() });
        }
        let mut builder = tempfile::Builder::new();
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        // Not in $TMPDIR, which may be in the project.
        let folder = builder.prefix("outgate-command-").permissions(private).tempdir_in("/tmp")?;
        let mut paths = Vec::new();
        for (number, file) in files.iter().enumerate() {
            let own_folder = folder.path().join(number.to_string());
            fs::create_dir(&own_folder)?;
            let path = own_folder.join(Path::new(&file.word).file_name().unwrap_or_default());
            File::options()
                .write(true)
                .create_new(true)
                .mode(0o700)
                .open(&path)?
                .write_all(&file.contents)?;
            paths.push((file.word.clone(), path.to_string_lossy().into_owned()));
        }
        Ok(Self { _folder: Some(folder), paths })
    }

    /// `word` with the path of each copy in place of its file's. `None` if it names none.
    pub(super) fn put_into(&self, word: &str) -> Option<String> {
        if let Some((_, copy)) = self.paths.iter().find(|(known, _)| known == word) {
            return Some(copy.clone());
        }
        let in_a_line = self.paths.iter().filter(|(known, _)| known.starts_with('/'));
        let changed = in_a_line.fold(word.to_owned(), |line, (known, copy)| line.replace(known, copy));
        (changed != word).then_some(changed)
    }
}
