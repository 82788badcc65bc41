//! Detects layers that are mounted in a wrong order.
//!
//! A request carries the set of layers that it has passed. Each layer looks at that set before it
//! does anything else, and answers 500 if it finds a layer that belongs further in.

use self::LayerKind::{
    AntiSpoof, Assertion, Audit, Authenticate, Bind, Metadata, Origin, Policy, RateLimit, Session,
    SingleSession, Stamp, Tenancy,
};
use crate::mcp::refusal::Refusal;

/// A layer whose place among the others matters. The public type's name is the variant's, followed
/// by `Layer`.
#[derive(Clone, Copy, Debug)]
pub(crate) enum LayerKind {
    Audit,
    Origin,
    Metadata,
    Authenticate,
    Bind,
    Tenancy,
    AntiSpoof,
    Session,
    SingleSession,
    Policy,
    RateLimit,
    Stamp,
    Assertion,
}

/// Each row is a layer, another that must not be outside it, and what would go wrong otherwise.
///
/// A layer that needs an identity has no row for that, because it fails when it finds none.
#[rustfmt::skip]
const OUTER_AND_INNER: [(LayerKind, LayerKind, &str); 13] = [
    (Audit, Authenticate, "refused tokens would not be recorded"),
    (Origin, Authenticate, "preflights would need a token"),
    (Metadata, Authenticate, "discovery would need a token"),
    (Bind, Policy, "the policy would not see the caller's node"),
    (Bind, Stamp, "the stamp would lack the caller's node"),
    (Bind, Assertion, "the assertion would lack the caller's node"),
    (Tenancy, AntiSpoof, "the guard would not know which tool the backend runs"),
    (Tenancy, Session, "streams and tasks would not record which tool the backend runs"),
    (Tenancy, Policy, "another name for a tool would get past the policy"),
    (Tenancy, RateLimit, "another name for a tool would get past its limit"),
    (Session, SingleSession, "leases would go by session ids that nothing has checked"),
    (Session, Policy, "resumed streams and tasks would get past the policy"),
    (Stamp, Assertion, "the stamp would remove the assertion"),
];

/// A set of layers: those that one service stands for, or those that a request has passed.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LayerSet(u16);

impl LayerSet {
    pub fn insert(&mut self, layer: LayerKind) {
        self.0 |= 1 << layer as u16;
    }

    pub fn contains(self, layer: LayerKind) -> bool {
        self.0 & (1 << layer as u16) != 0
    }

    /// Adds `next` to the layers that a request has passed.
    ///
    /// It fails if one of `next` belongs outside a layer that the request has already passed, and
    /// logs how to mount the two.
    pub fn pass(&mut self, next: Self) -> Result<(), Refusal> {
        // This is the usual case, in which a gate is the only layer.
        if self.0 == 0 {
            *self = next;
            return Ok(());
        }
        for (outer, inner, harm) in OUTER_AND_INNER {
            if next.contains(outer) && self.contains(inner) {
                tracing::error!(
                    "layers are in the wrong order, so {harm}: mount {outer:?}Layer outside \
                     {inner:?}Layer. If a Gate holds one of them, give the other to its builder."
                );
                return Err(Refusal::Misconfigured);
            }
        }
        self.0 |= next.0;
        Ok(())
    }
}

impl FromIterator<LayerKind> for LayerSet {
    fn from_iter<I: IntoIterator<Item = LayerKind>>(layers: I) -> Self {
        let mut set = Self::default();
        for layer in layers {
            set.insert(layer);
        }
        set
    }
}
