//! The layer that checks a token's audience and scopes. A gate does this in its credential check.

use crate::base::error::ConfigError;
use crate::identity::audience::AudienceCheck;
use crate::stage::{Call, Next, Stage, StageResult, stage_layer};

/// Narrows the audiences that a verifier accepts to those of one route, and asks for scopes.
///
/// It needs a credential layer outside it, and runs on cached verdicts too. Seat, GitLab, GitHub
/// and local tokens are not OAuth grants for a resource: they have neither audiences nor scopes,
/// and pass.
#[derive(Clone, Debug)]
pub struct AudienceLayer(AudienceCheck);

impl AudienceLayer {
    /// Creates a layer that accepts a token which names any of `audiences`.
    ///
    /// # Errors
    ///
    /// Fails if the list is empty or has an empty entry.
    pub fn new(
        audiences: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self, ConfigError> {
        AudienceCheck::new(audiences).map(Self)
    }

    /// Sets the scopes that a token must hold.
    ///
    /// # Errors
    ///
    /// Fails if a scope is empty, or has a space, a quote or a backslash.
    pub fn required_scopes(
        self,
        scopes: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self, ConfigError> {
        self.0
            .required_scopes(scopes.into_iter().map(Into::into).collect())
            .map(Self)
    }
}

stage_layer!(AudienceLayer);

impl Stage for AudienceLayer {
    const NAME: &'static str = AudienceCheck::STEP;

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        self.0.check(call.identity()?)?;
        next.run(call).await
    }
}
