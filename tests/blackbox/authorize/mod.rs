//! Rules, rate limits, the signed assertion and the audit trail.

mod approvals;
mod assertion;
mod audit;
mod config;
mod limits;
mod ownership;
mod protocol;
mod rules;

use crate::support::{Folder, Gateway, Upstream};

const SEATS: &str =
    "[seats]\nplane = \"local\"\nregistry = \"registry.json\"\ntokens_dir = \"tokens\"\n";

/// A gateway with the seats alice and bob.
struct Stage {
    upstream: Upstream,
    gateway: Gateway,
    alice: String,
    bob: String,
}

impl Stage {
    /// `rest` directly follows the route's keys.
    async fn start(rest: &str) -> Self {
        Self::in_folder(Folder::new(), rest).await
    }

    async fn in_folder(folder: Folder, rest: &str) -> Self {
        let upstream = Upstream::start().await;
        folder.configure(&format!("{SEATS}{}{rest}", upstream.route()));
        let alice = folder.mint("alice").await;
        let bob = folder.mint("bob").await;
        Self {
            upstream,
            gateway: folder.serve().await,
            alice,
            bob,
        }
    }

    /// The gateway sees the change by itself. Wait for its effect.
    fn reconfigure(&self, rest: &str) {
        self.gateway
            .folder
            .configure(&format!("{SEATS}{}{rest}", self.upstream.route()));
    }
}
