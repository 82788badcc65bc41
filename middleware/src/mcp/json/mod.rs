//! Checks, reads and edits JSON as text.
//!
//! Values are checked against the grammar but never converted, so numbers of any size and unusual
//! escapes pass through unchanged. Only keys are decoded, to find those that two parsers would read
//! differently.
//!
//! ```
//! use seatgate::util::json::Object;
//!
//! let message = Object::parse(br#"{"id":1, "result":{"total":1.10}}"#)?;
//! let message = message.with(&["id"], &"a");
//! assert_eq!(message.as_str(), r#"{"id":"a", "result":{"total":1.10}}"#);
//! # Ok::<(), seatgate::util::json::Invalid>(())
//! ```

mod edits;
mod key;
mod object;
mod outline;
mod repeated;
mod scan;
#[cfg(test)]
mod tests;
mod tokens;
mod validate;
mod walk;

pub(crate) use edits::Edits;
pub(crate) use key::{Key, string};
pub use object::Object;
pub(crate) use outline::Outline;
pub(crate) use scan::{StringEnd, find_string_end};
pub use validate::Invalid;
pub(crate) use validate::{outline, validate};
pub(crate) use walk::{
    CaseMismatch, Event, alike, elements, events, members, members_with_known, offset, pick,
    pick_among,
};

/// How many levels deep a server's message may be nested. The validator recurses once for each
/// level.
pub(crate) const DEEPEST_REPLY: usize = 512;
