use proptest::prelude::*;

use super::apt::protocol as apt;
use super::go::protocol as go;
use super::*;
use crate::naming::FileId;

/// The route, and how many leading segments are not part of it.
fn route(ecosystem: Ecosystem, segments: &[&str]) -> (Route, usize) {
    let (route, used) = adapter(ecosystem).route(segments);
    (route, segments.len() - used)
}

#[test]
fn only_the_default_git_index_stands_for_a_sparse_one() {
    let index = |source| cargo::sparse_index_of(source).map(String::from);
    assert_eq!(
        index("registry+https://github.com/rust-lang/crates.test-index").unwrap(),
        "https://index.crates.test/"
    );
    assert_eq!(index("registry+https://github.com/another/crates.test-index"), None);
    assert_eq!(index("registry+https://git.test/rust-lang/crates.test-index"), None);
    assert_eq!(index("registry+https://github.com/rust-lang/a@crates.test/b-index"), None);
}

#[test]
fn routes_are_known_under_any_prefix() {
    let listing = |name: &str| Route::Listing { name: name.into() };
    let file = Route::file;
    for (ecosystem, path, expected) in [
        (Ecosystem::Cargo, "config.json", Route::Custom { path: "config.json".into() }),
        (Ecosystem::Cargo, "3/s/syn", listing("syn")),
        (Ecosystem::Cargo, "do/wn/download", listing("download")),
        (Ecosystem::Cargo, "a-b/1.0.1+x/download", file("a-b", "1.0.1+x", "")),
        (Ecosystem::Cargo, "a-b/a-b-1.0.0-rc.1.crate", file("a-b", "1.0.0-rc.1", "")),
        (Ecosystem::Pypi, "Zope.Interface", listing("zope-interface")),
        (Ecosystem::Pypi, "a_b-1.0-py3-none-any.whl", file("a-b", "1.0", "a_b-1.0-py3-none-any.whl")),
        (Ecosystem::Pypi, "a-b-1.0.post1.tar.gz", file("a-b", "1.0.post1", "a-b-1.0.post1.tar.gz")),
        (
            Ecosystem::Pypi,
            "pypi/A_b/1.0/json",
            Route::Details { name: "a-b".into(), version: Some("1.0".into()) },
        ),
        (Ecosystem::Npm, "@scope/a", listing("@scope/a")),
        (Ecosystem::Npm, "@scope/latest", listing("@scope/latest")),
        (
            Ecosystem::Npm,
            "@scope/a/1.0.0",
            Route::Details { name: "@scope/a".into(), version: Some("1.0.0".into()) },
        ),
        (Ecosystem::Npm, "@scope/a/-/a-1.0.0-rc.1.tgz", file("@scope/a", "1.0.0-rc.1", "")),
        (Ecosystem::Npm, "@scope/a/-/@scope/a-1.0.0.tgz", file("@scope/a", "1.0.0", "")),
        (Ecosystem::Npm, "download/@scope/a/1.0.0/0123abcd", file("@scope/a", "1.0.0", "")),
        (Ecosystem::Npm, "-/npm/v1/security/advisories/bulk", Route::Aside),
    ] {
        let segments: Vec<_> = ["company", "mirror"].into_iter().chain(path.split('/')).collect();
        assert_eq!(route(ecosystem, &segments), (expected, 2), "{path}");
    }
}

#[test]
fn a_wheel_runs_here_by_its_python_and_its_platform() {
    let here = format!("manylinux_2_17_{0}.manylinux2014_{0}", std::env::consts::ARCH);
    for (tags, expected) in [
        ("py2.py3-none-any", true),
        ("py2-none-any", false),
        ("cp312-cp312-HERE", true),
        ("cp311-cp311-HERE", false),
        ("cp312-cp312t-HERE", false),
        ("cp38-abi3-HERE", true),
        ("cp313-abi3-HERE", false),
        ("cp312-cp312-win_amd64", false),
    ] {
        assert_eq!(
            pypi::runs_here(&format!("a-1.0-{}.whl", tags.replace("HERE", &here)), Some(12)),
            expected,
            "{tags}"
        );
    }
}

