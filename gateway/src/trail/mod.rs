//! Reads audit files a line at a time, including rotated and compressed ones.

mod line;

use std::cmp::Reverse;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::Context;
use flate2::read::MultiGzDecoder;
use memchr::memmem::Finder;

pub use self::line::{Line, Text, written};

/// The most bytes to read as one line. The gateway writes no line that is nearly this long.
const LONGEST_LINE: u64 = 1 << 20;

/// Lists the audit file at `path` and its rotated files, oldest first. Those have names such as
/// `audit.jsonl.1`, `audit.jsonl-20261229.gz` and `audit-2026.jsonl`.
pub fn with_rotated(path: &Path) -> Vec<PathBuf> {
    let mut rotated = Vec::new();
    if let Ok(entries) = std::fs::read_dir(path.with_file_name(".")) {
        for entry in entries.flatten() {
            let name = entry.file_name();
            if is_rotation_of(path, &name) && entry.path().is_file() {
                let modified = entry.metadata().and_then(|file| file.modified()).ok();
                // Of two files with the same time, the one with the higher number is older.
                rotated.push((modified, Reverse(name)));
            }
        }
    }
    rotated.sort();

    let mut files = Vec::new();
    for (_, Reverse(name)) in rotated {
        let file = path.with_file_name(name);
        if has_unsupported_compression(&file) {
            eprintln!(
                "{} is left out: only gzip is read, so unpack it.",
                file.display()
            );
        } else {
            files.push(file);
        }
    }
    if path.is_file() {
        files.push(path.to_owned());
    }
    files
}

/// What was missing or unreadable in the files that were read.
#[derive(Default)]
pub struct Gaps {
    /// How many lines were not JSON objects.
    pub damaged: u64,
    /// How many lines the gateway says it could not write.
    pub lost: u64,
}

impl Gaps {
    /// Prints a note about each kind of gap to stderr.
    pub fn report(&self) {
        if self.damaged > 0 {
            eprintln!(
                "{} line(s) were not audit lines, and were left out.",
                self.damaged
            );
        }
        if self.lost > 0 {
            eprintln!(
                "The trail has gaps: the gateway could not write {} line(s).",
                self.lost
            );
        }
    }
}

/// Calls `each` with every audit line that contains the text `containing`, both parsed and as
/// bytes. The file `-` is stdin.
///
/// # Errors
///
/// Fails if a file cannot be read, or if `each` fails.
pub fn read(
    files: &[PathBuf],
    containing: &str,
    mut each: impl FnMut(&Line<'_>, &[u8]) -> anyhow::Result<()>,
) -> anyhow::Result<Gaps> {
    let mut gaps = Gaps::default();
    let mut bytes = Vec::new();
    let finder = Finder::new(containing);
    for path in files {
        let failed = || format!("cannot read {}", path.display());
        let mut file = BufReader::with_capacity(256 << 10, open(path).with_context(failed)?);
        loop {
            bytes.clear();
            let length = (&mut file)
                .take(LONGEST_LINE)
                .read_until(b'\n', &mut bytes)
                .with_context(failed)?;
            if length == 0 {
                break;
            }
            // A container's log has a time or a pod's name before each line.
            let start = memchr::memchr(b'{', &bytes).unwrap_or(0);
            let text = bytes[start..].trim_ascii();
            if text.is_empty() || finder.find(text).is_none() {
                continue;
            }
            let Some(line) = parse(text) else {
                gaps.damaged += 1;
                continue;
            };
            // A line with none of these members is from the gateway's own log, in the same stream.
            if let Some(count) = line.lost {
                gaps.lost = gaps.lost.saturating_add(count);
            } else if line.verdict.is_some() || line.event.is_some() {
                each(&line, text)?;
            }
        }
    }
    Ok(gaps)
}

fn parse(text: &[u8]) -> Option<Line<'_>> {
    serde_json::from_str(str::from_utf8(text).ok()?).ok()
}

/// Whether `name` is the stem of `path` followed only by its extension, numbers, times and the
/// suffixes of compression.
fn is_rotation_of(path: &Path, name: &OsStr) -> bool {
    const SEPARATORS: [char; 3] = ['.', '-', '_'];
    if path.file_name() == Some(name) {
        return false;
    }
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let extension = path.extension().unwrap_or_default().to_string_lossy();
    let name = name.to_string_lossy();
    let Some(rest) = name.strip_prefix(&*stem) else {
        return false;
    };
    let is_added_by_rotation = |word: &str| {
        [&*extension, "gz", "old", "xz", "bz2", "zst"].contains(&word)
            || word
                .chars()
                .all(|char| char.is_ascii_digit() || "TZ:".contains(char))
    };
    rest.starts_with(SEPARATORS) && rest.split(SEPARATORS).all(is_added_by_rotation)
}

fn has_unsupported_compression(path: &Path) -> bool {
    let extension = path.extension().and_then(OsStr::to_str);
    matches!(extension, Some("xz" | "bz2" | "zst"))
}

fn open(path: &Path) -> anyhow::Result<Box<dyn Read>> {
    if path == Path::new("-") {
        return Ok(Box::new(std::io::stdin()));
    }
    if has_unsupported_compression(path) {
        anyhow::bail!("only gzip is read: unpack it, or pipe it in and pass -");
    }
    let file = File::open(path)?;
    if path.extension() == Some(OsStr::new("gz")) {
        return Ok(Box::new(MultiGzDecoder::new(file)));
    }
    Ok(Box::new(file))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(17),
            failure_persistence: None,
            ..ProptestConfig::with_cases(64)
        })]

        #[test]
        fn every_whole_line_is_found_among_any_others(caller in ".{0,20}", junk in prop::collection::vec(any::<u8>(), 0..200)) {
            let line = serde_json::json!({"verdict": "allow", "caller": caller}).to_string();
            let file = tempfile::NamedTempFile::new().unwrap();
            let cut = &line.as_bytes()[..line.len() / 2];
            let parts = ["\u{feff}".as_bytes(), line.as_bytes(), b"\r\n", &junk, b"\n", cut, b"\n[pod] ", line.as_bytes()];
            std::fs::write(&file, parts.concat()).unwrap();
            let mut callers = Vec::new();
            let gaps = read(&[file.path().into()], "", |line, _| {
                callers.push(line.caller.to_string());
                Ok(())
            });
            prop_assert!(gaps.unwrap().damaged >= 1);
            prop_assert_eq!(callers, [caller.clone(), caller]);
        }
    }
}
