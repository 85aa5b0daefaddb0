//! Real lockfiles and real attestations, from `../shared`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use base64::Engine;

use super::*;

const SIGSTORE_JS: &str = "https://github.com/sigstore/sigstore-js";

fn shared(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/data").join(path)
}

fn attested_tarball() -> PathBuf {
    downloaded("attested/sigstore-2.0.0.tgz")
}

#[test]
#[ignore = "needs ../shared"]
fn every_hash_of_the_public_lockfiles_is_listed() {
    let world = World::new();
    let folders = entries(shared("lockfiles"));
    assert_eq!(folders.len(), 14);
    for file in folders.iter().flat_map(entries) {
        // These are digests of the project's own manifest, and of no package.
        let text = fs::read_to_string(&file).unwrap().replace("h1:", "h1-");
        let lines =
            text.lines().filter(|line| !line.starts_with("content-hash") && !line.contains("@workspace:"));
        let in_hex = |word: &str| match word.split_once('-') {
            Some(("sha1" | "sha512" | "h1", encoded)) => {
                Some(hex::encode(base64::engine::general_purpose::STANDARD.decode(encoded).ok()?))
            }
            _ => {
                let digits = word.rsplit(['/', '#']).next()?;
                let is_hash =
                    matches!(digits.len(), 64 | 128) || (digits.len() == 40 && word.contains(".tgz#"));
                (is_hash && hex::decode(digits).is_ok()).then(|| digits.to_owned())
            }
        };
        let written: BTreeSet<_> =
            lines.flat_map(|line| line.split(['"', ' ', ':', ',', '}'])).filter_map(in_hex).collect();
        let rows = Ran::from(world.command("pkg list --json").arg(&file).output().unwrap()).exits(0).rows();
        let hashes = rows.iter().flat_map(|row| row["hashes"].as_array().unwrap()).filter_map(Value::as_str);
        let listed: BTreeSet<_> = hashes.map(|hash| hash.split_once(':').unwrap().1.to_owned()).collect();
        assert!(
            !written.is_empty() && listed == written,
            "{}: {:?}",
            file.display(),
            listed.symmetric_difference(&written)
        );
    }
}

#[test]
#[ignore = "needs ../shared"]
fn every_sigstore_conformance_case_gets_the_right_answer() {
    const IDENTITY: &str = "https://github.com/sigstore-conformance/extremely-dangerous-public-oidc-beacon/.github/workflows/extremely-dangerous-oidc-beacon.yml@refs/heads/main";
    let world = World::new();
    let mut cases = entries(shared("sigstore-conformance"));
    cases.retain(|case| case.is_dir());
    assert_eq!(cases.len(), 66);
    for case in cases {
        let own = |name: &str| Some(case.join(name)).filter(|path| path.exists());
        let text = |name: &str, usual: &str| {
            own(name).map_or(usual.to_owned(), |path| fs::read_to_string(path).unwrap().trim().to_owned())
        };
        let artifact = own("artifact").unwrap_or(shared("sigstore-conformance/a.txt"));
        let digest = format!("--digest=sha256:{}", sha256_hex(&fs::read(&artifact).unwrap()));
        for signed in [artifact.as_os_str(), digest.as_ref()] {
            let mut command = world.command("pkg verify --bundle");
            command
                .arg(case.join("bundle.sigstore.json"))
                .arg(signed)
                .args(["--identity", &text("identity", IDENTITY)]);
            command.args(["--issuer", &text("issuer", "https://token.actions.githubusercontent.com")]);
            command.args(
                own("trusted_root.json")
                    .iter()
                    .flat_map(|root| ["--trusted-root".as_ref(), root.as_os_str()]),
            );
            let ran = Ran::from(command.output().unwrap());
            assert_eq!(
                ran.code,
                i32::from(case.to_str().unwrap().ends_with("_fail")),
                "{}: {ran:?}",
                case.display()
            );
        }
    }
}