#[test]
fn a_release_file_vouches_for_its_indexes_by_name_and_by_strong_hash() {
    let strong = "a".repeat(64);
    let weak = "b".repeat(32);
    let text = format!(
        "-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\nDate: Sat, 10 Feb 2024 09:45:03 UTC\n\
         MD5Sum:\n {weak} 9 main/weak\nSHA256:\n {strong} 9 main/binary-all/Packages.xz\n {strong} 9 ../../outside\n\
         -----BEGIN PGP SIGNATURE-----\nSHA256:\n {strong} 9 main/unsigned\n"
    );
    let suite = apt::Suite::read("dists/s/InRelease", &text);
    let name = |path: &str| suite.index(&format!("dists/s/{path}")).map(|(name, _)| name);
    assert_eq!(suite.date, "2024-02-10T09:45:03Z".parse().ok());
    assert_eq!(
        name(&format!("main/binary-all/by-hash/SHA256/{strong}")),
        Some("dists/s/main/binary-all/Packages.xz")
    );
    assert_eq!(
        ["main/weak", "../../outside", "main/unsigned", &format!("by-hash/SHA256/{strong}")].map(name),
        [None; 4]
    );
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_go_path_is_read_back(name in "[a-zA-Z]{1,6}(/[a-zA-Z.]{1,6}){0,3}", version in "v1\\.0\\.0(-[a-zA-Z]{1,4})?", file in "(go\\.mod)?") {
        let path = go::file_path(&FileId::new(Ecosystem::Go, &name, &version, &file));
        prop_assert_eq!(path.to_ascii_lowercase(), path.as_str());
        prop_assert_eq!(route(Ecosystem::Go, &path.split('/').collect::<Vec<_>>()).0, Route::file(&name, &version, &file));
    }

    #[test]
    fn no_line_makes_the_requirement_parser_panic(line in "[aé]{0,2}[-_.]?( ?\\[[bé,]{0,3}[-_. ]?\\]?)? ?(>=1|~=1\\.0|\\(==2\\)|@ x)?( ?; ?(extra|os_name|python_version) ?(==|in|~=) ?'[c3é.-]{0,3}'?)?") {
        let is_plain = ["a", "aa"].contains(&line.trim_end_matches(">=1").trim());
        prop_assert!(pypi::requirement(&line).is_some() || !is_plain);
    }

    #[test]
    fn a_package_url_is_read_back(name in "(@[a-z]{1,4}/)?[a-z+~!.]{1,8}", version in "([0-9:+~!.]{1,6})?", file in "([a-z+_?@.]{1,8})?") {
        let id = FileId::new(Ecosystem::Npm, &name, &version, &file);
        prop_assert_eq!(FileId::from_url(&id.url()), Some(id));
    }

    #[test]
    fn a_packages_index_is_read_back_and_no_description_adds_a_field(
        debs in prop::collection::btree_map("[a-z][a-z0-9+.-]{1,8}", "(1:)?[0-9]\\.[0-9](~rc1)?-[0-9]", 1..6),
        description in "( (Filename: x|Package: y|SHA256: 00|\\.|text)\n){0,3}",
        end in "\n{0,2}",
    ) {
        let hash = "a".repeat(64);
        let stanza = |(name, version)| format!("Package: {name}\nVersion: {version}\nFilename: ./pool/{name}.deb\nDescription: d\n{description}SHA256: {hash}");
        let read = apt::read_packages((debs.iter().map(stanza).collect::<Vec<_>>().join("\n\n") + &end).as_bytes()).unwrap();
        prop_assert_eq!(read.len(), debs.len());
        for (name, version) in debs {
            let deb = &read[&format!("pool/{name}.deb")];
            prop_assert_eq!((&deb.name, &deb.version, deb.hashes[0].hex()), (&name, &version, hash.clone()));
        }
    }
}
