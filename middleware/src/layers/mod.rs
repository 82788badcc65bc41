//! One module for each stage of a request. `gate` puts them in order.

pub(crate) mod approvals;
#[cfg(feature = "assertion")]
pub(crate) mod assertion;
pub(crate) mod audience;
pub(crate) mod audit;
pub(crate) mod authenticate;
pub(crate) mod authorize;
pub(crate) mod guard;
pub(crate) mod inspect;
pub(crate) mod lease;
pub(crate) mod metadata;
pub(crate) mod origin;
#[cfg(feature = "rate-limit")]
pub(crate) mod rate_limit;
pub(crate) mod session;
pub(crate) mod stamp;
pub(crate) mod step;
pub(crate) mod tenancy;
#[cfg(test)]
#[cfg(all(
    feature = "assertion",
    feature = "graph",
    feature = "rate-limit",
    feature = "rules"
))]
mod tests;
pub(crate) mod tool_lock;
