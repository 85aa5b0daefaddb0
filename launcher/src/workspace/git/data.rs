//! Which files of a git folder are data that is safe to give to the host's git.

/// Strategies that are part of git. Any other name is run as the program `git-merge-NAME`.
const STRATEGIES: [&str; 6] = ["ort", "recursive", "resolve", "octopus", "ours", "subtree"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Scope {
    /// Every working tree of the repository uses it.
    Shared,
    /// It is the state of one working tree.
    Worktree,
}

/// `None` for what is never carried between the host's folder and the sandbox's. `path` may be a folder.
pub(super) fn scope_of(path: &str) -> Option<Scope> {
    let (top, rest) = path.split_once('/').unwrap_or((path, ""));
    let is_state_file = top.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_')
        && (top.ends_with("HEAD") || top.ends_with("MSG") || top.contains("MERGE"));
    match (top, rest) {
        _ if path.ends_with(".lock") => None,
        ("logs", "HEAD") | ("info", "sparse-checkout") => Some(Scope::Worktree),
        ("refs" | "logs" | "rr-cache", _) | ("packed-refs" | "shallow", "") | ("info", "" | "exclude") => {
            Some(Scope::Shared)
        }
        ("rebase-merge" | "rebase-apply" | "sequencer", _) | ("index", "") => Some(Scope::Worktree),
        (_, "") if is_state_file || top.starts_with("sharedindex.") => Some(Scope::Worktree),
        _ => None,
    }
}

/// Whether a file of `objects/` or `lfs/` holds finished contents, which are named by their hash.
pub(crate) fn is_object(path: &str) -> bool {
    let is_hex = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    match path.split('/').collect::<Vec<_>>()[..] {
        ["objects", "pack", name] => name.split_once('.').is_some_and(|(stem, extension)| {
            stem.rsplit_once('-')
                .is_some_and(|(kind, hash)| ["pack", "loose"].contains(&kind) && is_hex(hash))
                && ["pack", "idx", "rev", "promisor"].contains(&extension)
        }),
        ["objects", start, rest] => start.len() == 2 && is_hex(start) && is_hex(rest),
        ["lfs", "objects", first, second, hash] => is_hex(first) && is_hex(second) && is_hex(hash),
        _ => false,
    }
}

/// With a `HEAD` that it can't read, git looks for a repository elsewhere, starting with the working tree itself.
pub(super) fn is_valid_head(contents: &[u8]) -> bool {
    let text = contents.trim_ascii_end();
    text.starts_with(b"ref: refs/")
        || (matches!(text.len(), 40 | 64) && text.iter().all(u8::is_ascii_hexdigit))
}

/// A file of an unfinished rebase, cherry-pick or `am` without what `--continue` would run.
/// `None` if it has nothing of the kind.
pub(super) fn without_commands(path: &str, contents: &[u8]) -> Option<Vec<u8>> {
    let is_known_strategy = |name: &str| STRATEGIES.contains(&name.trim());
    let is_safe: &dyn Fn(&str) -> bool = match path {
        "rebase-merge/git-rebase-todo" | "rebase-merge/git-rebase-todo.backup" | "sequencer/todo" => {
            &|line| !matches!(line.split_whitespace().next(), Some("x" | "exec"))
        }
        "rebase-merge/strategy" | "rebase-apply/strategy" => &is_known_strategy,
        "rebase-apply/apply-opt" => &|line| !line.contains("--"),
        // It is in the format of git's settings, in which an include or a quoted value could hide a strategy.
        "sequencer/opts" => &|line| match line.split_once('=') {
            Some((key, value)) if key.trim() == "strategy" => is_known_strategy(value),
            Some((key, value)) => [key, value].iter().all(|word| {
                word.trim()
                    .bytes()
                    .all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-')
            }),
            None => line == "[options]",
        },
        _ => return None,
    };
    let lines: Vec<_> = contents.split_inclusive(|byte| *byte == b'\n').collect();
    let kept: Vec<_> =
        lines.iter().copied().filter(|line| is_safe(String::from_utf8_lossy(line).trim_end())).collect();
    (kept.len() < lines.len()).then(|| kept.concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_git_would_run_or_follow_is_carried() {
        for path in [
            "config",
            "config.worktree",
            "commondir",
            "hooks/pre-commit",
            "info/attributes",
            "index.lock",
            "modules/a/config",
            "BISECT_NAMES",
        ] {
            assert_eq!(scope_of(path), None, "{path}");
        }
        assert!(
            !is_object("objects/info/alternates")
                && !is_object("objects/pack/tmp_pack_a1")
                && is_object("objects/pack/pack-a1.idx")
        );
        let todo = b"pick a1 one\n  exec touch ran\nx\ttouch ran\npick b2 two\n";
        assert_eq!(
            without_commands("rebase-merge/git-rebase-todo", todo).unwrap(),
            b"pick a1 one\npick b2 two\n"
        );
        assert_eq!(without_commands("rebase-merge/strategy", b"x/evil\n").unwrap(), b"");
        assert_eq!(without_commands("rebase-merge/strategy", b"ort\n"), None);
        assert_eq!(
            without_commands("sequencer/opts", b"[options]\n\tSTRATEGY = evil\n\tsignoff = true\n").unwrap(),
            b"[options]\n\tsignoff = true\n"
        );
    }
}
