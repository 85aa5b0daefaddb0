//! bun, PDM, Pipenv, conda's clients, Maven and Gradle inside `run`, on real packages.
//!
//! Each installs from its pins, does so again offline, and is refused a package that has no pin.

use std::path::Path;

use super::clients::{outgate, run, serve_python, user, usual_names};
use super::*;

struct Client {
    name: &'static str,
    /// Run once in a sandbox that records.
    lock: &'static str,
    /// With none, that sandbox is frozen.
    lockfile: Option<&'static str>,
    /// It prints "it works" if the install did.
    install: &'static str,
    /// Asks for a package that the registry has and the pins don't.
    unpinned: &'static str,
}

impl Client {
    /// `policy` gets the keys of `[packages]`.
    fn exercise(&self, world: &World, user: &User<'_>, policy: impl Fn(&str) -> String) {
        let Self { name, lock, lockfile, install, unpinned } = self;
        fs::create_dir_all(world.path(name)).unwrap();
        let step = |step: &str, script: &str| {
            run(
                user,
                &format!("{name}-{step}"),
                &format!("cd {name}; rm -rf node_modules .venv .pixi env target build .gradle; {script}"),
            )
        };
        world.set_policy(&policy(""));
        step("lock --unpinned record", lock).exits(0);
        outgate(user, "pkg accept").exits(0);
        let pins = format!("{name}/pins.toml");
        if lockfile.is_none() {
            outgate(user, &format!("pkg pin --from {name}-lock -o {pins}")).exits(0);
        }
        let path = lockfile.map_or(pins, |lockfile| format!("{name}/{lockfile}"));
        let before = world.read(&path);
        world.set_policy(&policy(&format!("lockfiles = ['{path}']")));
        outgate(user, "pkg purge --all").exits(0);
        for (id, flags) in [("install", ""), ("replay", "--offline")] {
            step(&format!("{id} {flags}"), install).exits(0).says("it works");
            assert_eq!(outgate(user, &format!("trace why {name}-{id}")).out, "", "{name}");
        }
        assert_eq!(world.read(&path), before, "{name}");
        let refused = step("refused", unpinned);
        assert_ne!(refused.code, 0, "{name}");
        refused.says("package-not-pinned");
        outgate(user, "pkg accept").exits(0);
    }
}

/// Publishes real tarballs on the world's npm registry, each under the manifest that it holds.
pub(super) fn publish_tarballs(world: &mut World, folder: &str) {
    for path in entries(downloaded(folder)) {
        let manifest = std::process::Command::new("tar")
            .arg("-xOf")
            .arg(&path)
            .arg("package/package.json")
            .output()
            .unwrap();
        world.registry.published = Some("2020-01-01T00:00:00Z");
        world.registry.add_npm(serde_json::from_slice(&manifest.stdout).unwrap(), &fs::read(path).unwrap());
    }
}

#[test]
#[ignore = "needs namespaces, tests/install-clients and tests/fetch-packages"]
fn bun_installs_from_its_lockfile() {
    let mut world = World::new();
    publish_tarballs(&mut world, "npm-more");
    let user = user(&world);
    let names = usual_names(&world, &user, &["package.json"]);
    world.write("bun/package.json", json!({ "name": "app", "dependencies": { "debug": "^4" } }).to_string());
    let client = Client {
        name: "bun",
        lock: "bun install --lockfile-only",
        lockfile: Some("bun.lock"),
        install: r#"bun install --frozen-lockfile; node -p 'require("debug").humanize && "it works"'"#,
        unpinned: "bun add @sindresorhus/is",
    };
    client.exercise(&world, &user, |keys| {
        format!(
            "[packages]\n{keys}\n[packages.registries.npm]\nurl = 'https://npm.test/'\naliases = {names}\n"
        )
    });
}

