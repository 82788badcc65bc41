//! The device flow, for a machine without a browser.

use std::time::Duration;

use openidconnect::core::{CoreDeviceAuthorizationResponse, CoreTokenResponse};
use openidconnect::{DeviceAuthorizationUrl, Scope};

use super::discovery::Server;
use crate::client::provider::{Http, Provider, printable};

const LONGEST_WAIT: Duration = Duration::from_secs(30 * 60);
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);

pub async fn sign_in(
    provider: &Provider,
    server: &Server,
    scopes: &[String],
) -> anyhow::Result<CoreTokenResponse> {
    let url = DeviceAuthorizationUrl::from_url(server.device_endpoint()?.url().clone());
    let client = provider.client()?.set_device_authorization_url(url);
    let offer: CoreDeviceAuthorizationResponse = client
        .exchange_device_code()
        .add_scopes(scopes.iter().cloned().map(Scope::new))
        .add_extra_param("resource", &provider.resource)
        .request_async(&Http)
        .await
        .map_err(|error| provider.failure(error))?;
    let (page, code) = (offer.verification_uri().url(), printable(offer.user_code().secret()));
    eprintln!("Open this address in a browser on any device:\n\n  {page}\n\nand enter the code {code}\n");

    let pause = |asked: Duration| tokio::time::sleep(asked.clamp(SHORTEST_PAUSE, LONGEST_WAIT));
    client
        .exchange_device_access_token(&offer)
        .add_extra_param("resource", &provider.resource)
        .request_async(&Http, pause, Some(offer.expires_in().min(LONGEST_WAIT)))
        .await
        .map_err(|error| provider.failure(error))
}
