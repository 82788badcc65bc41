//! The identity as a signed JWT.

#[cfg(feature = "assertion")]
mod keys;
#[cfg(feature = "assertion")]
mod layer;
#[cfg(test)]
#[cfg(feature = "assertion")]
mod tests;

#[cfg(feature = "assertion")]
pub use self::keys::AssertionKeys;
#[cfg(feature = "assertion")]
pub use self::layer::AssertionLayer;
