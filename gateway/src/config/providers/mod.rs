//! `[[oidc]]`, `[gitlab]`, `[github]` and `[local_bearer]`.

mod common;
mod drop_in;
mod forge;
mod local;
mod oidc;

pub use self::common::{AdmissionSettings, HttpSettings};
pub use self::drop_in::from_environment;
pub use self::forge::Forge;
pub use self::local::LocalBearer;
pub use self::oidc::{Claims, Oidc};
