//! Tower layers that put one verified identity on every MCP request.
//!
//! A [`Gate`] is the whole stack as one layer. It verifies the caller's token, refuses arguments that
//! claim to be someone else, ties sessions to their owner, stamps the identity and only then calls your
//! service:
//!
//! ```text
//! audit → origin → authenticate → audience → admit → inspect → session → authorize → stamp → service
//! ```
//!
//! Each stage is also a layer of its own. A layer whose prerequisite did not run answers 500 and never
//! calls the inner service. Every layer takes any [`http_body::Body`], hands the inner service a
//! [`Body`], keeps the inner error type and returns a [`Refusal`] as a response.
//!
//! Handlers find the [`Identity`] and the [`Message`] in the request's extensions. With the `axum`
//! feature, `Identity` is an extractor.

mod audience;
mod audit;
mod authenticate;
mod authorize;
mod body;
mod clock;
mod error;
mod gate;
#[cfg(feature = "graph")]
pub mod graph;
mod headers;
mod identity;
mod inspect;
mod metadata;
mod method;
mod origin;
#[cfg(feature = "redis")]
mod redis;
mod refusal;
mod reply;
mod resource;
mod scopes;
mod session;
mod stage;
mod stamp;
pub mod stdio;
mod tenancy;
#[cfg(test)]
mod testing;

#[cfg(feature = "redis")]
pub use self::redis::{Redis, RedisBuilder};
pub use audience::AudienceLayer;
pub use audit::{AuditLayer, AuditLog};
pub use authenticate::pins::{PinError, PinnedAccount, UserPins};
#[cfg(any(feature = "gitlab", feature = "github"))]
pub use authenticate::provider::GroupLookup;
pub use authenticate::provider::LocalBearerVerifier;
#[cfg(any(feature = "oidc", feature = "gitlab", feature = "github"))]
pub use authenticate::provider::ProviderSettings;
#[cfg(feature = "oidc")]
pub use authenticate::provider::{BearerLayer, ClientAuth, OidcBuilder, OidcVerifier, Validation};
#[cfg(feature = "github")]
pub use authenticate::provider::{GitHubBuilder, GitHubPatLayer, GitHubVerifier};
#[cfg(feature = "gitlab")]
pub use authenticate::provider::{GitLabBuilder, GitLabPatLayer, GitLabVerifier};
pub use authenticate::{
    Admission, Allowlist, AuthenticateLayer, Finding, Principal, Profile, ProviderAccount, Source, Sources,
    Status, Token, Verdict, Verifier, seat,
};
pub use authorize::{Action, Decision, Policy, PolicyLayer, Target};
#[cfg(feature = "rate-limit")]
pub use authorize::{RateLimit, RateLimitLayer};
#[cfg(feature = "rules")]
pub use authorize::{Rule, Rules};
pub use body::Body;
pub use error::ConfigError;
pub use gate::{Gate, GateBuilder};
pub use identity::Identity;
pub use inspect::{AntiSpoofLayer, GuardMode, InspectLayer, Limits, Message};
pub use metadata::MetadataLayer;
pub use origin::OriginLayer;
pub use refusal::Refusal;
pub use session::{SessionKey, SessionLayer, SingleSessionLayer};
pub use stage::Guarded;
#[cfg(feature = "assertion")]
pub use stamp::{AssertionKeys, AssertionLayer};
pub use stamp::{PeerAddress, StampLayer, TrustedProxies};
pub use tenancy::{TenancyLayer, Tenants};