#[test]
#[ignore = "needs namespaces, tests/install-clients and tests/fetch-packages"]
fn pdm_and_pipenv_install_from_their_lockfiles() {
    let mut world = World::new();
    let _server = serve_python(&mut world, ["python", "pytest"]);
    let user = user(&world);
    let names = usual_names(&world, &user, &["pyproject.toml"]);
    let project =
        "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.11'\ndependencies = ['requests']\n";
    world.write("pdm/pyproject.toml", format!("{project}[tool.pdm]\ndistribution = false\n"));
    world.write("pipenv/Pipfile", "[packages]\nrequests = '*'\n");
    for client in [
        Client {
            name: "pdm",
            lock: "pdm lock",
            lockfile: Some("pdm.lock"),
            install: "pdm sync; .venv/bin/python -c 'import requests; print(\"it works\")'",
            unpinned: "pdm add colorama",
        },
        Client {
            name: "pipenv",
            lock: "mkdir .venv; pipenv lock",
            lockfile: Some("Pipfile.lock"),
            install: "mkdir .venv; pipenv sync; .venv/bin/python -c 'import requests; print(\"it works\")'",
            unpinned: "mkdir .venv; pipenv install colorama",
        },
    ] {
        client.exercise(&world, &user, |keys| {
            format!("[packages]\n{keys}\n[packages.registries.pypi]\nurl = 'http://python.test/simple/'\naliases = {names}\n")
        });
    }
}

#[test]
#[ignore = "needs namespaces, tests/install-clients and tests/fetch-packages"]
fn micromamba_conda_and_pixi_install_from_a_channel() {
    let world = World::new();
    let mut indexes = json!({});
    for folder in entries(downloaded("conda")) {
        let Ok(record) = fs::read(folder.join("info/repodata_record.json")) else { continue };
        let mut record: Value = serde_json::from_slice(&record).unwrap();
        let [platform, file] = ["subdir", "fn"].map(|key| record[key].as_str().unwrap().to_owned());
        record.as_object_mut().unwrap().retain(|key, _| !["url", "channel", "fn"].contains(&key.as_str()));
        world.origin.serve(
            &format!("/forge/{platform}/{file}"),
            Reply::ok(fs::read(folder.with_file_name(&file)).unwrap()),
        );
        indexes[&platform][if file.ends_with(".conda") { "packages.conda" } else { "packages" }][&file] =
            record;
    }
    for (platform, index) in indexes.as_object().unwrap() {
        world.origin.serve(&format!("/forge/{platform}/repodata.json"), Reply::ok(index.to_string()));
    }
    let user = user(&world);
    world.write("../home/.condarc", "channels: [https://ok.test/forge]\n");
    for client in [
        Client {
            name: "explicit",
            lock: "conda create -qyp ./env jq; conda list -p ./env --explicit --sha256 > explicit.txt",
            lockfile: Some("explicit.txt"),
            install: "micromamba create -qyp ./env -f explicit.txt; env/bin/jq -n '\"it works\"'",
            unpinned: "micromamba create -qyp ./env tzdata",
        },
        Client {
            name: "micromamba",
            lock: "micromamba create -qyp ./env jq",
            lockfile: None,
            install: "micromamba create -qyp ./env jq; env/bin/jq -n '\"it works\"'",
            unpinned: "micromamba create -qyp ./env tzdata",
        },
        Client {
            name: "conda",
            lock: "conda create -qyp ./env jq",
            lockfile: None,
            install: "conda create -qyp ./env jq; env/bin/jq -n '\"it works\"'",
            unpinned: "conda create -qyp ./env tzdata",
        },
        Client {
            name: "pixi",
            lock: "pixi init --channel https://ok.test/forge; pixi add --no-install jq",
            lockfile: Some("pixi.lock"),
            install: "pixi run --locked jq -n '\"it works\"'",
            unpinned: "pixi add tzdata",
        },
    ] {
        client.exercise(&world, &user, conda::policy);
    }
}

