//! Python indexes as they are: PyTorch's bucket, and metadata files beside wheels.

use super::*;

const EXTRA: &str = "extra = { ecosystem = 'pypi', url = 'https://ok.test/whl/' }";
const MADE_UP: &str = "/whl/outgate-no-such-package-7f3a/";

#[test]
fn pin_takes_403_for_absence_only_from_an_index_that_is_shown_to_be_public() {
    // The status for a made-up name, that for the index's own package, and the exit code.
    for (made_up, own, code) in [(403, 200, 0), (404, 200, 1), (403, 403, 1)] {
        let mut world = World::new();
        let (file, bytes) = wheel("common", "1.0", &[]);
        world.registry.add_python_file("common", &file, &bytes);
        let (file, bytes) = wheel("heavy", "1.0", &[]);
        let page = Reply::ok(format!("<a href='/{file}#sha256={}'>{file}</a>", sha256_hex(&bytes)));
        world.origin.serve(&format!("/{file}"), Reply::ok(bytes));
        world.origin.serve("/whl/heavy/", Reply { status: own, ..page });
        world.origin.serve("/whl/common/", Reply::status(403));
        world.origin.serve(MADE_UP, Reply::status(made_up));
        world.write("requirements.txt", "common\nheavy\n");
        world.set_policy(&format!("{REGISTRIES}{EXTRA}"));
        let ran = world.outgate("pkg pin requirements.txt --python 3.12 -o -").exits(code);
        assert_eq!(ran.out.contains("name = \"common\""), code == 0, "{made_up} {own}");
    }
}

#[test]
fn a_wheel_that_its_index_leaves_unhashed_is_pinned_and_keeps_its_own_link() {
    let world = World::new();
    let here = format!("torch-2.0+cpu-py3-none-linux_{}.whl", std::env::consts::ARCH);
    let link = format!("https://ok.test/whl/cpu/{}", here.replace('+', "%2B"));
    let elsewhere = "https://ok.test/whl/cpu/torch-2.0%2Bcpu-py3-none-win_amd64.whl";
    let hash = sha256_hex(b"for Windows");
    world.origin.serve(
        "/whl/torch/",
        Reply::ok(format!("<a href='{link}'>a</a><a href='{elsewhere}#sha256={hash}'>b</a>")),
    );
    world.origin.serve(link.strip_prefix("https://ok.test").unwrap(), Reply::ok("for Linux"));
    let wheels = format!("[{{ url = '{link}' }}, {{ url = '{elsewhere}', hash = 'sha256:{hash}' }}]");
    let source = "{ registry = 'https://ok.test/whl' }";
    world.write("uv.lock", format!("version = 1\n[[package]]\nname = 'torch'\nversion = '2.0+cpu'\nsource = {source}\nwheels = {wheels}"));
    world.set_policy(&format!("[packages]\nlockfiles = ['uv.lock']\n{REGISTRIES}{EXTRA}"));
    world.outgate("pkg list").exits(0).says("some of its files have no strong hash");
    world.outgate("pkg pin --python 3.12").exits(0).says("1 new pin");
    world.outgate("pkg list").exits(0).says("1 pinned, 0 unpinned");

    let up = Up::start(world.command("up --json --sandbox box"));
    let get = |path: &str| up.raw("packages", format!("GET {path} HTTP/1.1\r\nHost: ok.test\r\n\r\n")).text();
    assert!(get("/whl/torch/").contains(&link));
    assert_eq!(get(link.strip_prefix("https://ok.test").unwrap()), "for Linux");
}

#[test]
fn a_wheels_metadata_is_served_without_the_wheel_and_under_its_rules() {
    let world = World::new();
    let origin = &world.registry.origin;
    let mut links = String::new();
    for (version, stated) in [("1.0", "Name: lib\n"), ("2.0", "Name: lib\n"), ("3.0", "something else")] {
        let (file, bytes) = wheel("lib", version, &["from-the-wheel"]);
        let hashes = [sha256_hex(&bytes), sha256_hex(b"Name: lib\n")];
        links += &format!(
            "<a href='/{file}#sha256={}' data-dist-info-metadata='sha256={}'>a</a>",
            hashes[0], hashes[1]
        );
        origin.serve(&format!("/{file}"), Reply::ok(bytes));
        origin.serve(&format!("/{file}.metadata"), Reply::ok(stated));
    }
    origin.serve("/simple/lib/", Reply::ok(links));
    let metadata =
        |up: &Up, version: &str| up.package(&format!("/pypi/files/lib-{version}-py3-none-any.whl.metadata"));

    let up = world.up(&recording("deny = ['pypi:lib@2.0']"));
    assert!(up.package("/pypi/simple/lib/").text().contains("data-core-metadata=\"sha256="));
    assert_eq!(metadata(&up, "1.0").text(), "Name: lib\n");
    assert_eq!(fetches_of(&world, "/lib-1.0-py3-none-any.whl"), 0);
    assert_eq!(verdict(&metadata(&up, "2.0")), "package-denied");
    assert!(metadata(&up, "3.0").text().contains("from-the-wheel"));
    up.stop();
    assert!(!world.outgate("pkg sbom box").exits(0).out.contains("lib@1.0"));

    world.set_policy(REGISTRIES);
    world.outgate("pkg pin --from box").exits(0).says("2 new pins");
    let up = Up::start(world.command("up --json --sandbox replay --offline"));
    assert_eq!(metadata(&up, "1.0").text(), "Name: lib\n");
    assert_eq!(verdict(&metadata(&up, "2.0")), "package-not-pinned");
}
