//! Turns a process's rights into Landlock rules.

use std::path::Path;

use anyhow::ensure;
use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, NetPort, PathBeneath,
    Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr, RulesetStatus, Scope,
};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, fstat, openat2};

use crate::sandbox::Rights;
use crate::sandbox::kernel::Kernel;
use crate::sandbox::network::{DNS_PORT, HTTPS_PORTS, Reach};

/// In a rule for binding, the port that stands for any that the kernel picks.
const EPHEMERAL_PORT: u16 = 0;

/// Denies every access that this kernel's Landlock can govern, except those in `rights`.
pub(super) fn enforce(rights: &Rights, kernel: Kernel) -> anyhow::Result<()> {
    let abi = ABI::from(i32::from(kernel.landlock));
    let filters_ports = rights.reach != Reach::Any && kernel.limits_tcp();
    let needs_ports = match rights.reach {
        Reach::Ports => !rights.ports.is_empty(),
        Reach::Https => true,
        Reach::Any => false,
    };
    ensure!(
        filters_ports || !needs_ports,
        "this kernel cannot limit TCP ports"
    );

    let mut ruleset = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(abi))?;
    if filters_ports {
        ruleset = ruleset.handle_access(AccessNet::from_all(abi))?;
    }
    if kernel.limits_signals() {
        ruleset = ruleset.scope(Scope::from_all(abi))?;
    }
    let mut ruleset = ruleset.create()?;

    let write = AccessFs::from_all(abi) & !(AccessFs::MakeChar | AccessFs::MakeBlock);
    for path in &rights.read {
        allow_path(&mut ruleset, path, AccessFs::from_read(abi), abi)?;
    }
    for path in &rights.write {
        allow_path(&mut ruleset, path, write, abi)?;
    }
    for path in &rights.list {
        allow_path(&mut ruleset, path, AccessFs::ReadDir.into(), abi)?;
    }
    if filters_ports {
        for rule in port_rules(rights, kernel) {
            ruleset = ruleset.add_rule(rule)?;
        }
    }

    let status = ruleset.restrict_self()?;
    ensure!(
        status.ruleset == RulesetStatus::FullyEnforced && status.no_new_privs,
        "the kernel did not enforce every rule"
    );
    Ok(())
}

/// Allows `access` to a file, or to everything below a folder. A path that cannot be opened stays denied.
fn allow_path(
    ruleset: &mut RulesetCreated,
    path: &Path,
    mut access: BitFlags<AccessFs>,
    abi: ABI,
) -> anyhow::Result<()> {
    // The gateway has judged a path without links. A link that has appeared since could lead to a secret.
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let Ok(file) = openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) else {
        return Ok(());
    };
    if FileType::from_raw_mode(fstat(&file)?.st_mode) != FileType::Directory {
        access &= AccessFs::from_file(abi);
    }
    ruleset.add_rule(PathBeneath::new(file, access))?;
    Ok(())
}

fn port_rules(rights: &Rights, kernel: Kernel) -> Vec<NetPort> {
    let mut rules = Vec::new();
    for port in &rights.ports {
        rules.push(NetPort::new(*port, AccessNet::ConnectTcp));
    }
    if rights.reach == Reach::Https {
        for port in HTTPS_PORTS {
            rules.push(NetPort::new(port, AccessNet::ConnectTcp));
        }
        if kernel.limits_udp() {
            rules.push(NetPort::new(DNS_PORT, AccessNet::ConnectSendUdp));
            rules.push(NetPort::new(EPHEMERAL_PORT, AccessNet::BindUdp));
        }
    }
    rules
}