const JAVA_SOURCE: &str = "public class App { public static void main(String[] words) {
    System.out.println(org.apache.commons.lang3.StringUtils.reverse(\"skrow ti\")); } }";

/// Serves Debian's Java libraries, which are real artifacts in a repository's layout.
fn publish_repository(world: &World, folder: &Path, path: &str) {
    for entry in entries(folder) {
        let path = format!("{path}/{}", entry.file_name().unwrap().to_str().unwrap());
        if entry.is_dir() {
            publish_repository(world, &entry, &path);
        } else {
            world.origin.answer(&path, move |_| fs::read(&entry).map_or(Reply::status(404), Reply::ok));
        }
    }
}

#[test]
#[ignore = "needs namespaces, Maven, Debian's Java libraries and tests/install-clients"]
fn maven_and_gradle_build_with_plugins_and_libraries() {
    let world = World::new();
    publish_repository(&world, Path::new("/usr/share/maven-repo"), "/repository");
    let user = user(&world);
    let coordinates = |group: &str, artifact: &str, version: &str| {
        format!("<groupId>{group}</groupId><artifactId>{artifact}</artifactId><version>{version}</version>")
    };
    let plugin = |name: &str| {
        let versions = entries(format!("/usr/share/maven-repo/org/apache/maven/plugins/{name}"));
        let version =
            versions.iter().map(|path| path.file_name().unwrap().to_str().unwrap()).max().unwrap().to_owned();
        format!("<plugin>{}</plugin>", coordinates("org.apache.maven.plugins", name, &version))
    };
    let pom = format!(
        "<project><modelVersion>4.0.0</modelVersion>{}<properties><library>commons-lang3</library>\
         <maven.compiler.source>11</maven.compiler.source><maven.compiler.target>11</maven.compiler.target></properties>\
         <dependencies><dependency>{}</dependency></dependencies><build><plugins>{}{}</plugins></build></project>",
        coordinates("test", "app", "1"),
        coordinates("org.apache.commons", "${library}", "debian"),
        plugin("maven-compiler-plugin"),
        plugin("maven-resources-plugin"),
    );
    world.write("maven/pom.xml", pom);
    let script = "buildscript { repositories { gradlePluginPortal() }; dependencies { classpath 'commons-io:commons-io:debian' } }
        plugins { id 'application' }
        repositories { mavenCentral() }
        application { mainClass = 'App' }
        dependencies { implementation 'org.demo:modular:1.0' }
        dependencies { implementation \"org.apache.commons:${findProperty('library') ?: 'commons-lang3'}:debian\" }";
    // Gradle records no hash of a POM that only sends it on to a `.module` file.
    let modular = "/repository/org/demo/modular/1.0/modular-1.0";
    let marker = "<!-- do_not_remove: published-with-gradle-metadata -->";
    let pom = format!("<project>\n{marker}\n{}</project>", coordinates("org.demo", "modular", "1.0"));
    let variant = |usage: &str| json!({ "name": usage, "attributes": { "org.gradle.usage": usage } });
    let component = json!({ "group": "org.demo", "module": "modular", "version": "1.0" });
    let variants = json!([variant("java-api"), variant("java-runtime")]);
    let module = format!(r#"{{"formatVersion":"1.1","component":{component},"variants":{variants}}}"#);
    world.origin.serve(&format!("{modular}.pom"), Reply::ok(pom));
    world.origin.serve(&format!("{modular}.module"), Reply::ok(module));
    world.write("gradle/build.gradle", script);
    world.write("gradle/settings.gradle", "");
    for folder in ["maven", "gradle"] {
        world.write(&format!("{folder}/src/main/java/App.java"), JAVA_SOURCE);
    }

    // The repositories that `init` finds the two to use become aliases of the test's own.
    let found =
        outgate(&user, "init --json --policy found.toml").exits(0).rows().remove(0)["registries"].take();
    let host = |registry: &Value| json!(registry["url"].as_str().unwrap().split('/').nth(2).unwrap());
    let names: Value = found.as_array().unwrap().iter().map(host).collect();
    assert_eq!(names.as_array().unwrap().len(), 2, "{found}");
    for client in [
        Client {
            name: "maven",
            lock: "mvn -B -q compile",
            lockfile: None,
            install: "mvn -B -q compile; java -cp target/classes:$(find ~/.m2/repository/ -name 'commons-lang3-*.jar' | head -1) App",
            unpinned: "mvn -B -q compile -Dlibrary=commons-text",
        },
        Client {
            name: "gradle",
            lock: "gradle -q --write-verification-metadata sha256 run && ! grep modular-1.0.pom gradle/verification-metadata.xml",
            lockfile: Some("gradle/verification-metadata.xml"),
            install: "gradle -q run",
            unpinned: "gradle -q run -Plibrary=commons-text",
        },
    ] {
        client.exercise(&world, &user, |keys| {
            format!("[packages]\n{keys}\n[packages.registries.maven]\nurl = 'https://ok.test/repository/'\naliases = {names}\n")
        });
    }
}
