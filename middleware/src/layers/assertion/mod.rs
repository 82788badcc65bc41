//! The layer that passes the caller's identity to the service as a signed JWT.

mod keys;
mod layer;
#[cfg(test)]
mod tests;

pub use self::keys::AssertionKeys;
pub use self::layer::AssertionLayer;
