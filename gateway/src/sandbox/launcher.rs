//! The launcher: a second `seatgate` that restricts itself and then replaces itself with a server.
//!
//! The rights and the command travel as arguments. The server's variables travel in the environment, under a
//! prefix. Without it, a variable such as `LD_LIBRARY_PATH` would act on the launcher while that is still
//! unconfined, and could make it load a library that the server left in its home.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use tokio::process::Command;

use super::Rights;

/// The first argument of a launcher.
const SUBCOMMAND: &str = "confine";
const VARIABLE_PREFIX: &str = "SERVER_";
/// What a shell also exits with when it cannot run a command.
const CANNOT_START: u8 = 127;

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    rights: Rights,
    /// The server's program and its arguments.
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// Returns a command that runs `program` with only these rights and variables. Add its arguments to the command.
pub fn command(rights: &Rights, program: &Path, variables: &BTreeMap<String, OsString>) -> Command {
    // This link still leads to the running version after an upgrade has replaced the file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("seatgate").arg(SUBCOMMAND).env_clear();
    for path in &rights.read {
        command.arg("--read").arg(path);
    }
    for path in &rights.write {
        command.arg("--write").arg(path);
    }
    for path in &rights.list {
        command.arg("--list").arg(path);
    }
    for port in &rights.ports {
        command.arg("--port").arg(port.to_string());
    }
    command.arg("--reach").arg(rights.reach.flag_value());
    command.arg("--").arg(program);
    for (name, value) in variables {
        command.env(format!("{VARIABLE_PREFIX}{name}"), value);
    }
    command
}

/// Whether this process was started by [`command`].
pub fn is_requested() -> bool {
    std::env::args_os().nth(1).as_deref() == Some(OsStr::new(SUBCOMMAND))
}

/// Restricts this process and replaces it with the server. It returns only on failure.
///
/// Call it before any thread exists, because the restrictions apply to the calling thread alone.
pub fn run() -> ExitCode {
    let arguments = Arguments::parse_from(std::env::args_os().skip(1));
    let Err(error) = launch(&arguments);
    eprintln!("seatgate: {error:#}");
    ExitCode::from(CANNOT_START)
}

fn launch(arguments: &Arguments) -> anyhow::Result<Infallible> {
    let (program, words) = arguments.command.split_first().context("no command")?;
    let mut server = std::process::Command::new(program);
    server.args(words).env_clear();
    for (name, value) in std::env::vars_os() {
        if let Some(name) = name.to_string_lossy().strip_prefix(VARIABLE_PREFIX) {
            server.env(name, value);
        }
    }
    restrict(&arguments.rights).context("cannot set up the sandbox")?;
    Err(server.exec()).with_context(|| format!("cannot start {}", program.display()))
}

#[cfg(target_os = "linux")]
use super::linux::restrict;

#[cfg(not(target_os = "linux"))]
fn restrict(_: &Rights) -> anyhow::Result<()> {
    anyhow::bail!("only Linux has Landlock")
}
