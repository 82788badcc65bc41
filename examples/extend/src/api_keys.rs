//! A custom verifier, which accepts API keys.

use std::collections::HashMap;

use seatgate::{Principal, Refusal, Token, Verdict, Verifier};
use tokio::sync::watch;

/// The user of each key. A real verifier would keep each key's [`Token::digest`] in place of the
/// key.
#[derive(Clone)]
pub struct ApiKeys(watch::Sender<HashMap<&'static str, &'static str>>);

impl ApiKeys {
    pub fn of(keys: impl Into<HashMap<&'static str, &'static str>>) -> Self {
        Self(watch::Sender::new(keys.into()))
    }

    pub fn revoke(&self, key: &str) {
        self.0
            .send_modify(|keys| keys.retain(|known, _| *known != key));
    }
}

impl Verifier for ApiKeys {
    fn kind(&self) -> &'static str {
        "api-key"
    }

    async fn verify(&self, token: &Token) -> Verdict {
        match self.0.borrow().get(token.expose()) {
            Some(&user) => {
                Verdict::Valid(Principal::new("urn:example:keys", user, user).into_static())
            }
            None if token.expose().starts_with("key_") => {
                Verdict::Invalid(Refusal::InvalidToken("no such key".into()))
            }
            None => Verdict::NotMine,
        }
    }

    /// Tells the gate that a key was revoked, so that it checks running calls again at once.
    async fn changed(&self) {
        let _ = self.0.subscribe().changed().await;
    }
}
