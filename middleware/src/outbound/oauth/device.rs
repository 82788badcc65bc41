//! The device flow (RFC 8628), in which a person enters a short code in a browser on another
//! device.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use url::Url;

use super::code::{challenge, random_secret};
use super::{OAuthClient, OAuthError};
use crate::outbound::outage::{Outage, OutageKind};
use crate::outbound::tokens::ProviderTokens;

pub(super) const GRANT_TYPE: &str = "urn:ietf:params:oauth:grant-type:device_code";
/// The lifetime of a code for which the provider states none.
const USUAL_LIFETIME: Duration = Duration::from_secs(10 * 60);
const LONGEST_LIFETIME: Duration = Duration::from_secs(30 * 60);
/// The RFC's time between polls if the provider names none, and what each `slow_down` adds to it.
const INTERVAL_STEP: Duration = Duration::from_secs(5);
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);

/// A device flow that has begun. Show the person its URL and its code.
pub struct DeviceAuthorization {
    /// The page that the person has to open.
    pub verification_url: Url,
    /// The code that the person has to enter. It is the provider's text, so it may hold control
    /// characters.
    pub user_code: String,
    device_code: String,
    verifier: String,
    interval: Duration,
    expires_at: Instant,
}

impl OAuthClient<'_> {
    /// Begins a device flow for `scopes`.
    ///
    /// # Errors
    ///
    /// Fails if the provider refuses the client or the scopes, or gives no usable answer.
    pub async fn start_device_flow(
        &self,
        device_endpoint: &Url,
        scopes: &[String],
    ) -> Result<DeviceAuthorization, OAuthError> {
        // A Keycloak client that requires PKCE requires it in this flow too.
        let verifier = random_secret();
        let challenge = challenge(&verifier);
        let form = [
            ("code_challenge", challenge.as_str()),
            ("code_challenge_method", "S256"),
        ];
        let response = self
            .request_with_scopes(device_endpoint, &form, scopes)
            .await?;

        // Google calls the member `verification_url`.
        let page = response
            .text("verification_uri")
            .or(response.text("verification_url"));
        let verification_url = Url::parse(&page.unwrap_or_default()).map_err(|_| {
            Outage::new(
                "the provider sent no verification_uri",
                "check the provider",
            )
        })?;
        let interval = response.seconds("interval").unwrap_or(INTERVAL_STEP);
        let lifetime = response.lifetime().unwrap_or(USUAL_LIFETIME);
        Ok(DeviceAuthorization {
            verification_url,
            user_code: response.required("user_code")?,
            device_code: response.required("device_code")?,
            verifier,
            interval: interval.clamp(SHORTEST_INTERVAL, LONGEST_LIFETIME),
            expires_at: Instant::now() + lifetime.min(LONGEST_LIFETIME),
        })
    }

    /// Polls the provider until the person has approved the flow, for at most 30 minutes.
    ///
    /// # Errors
    ///
    /// Fails if the person or the provider refuses, or the code expires. While the provider is
    /// down, polling goes on more slowly, and the outage is returned only if it lasts until the
    /// code expires.
    pub async fn finish_device_flow(
        &self,
        token_endpoint: &Url,
        flow: DeviceAuthorization,
    ) -> Result<ProviderTokens, OAuthError> {
        let form = [
            ("grant_type", GRANT_TYPE),
            ("device_code", flow.device_code.as_str()),
            ("code_verifier", flow.verifier.as_str()),
        ];
        let mut interval = flow.interval;
        loop {
            let mut error_at_expiry = OAuthError::DeviceCodeExpired;
            match self.request(token_endpoint, &form).await {
                Ok(response) => return response.tokens(),
                Err(OAuthError::Refused(response)) if response.code == "authorization_pending" => {}
                Err(OAuthError::Refused(response)) if response.code == "slow_down" => {
                    interval += INTERVAL_STEP;
                }
                Err(OAuthError::Unavailable(outage)) if may_pass(&outage) => {
                    interval += interval.min(INTERVAL_STEP);
                    error_at_expiry = outage.into();
                }
                Err(error) => return Err(error),
            }
            if Instant::now() + interval > flow.expires_at {
                return Err(error_at_expiry);
            }
            sleep(interval).await;
        }
    }
}

/// Returns whether a later poll could succeed in spite of `outage`.
fn may_pass(outage: &Outage) -> bool {
    !outage.is_lasting && !matches!(outage.kind(), OutageKind::NotSent | OutageKind::Certificate)
}
