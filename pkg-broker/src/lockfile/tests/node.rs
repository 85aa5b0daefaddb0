//! pnpm and yarn.

use super::*;

#[test]
fn a_pnpm_lock_with_two_documents_gives_both() {
    let document = |key: &str| {
        format!(
            "---\nlockfileVersion: '9.0'\npackages:\n  '{key}':\n    resolution: {{integrity: {}}}\n",
            integrity("sha512", 64)
        )
    };
    let text = document("pnpm@10.0.0") + &document("@scope/a@1.0.0");
    assert_eq!(rows("pnpm-lock.yaml", &text), ["@scope/a 1.0.0 Pinned 1", "pnpm 10.0.0 Pinned 1"]);
}

#[test]
fn each_pnpm_format_writes_peers_in_its_own_way() {
    for (version, key) in
        [("5.4", "/@scope/a_b/1.0.0_react@18.0.0"), ("'6.0'", "/@scope/a_b@1.0.0(react@18.0.0)")]
    {
        let text = format!(
            "lockfileVersion: {version}\ndependencies:\n  lib: link:../lib\npackages:\n  {key}:\n    resolution: {{integrity: {}}}\n  \
             code.test/team/forked/0123:\n    name: forked\n    version: 2.0.0\n    resolution: {{type: git, repo: 'https://code.test/team/forked'}}\n",
            integrity("sha512", 64)
        );
        assert_eq!(
            rows("pnpm-lock.yaml", &text),
            ["@scope/a_b 1.0.0 Pinned 1", "forked 2.0.0 Unpinned 0", "lib - Local 0"]
        );
    }
}

pub(super) fn yarn_classic() -> String {
    format!(
        "# yarn lockfile v1\n\n\"x@npm:c@^5\", c@^5:\n  version \"5.0.0\"\n  resolved \"https://npm.test/c/-/c-5.0.0.tgz#{:.40}\"\n  \
         integrity {}\n  dependencies:\n    version \"^1\"\n\nlib@file:../lib:\n  version \"0.1.0\"\n",
        "07".repeat(20),
        integrity("sha512", 64)
    )
}

#[test]
fn a_yarn_header_with_an_alias_is_one_package() {
    let replaced = yarn_classic().replace("\"x@npm:c@^5\", c@^5", "x@^1, \"x@npm:c\"");
    for text in
        [replaced, yarn_classic(), yarn_classic().replace("\"x@npm:c@^5\", c@^5", "c@^5, \"x@npm:c@^5\"")]
    {
        assert_eq!(rows("yarn.lock", &text), ["c 5.0.0 Pinned 2", "lib 0.1.0 Local 0"]);
    }
}

#[test]
fn yarn_berrys_checksum_is_listed_and_pins_nothing() {
    let text = format!(
        "__metadata:\n  version: 8\n\"a@npm:^1\":\n  version: 1.0.0\n  resolution: \"a@npm:1.0.0\"\n  checksum: 10c0/{}\n\
         \"app@workspace:.\":\n  version: 0.0.0-use.local\n  resolution: \"app@workspace:.\"\n",
        hex('a').repeat(2)
    );
    assert_eq!(rows("yarn.lock", &text), ["a 1.0.0 Unpinned 1", "app 0.0.0-use.local Local 0"]);
    assert!(list(&[("yarn.lock", text.as_bytes())]).unwrap()[0].can_be_pinned());
}

#[test]
fn bun_has_a_row_for_every_kind_of_resolution_under_any_file_name() {
    let hash = integrity("sha512", 64);
    let text = format!(
        r#"{{
  "lockfileVersion": 1,
  "workspaces": {{
    "": {{ "name": "app", "dependencies": {{ "alias": "npm:@scope/real@1.0.0", }}, }},
  }},
  "packages": {{
    "alias": ["@scope/real@1.0.0", "", {{ "bin": {{ "real": "cli.js" }} }}, "{hash}"],

    "alias/nested": ["nested@2.0.0", "https://npm.test/nested/-/nested-2.0.0.tgz", {{}}, "{hash}"],
    "bare": ["bare@3.0.0", "", {{}}, ""],
    "forge": ["forge@git+ssh://git@code.test/forge.git#0123", {{}}, "0123"],
    "here": ["here@file:vendor/here", {{}}],
    "member": ["member@workspace:packages/member"],
    "remote": ["remote@https://files.test/remote.tgz", {{}}],
  }}
}}"#
    );
    let expected = [
        "@scope/real 1.0.0 Pinned 1",
        "bare 3.0.0 Unpinned 0",
        "forge - Unpinned 0",
        "here - Local 0",
        "member - Local 0",
        "nested 2.0.0 Pinned 1",
        "remote - Unpinned 0",
    ];
    assert_eq!(rows("bun.lock", &text), expected);
    assert_eq!(rows("renamed", &text), expected);
    assert!(list(&[("bun.lock", &text.as_bytes()[..text.len() / 2])]).unwrap_err().contains("bun install"));
}

#[test]
fn npm_version_4_pins_the_tarball_and_not_its_patch() {
    let patch = serde_json::json!({ "path": "patches/a.patch", "integrity": integrity("sha256", 32) });
    let entry =
        serde_json::json!({ "version": "1.0.0", "integrity": integrity("sha512", 64), "patched": patch });
    let text = serde_json::json!({ "lockfileVersion": 4, "packages": { "node_modules/a": entry } });
    assert_eq!(rows("package-lock.json", &text.to_string()), ["a 1.0.0 Pinned 1"]);
}

#[test]
fn another_managers_lockfile_is_named_and_not_called_damaged() {
    for (name, contents, whose) in [
        ("bun.lockb", &b"\x00\xff"[..], "bun's binary"),
        ("composer.lock", b"{}", "Composer's"),
        ("Gemfile.lock", b"GEM", "Bundler's"),
    ] {
        let error = list(&[(name, contents)]).unwrap_err();
        assert!(error.contains(whose) && !error.contains("restore"), "{error}");
    }
}
