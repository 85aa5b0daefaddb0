//! uv, Poetry and pylock.toml.

use super::*;

#[test]
fn uv_reads_past_an_editable_package_with_no_version() {
    let text = format!(
        "version = 1\nrequires-python = '>=3.9'\n\
         [[package]]\nname = 'app'\nsource = {{ editable = '.' }}\n\
         [[package]]\nname = 'A_b'\nversion = '1.0'\nsource = {{ registry = 'https://python.test/simple' }}\n\
         sdist = {{ url = 'https://files.test/a_b-1.0.tar.gz', hash = 'sha256:{}' }}\n\
         wheels = [{{ url = 'https://files.test/a_b-1.0-py3-none-any.whl', hash = 'sha256:{}' }}]\n\
         [[package]]\nname = 'forked'\nversion = '2.0'\nsource = {{ git = 'https://code.test/forked#0123' }}\n",
        hex('a'),
        hex('b')
    );
    assert_eq!(rows("uv.lock", &text), ["a-b 1.0 Pinned 2", "app - Local 0", "forked 2.0 Unpinned 0"]);
}

#[test]
fn poetry_names_a_package_with_an_empty_file_list() {
    let text = format!(
        "[[package]]\nname = 'a'\nversion = '1.0'\nfiles = []\n\
         [[package]]\nname = 'b'\nversion = '1.0'\nfiles = [{{ file = 'b-1.0.tar.gz', hash = 'sha256:{}' }}]\n\
         [[package]]\nname = 'c'\nversion = '1.0'\nfiles = [{{ file = 'c-1.0.tar.gz', hash = 'md5:{:.32}' }}]\n\
         [metadata]\nlock-version = '2.1'\ncontent-hash = 'x'",
        hex('a'),
        hex('b')
    );
    assert_eq!(rows("poetry.lock", &text), ["a 1.0 Unpinned 0", "b 1.0 Pinned 1", "c 1.0 Unpinned 1"]);
    let packages = list(&[("poetry.lock", text.as_bytes())]).unwrap();
    assert!(packages[0].note.unwrap().contains("pkg pin"));
    assert_eq!([packages[2].is_usable(false), packages[2].is_usable(true)], [false, true]);
}

#[test]
fn old_poetry_shares_one_file_list_between_a_names_versions() {
    let text = format!(
        "[[package]]\nname = 'A.b'\nversion = '1.0'\n[[package]]\nname = 'a-b'\nversion = '2.0'\n\
         [metadata]\ncontent-hash = 'x'\n[metadata.files]\n\
         'a.b' = [{{ file = 'a.b-1.0.tar.gz', hash = 'sha256:{}' }}, {{ file = 'a_b-2.0-py3-none-any.whl', hash = 'sha256:{}' }}]",
        hex('a'),
        hex('b')
    );
    let hashes = |package: Package| package.hashes.iter().map(crate::Hash::hex).collect::<Vec<_>>();
    let packages = list(&[("poetry.lock", text.as_bytes())]).unwrap();
    assert_eq!(packages.into_iter().map(hashes).collect::<Vec<_>>(), [[hex('a')], [hex('b')]]);
}

#[test]
fn pylock_tells_index_files_from_direct_ones() {
    let text = format!(
        "lock-version = '1.0'\n\
         [[packages]]\nname = 'a'\nwheels = [{{ url = 'https://files.test/a-1.0-py3-none-any.whl', hashes = {{ sha256 = '{0}' }} }}]\n\
         [[packages]]\nname = 'app'\ndirectory = {{ path = '.' }}\n\
         [[packages]]\nname = 'b'\narchive = {{ url = 'https://files.test/b.zip', hashes = {{ sha256 = '{0}' }} }}",
        hex('a')
    );
    assert_eq!(rows("pylock.toml", &text), ["a 1.0 Pinned 1", "app - Local 0", "b - Unpinned 1"]);
}

#[test]
fn a_requirement_is_answered_only_by_a_pin_that_fits_it() {
    let text = |line: &str| format!("{line}\na==1.5 --hash=sha256:{}", hex('a'));
    assert_eq!(rows("r.txt", &text("a>=1,<2")), ["a 1.5 Pinned 1"]);
    assert_eq!(rows("r.txt", &text("a>=2")), ["a - Unpinned 0", "a 1.5 Pinned 1"]);
}

#[test]
fn pdm_has_its_hashes_with_each_package_or_under_metadata() {
    let file = format!("{{ file = 'a.whl', hash = 'sha256:{}' }}", hex('a'));
    let text = format!(
        "[metadata]\nlock_version = '4.5.0'\ncontent_hash = 'sha256:0'\n\
         [metadata.files]\n'Old_Style 2.0' = [{file}]\n\
         [[package]]\nname = 'a'\nversion = '1.0'\nfiles = [{file}]\n\
         [[package]]\nname = 'a'\nversion = '1.0'\nextras = ['fast']\nfiles = [{file}]\n\
         [[package]]\nname = 'old-style'\nversion = '2.0'\n\
         [[package]]\nname = 'forge'\nversion = '1.0'\ngit = 'https://code.test/forge'\n\
         [[package]]\nname = 'here'\nversion = '1.0'\nurl = 'file:///${{PROJECT_ROOT}}/here'\n\
         [[package]]\nname = 'remote'\nversion = '1.0'\nurl = 'https://files.test/a.whl'\nfiles = [{file}]\n"
    );
    let expected = [
        "a 1.0 Pinned 1",
        "forge 1.0 Unpinned 0",
        "here 1.0 Local 0",
        "old-style 2.0 Pinned 1",
        "remote 1.0 Unpinned 1",
    ];
    assert_eq!(rows("renamed.lock", &text), expected);
}

#[test]
fn pipenv_reads_every_category_and_keeps_each_packages_index() {
    let hashes = [format!("sha256:{}", hex('a'))];
    let sources = serde_json::json!([
        { "name": "main", "url": "https://python.test/simple" },
        { "name": "corp", "url": "https://me:${TOKEN}@corp.test/simple" },
    ]);
    let text = serde_json::json!({
        "_meta": { "pipfile-spec": 6, "sources": sources },
        "default": { "A_b": { "version": "==1.0", "hashes": hashes }, "app": { "editable": true, "path": "." } },
        "develop": { "forge": { "git": "https://code.test/forge", "ref": "0123" }, "loose": { "version": "*" } },
        "docs": { "own": { "version": "==2.0", "hashes": hashes, "index": "corp" } },
    })
    .to_string();
    let expected =
        ["a-b 1.0 Pinned 1", "app - Local 0", "forge - Unpinned 0", "loose - Unpinned 0", "own 2.0 Pinned 1"];
    assert_eq!(rows("renamed.json", &text), expected);
    let packages = list(&[("Pipfile.lock", text.as_bytes())]).unwrap();
    let indexes = [0, 4].map(|position| packages[position].source.as_deref().unwrap());
    assert_eq!(indexes, ["https://python.test/simple", "https://corp.test/simple"]);
}
