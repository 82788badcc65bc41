//! The Linux mechanisms with which the launcher restricts itself.

mod rules;
mod seccomp;

use anyhow::{Context, ensure};
use landlock::{ABI, RestrictSelf};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use super::Rights;
use super::kernel::Kernel;

/// The newest version of Landlock whose rights this module was written for.
const NEWEST_LANDLOCK: ABI = ABI::V10;
const FIRST_DESCRIPTOR_AFTER_STDERR: i32 = 3;

/// Returns the version of Landlock to use, or 0 if the kernel has none.
pub(super) fn landlock_version() -> u8 {
    // With no flag set, this restricts nothing and only reports the kernel's support.
    match RestrictSelf::default().no_new_privs(false).apply() {
        Ok(status) => ABI::from(status.landlock).min(NEWEST_LANDLOCK) as u8,
        Err(_) => 0,
    }
}

/// Limits the calling thread, and every program that it starts, to `rights` for good.
pub(super) fn restrict(rights: &Rights) -> anyhow::Result<()> {
    let kernel = Kernel::running();
    ensure!(kernel.landlock > 0, "this kernel has no Landlock");
    // When memory runs out, the kernel should kill a server and not the gateway.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    // Landlock does not govern what is already open, such as a file that the gateway itself inherited.
    close_fds::set_fds_cloexec(FIRST_DESCRIPTOR_AFTER_STDERR, &[]);
    rules::enforce(rights, kernel).context("Landlock")?;
    drop_capabilities().context("capabilities")?;
    seccomp::enforce(rights, kernel).context("seccomp")
}

/// Takes root's powers from a server whose gateway runs as root. `no_new_privs` keeps `exec` from restoring them.
///
/// The power to ignore file modes stays, so that a `read` works whoever owns it. Landlock still applies.
fn drop_capabilities() -> rustix::io::Result<()> {
    let mut sets = capabilities(None)?;
    if sets.permitted.is_empty() {
        return Ok(());
    }
    sets.effective &= CapabilitySet::DAC_OVERRIDE;
    sets.permitted &= CapabilitySet::DAC_OVERRIDE;
    sets.inheritable &= CapabilitySet::DAC_OVERRIDE;
    set_capabilities(None, sets)
}
