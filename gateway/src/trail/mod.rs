//! Reading audit files, rotated and compressed ones too, a line at a time.

mod line;

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::Context;
use flate2::read::MultiGzDecoder;
use memchr::memmem::Finder;

pub use self::line::{Line, Text, written};

/// The gateway writes none near this long.
const LONGEST_LINE: u64 = 1 << 20;

/// `path` and what rotation has made of it, such as `audit.jsonl.1`, `audit.jsonl-20261229.gz` and `audit-2026.jsonl`,
/// oldest first.
pub fn with_rotated(path: &Path) -> Vec<PathBuf> {
    let text =
        |part: Option<&std::ffi::OsStr>| part.unwrap_or_default().to_string_lossy().into_owned();
    let stem = text(path.file_stem());
    let extension = text(path.extension());
    let is_rotated = |name: &str| {
        let middle = name
            .strip_prefix(&stem)
            .filter(|rest| rest.starts_with(['.', '-', '_']));
        let is_filler = |word: &str| [&*extension, "gz", "old", "xz", "bz2", "zst"].contains(&word);
        let is_stamp = |word: &str| {
            word.chars()
                .all(|char| char.is_ascii_digit() || "TZ:".contains(char))
        };
        middle.is_some_and(|middle| {
            middle
                .split(['.', '-', '_'])
                .all(|word| is_filler(word) || is_stamp(word))
        })
    };
    let entries = std::fs::read_dir(path.with_file_name("."))
        .into_iter()
        .flatten()
        .flatten();
    let others = entries.filter(|entry| Some(&*entry.file_name()) != path.file_name());
    let mut rotated: Vec<_> = others
        .filter(|entry| is_rotated(&entry.file_name().to_string_lossy()) && entry.path().is_file())
        .map(|entry| {
            (
                entry.metadata().and_then(|file| file.modified()).ok(),
                std::cmp::Reverse(entry.file_name()),
            )
        })
        .collect();
    rotated.sort();
    let rotated = rotated
        .into_iter()
        .map(|(_, name)| path.with_file_name(name.0))
        .filter(|path| {
            let is_readable = !is_packed_otherwise(path);
            if !is_readable {
                eprintln!(
                    "{} is left out: only gzip is read, so unpack it.",
                    path.display()
                );
            }
            is_readable
        });
    rotated
        .chain(path.is_file().then(|| path.to_owned()))
        .collect()
}

/// What a reading has passed over.
#[derive(Default)]
pub struct Gaps {
    /// Lines that are not JSON objects.
    pub damaged: u64,
    /// Lines that the gateway says it could not write.
    pub lost: u64,
}

impl Gaps {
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

/// Hands `each` every audit line that has the text `containing`, and its bytes. `-` is stdin.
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
        while (&mut file)
            .take(LONGEST_LINE)
            .read_until(b'\n', &mut bytes)
            .with_context(failed)?
            > 0
        {
            // A container's log has a time or a pod's name before each line.
            let text = memchr::memchr(b'{', &bytes)
                .map_or(&*bytes, |start| &bytes[start..])
                .trim_ascii();
            if !text.is_empty() && finder.find(text).is_some() {
                match str::from_utf8(text)
                    .ok()
                    .and_then(|text| serde_json::from_str::<Line<'_>>(text).ok())
                {
                    Some(Line {
                        lost: Some(count), ..
                    }) => gaps.lost = gaps.lost.saturating_add(count),
                    Some(line) if line.verdict.is_some() || line.event.is_some() => {
                        each(&line, text)?
                    }
                    // The gateway's own log, in the same stream.
                    Some(_) => {}
                    None => gaps.damaged += 1,
                }
            }
            bytes.clear();
        }
    }
    Ok(gaps)
}

fn is_packed_otherwise(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| ["xz", "bz2", "zst"].iter().any(|other| extension == *other))
}

fn open(path: &Path) -> anyhow::Result<Box<dyn Read>> {
    Ok(
        match path.extension().and_then(|extension| extension.to_str()) {
            _ if path == Path::new("-") => Box::new(std::io::stdin()),
            Some("gz") => Box::new(MultiGzDecoder::new(File::open(path)?)),
            _ if is_packed_otherwise(path) => {
                anyhow::bail!("only gzip is read: unpack it, or pipe it in and pass -")
            }
            _ => Box::new(File::open(path)?),
        },
    )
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
