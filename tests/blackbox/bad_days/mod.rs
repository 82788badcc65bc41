//! No caller can hurt another, and a fault stays small.

mod faults;
mod late_replies;
#[cfg(target_os = "linux")]
mod memory;
mod shares;

use crate::gateway::SEATS;
use crate::support::*;

const OVERLOADED: (u16, &str) = (503, "overloaded");
const RULE: &str = "[[route.rule]]\neffect = \"allow\"\n";

/// A folder with `config`, an admin port, and the tokens of the seats `noisy` and `quiet`.
async fn two_seats(config: &str) -> (Folder, String, String) {
    let folder = Folder::new();
    configure(&folder, config);
    let noisy = folder.mint("noisy").await;
    let quiet = folder.mint("quiet").await;
    (folder, noisy, quiet)
}

/// Writes `config` to `folder`, with an admin port and seats.
fn configure(folder: &Folder, config: &str) {
    folder.configure(&format!(
        "admin_listen = \"127.0.0.1:0\"\n{config}\n{SEATS}"
    ));
}

/// `seatgate ARGS` from a shell, after the command `before`.
fn in_shell(folder: &Folder, before: &str, args: &str) -> tokio::process::Command {
    let ours = folder.command(&[]);
    let mut shell = tokio::process::Command::new("/bin/sh");
    shell
        .arg("-c")
        .arg(format!("{before}; exec \"$0\" {args}"))
        .arg(ours.as_std().get_program());
    shell.current_dir(folder.path("")).kill_on_drop(true);
    shell
        .stdout(std::process::Stdio::piped())
        .stderr(std::process::Stdio::piped());
    shell
}
