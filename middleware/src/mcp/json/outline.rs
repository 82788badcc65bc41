//! Remembers where the outer members of a text are, so that reading them takes no second scan.

use super::Key;
use super::walk::{CaseMismatch, members, offset, pick_among};

/// How many members an [`Outline`] can record.
const MOST_OUTLINED: usize = 12;

/// A valid text, and the positions of the members in its two outer levels. In a message, those are
/// the envelope and its `params` or `result`.
pub(crate) struct Outline<'a> {
    text: &'a str,
    members: [OutlinedMember; MOST_OUTLINED],
    /// How many members the two levels have, which may be more than were recorded.
    count: usize,
}

/// The byte offsets of one member.
#[derive(Clone, Copy, Default)]
pub(super) struct OutlinedMember {
    /// Where the object that has the member starts.
    pub object: u32,
    pub key_start: u32,
    pub key_end: u32,
    pub value_start: u32,
    pub value_end: u32,
}

impl<'a> Outline<'a> {
    /// Returns the whole text.
    pub fn text(&self) -> &'a str {
        self.text
    }

    /// Returns the same as [`pick`](super::pick), for an `object` that [`members`](Self::members)
    /// takes.
    ///
    /// # Errors
    ///
    /// Fails if the object has one of the names in another case.
    pub fn pick<const N: usize>(
        &self,
        object: &'a str,
        names: [&'static str; N],
    ) -> Result<[Option<&'a str>; N], CaseMismatch> {
        pick_among(self.members(object), names)
    }

    /// Returns the same as [`members`]. `object` is empty, or a slice of the text at one of its two
    /// outer levels.
    pub fn members(&self, object: &'a str) -> impl Iterator<Item = (Key<'a>, &'a str)> {
        let object = object.trim_ascii_start();
        let mut recorded: &[OutlinedMember] = &[];
        let mut start = 0;
        // An object is scanned again only if the outline overflowed.
        let mut to_scan = "";
        if self.count > MOST_OUTLINED {
            to_scan = object;
        } else if !object.is_empty() {
            recorded = &self.members[..self.count];
            start = offset(self.text, object) as u32;
        }
        recorded
            .iter()
            .filter(move |member| member.object == start)
            .map(|member| {
                let key = &self.text[member.key_start as usize..member.key_end as usize];
                let value = &self.text[member.value_start as usize..member.value_end as usize];
                (Key(key), value)
            })
            .chain(members(to_scan))
    }

    pub(super) fn new(text: &'a str) -> Self {
        Self {
            text,
            members: [OutlinedMember::default(); MOST_OUTLINED],
            count: 0,
        }
    }

    pub(super) fn record(&mut self, member: OutlinedMember) {
        if let Some(slot) = self.members.get_mut(self.count) {
            *slot = member;
        }
        self.count += 1;
    }
}
