//! Matches the target of a call against a rule's globs.

use std::cell::OnceCell;

use wildmatch::WildMatch;

use super::uri::{Readings, Template, UriGlob};
use crate::mcp::json::Key;
use crate::policy::action::Target;

/// A glob over the names of tools, prompts or methods.
#[derive(Clone, Debug)]
pub(super) struct NameGlob {
    glob: WildMatch,
    /// Whether case and surrounding spaces are ignored, as a lenient backend would. Deny rules set
    /// this.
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

/// Says whether all or only some of the resources that a template can name must be allowed, for the
/// template to be allowed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Quantifier {
    All,
    Some,
}

/// The method and target of a call. The target's URI is parsed once for all rules.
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

    /// Returns whether a rule with `glob` covers this resource or template. `allows` says whether
    /// it is an allow rule, which must match more strictly than a deny rule.
    pub fn is_within(&self, glob: &UriGlob, allows: bool) -> bool {
        let template = match self.target {
            Target::Template(text) => Some(Template::new(text)),
            _ => None,
        };
        let uri = template
            .as_ref()
            .map_or(self.target.name(), Template::as_uri);
        let readings = self.readings.get_or_init(|| Readings::new(uri));
        let covers = if allows {
            glob.surely_matches(readings)
        } else {
            glob.may_match(readings)
        };
        // One resource in common is enough for an allow rule if only some must be allowed, and for
        // a deny rule if all must be.
        let overlap_counts = allows == (self.reach == Quantifier::Some);
        covers
            || (overlap_counts
                && template.is_some_and(|template| glob.overlaps(&template, !allows)))
    }
}
