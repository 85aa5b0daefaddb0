//! Capabilities: carried into the fence's set-up, and then given up for good.

use std::io;

use rustix::io::Errno;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use rustix::thread::{self, CapabilitiesSecureBits as SecureBits, CapabilitySet, CapabilitySets};

use crate::Doing;

fn each_capability() -> impl Iterator<Item = CapabilitySet> {
    (0..64).map(|bit| CapabilitySet::from_bits_retain(1 << bit))
}

/// Exec would drop the capabilities of a new user namespace, unless they are ambient.
/// This runs between clone and exec, so it must not allocate.
pub(crate) fn keep_across_exec() -> Result<(), Errno> {
    let held = thread::capabilities(None)?;
    thread::set_capabilities(None, CapabilitySets { inheritable: held.permitted, ..held })?;
    let mut permitted = each_capability().filter(|capability| held.permitted.contains(*capability));
    permitted.try_for_each(|capability| thread::configure_capability_in_ambient_set(capability, true))
}

/// After this, not even root gets a capability back by running a program.
pub(crate) fn drop_for_good() -> io::Result<()> {
    for capability in each_capability() {
        match thread::remove_capability_from_bounding_set(capability) {
            Err(Errno::INVAL) => break,
            result => result.doing("empty the capability bounding set")?,
        }
    }
    thread::set_capabilities_secure_bits(SecureBits::NO_ROOT | SecureBits::NO_ROOT_LOCKED)
        .doing("disown root")?;
    drop_all()
}

/// Also keeps other processes of the same user from reading this one's memory and descriptors.
pub(crate) fn drop_all() -> io::Result<()> {
    let none = CapabilitySet::empty();
    thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
        .and_then(|()| thread::set_no_new_privs(true))
        .and_then(|()| set_dumpable_behavior(DumpableBehavior::NotDumpable))
        .doing("drop privileges")
}
