//! The package in `python/`. Its plug-ins are tested in `deploying::lab`.

use std::process::Command;

use super::*;

#[test]
#[ignore = "needs openssl, and tests/install-harnesses"]
fn the_python_packages_own_tests_pass() {
    let mut pytest = Command::new("/opt/outgate-test-harnesses/python/bin/python");
    pytest.args(["-B", "-m", "pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider"]);
    pytest.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/python")).env("OUTGATE", OUTGATE);
    Ran::from(pytest.output().expect("run tests/install-harnesses")).exits(0);
}
