//! Tower layers that put one verified identity on every MCP request.
//!
//! A [`Gate`] is the whole stack as one layer. It verifies the caller's token, refuses arguments
//! that claim to be someone else, ties sessions to their owner, stamps the identity and only then
//! calls your service:
//!
//! ```text
//! audit → origin → authenticate → audience → admit → inspect → session → authorize → stamp → service
//! ```
//!
//! # Mounting a gate
//!
//! ```
//! use std::convert::Infallible;
//!
//! use http::{Request, Response};
//! use seatgate::{Body, Gate, LocalBearerVerifier, Source};
//! use tower::{Layer, ServiceExt, service_fn};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let secret = "0123456789abcdef";
//! let url = "http://localhost:8080/mcp";
//! let source = Source::new("local", LocalBearerVerifier::new(secret)?);
//! let gate = Gate::builder(url, source).build()?;
//!
//! let mcp = service_fn(async |_: Request<Body>| Ok::<_, Infallible>(Response::new(Body::default())));
//! let service = gate.layer(mcp);
//!
//! let without_token = Request::post(url).body(Body::default())?;
//! assert_eq!(service.oneshot(without_token).await?.status(), 401);
//! # Ok(())
//! # }
//! ```
//!
//! # Mounting single layers
//!
//! Each stage is also a layer of its own. A layer that is in a wrong order, or lacks a layer that
//! it needs, answers 500 and never calls the inner service. Give the layers clones of one
//! [`Limits`], so that they share one memory budget.
//!
//! ```
//! use seatgate::{
//!     AntiSpoofLayer, AuthenticateLayer, InspectLayer, Limits, LocalBearerVerifier, SessionKey,
//!     SessionLayer, StampLayer,
//! };
//!
//! # let verifier = LocalBearerVerifier::new("0123456789abcdef")?;
//! let limits = Limits::default().body(1 << 20)?;
//! let layers = tower::ServiceBuilder::new()
//!     .layer(AuthenticateLayer::new(verifier)?.limits(limits.clone()))
//!     .layer(InspectLayer::new(limits.clone()))
//!     .layer(AntiSpoofLayer::default().limits(limits.clone()))
//!     .layer(SessionLayer::new("/mcp", SessionKey::random()?).limits(limits))
//!     .layer(StampLayer::default());
//! # Ok::<(), seatgate::ConfigError>(())
//! ```
//!
//! # What the service gets
//!
//! Every layer takes any [`http_body::Body`], hands the inner service a [`Body`], keeps the inner
//! error type and returns a [`Refusal`] as a response.
//!
//! Handlers find the [`Identity`] and the [`Message`] in the request's extensions. With the `axum`
//! feature, `Identity` is an extractor.

mod base;
#[cfg(feature = "sign-in")]
pub mod connections;
mod gate;
#[cfg(feature = "graph")]
pub mod graph;
mod identity;
mod layers;
mod mcp;
#[cfg(any(feature = "oidc", feature = "gitlab", feature = "github"))]
pub mod oauth;
#[cfg(any(feature = "oidc", feature = "gitlab", feature = "github"))]
mod outbound;
#[cfg(feature = "sign-in")]
pub mod pages;
mod policy;
pub mod seat;
#[cfg(feature = "sign-in")]
pub mod sign_in;
mod stage;
pub mod store;
#[cfg(feature = "testing")]
pub mod testing;
#[cfg(feature = "sign-in")]
pub mod upstream_token;
pub mod util;
mod verifiers;

#[cfg(feature = "redis")]
pub use self::store::redis::{Redis, RedisBuilder};
pub use base::body::Body;
pub use base::error::{ConfigError, ConfigErrorKind};
pub use base::scheduler::Scheduler;
pub use base::status::{Finding, Status};
pub use gate::{Gate, GateBuilder};
pub use identity::actor::Actor;
pub use identity::admission::{Admission, Allowlist};
pub use identity::agents::{Agents, DelegatedToken, Delegation, DelegationError};
pub use identity::blocks::{Block, BlockChange, UserBlocks};
pub use identity::names::Profile;
pub use identity::owner::SeatOwner;
pub use identity::pins::{PinChange, PinnedAccount, UserPins};
pub use identity::presence::{Presence, Present};
pub use identity::principal::{Principal, ProviderAccount};
pub use identity::source::{Source, Sources};
pub use identity::token::Token;
pub use identity::verifier::{Verdict, Verifier};
pub use identity::{Identity, stdio};
pub use layers::approvals::{Approval, ApprovalArguments, ApprovalOutcome, Approvals};
#[cfg(feature = "assertion")]
pub use layers::assertion::{AssertionKeys, AssertionLayer};
pub use layers::audience::AudienceLayer;
pub use layers::audit::{AuditLayer, AuditLog};
pub use layers::authenticate::AuthenticateLayer;
pub use layers::authenticate::watch::CredentialWatch;
pub use layers::authorize::PolicyLayer;
pub use layers::guard::{AntiSpoofLayer, GuardMode};
pub use layers::inspect::InspectLayer;
pub use layers::lease::SingleSessionLayer;
pub use layers::metadata::MetadataLayer;
pub use layers::origin::OriginLayer;
#[cfg(feature = "rate-limit")]
pub use layers::rate_limit::{RateLimit, RateLimitLayer};
pub use layers::session::{SessionKey, SessionLayer};
pub use layers::stamp::{PeerAddress, StampLayer, TrustedProxies};
pub use layers::step::{Step, StepRequest};
pub use layers::tenancy::{TenancyLayer, Tenants};
pub use layers::tool_lock::{ToolChange, ToolChangeKind, ToolLockLayer};
pub use mcp::limits::Limits;
pub use mcp::message::Message;
pub use mcp::refusal::Refusal;
pub use mcp::waiting_call::WaitingCall;
#[cfg(any(feature = "oidc", feature = "gitlab", feature = "github"))]
pub use outbound::ProviderSettings;
pub use policy::action::{Action, Target};
pub use policy::approvers::Approvers;
pub use policy::policies::BoxPolicy;
#[cfg(feature = "rules")]
pub use policy::rules::{KnownCall, PredictedApproval, Prediction, Rule, Rules};
pub use policy::tool_lock::ToolLock;
pub use policy::{ArgumentUse, Decision, Policy};
pub use stage::Guarded;
pub use stage::interruption::Interruption;
#[cfg(any(feature = "gitlab", feature = "github"))]
pub use verifiers::forge::GroupLookup;
#[cfg(feature = "github")]
pub use verifiers::forge::github::{GitHubBuilder, GitHubVerifier};
#[cfg(feature = "gitlab")]
pub use verifiers::forge::gitlab::{GitLabBuilder, GitLabVerifier};
pub use verifiers::local::LocalBearerVerifier;
#[cfg(feature = "oidc")]
pub use verifiers::oidc::{ClientAuth, OidcBuilder, OidcVerifier, Validation};

/// The credential layer over an [`OidcVerifier`].
#[cfg(feature = "oidc")]
pub type BearerLayer = AuthenticateLayer;

/// The credential layer over a [`GitHubVerifier`].
#[cfg(feature = "github")]
pub type GitHubPatLayer = AuthenticateLayer;

/// The credential layer over a [`GitLabVerifier`].
#[cfg(feature = "gitlab")]
pub type GitLabPatLayer = AuthenticateLayer;
