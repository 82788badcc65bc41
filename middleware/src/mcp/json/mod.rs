//! JSON as text. Values are checked against the grammar and never interpreted, so no number is too big
//! and no escape too odd; only keys are decoded, to find those that two parsers would read differently.

mod key;
#[cfg(test)]
mod tests;
mod validate;
mod walk;

pub(crate) use key::{Key, string};
pub(crate) use validate::{outline, validate};
pub(crate) use walk::{
    CaseMismatch, Event, alike, elements, events, members, offset, pick, pick_among,
};
