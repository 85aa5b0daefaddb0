mod node;
mod properties;
mod python;

use base64::Engine;

use super::*;

fn hex(digit: char) -> String {
    digit.to_string().repeat(64)
}

fn integrity(algorithm: &str, length: usize) -> String {
    format!("{algorithm}-{}", base64::engine::general_purpose::STANDARD.encode(vec![7; length]))
}

/// Writes the files into a project, and lists the first.
fn list(files: &[(&str, &[u8])]) -> Result<Vec<Package>, String> {
    let folder = tempfile::tempdir().unwrap();
    let project = folder.path().join("project");
    fs::create_dir_all(project.join("sub")).unwrap();
    for (name, contents) in files {
        fs::write(project.join(name), contents).unwrap();
    }
    Listing::read(&[project.join(files[0].0)], &[project])
        .map(|listing| listing.packages)
        .map_err(|error| error.to_string())
}

/// `name version status hash-count` for each row.
fn rows(name: &str, text: &str) -> Vec<String> {
    let row = |p: Package| {
        format!("{} {} {:?} {}", p.name, p.version.as_deref().unwrap_or("-"), p.status, p.hashes.len())
    };
    list(&[(name, text.as_bytes())]).unwrap().into_iter().map(row).collect()
}

#[test]
fn cargo_version_1_keeps_its_hashes_under_metadata() {
    let text = format!(
        "[[package]]\nname = 'a'\nversion = '1.0.0'\nsource = 'registry+https://cargo.test/'\n\
         [[package]]\nname = 'app'\nversion = '0.1.0'\n\
         [metadata]\n'checksum a 1.0.0 (registry+https://cargo.test/)' = '{}'",
        hex('a')
    );
    assert_eq!(rows("Cargo.lock", &text), ["a 1.0.0 Pinned 1", "app 0.1.0 Local 0"]);
}

#[test]
fn cargo_keeps_builds_and_sources_apart() {
    let entry = |version, rest: String| format!("[[package]]\nname = 'a'\nversion = '{version}'\n{rest}\n");
    let registry = |digit| format!("source = 'sparse+https://cargo.test/'\nchecksum = '{}'", hex(digit));
    let git = "source = 'git+https://user:token@code.test/a#0123'".to_owned();
    let text =
        [entry("1.0.1+a", registry('a')), entry("1.0.1+b", registry('b')), entry("1.0.1+a", git)].concat();
    assert_eq!(
        rows("Cargo.lock", &text),
        ["a 1.0.1+a Unpinned 0", "a 1.0.1+a Pinned 1", "a 1.0.1+b Pinned 1"]
    );
    assert_eq!(
        list(&[("Cargo.lock", text.as_bytes())]).unwrap()[0].source.as_deref(),
        Some("git+https://code.test/a#0123")
    );
}

fn requirements() -> String {
    format!(
        "# généré\n--index-url https://python.test/simple\nA_a[x]==0.2.8 ; python_version < \"3.14\" \\\n    --hash=sha256:{} \\\n    \
         --hash sha256:{}\n    # via b\nb==1.*\nc (== 2.0)\n-e .\nd @ https://files.test/d.whl\ngit+https://code.test/e#egg=e\n",
        hex('a'),
        hex('B')
    )
}

#[test]
fn requirements_with_extras_markers_and_continuations() {
    let expected = [
        ". - Local 0",
        "a-a 0.2.8 Pinned 2",
        "b - Unpinned 0",
        "c 2.0 Unpinned 0",
        "d - Unpinned 0",
        "e - Unpinned 0",
    ];
    assert_eq!(rows("requirements.txt", &requirements()), expected);
}

