//! Verifies one shared secret, for a server that only this machine can reach.

use std::fmt;

use aws_lc_rs::constant_time::verify_slices_are_equal;

use crate::base::error::ConfigError;
use crate::identity::admission::bare_name;
use crate::identity::principal::Principal;
use crate::identity::token::Token;
use crate::identity::verifier::{Verdict, Verifier};
use crate::mcp::refusal::Refusal;

const ISSUER: &str = "urn:seatgate:local";
const SHORTEST: usize = 16;

/// Admits anyone who sends one fixed token.
///
/// It must be the only source of its route, and the server should listen only on loopback.
#[derive(Clone)]
pub struct LocalBearerVerifier {
    digest: [u8; 32],
    principal: Principal,
}

impl LocalBearerVerifier {
    /// Creates a verifier for `token`. Its holder has no [`Identity`](crate::Identity) unless
    /// [`user`](Self::user) names one.
    ///
    /// # Errors
    ///
    /// Fails unless `token` consists of 16 or more visible ASCII characters.
    pub fn new(token: &str) -> Result<Self, ConfigError> {
        if token.len() < SHORTEST || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            let message = "a local bearer token is 16 or more visible ASCII characters: make one with \
                           `openssl rand -hex 32`";
            return Err(ConfigError::new("token_file", message));
        }
        Ok(Self {
            digest: *Token::new(token).digest(),
            principal: Principal::anonymous(ISSUER),
        })
    }

    /// Sets the user id of the token's holder. A leading `@` is dropped.
    ///
    /// # Errors
    ///
    /// Fails if `user` is empty.
    pub fn user(self, user: &str) -> Result<Self, ConfigError> {
        match bare_name(user) {
            "" => Err(ConfigError::new(
                "user",
                "the user is empty: give a name, or leave the key out",
            )),
            user => Ok(Self {
                principal: Principal::new(ISSUER, user, user).into_static(),
                ..self
            }),
        }
    }
}

impl Verifier for LocalBearerVerifier {
    fn kind(&self) -> &'static str {
        "local-bearer"
    }

    async fn verify(&self, token: &Token) -> Verdict {
        if verify_slices_are_equal(token.digest(), &self.digest).is_ok() {
            return Verdict::Valid(self.principal.clone());
        }
        tracing::debug!(
            fix = "send the token in [local_bearer]'s token_file",
            "a local bearer token is wrong"
        );
        Verdict::Invalid(Refusal::InvalidToken(
            "it is not the local bearer token".into(),
        ))
    }
}

impl fmt::Debug for LocalBearerVerifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalBearerVerifier")
            .field("user", &self.principal.login())
            .finish_non_exhaustive()
    }
}
