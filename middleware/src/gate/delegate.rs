//! Makes and revokes a gate's delegated tokens.

use super::Gate;
#[cfg(feature = "sign-in")]
use crate::identity::agents::Root;
use crate::identity::agents::{DelegatedToken, Delegation, DelegationError};
use crate::mcp::refusal::Refusal;

impl Gate {
    /// Makes a narrower, short-lived token from `token`, which only this gate takes. Its sources
    /// need [`Agents`](crate::Agents), whose documentation has an example.
    ///
    /// # Errors
    ///
    /// Fails if the gate refuses `token`, or if `terms` cannot be met.
    pub async fn delegate(
        &self,
        token: &str,
        terms: &Delegation,
    ) -> Result<DelegatedToken, DelegationError> {
        let token = self.parse(token)?;
        self.auth.authenticator.delegate(&token, terms).await
    }

    /// Ends a delegated token, the tokens that were made from it, and their open streams, on every
    /// replica within a second. Returns false if there was nothing to revoke.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be written.
    pub async fn revoke_delegated(&self, token: &str) -> Result<bool, Refusal> {
        match self.parse(token) {
            Ok(token) => self.auth.authenticator.revoke_delegated(&token).await,
            Err(_) => Ok(false),
        }
    }

    /// Makes a token for a `root` that the caller has verified, if this gate admits it.
    #[cfg(feature = "sign-in")]
    pub(crate) async fn issue(
        &self,
        root: Root,
        terms: &Delegation,
    ) -> Result<DelegatedToken, DelegationError> {
        self.auth.authenticator.issue(root, terms).await
    }

    /// Returns the path at which requests for the endpoint arrive.
    #[cfg(feature = "sign-in")]
    pub(crate) fn path(&self) -> &str {
        self.paths.endpoint()
    }
}
