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
