//! Child processes that end with us, whatever they start and however we end.
//!
//! Each leads a process group. A second `seatgate`, the reaper, knows the groups and ends them when its stdin
//! closes, which the kernel sees to even after SIGKILL.

use std::collections::HashSet;
use std::io::{self, BufRead, Write};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Stdio};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use tokio::process::{Child, Command};

/// The hidden subcommand that runs [`reap`].
pub const REAPER: &str = "reap";
const TERM_TO_KILL: Duration = Duration::from_secs(2);

static TO_REAPER: Mutex<Option<ChildStdin>> = Mutex::new(None);

/// A child's process group. Dropping it kills what is left of the group.
pub struct Group(Pid);

impl Group {
    pub fn spawn(command: &mut Command) -> io::Result<(Child, Self)> {
        let mut reaper = TO_REAPER.lock();
        let reaper = match &mut *reaper {
            Some(reaper) => reaper,
            none => none.insert(start_reaper()?),
        };
        let child = command.process_group(0).kill_on_drop(true).spawn()?;
        let leader = child
            .id()
            .and_then(|id| Pid::from_raw(id.try_into().ok()?))
            .ok_or(io::ErrorKind::NotFound)?;
        if let Err(error) = reaper.write_all(format!("{}\n", leader.as_raw_pid()).as_bytes()) {
            tracing::warn!(%error, "the reaper is gone, so this child would outlive a SIGKILL");
        }
        Ok((child, Self(leader)))
    }

    pub fn signal(&self, signal: Signal) {
        // All of it may be dead by now.
        let _ = kill_process_group(self.0, signal);
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        if let Some(reaper) = &mut *TO_REAPER.lock() {
            let _ = reaper.write_all(format!("-{}\n", self.0.as_raw_pid()).as_bytes());
        }
    }
}

/// The reaper's life: a line with a group's id adds it, and one with the negative takes it away.
pub fn reap() {
    let mut groups = HashSet::new();
    for id in io::stdin()
        .lock()
        .lines()
        .map_while(Result::ok)
        .filter_map(|line| line.parse::<i32>().ok())
    {
        let Some(group) = Pid::from_raw(id.saturating_abs()).filter(|group| !group.is_init())
        else {
            continue;
        };
        if id > 0 {
            groups.insert(group);
        } else {
            groups.remove(&group);
        }
    }
    groups.retain(|group| kill_process_group(*group, Signal::TERM).is_ok());
    for _ in 0..20 {
        groups.retain(|group| test_kill_process_group(*group).is_ok());
        if !groups.is_empty() {
            std::thread::sleep(TERM_TO_KILL / 20);
        }
    }
    groups.retain(|group| kill_process_group(*group, Signal::KILL).is_ok());
}

fn start_reaper() -> io::Result<ChildStdin> {
    // Otherwise a child, which has the same user, could read our variables and memory through /proc.
    #[cfg(target_os = "linux")]
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    // An upgrade may have replaced the file since we started.
    let program = if cfg!(target_os = "linux") {
        "/proc/self/exe".into()
    } else {
        std::env::current_exe()?
    };
    let mut command = std::process::Command::new(program);
    command
        .arg0("seatgate")
        .arg(REAPER)
        .env_clear()
        .process_group(0);
    let mut reaper = command
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    reaper.stdin.take().ok_or(io::ErrorKind::BrokenPipe.into())
}
