//! Chooses which of a caller's groups are forwarded to a backend.

use std::borrow::Cow;
use std::sync::Arc;

use wildmatch::WildMatch;

use super::Identity;

/// The bytes of groups that are forwarded by default. Together with the assertion's copy, this fits
/// the 8 KiB per header line and 16 KiB per request head that servers allow.
const ROOM: usize = 4096;

/// The globs of `forward_groups`. With `None`, all groups that fit into [`ROOM`] are forwarded.
#[derive(Clone, Debug, Default)]
pub(crate) struct ForwardGroups(Option<Arc<[WildMatch]>>);

impl ForwardGroups {
    pub fn matching(globs: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self(Some(
            globs
                .into_iter()
                .map(|glob| WildMatch::new_case_insensitive(glob.as_ref()))
                .collect(),
        ))
    }

    /// Returns the groups to forward. If they may not be all of the caller's, it also returns why:
    /// `unknown`, `truncated` or `filtered`.
    pub fn of<'a>(&self, caller: &'a Identity) -> (Cow<'a, [String]>, Option<&'static str>) {
        let all = caller.groups();
        let unknown = (!caller.groups_known()).then_some("unknown");
        let Some(globs) = &self.0 else {
            let mut used = 0;
            for (index, group) in all.iter().enumerate() {
                used += encoded_length(group) + 1;
                if used > ROOM {
                    return (all[..index].into(), Some("truncated"));
                }
            }
            return (all.into(), unknown);
        };
        let chosen: Vec<String> = all
            .iter()
            .filter(|group| globs.iter().any(|glob| glob.matches(group)))
            .cloned()
            .collect();
        let filtered = (chosen.len() < all.len()).then_some("filtered");
        (chosen.into(), unknown.or(filtered))
    }
}

/// Returns the length of `text` once it is percent-encoded for a comma-separated header.
fn encoded_length(text: &str) -> usize {
    text.bytes()
        .map(|byte| {
            if byte.is_ascii_graphic() && !matches!(byte, b'%' | b',') {
                1
            } else {
                3
            }
        })
        .sum()
}
