//! `[[oidc]]`, `[gitlab]`, `[github]` and `[local_bearer]`.

mod common;
mod forge;
mod local;
mod memory_core_env;
mod oidc;

pub use self::common::{AdmissionSettings, HttpSettings};
pub use self::forge::Forge;
pub use self::local::LocalBearer;
pub use self::memory_core_env::from_environment;
pub use self::oidc::{ClaimNames, Oidc};
