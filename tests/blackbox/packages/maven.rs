//! Maven repositories, and Gradle's verification metadata.

use super::*;

const JAR: &str = "org/demo/lib/1.0/lib-1.0.jar";
const PLUGINS: &str = "org/demo/maven-metadata.xml";

/// `plugins` is another repository, which has nothing.
fn policy(keys: &str) -> String {
    format!(
        "[packages]\n{keys}\n[packages.registries]\nmaven = {{ url = 'https://ok.test/maven2/' }}\n\
         plugins = {{ ecosystem = 'maven', url = 'https://a.ok.test/m2/' }}\n"
    )
}

fn with_repository() -> World {
    let world = World::new();
    let versions = "<metadata><versioning><versions><version>1.0</version><version>2.0</version></versions></versioning></metadata>";
    let plugins = "<metadata><plugins><plugin><name>x</name><prefix>demo</prefix><artifactId>lib</artifactId></plugin></plugins></metadata>";
    for (path, text) in [
        (JAR, "jar"),
        (&format!("{JAR}.sha1"), "f92e777f4341930bad9b2422283c4680d00dbc06  lib-1.0.jar"),
        ("org/demo/lib/2.0/lib-2.0.jar", "altered"),
        ("org/demo/lib/2.0/lib-2.0.jar.sha1", &"0".repeat(40)),
        ("org/demo/lib/maven-metadata.xml", versions),
        (PLUGINS, plugins),
    ] {
        world.origin.serve(&format!("/maven2/{path}"), Reply::ok(text.to_owned()));
    }
    world
}

#[test]
fn a_build_is_pinned_at_first_use_and_replays_with_the_same_gaps() {
    let world = with_repository();
    let same_answers = |up: &Up| {
        for absent in [
            format!("/plugins/{JAR}"),
            format!("/plugins/{PLUGINS}"),
            "/maven/org/demo/lib/1.0/lib-1.0.pom".to_owned(),
        ] {
            assert_eq!(verdict(&up.package(&absent)), "404", "{absent}");
        }
        assert_eq!(up.package(&format!("/maven/{JAR}")).text(), "jar");
        assert_eq!(up.package(&format!("/maven/{JAR}.sha256")).text(), sha256_hex(b"jar"));
        assert!(
            up.package(&format!("/maven/{PLUGINS}")).text().contains("<prefix>demo</prefix><artifactId>lib<")
        );
        up.package("/maven/org/demo/lib/maven-metadata.xml").text()
    };
    let up = world.up(&policy("unpinned = 'record'"));
    assert!(same_answers(&up).contains("<release>2.0</release>"));
    assert_eq!(verdict(&up.package("/maven/org/demo/lib/2.0/lib-2.0.jar")), "hash-mismatch");
    up.stop();
    world.outgate("pkg sbom box").exits(0).says("pkg:maven/org.demo/lib@1.0");

    world.set_policy(&policy(""));
    world.outgate("pkg pin --from box").exits(0).says("1 new pin");
    let asked = world.origin.requests().len();
    let up = Up::start(world.command("up --json --sandbox replay"));
    assert!(!same_answers(&up).contains("2.0"));
    for other in
        ["org/demo/lib/2.0/lib-2.0.jar", "org/demo/lib/1.0/lib-1.0-leak.jar", "org/leak/maven-metadata.xml"]
    {
        assert_eq!(verdict(&up.package(&format!("/maven/{other}"))), "package-not-pinned");
    }
    assert_eq!(world.origin.requests().len(), asked);
}

#[test]
fn verification_metadata_pins_files_in_whichever_repository_and_under_the_modules_names() {
    let world = with_repository();
    let module = json!({ "variants": [{ "files": [{ "name": "lib-release.jar", "url": "lib-1.0.jar" }] }] })
        .to_string();
    world.origin.serve("/maven2/org/demo/lib/1.0/lib-1.0.module", Reply::ok(module.clone()));
    let artifact = |name: &str, bytes: &[u8]| {
        format!("<artifact name='{name}'><sha256 value='{}' origin='x'/></artifact>", sha256_hex(bytes))
    };
    let artifacts = artifact("lib-release.jar", b"jar") + &artifact("lib-1.0.module", module.as_bytes());
    let components = format!(
        "<components><component group='org.demo' name='lib' version='1.0'>{artifacts}</component></components>"
    );
    world.write("metadata.xml", format!("<?xml version='1.0'?>\n<verification-metadata><configuration/>{components}</verification-metadata>"));
    for flags in ["online", "offline --offline"] {
        world.set_policy(&policy("lockfiles = ['metadata.xml']"));
        let up = Up::start(world.command(&format!("up --json --sandbox {flags}")));
        assert_eq!(verdict(&up.package("/plugins/org/demo/lib/1.0/lib-1.0.module")), "404");
        assert_eq!(up.package("/maven/org/demo/lib/1.0/lib-1.0.module").text(), module);
        assert_eq!(up.package(&format!("/maven/{JAR}")).text(), "jar");
        assert_eq!(verdict(&up.package("/maven/org/demo/lib/1.0/lib-1.0.pom")), "package-not-pinned");
    }
    world.outgate("pkg stage").exits(0);
}

#[test]
fn a_deny_entry_and_an_advisory_name_a_package_as_maven_does() {
    let world = with_repository();
    let range =
        json!({ "type": "ECOSYSTEM", "events": [{ "introduced": "1.0-beta9" }, { "fixed": "1.0.1" }] });
    let affected = json!({ "package": { "ecosystem": "Maven", "name": "org.demo:lib" }, "ranges": [range] });
    world.write("osv.json", json!({ "id": "TEST-1", "affected": [affected] }).to_string());
    for (key, reason) in
        [("advisories = ['osv.json']", "advisory"), ("deny = ['maven:org.demo:lib@<2']", "package-denied")]
    {
        let up = world.up(&policy(&format!("unpinned = 'record'\n{key}")));
        assert_eq!(verdict(&up.package(&format!("/maven/{JAR}"))), reason);
        assert!(!up.package("/maven/org/demo/lib/maven-metadata.xml").text().contains(">1.0<"));
        up.stop();
    }
}

#[test]
fn a_checksum_may_be_on_another_host_or_withheld() {
    let world = with_repository();
    world.origin.serve(&format!("/maven2/{JAR}.sha1"), registries::redirect("https://b.ok.test/sha1"));
    world.origin.serve("/sha1", Reply::ok("0".repeat(40)));
    world.origin.serve("/maven2/org/demo/lib/2.0/lib-2.0.jar.sha1", Reply::status(403));
    let up = world.up(&policy("unpinned = 'record'"));
    assert_eq!(verdict(&up.package(&format!("/maven/{JAR}"))), "hash-mismatch");
    assert_eq!(up.package("/maven/org/demo/lib/2.0/lib-2.0.jar").text(), "altered");
}
