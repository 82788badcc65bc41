//! From a bearer token to an [`Identity`](crate::Identity): verify, check the audience, admit, name.

pub(crate) mod admission;
pub(crate) mod door;
mod layer;
pub(crate) mod names;
pub(crate) mod pins;
mod principal;
pub(crate) mod provider;
pub mod seat;
mod source;
mod status;
pub(crate) mod token;
mod verifier;

pub use admission::{Admission, Allowlist};
pub use layer::AuthenticateLayer;
pub use names::Profile;
pub use principal::{Principal, ProviderAccount};
pub use source::{Source, Sources};
pub use status::{Finding, Status};
pub use token::Token;
pub use verifier::{Verdict, Verifier};
