//! Checks that this machine can run the stdio routes: its kernel, and the folders that must be writable.

use std::io;
use std::path::Path;

use seatgate::Finding;

use crate::config::{Config, Context, Purpose};
use crate::error::UsageError;
use crate::sandbox::homes::check_writable;
use crate::sandbox::kernel::Kernel;
use crate::upstream::stdio::Program;

const CHECK: &str = "sandbox";

/// Checks every stdio route against this machine. It creates nothing.
///
/// # Errors
///
/// Fails if the kernel cannot enforce a route's sandbox, or if homes or temporary folders could not be made.
pub fn check_machine(config: &Config, cx: &mut Context) -> Result<(), UsageError> {
    for (index, route) in config.route.iter().enumerate() {
        if route.command.is_none() {
            continue;
        }
        let place = &format!("route.{index}.process");
        let program = super::build(config, index, cx)?;
        check_folders(&program, place, cx)?;
        let Some(sandbox) = &program.sandbox else {
            continue;
        };
        if let Some(message) = Kernel::running().shortfall(sandbox) {
            return Err(cx.error(place, message));
        }
        for path in sandbox.files.missing() {
            let message = format!("{} does not exist, so it is not opened", path.display());
            tracing::warn!("{}", cx.error(place, message));
        }
        for link in sandbox.files.unfollowed_links() {
            tracing::warn!("{}", cx.error(place, describe_link(&link)));
        }
    }
    Ok(())
}

/// Says for `doctor` how the server of `config.route[index]` is confined. Other routes give no finding.
///
/// # Errors
///
/// Fails on a mistake in the route's `[route.process]`.
pub fn diagnose(
    config: &Config,
    index: usize,
    cx: &mut Context,
) -> Result<Vec<Finding>, UsageError> {
    if config.route[index].command.is_none() {
        return Ok(Vec::new());
    }
    let program = super::build(config, index, cx)?;
    let homes = program.homes.display();
    let mut findings = vec![match check_writable(&program.homes) {
        Ok(()) => Finding::pass("homes", format!("callers' homes are in {homes}")),
        Err(error) => Finding::fail(
            "homes",
            format!("no home can be made in {homes}: {error}"),
            "set `home` in [route.process] to a folder that this user can write",
        ),
    }];
    let Some(sandbox) = &program.sandbox else {
        let detail =
            "it is off, so the server can read the gateway's secrets and every caller's home";
        findings.push(Finding::pass(CHECK, detail));
        return Ok(findings);
    };
    findings.push(Finding::pass(CHECK, Kernel::running().describe(sandbox)));
    for folder in sandbox.files.shared_folders() {
        let detail = format!(
            "{} is not the server's alone, so it sees only code there; give it a folder of its own to open more",
            folder.display()
        );
        findings.push(Finding::pass(CHECK, detail));
    }
    for path in sandbox.files.named_but_private() {
        let detail = format!(
            "`command` names {}, which no server gets: it is among the homes, secrets or stores",
            path.display()
        );
        let fix = "keep it apart from `home` and from the gateway's own files; give a key by `secret_files`";
        findings.push(Finding::fail(CHECK, detail, fix));
    }
    for path in sandbox.files.missing() {
        let detail = format!("{} does not exist", path.display());
        let fix = "create it, or take it out of `read` or `write`";
        findings.push(Finding::fail(CHECK, detail, fix));
    }
    for link in sandbox.files.unfollowed_links() {
        let fix = "remove the link, or name its target if the server is meant to have that";
        findings.push(Finding::fail(CHECK, describe_link(&link), fix));
    }
    Ok(findings)
}

fn describe_link(link: &Path) -> String {
    format!("{link:?} is a link that a server could have made, so its target is not opened")
}

fn check_folders(program: &Program, place: &str, cx: &Context) -> Result<(), UsageError> {
    if let Err(error) = check_writable(&program.homes) {
        let message = format!(
            "no home can be made in {}: {error}; set `home` in [route.process] to a folder that lasts and that \
             this user can write",
            program.homes.display()
        );
        let refusal = cx.error(&format!("{place}.home"), message);
        if cx.purpose == Purpose::Check && is_for_another_machine(&program.homes, &error) {
            tracing::warn!("{refusal}");
        } else {
            return Err(refusal);
        }
    }
    let temporary = std::env::temp_dir();
    check_writable(&temporary).map_err(|error| {
        let message = format!(
            "each server needs a temporary folder, and none can be made in {}: {error}; mount a volume there, \
             or set TMPDIR for the gateway",
            temporary.display()
        );
        cx.error(place, message)
    })
}

/// A configuration is often checked elsewhere than it runs, where a folder such as `/var/lib/seatgate` is missing.
fn is_for_another_machine(homes: &Path, error: &io::Error) -> bool {
    let parent_exists = homes.parent().is_some_and(Path::exists);
    error.kind() == io::ErrorKind::PermissionDenied && !parent_exists
}