#[test]
fn requirements_as_windows_tools_save_them() {
    let clean = list(&[("requirements.txt", requirements().as_bytes())]).unwrap();
    let windows = format!("\u{FEFF}{}", requirements().replace('\n', " \r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin1: Vec<u8> = requirements().chars().map(|c| c as u8).collect();
    for bytes in [windows.as_bytes(), &utf16, &latin1] {
        assert_eq!(list(&[("requirements.txt", bytes)]).unwrap(), clean);
    }
}

#[test]
fn includes_are_relative_end_on_a_cycle_and_stay_in_the_project() {
    let files: [(&str, &[u8]); 3] = [
        ("sub/a.txt", b"-r ./b.txt\na==1"),
        ("sub/b.txt", b"-r a.txt\n-r..\\c.txt\nb==1"),
        ("c.txt", b"c==1"),
    ];
    assert_eq!(list(&files).unwrap().iter().map(|p| p.name.as_str()).collect::<Vec<_>>(), ["a", "b", "c"]);

    let error = list(&[("a.txt", b"a==1\n-r ../secret.txt"), ("../secret.txt", b"s==1")]).unwrap_err();
    assert!(error.contains("a.txt:2") && error.contains("outside the project"), "{error}");
}

#[test]
fn npm_aliases_links_bundles_and_missing_addresses() {
    let strong = integrity("sha512", 64);
    let lock = serde_json::json!({ "lockfileVersion": 3, "packages": {
        "": { "name": "app" },
        "node_modules/sw-cjs": { "name": "string-width", "version": "4.2.3", "integrity": strong,
            "resolved": "https://npm.test/string-width/-/string-width-4.2.3.tgz" },
        "node_modules/lib": { "resolved": "packages/lib", "link": true },
        "packages/lib": { "version": "0.1.0" },
        "node_modules/sw-cjs/node_modules/inner": { "version": "1.0.0", "inBundle": true },
        "node_modules/@scope/bare": { "version": "2.0.0", "integrity": strong },
        "node_modules/unhashed": { "version": "3.0.0" },
        "node_modules/forked": { "version": "1.0.0", "resolved": "git+ssh://git@code.test/forked.git#0123" },
    }});
    let expected = [
        "@scope/bare 2.0.0 Pinned 1",
        "forked 1.0.0 Unpinned 0",
        "inner 1.0.0 Local 0",
        "lib 0.1.0 Local 0",
        "string-width 4.2.3 Pinned 1",
        "unhashed 3.0.0 Unpinned 0",
    ];
    assert_eq!(rows("package-lock.json", &lock.to_string()), expected);
}

#[test]
fn npm_version_1_merges_one_tarballs_hashes_and_distrusts_sha1_alone() {
    let lock = serde_json::json!({ "lockfileVersion": 1, "dependencies": {
        "a": { "version": "1.0.0", "integrity": integrity("sha1", 20), "resolved": "https://npm.test/a/-/a-1.0.0.tgz" },
        "old": { "version": "1.0.0", "integrity": integrity("sha1", 20), "resolved": false, "dependencies": {
            "alias": { "version": "npm:a@1.0.0", "integrity": integrity("sha512", 64) },
        }},
    }});
    assert_eq!(rows("package-lock.json", &lock.to_string()), ["a 1.0.0 Pinned 2", "old 1.0.0 Unpinned 1"]);
}

#[test]
fn two_hashes_of_one_kind_for_one_file_pin_nothing() {
    let entry = |digit| {
        format!(
            "[[package]]\nname = 'a'\nversion = '1.0.0'\nsource = 'sparse+https://c.test/'\nchecksum = '{}'\n",
            hex(digit)
        )
    };
    assert_eq!(rows("Cargo.lock", &(entry('a') + &entry('b'))), ["a 1.0.0 Unpinned 2"]);
}

#[test]
fn a_file_counts_as_requirements_even_if_it_is_also_constraints() {
    let names = |top: &[u8]| list(&[("a.txt", top), ("b.txt", b"b==1")]).unwrap().len();
    assert_eq!([names(b"-c b.txt"), names(b"-c b.txt\n-r b.txt")], [0, 1]);
}

#[test]
fn bad_files_are_named_with_their_line_and_a_fix() {
    for (name, text, expected) in [
        ("Cargo.lock", "version = 4\n<<<<<<< HEAD\n", "Cargo.lock:2: this is a merge conflict marker"),
        ("package-lock.json", "{\n<<<<<<< HEAD\n", "package-lock.json:2: this is a merge conflict marker"),
        ("r.txt", "a==1\n\n<<<<<<< HEAD\n", "r.txt:3: this is a merge conflict marker"),
        ("r.txt", "a==1 --hash=sha256:abc", "r.txt:1: this is not a whole hash"),
        ("r.txt", "a==1\nPackage Version", "r.txt:2: this is not a requirement"),
        (
            "Cargo.lock",
            "\n[[package]]\nname = '../x'\nversion = '1'\nsource = 'sparse+https://c.test/'",
            "Cargo.lock:2: this package's name",
        ),
        (
            "lock.json",
            r#"{"lockfileVersion":3,"packages":{"node_modules/a":{"name":"../x","version":"1"}}}"#,
            "not one that a registry allows",
        ),
        ("package.json", r#"{"dependencies":{"a":"^1"}}"#, "not package.json"),
        ("uv.lock", "version = 1\n<<<<<<< HEAD\n", "uv.lock:2: this is a merge conflict marker"),
        ("yarn.lock", "a@^1:\n<<<<<<< HEAD\n", "yarn.lock:2: this is a merge conflict marker"),
        ("go.sum", "\ncode.test/a v1.0.0 h1:short=", "go.sum:2: this is not a module"),
        ("pnpm-lock.yaml", "lockfileVersion: '10.0'", "upgrade Outgate"),
        ("pins.toml", "outgate_pins = 2", "upgrade Outgate"),
        ("pyproject.toml", "[project]\nname = 'a'", "a manifest, not a lockfile"),
    ] {
        let error = list(&[(name, text.as_bytes())]).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}
