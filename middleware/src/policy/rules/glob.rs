//! Matching what a call is about against a rule's globs.

use std::cell::OnceCell;

use wildmatch::WildMatch;

use super::uri::{Readings, Template, UriGlob};
use crate::mcp::json::Key;
use crate::policy::action::Target;

/// A glob over the names of tools, prompts or methods.
#[derive(Clone, Debug)]
pub(super) struct NameGlob {
    glob: WildMatch,
    /// Whether it also matches what a lenient backend would take for a matching name.
    loose: bool,
}

impl NameGlob {
    pub fn new(glob: &str, loose: bool) -> Self {
        Self {
            glob: if loose {
                WildMatch::new(&Key::fold(glob))
            } else {
                WildMatch::new(glob)
            },
            loose,
        }
    }

    pub fn matches(&self, name: &str) -> bool {
        let is_folded = || {
            name.bytes()
                .all(|byte| byte.is_ascii_graphic() && !byte.is_ascii_uppercase())
        };
        if self.loose && !is_folded() {
            let folded = Key::fold(name);
            return self.glob.matches(&folded) || self.glob.matches(folded.trim());
        }
        self.glob.matches(name)
    }
}

/// How many of the resources that a template can name must be allowed, for it to be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Quantifier {
    All,
    Some,
}

/// What is being judged, with its URI read once for all rules.
pub(super) struct MatchInput<'a> {
    pub method: &'a str,
    pub target: Target<'a>,
    reach: Quantifier,
    readings: OnceCell<Readings>,
}

impl<'a> MatchInput<'a> {
    pub fn new(method: &'a str, target: Target<'a>, reach: Quantifier) -> Self {
        Self {
            method,
            target,
            reach,
            readings: OnceCell::new(),
        }
    }

    /// Whether an allow rule, or else a deny rule, with `glob` is about this resource or template.
    pub fn is_within(&self, glob: &UriGlob, allows: bool) -> bool {
        let template =
            matches!(self.target, Target::Template(_)).then(|| Template::new(self.target.name()));
        let uri = template
            .as_ref()
            .map_or(self.target.name(), Template::as_uri);
        let readings = self.readings.get_or_init(|| Readings::new(uri));
        let covers = if allows {
            glob.surely_matches(readings)
        } else {
            glob.may_match(readings)
        };
        // To allow some, or to deny that all are allowed, one resource in common is enough.
        let overlap_counts = allows == (self.reach == Quantifier::Some);
        covers
            || (overlap_counts
                && template.is_some_and(|template| glob.overlaps(&template, !allows)))
    }
}
