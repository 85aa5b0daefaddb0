//! Reads a `go.mod`: the modules that it requires, and the toolchain that it needs.

use outgate_policy::Ecosystem;

use super::toolchains::MODULE;
use crate::Need;

/// The directives of a `go.mod` that decide what go downloads.
#[derive(Default)]
pub struct GoMod {
    /// Each module's path and version.
    pub(crate) requires: Vec<(String, String)>,
    go: Option<String>,
    toolchain: Option<String>,
}

impl GoMod {
    pub fn parse(text: &str) -> Self {
        let mut parsed = Self::default();
        let mut block = None;
        for line in text.lines() {
            let code = line.split("//").next().unwrap_or_default();
            let words: Vec<_> =
                block.into_iter().chain(code.split_whitespace().map(|word| word.trim_matches('"'))).collect();
            match words[..] {
                [directive, "("] => block = Some(directive),
                [_, ")"] => block = None,
                ["require", module, version] => parsed.requires.push((module.to_owned(), version.to_owned())),
                ["go", version] => parsed.go = Some(version.to_owned()),
                ["toolchain", name] => parsed.toolchain = name.strip_prefix("go").map(str::to_owned),
                _ => {}
            }
        }
        parsed
    }

    /// Whether it lists all that its packages need, as every `go.mod` for Go 1.17 or later does.
    pub(crate) fn is_complete(&self) -> bool {
        self.go.as_deref().is_some_and(|version| numbers(version) >= [1, 17, 0])
    }

    /// The toolchain that go switches to for this module, where `installed`, such as `1.22.1`, is too old.
    pub fn toolchain_beyond(&self, installed: &str) -> Option<Need> {
        const FIRST_THAT_SWITCHES: [u32; 3] = [1, 21, 0];
        let wanted =
            [&self.go, &self.toolchain].into_iter().flatten().max_by_key(|version| numbers(version))?;
        if numbers(installed) < FIRST_THAT_SWITCHES || numbers(wanted) <= numbers(installed) {
            return None;
        }
        let is_short = wanted.split('.').count() == 2 && !wanted.contains("rc");
        let processor = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
        let version = format!("v0.0.1-go{wanted}{}.linux-{processor}", if is_short { ".0" } else { "" });
        Some(Need::new(Ecosystem::Go, MODULE, &version))
    }
}

fn numbers(version: &str) -> [u32; 3] {
    let release = version.split(|c: char| c != '.' && !c.is_ascii_digit()).next().unwrap_or_default();
    let mut parts = release.split('.').map(|part| part.parse().unwrap_or(0));
    [(); 3].map(|()| parts.next().unwrap_or(0))
}
