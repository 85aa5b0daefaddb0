//! Has AWS-LC seed its random numbers from the kernel and the processor's generator, without measuring the
//! processor's jitter first. That measurement takes 40 ms in each process.
//!
//! aws-lc-sys offers this only through a variable at build time, which `cargo install --git` can't be given by the
//! repository. AWS-LC makes the same choice at run time on a virtual machine whose kernel reports snapshots, so the
//! linker replaces the function by which it asks that. If a later version has no such function, the jitter is
//! measured again, and a test fails.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    // aws-lc-rs passes on its library's name, such as `aws_lc_0_48_0_crypto`, whose start every symbol has too.
    let is_library = |name: &str| name.starts_with("DEP_AWS_LC_RS_") && name.ends_with("_LIBCRYPTO");
    let library = env::vars_os().find(|(name, _)| name.to_str().is_some_and(is_library));
    let Some(prefix) = library.as_ref().and_then(|(_, library)| library.to_str()?.strip_suffix("crypto"))
    else {
        return Ok(());
    };
    let function = format!("{prefix}CRYPTO_get_vm_ube_supported");
    let source = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default()).join("no_jitter.c");
    fs::write(&source, format!("int __wrap_{function}(void) {{ return 1; }}\n"))?;
    for object in cc::Build::new().file(source).compile_intermediates() {
        println!("cargo::rustc-link-arg-bins={}", object.display());
    }
    println!("cargo::rustc-link-arg-bins=-Wl,--wrap={function}");
    Ok(())
}