#[test]
#[ignore = "needs ../shared and tests/fetch-packages"]
fn real_attestations_verify_for_their_own_repository_and_digest_alone() {
    let world = World::new();
    for (bundle, signed, repository) in [
        (
            "pypi-attestations/pypi_attestations-0.0.19.tar.gz.provenance",
            "--digest=sha256:9bb1add04b1b4e182be6b0b80931593f7a291eb49d69b4fd728a5d4cbcdc4bd3",
            "https://github.com/trailofbits/pypi-attestations",
        ),
        (
            "pypi-attestations/gitlab_oidc_project-0.0.3.tar.gz.publish.attestation",
            "--digest=sha256:c1ca9b0d85df1606451098233018534497bf584362e10e4a8c21dfaea92c02a8",
            "https://gitlab.com/facutuesca/gitlab-oidc-project",
        ),
        ("npm-provenance/sigstore-2.0.0.sigstore.json", attested_tarball().to_str().unwrap(), SIGSTORE_JS),
    ] {
        let verify = |signed: &str, repository: &str| {
            Ran::from(
                world
                    .command("pkg verify --json --bundle")
                    .arg(shared(bundle))
                    .args([signed, "--repository", repository])
                    .output()
                    .unwrap(),
            )
        };
        assert_eq!(verify(signed, repository).exits(0).rows()[0]["repository"], repository);
        verify(signed, &format!("{repository}-fork")).exits(1).says("its repository is");
        verify(signed, &repository[..repository.len() - 1]).exits(1);
        verify("ca.pem", repository).exits(1);
    }
}

#[test]
#[ignore = "needs ../shared, namespaces, npm and tests/fetch-packages"]
fn an_attested_package_reaches_npm_only_from_the_expected_repository() {
    let mut world = World::new();
    let bundle: Value =
        serde_json::from_slice(&fs::read(shared("npm-provenance/sigstore-2.0.0.sigstore.json")).unwrap())
            .unwrap();
    let attestations =
        json!({ "attestations": [{ "predicateType": "https://slsa.dev/provenance/v1", "bundle": bundle }] });
    // The second has the same bytes and the same honest attestation, under another name.
    for name in ["sigstore", "impostor"] {
        world
            .registry
            .add_npm(json!({ "name": name, "version": "2.0.0" }), &fs::read(attested_tarball()).unwrap());
        world
            .registry
            .origin
            .serve(&format!("/-/npm/v1/attestations/{name}@2.0.0"), Reply::ok(attestations.to_string()));
    }
    let user = User::ordinary(&world);
    let pack = |id: &str, name: &str, repository: &str| {
        world.set_policy(&recording(&format!(
            "provenance = 'required'\nrepositories = {{ 'npm:*' = '{repository}' }}"
        )));
        Ran::from(
            user.script(&format!("--id {id}"), &format!("npm pack --registry https://npm.test {name}"))
                .output()
                .unwrap(),
        )
    };
    pack(ID, "sigstore", SIGSTORE_JS).exits(0);
    assert_eq!(fs::read(world.path("sigstore-2.0.0.tgz")).unwrap(), fs::read(attested_tarball()).unwrap());
    world.outgate("pkg sbom box").says(SIGSTORE_JS);
    pack("fork", "sigstore", "https://code.test/other/repository")
        .exits(1)
        .says("npm error 403")
        .says("provenance-invalid");
    pack("impostor", "impostor", SIGSTORE_JS).exits(1).says("it is about pkg:npm/sigstore@2.0.0");
}

#[test]
#[ignore = "needs ../shared and tests/fetch-packages"]
fn an_attested_source_archive_is_checked_through_its_listing() {
    const FILE: &str = "pypi_attestations-0.0.19.tar.gz";
    let mut world = World::new();
    world.registry.add_python_file(
        "pypi-attestations",
        FILE,
        &fs::read(downloaded("attested").join(FILE)).unwrap(),
    );
    let provenance = fs::read(shared(&format!("pypi-attestations/{FILE}.provenance"))).unwrap();
    world
        .registry
        .origin
        .serve(&format!("/integrity/pypi-attestations/0.0.19/{FILE}/provenance"), Reply::ok(provenance));
    for (repository, expected) in
        [("trailofbits/pypi-attestations", "served"), ("trailofbits/other", "provenance-invalid")]
    {
        let up = world.up(&recording(&format!(
            "repositories = {{ 'pypi:pypi-attestations' = 'https://github.com/{repository}' }}"
        )));
        assert_eq!(verdict(&up.package(&format!("/pypi/files/{FILE}"))), expected);
        up.stop();
    }
}
