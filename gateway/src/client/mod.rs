//! What `connect`, `login` and `seat config` share.

pub mod endpoint;
pub mod login;
pub mod mcp_config;
mod oauth_reply;
pub mod provider;
pub mod renewal;
pub mod shared_login;

use aws_lc_rs::digest::{SHA256, digest};

/// The first `bytes` of the SHA-256 of `text`, in hexadecimal.
fn short_digest(text: &str, bytes: usize) -> String {
    digest(&SHA256, text.as_bytes())
        .as_ref()
        .iter()
        .take(bytes)
        .map(|byte| format!("{byte:02x}"))
        .collect()
}
