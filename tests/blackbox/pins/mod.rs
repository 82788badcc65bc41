//! User pins.

mod holding;
mod operating;

use serde_json::{Value, json};

use crate::support::{Folder, Gateway, Issuer, Upstream};

const AUDIENCE: &str = "api://mcp";
const TAKEN: &str = "403 identity-collision";
const DENIED: &str = "403 not-admitted";

struct Site {
    issuer: Issuer,
    upstream: Upstream,
    folder: Folder,
}

impl Site {
    async fn new() -> Self {
        Self {
            issuer: Issuer::start().await,
            upstream: Upstream::start().await,
            folder: Folder::new(),
        }
    }

    /// Writes keys at the top, after the route's and after the issuer's.
    fn configure(&self, top: &str, route: &str, source: &str) -> &Folder {
        let start = self.upstream.route();
        let issuer = self.issuer.table();
        self.folder.configure(&format!(
            "{top}\n{start}audiences = [\"{AUDIENCE}\"]\n{route}\n{issuer}{source}"
        ));
        &self.folder
    }

    fn token(&self, subject: &str, name: &str) -> String {
        self.issuer
            .token_with(subject, AUDIENCE, json!({"preferred_username": name}))
    }

    /// The user id that the upstream saw, or the refusal, of which it saw nothing.
    async fn enter(&self, gateway: &Gateway, subject: &str, name: &str) -> String {
        let before = self.upstream.count();
        match gateway.ping(&self.token(subject, name)).await.verdict() {
            (200, "") => self.upstream.last().header("x-auth-user"),
            (status, reason) => {
                assert_eq!(self.upstream.count(), before);
                format!("{status} {reason}")
            }
        }
    }

    /// Runs `seatgate identity`, which must succeed.
    async fn identity(&self, args: &[&str]) -> String {
        let output = self.folder.run(&[&["identity"], args].concat()).await;
        assert_eq!(output.status, Some(0), "{output:?}");
        output.stdout
    }

    async fn accounts(&self) -> Vec<Value> {
        serde_json::from_str(&self.identity(&["pins", "--json"]).await).unwrap()
    }
}
