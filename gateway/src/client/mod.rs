//! The client side of a gateway: the code that `connect`, `delegate`, `login`, `logout` and the client
//! configurations share.

pub mod credential;
pub mod endpoint;
pub mod login;
pub mod mcp_config;
pub mod provider;
pub mod renewal;
pub mod shared_login;
pub mod whoami;

use aws_lc_rs::digest::{SHA256, digest};

/// Returns the first `bytes` bytes of the SHA-256 of `text`, in hexadecimal.
fn short_digest(text: &str, bytes: usize) -> String {
    digest(&SHA256, text.as_bytes())
        .as_ref()
        .iter()
        .take(bytes)
        .map(|byte| format!("{byte:02x}"))
        .collect()
}
