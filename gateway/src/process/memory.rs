//! Measures the memory of process trees, and finds out how much memory they may take together.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use rustix::process::Pid;

use super::procfs::{self, Stat};

/// The least memory that is set aside for the gateway itself.
const LEAST_FOR_GATEWAY: usize = 64 << 20;
/// The longest chain of parents that is followed from a process to its tree's leader.
const DEEPEST_TREE: usize = 64;

/// The value of `limits.process_memory`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryLimit {
    /// The bytes that the configuration names.
    Fixed(usize),
    /// What the gateway leaves of this many bytes, which it shares with its processes.
    RestOf(usize),
}

/// The memory of a process tree, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    /// What the kernel cannot drop: anonymous and shared memory, swapped pages and page tables.
    pub private: usize,
    /// The resident pages of files, such as the program's own. Other processes of that program share them.
    pub mapped: usize,
}

/// Measures process trees. It remembers each process's parent and group, so that it reads those only once.
#[derive(Default)]
pub struct Meter {
    known: HashMap<i32, Stat>,
}

impl MemoryLimit {
    /// Returns the default: what is left of the cgroup's limit, or without one of half of the machine.
    pub fn of_this_machine() -> Self {
        let Some(machine) =
            procfs::read("/proc/meminfo").and_then(|text| procfs::bytes_of(&text, "MemTotal"))
        else {
            return Self::default();
        };
        let membership = procfs::read("/proc/self/cgroup").unwrap_or_default();
        match cgroup_limit(&membership, Path::new("/sys/fs/cgroup")) {
            Some(limit) if limit < machine => Self::RestOf(limit),
            _ => Self::RestOf(machine / 2),
        }
    }

    /// Returns the bytes that all processes may take while the gateway itself takes `own_memory`.
    pub fn bytes(self, own_memory: usize) -> usize {
        match self {
            Self::Fixed(bytes) => bytes,
            Self::RestOf(total) => {
                // An eighth stays free, for the kernel and for what processes allocate between two measurements.
                let usable = total - total / 8;
                usable
                    .saturating_sub(own_memory.max(LEAST_FOR_GATEWAY))
                    .max(total / 8)
            }
        }
    }
}

/// No limit.
impl Default for MemoryLimit {
    fn default() -> Self {
        Self::Fixed(usize::MAX)
    }
}

impl Meter {
    /// Measures the tree of each of `leaders`: its process group, and all descendants of that.
    ///
    /// A tree of which nothing can be read has `None`. This reads many small files, so call it on a blocking thread.
    pub fn measure(&mut self, leaders: &[Pid]) -> Vec<Option<Footprint>> {
        let mut current = HashMap::new();
        for pid in procfs::process_ids() {
            if let Some(stat) = self.known.remove(&pid).or_else(|| procfs::stat(pid)) {
                current.insert(pid, stat);
            }
        }
        self.known = current;

        let trees: HashMap<i32, usize> = leaders
            .iter()
            .enumerate()
            .map(|(index, pid)| (pid.as_raw_pid(), index))
            .collect();
        let mut footprints = vec![None; leaders.len()];
        for pid in self.known.keys() {
            let Some(tree) = self.tree_of(*pid, &trees) else {
                continue;
            };
            if let Some(process) = footprint(&pid.to_string()) {
                let sum: &mut Footprint = footprints[tree].get_or_insert_default();
                sum.private += process.private;
                sum.mapped = sum.mapped.max(process.mapped);
            }
        }
        footprints
    }

    /// Returns the index of the tree that `pid` belongs to. `trees` has the indices by the ids of their leaders.
    fn tree_of(&self, mut pid: i32, trees: &HashMap<i32, usize>) -> Option<usize> {
        for _ in 0..DEEPEST_TREE {
            let stat = self.known.get(&pid)?;
            if let Some(tree) = trees.get(&pid).or(trees.get(&stat.group)) {
                return Some(*tree);
            }
            pid = stat.parent;
        }
        None
    }
}

/// Returns the bytes that this process takes, or 0 if that cannot be read.
pub fn own_memory() -> usize {
    footprint("self").map_or(0, |own| own.private + own.mapped)
}

/// Asks the kernel to kill `pid` before the gateway, should memory run out all the same.
pub fn prefer_for_oom_kill(pid: Pid) {
    // Only Linux has this file, and the process may be gone already.
    let _ = fs::write(format!("/proc/{}/oom_score_adj", pid.as_raw_pid()), "1000");
}

/// Reads the memory of the one process whose folder in `/proc` is `name`.
fn footprint(name: &str) -> Option<Footprint> {
    let status = procfs::read(&format!("/proc/{name}/status"))?;
    let field = |field| procfs::bytes_of(&status, field).unwrap_or(0);
    let resident = procfs::bytes_of(&status, "VmRSS")?;
    let mapped = field("RssFile");
    Some(Footprint {
        private: resident.saturating_sub(mapped) + field("VmSwap") + field("VmPTE"),
        mapped,
    })
}

/// Returns the lowest memory limit of this process's cgroup and of those above it, in version 1 or 2.
///
/// `membership` is the text of `/proc/self/cgroup`, and `root` is where cgroups are mounted. In a container the
/// named folder may not exist, and the root then is the container's own cgroup.
fn cgroup_limit(membership: &str, root: &Path) -> Option<usize> {
    let mut limits = Vec::new();
    for line in membership.lines() {
        let Some((controllers, path)) = line
            .split_once(':')
            .and_then(|(_, rest)| rest.split_once(':'))
        else {
            continue;
        };
        let (mount, files): (_, &[&str]) = if controllers.is_empty() {
            (root.to_owned(), &["memory.max", "memory.high"])
        } else if controllers
            .split(',')
            .any(|controller| controller == "memory")
        {
            (root.join("memory"), &["memory.limit_in_bytes"])
        } else {
            continue;
        };
        for folder in Path::new(path.trim_start_matches('/')).ancestors() {
            for file in files {
                // A cgroup without a limit has `max` here.
                let text = fs::read_to_string(mount.join(folder).join(file)).unwrap_or_default();
                limits.extend(text.trim().parse::<usize>().ok());
            }
        }
    }
    limits.into_iter().min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(membership: &str, files: &[(&str, &str)]) -> Option<usize> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        cgroup_limit(membership, root.path())
    }

    #[test]
    fn the_lowest_limit_on_the_way_up_counts_in_either_version() {
        assert_eq!(limit("0::/\n", &[("memory.max", "512")]), Some(512));
        assert_eq!(limit("0::/\n", &[("memory.max", "max")]), None);
        let service = [
            ("a/b/memory.max", "max"),
            ("a/memory.high", "300"),
            ("a/memory.max", "400"),
        ];
        assert_eq!(limit("0::/a/b\n", &service), Some(300));

        let version_1 = "5:cpu:/other\n4:memory:/docker/1\n0::/\n";
        let in_container = [("memory/memory.limit_in_bytes", "512")];
        assert_eq!(limit(version_1, &in_container), Some(512));
        let on_host = [
            ("memory/memory.limit_in_bytes", "9223372036854771712"),
            ("memory/docker/1/memory.limit_in_bytes", "256"),
            ("memory/other/memory.limit_in_bytes", "1"),
        ];
        assert_eq!(limit(version_1, &on_host), Some(256));
    }

    #[test]
    fn processes_get_less_as_the_gateway_takes_more() {
        let chart = MemoryLimit::RestOf(512 << 20);
        assert_eq!(chart.bytes(30 << 20), 384 << 20);
        assert_eq!(chart.bytes(200 << 20), 248 << 20);
    }
}
