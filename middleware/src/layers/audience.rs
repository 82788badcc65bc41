//! The layer for a route's audiences and scopes, where no gate checks them.

use crate::base::error::ConfigError;
use crate::identity::audience::AudienceCheck;
use crate::stage::{Call, Next, Stage, StageResult, stage_layer};

/// Narrows the audiences that a verifier accepts to those of one route, and asks for scopes.
///
/// It needs a credential layer outside it, and runs on cached verdicts too. Seat, GitLab, GitHub and
/// local tokens are not OAuth grants for a resource: they have neither audiences nor scopes, and pass.
#[derive(Clone, Debug)]
pub struct AudienceLayer(AudienceCheck);

impl AudienceLayer {
    /// Accepts a token that names any of `audiences`.
    pub fn new(
        audiences: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self, ConfigError> {
        AudienceCheck::new(audiences).map(Self)
    }

    /// Also asks for all of `scopes`.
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
