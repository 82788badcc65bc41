//! Child processes that end with this one, whatever they start and however this one ends.
//!
//! Each child leads a process group. A second `seatgate` process, the reaper, is told the groups. It ends them when
//! its stdin closes, which the kernel does even after a SIGKILL.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, BufRead, Write};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Stdio};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{
    Pid, Signal, getpriority_process, kill_process_group, setpriority_pgrp, test_kill_process_group,
};
use tokio::process::{Child, Command};

use super::orphans;

/// The hidden subcommand that runs [`reap`].
pub const REAPER: &str = "reap";
/// How long a group has to die, and how often it is looked at meanwhile.
const PATIENCE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(5);

static GROUPS: Mutex<Groups> = Mutex::new(Groups {
    reaper: None,
    leaders: BTreeSet::new(),
});

/// Held from a spawn until the child is in [`GROUPS`], so that a child that exits at once is not taken for an orphan.
/// It is a lock of its own, because a spawn blocks until the child has called exec.
static SPAWNING: Mutex<()> = Mutex::new(());

struct Groups {
    /// The reaper's stdin, once it has been started.
    reaper: Option<ChildStdin>,
    leaders: BTreeSet<i32>,
}

/// A child's process group. Dropping it kills what is left of the group.
pub struct Group(Pid);

impl Group {
    /// Spawns `command` as the leader of a new process group. That blocks, so it is done on another thread. If the
    /// future is dropped meanwhile, the group is killed.
    ///
    /// # Errors
    ///
    /// Fails if the command or the reaper cannot be started.
    pub async fn spawn(command: Command) -> io::Result<(Child, Self)> {
        orphans::adopt();
        tokio::task::spawn_blocking(move || Self::spawn_here(command)).await?
    }

    fn spawn_here(mut command: Command) -> io::Result<(Child, Self)> {
        let _spawning = SPAWNING.lock();
        if GROUPS.lock().reaper.is_none() {
            let reaper = start_reaper()?;
            GROUPS.lock().reaper = Some(reaper);
        }
        let child = command.process_group(0).kill_on_drop(true).spawn()?;
        let id = child.id().and_then(|id| i32::try_from(id).ok());
        let leader = id.and_then(Pid::from_raw).ok_or(io::ErrorKind::NotFound)?;
        let mut groups = GROUPS.lock();
        groups.leaders.insert(leader.as_raw_pid());
        if let Err(error) = groups.tell_reaper(leader.as_raw_pid()) {
            tracing::warn!(%error, "the reaper is gone, so this child would outlive a SIGKILL");
        }
        Ok((child, Self(leader)))
    }

    /// Returns the id of the child, which is also that of the group.
    pub fn leader(&self) -> Pid {
        self.0
    }

    /// Sets the group's nice value to that of this process plus `steps`. The kernel caps it at 19.
    pub fn raise_nice_value(&self, steps: u8) {
        if let Ok(own) = getpriority_process(None) {
            // All of it may be dead by now.
            let _ = setpriority_pgrp(Some(self.0), own + i32::from(steps));
        }
    }

    /// Sends `signal` to every process in the group.
    pub fn signal(&self, signal: Signal) {
        // All of it may be dead by now.
        let _ = kill_process_group(self.0, signal);
    }

    /// Kills what is left of the group, and waits for up to two seconds until it is gone.
    pub async fn kill_and_wait(self) {
        self.signal(Signal::KILL);
        let deadline = tokio::time::Instant::now() + PATIENCE;
        while test_kill_process_group(self.0).is_ok() && tokio::time::Instant::now() < deadline {
            tokio::time::sleep(POLL).await;
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        let mut groups = GROUPS.lock();
        groups.leaders.remove(&self.0.as_raw_pid());
        // A reaper that is gone has nothing to forget.
        let _ = groups.tell_reaper(-self.0.as_raw_pid());
    }
}

impl Groups {
    /// Writes one line to the reaper. See [`reap`].
    fn tell_reaper(&mut self, id: i32) -> io::Result<()> {
        let reaper = self.reaper.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        reaper.write_all(format!("{id}\n").as_bytes())
    }
}

/// Whether `pid` leads a [`Group`], so that the owner of its [`Child`] waits for it.
pub(super) fn is_leader(pid: Pid) -> bool {
    let _spawning = SPAWNING.lock();
    GROUPS.lock().leaders.contains(&pid.as_raw_pid())
}

/// Runs the reaper. A line on stdin with a group's id adds that group, and one with the negative id removes it.
///
/// When stdin closes, the groups get SIGTERM, and those that are left after two seconds get SIGKILL.
pub fn reap() {
    let mut groups = HashSet::new();
    for line in io::stdin().lock().lines().map_while(Result::ok) {
        let Ok(id) = line.parse::<i32>() else {
            continue;
        };
        let Some(group) = Pid::from_raw(id.saturating_abs()) else {
            continue;
        };
        if id < 0 {
            groups.remove(&group);
        } else if !group.is_init() {
            groups.insert(group);
        }
    }

    groups.retain(|group| kill_process_group(*group, Signal::TERM).is_ok());
    let deadline = std::time::Instant::now() + PATIENCE;
    while !groups.is_empty() && std::time::Instant::now() < deadline {
        std::thread::sleep(POLL);
        groups.retain(|group| test_kill_process_group(*group).is_ok());
    }
    for group in groups {
        // It may have died just now.
        let _ = kill_process_group(group, Signal::KILL);
    }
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
