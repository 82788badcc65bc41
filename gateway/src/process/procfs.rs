//! Reads the process table from `/proc`. Where there is no `/proc`, it finds no processes.

use std::fs;

/// A process's place in the process tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stat {
    pub is_zombie: bool,
    pub parent: i32,
    pub group: i32,
}

/// Returns the ids of all processes.
pub fn process_ids() -> Vec<i32> {
    let Ok(entries) = fs::read_dir("/proc") else {
        return Vec::new();
    };
    entries
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect()
}

/// Reads `/proc/PID/stat`. Returns `None` if the process is gone.
pub fn stat(pid: i32) -> Option<Stat> {
    parse_stat(&read(&format!("/proc/{pid}/stat"))?)
}

/// Reads a file of `/proc` as text. A process chooses its own name, which need not be UTF-8.
pub fn read(path: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned())
}

/// Returns in bytes the value of a line such as `VmRSS:  1024 kB`, from a status file or `/proc/meminfo`.
pub fn bytes_of(text: &str, field: &str) -> Option<usize> {
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    let kibibytes: usize = value.split_whitespace().next()?.parse().ok()?;
    kibibytes.checked_mul(1024)
}

fn parse_stat(text: &str) -> Option<Stat> {
    // The name stands in parentheses, and may hold spaces and parentheses itself.
    let (_, after_name) = text.rsplit_once(')')?;
    let mut fields = after_name.split_whitespace();
    Some(Stat {
        is_zombie: fields.next()? == "Z",
        parent: fields.next()?.parse().ok()?,
        group: fields.next()?.parse().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_name_cannot_pass_for_other_fields(name in "[()Z 1\n]{0,15}") {
            let stat = parse_stat(&format!("9 ({name}) S 7 8 0 -1"));
            prop_assert_eq!(stat, Some(Stat { is_zombie: false, parent: 7, group: 8 }));
        }
    }
}
