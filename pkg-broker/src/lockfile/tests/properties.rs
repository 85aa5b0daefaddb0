//! The parsers that are written by hand: what is written is read back, and damage pins nothing unsafe.

use proptest::prelude::*;

use super::*;
use crate::naming::{is_name, is_version};

fn go_sum() -> String {
    let hash = &integrity("h1", 32)[3..];
    format!("code.test/Team/a v1.0.0 h1:{hash}\ncode.test/Team/a v1.0.0/go.mod h1:{hash}\n")
}

fn pnpm() -> String {
    format!(
        "lockfileVersion: '6.0'\npackages:\n  /@scope/a@1.0.0(b@2.0.0):\n    resolution: {{integrity: {}}}\n",
        integrity("sha512", 64)
    )
}

fn releases() -> impl Strategy<Value = BTreeMap<String, String>> {
    prop::collection::btree_map("[a-z][a-z0-9]{0,8}(-[a-z]{1,4})?", "[1-9]\\.[0-9]\\.[0-9]", 1..8)
}

fn expected(releases: &BTreeMap<String, String>, name_prefix: &str, version_prefix: &str) -> Vec<String> {
    releases
        .iter()
        .map(|(name, version)| format!("{name_prefix}{name} {version_prefix}{version} Pinned 1"))
        .collect()
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn requirements_are_read_back_however_they_are_laid_out(
        releases in releases(),
        extras in "(\\[x\\]|\\[x, y\\])?",
        marker in "( ; os_name == 'posix')?",
        gap in "( |\t| \\\\\n    )",
        end in "( # a comment)?(\n|\r\n|\n\n)",
    ) {
        let line = |(name, version)| format!("{name}{extras}=={version}{marker}{gap}--hash=sha256:{}{end}", hex('a'));
        prop_assert_eq!(rows("r.txt", &releases.iter().map(line).collect::<String>()), expected(&releases, "", ""));
    }

    #[test]
    fn yarn_blocks_are_read_back(releases in releases(), scope in "(@scope/)?", alias in "(other@npm:)?", end in "(\n|\r\n)") {
        let block = |(name, version)| {
            let hash = integrity("sha512", 64);
            format!("\"{alias}{scope}{name}@^1\", \"{scope}{name}@>=1, <9\":{end}  version \"{version}\"{end}  integrity {hash}{end}{end}")
        };
        prop_assert_eq!(rows("yarn.lock", &releases.iter().map(block).collect::<String>()), expected(&releases, &scope, ""));
    }

    #[test]
    fn go_sum_lines_are_read_back(releases in releases(), file in "(/go\\.mod)?", gap in "[ \t]{1,2}") {
        let line = |(name, version)| format!("code.test/{name}{gap}v{version}{file}{gap}h1:{}\n", &integrity("h1", 32)[3..]);
        prop_assert_eq!(rows("go.sum", &releases.iter().map(line).collect::<String>()), expected(&releases, "code.test/", "v"));
    }

    #[test]
    fn a_damaged_file_never_pins_an_unsafe_name(kind in 0..4usize, at: prop::sample::Index, junk in "[-/\\\\.=@#;:?%\"\\[\\]é \n'a]{1,4}") {
        let samples = [("r.txt", requirements()), ("yarn.lock", node::yarn_classic()), ("go.sum", go_sum()), ("pnpm-lock.yaml", pnpm())];
        let (name, mut text) = samples[kind].clone();
        text.insert_str(text.floor_char_boundary(at.index(text.len())), &junk);
        for package in list(&[(name, text.as_bytes())]).unwrap_or_default() {
            if package.status == Status::Pinned {
                prop_assert!(is_name(package.ecosystem, &package.name) && package.version.as_deref().is_some_and(is_version), "{package:?}");
                let url = url::Url::parse("https://registry.test/root/").unwrap().join(&format!("./{}", package.name)).unwrap();
                prop_assert_eq!(url.path(), format!("/root/{}", package.name));
            }
        }
    }
}
