//! Which of a caller's groups a backend is told.

use std::borrow::Cow;
use std::sync::Arc;

use wildmatch::WildMatch;

use super::Identity;

/// With the assertion's copy, this stays within the 8 KiB of a line and the 16 KiB of a head that servers allow.
const ROOM: usize = 4096;

/// The globs that the operator chose, if any.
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

    /// The groups, and why they are not all that the caller has.
    pub fn of<'a>(&self, caller: &'a Identity) -> (Cow<'a, [String]>, Option<&'static str>) {
        let all = caller.groups();
        let unknown = (!caller.groups_known()).then_some("unknown");
        let Some(globs) = &self.0 else {
            let mut used = 0;
            let is_over = |group: &String| {
                used += encoded_length(group) + 1;
                used > ROOM
            };
            return match all.iter().position(is_over) {
                Some(fitting) => (all[..fitting].into(), Some("truncated")),
                None => (all.into(), unknown),
            };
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
