//! Verifies an identity assertion (ID-JAG), with which an issuer grants a client access for a
//! person.

use serde_json::Value;

use super::OidcVerifier;
use super::claims::check_kind;
use super::jwt::Jwt;
use crate::identity::principal::Principal;
use crate::mcp::refusal::Refusal;

/// The `typ` of an identity assertion.
pub(crate) const ID_JAG: &str = "oauth-id-jag+jwt";

impl OidcVerifier {
    /// Returns whether the verifier has the issuer's keys, and does not only introspect.
    pub(crate) fn checks_signatures(&self) -> bool {
        self.0.checks_signatures
    }

    /// Checks that the issuer signed `jwt`, and returns its claims and the person whom they name, as
    /// an access token with those claims would. Its audience and times are left to the caller.
    pub(crate) async fn read_identity_assertion(
        &self,
        jwt: &Jwt<'_>,
    ) -> Result<(Value, Principal), Refusal> {
        self.0.keep_current();
        let issuer = &self.0.issuer;
        let kid = jwt.kid.as_deref();
        // Without a key id, a failed signature is the only sign of a new key.
        let has_key = || match kid {
            Some(_) => issuer.keys.load().has(kid),
            None => jwt.verified(&issuer.keys.load()).is_ok(),
        };
        issuer.refetch(has_key).await?;
        let claims = jwt.verified(&issuer.keys.load())?;
        let name = claims["iss"].as_str().unwrap_or_default();
        if !issuer.is_called(name) {
            return Err(Refusal::InvalidToken("its issuer is not trusted".into()));
        }
        check_kind(&claims)?;
        let usernames = issuer.sends_usernames();
        let person = self.0.rules.holder(name, &claims, usernames)?;
        Ok((claims, person))
    }
}
