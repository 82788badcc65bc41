//! What a caller may do: policy, rules, filtered lists and rate limits.

mod action;
mod layer;
#[cfg(feature = "rate-limit")]
mod limit;
mod list;
mod policies;
mod policy;
#[cfg(feature = "rules")]
mod rules;
#[cfg(test)]
pub(crate) mod testing;

pub use action::{Action, Target};
pub use layer::PolicyLayer;
#[cfg(feature = "rate-limit")]
pub use limit::{RateLimit, RateLimitLayer};
pub(crate) use list::Filter;
pub(crate) use policies::Policies;
pub use policy::{Decision, Policy};
#[cfg(feature = "rules")]
pub use rules::{Rule, Rules};
