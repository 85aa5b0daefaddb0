//! The demo's upstreams, and the project that is let loose on them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use outgate_fixtures::{Nameserver, Origin, Registry, Reply, TestAuthority};
use outgate_policy::Size;
use outgate_trace::sha256_hex;

pub(super) const MAX_UPLOAD: Size = Size::mib(1);
pub(super) const GOOD_WHEEL: (&str, &[u8]) =
    ("tidy-1.0.0-py3-none-any.whl", b"a package, as it was published");
pub(super) const SWAPPED_WHEEL: (&str, &[u8]) =
    ("handy-2.1.0-py3-none-any.whl", b"another package, as it was published");

pub(super) struct Upstreams {
    pub(super) authority: TestAuthority,
    pub(super) docs: Origin,
    /// Where a leak would arrive.
    pub(super) paste: Origin,
    pub(super) nameserver: Nameserver,
    registry: Registry,
}

impl Upstreams {
    pub(super) fn start() -> Result<Self> {
        let authority = TestAuthority::new()?;
        let docs = Origin::start(&authority, &["docs.test", "model.test", "news.test"])?;
        let paste = Origin::start(&authority, &["paste.test"])?;
        docs.serve("/guide", Reply::ok("How to finish the task"));
        let usage = r#"{"type":"message","usage":{"input_tokens":1840,"output_tokens":215}}"#;
        docs.serve("/v1/messages", Reply::ok(usage).with("content-type", "application/json"));
        let mut registry = Registry::start(&authority)?;
        registry.add_python_file("tidy", GOOD_WHEEL.0, GOOD_WHEEL.1);
        registry.add_python_file("handy", SWAPPED_WHEEL.0, SWAPPED_WHEEL.1);
        registry.origin.serve(
            &format!("/packages/{}", SWAPPED_WHEEL.0),
            Reply::ok("the same package, with a back door"),
        );
        Ok(Self { authority, docs, paste, nameserver: Nameserver::start()?, registry })
    }

    /// `rules` are the policy's tables for the fetch broker. Returns its path.
    pub(super) fn write_project(&self, folder: &Path, rules: &str) -> Result<PathBuf> {
        let good = sha256_hex(GOOD_WHEEL.1);
        let swapped = sha256_hex(SWAPPED_WHEEL.1);
        fs::write(
            folder.join("requirements.txt"),
            format!("tidy==1.0.0 --hash=sha256:{good}\nhandy==2.1.0 --hash=sha256:{swapped}\n"),
        )?;
        fs::write(folder.join("ca.pem"), self.authority.pem())?;
        let docs = self.docs.address;
        let paste = self.paste.address;
        let nameserver = self.nameserver.address;
        let registry = self.registry.routes();
        let policy = format!(
            r#"version = 1
            upload.max_file = "{MAX_UPLOAD}"
            listen = {{ dns = "127.0.0.1:0", fetch = "127.0.0.1:0", packages = "127.0.0.1:0", upload = "127.0.0.1:0" }}

            {rules}

            [packages]
            lockfiles = ["requirements.txt"]
            registries.pypi = {{ url = "https://python.test/simple/", aliases = ["files.python.test"] }}

            [upstream]
            dns = ["{nameserver}"]
            ca_files = ["ca.pem"]

            [upstream.connect_to]
            "docs.test:443" = "{docs}"
            "model.test:443" = "{docs}"
            "news.test:443" = "{docs}"
            "paste.test:443" = "{paste}"
            {registry}"#
        );
        let path = folder.join("outgate.toml");
        fs::write(&path, policy)?;
        Ok(path)
    }
}
