//! The device flow, for a machine without a browser.

use std::time::Duration;

use openidconnect::core::{CoreDeviceAuthorizationResponse, CoreTokenResponse};
use openidconnect::{
    DeviceAccessTokenRequest, DeviceAuthorizationRequest, DeviceAuthorizationUrl,
    PkceCodeChallenge, Scope,
};

use super::discovery::Server;
use crate::client::provider::{Provider, printable};

const LONGEST_WAIT: Duration = Duration::from_secs(30 * 60);
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);

pub async fn sign_in(
    provider: &Provider,
    server: &Server,
    scopes: &[String],
) -> anyhow::Result<CoreTokenResponse> {
    let url = DeviceAuthorizationUrl::from_url(server.device_endpoint()?.url().clone());
    let client = provider.client()?.set_device_authorization_url(url);
    let request = client
        .exchange_device_code()
        .add_scopes(scopes.iter().cloned().map(Scope::new));
    // A Keycloak client that requires PKCE does so in this flow too.
    let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
    let request = provider
        .with_resource(request, DeviceAuthorizationRequest::add_extra_param)
        .add_extra_param("code_challenge", challenge.as_str())
        .add_extra_param("code_challenge_method", "S256");
    let offer: CoreDeviceAuthorizationResponse = request
        .request_async(provider)
        .await
        .map_err(|error| provider.failure(error))?;
    let page = offer.verification_uri().url();
    let code = printable(offer.user_code().secret());
    eprintln!(
        "Open this address in a browser on any device:\n\n  {page}\n\nand enter the code {code}\n"
    );

    let pause = |asked: Duration| tokio::time::sleep(asked.clamp(SHORTEST_PAUSE, LONGEST_WAIT));
    provider
        .with_resource(
            client.exchange_device_access_token(&offer),
            DeviceAccessTokenRequest::add_extra_param,
        )
        .add_extra_param("code_verifier", verifier.secret())
        .request_async(provider, pause, Some(offer.expires_in().min(LONGEST_WAIT)))
        .await
        .map_err(|error| provider.failure(error))
}
