//! `seatgate logout`: revokes a stored login where the server can, and deletes it.

use std::process::ExitCode;

use anyhow::{Context, ensure};
use seatgate::oauth::{ClientAuth, OAuthClient};

use crate::client::endpoint::Endpoint;
use crate::client::login::{LoginDir, LoginStore};
use crate::client::provider::{ProviderError, TIMEOUT, http_client, printable};
use crate::client::shared_login;
use crate::error::UsageError;

#[derive(clap::Args)]
pub struct Args {
    /// The MCP endpoint, as it was given to `login`
    url: String,
    #[command(flatten)]
    dir: LoginDir,
}

/// Revokes and deletes the login for one URL.
///
/// # Errors
///
/// Fails if the file cannot be deleted, or if revoking fails. In the second case the file is still
/// deleted.
pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let gateway = Endpoint::parse(&args.url).map_err(UsageError::from)?;
    let store = shared_login::store_for(&args.dir, &gateway).await?;
    if !store.path().exists() {
        println!("No login is stored for {gateway}.");
        return Ok(ExitCode::SUCCESS);
    }
    // The lock keeps a running `connect` from renewing the login meanwhile.
    let _lock = store.lock().await?;
    let revoked = revoke(&store).await;
    std::fs::remove_file(store.path())
        .with_context(|| format!("cannot delete {}", store.path().display()))?;
    if revoked.context("the login is deleted, but was not revoked, so end it at the provider")? {
        println!("Signed out of {gateway}.");
    } else {
        println!(
            "The login for {gateway} is deleted. Its provider takes no revocations, so end it there too."
        );
    }
    Ok(ExitCode::SUCCESS)
}

/// Revokes the stored login at its provider. Returns false if the provider has no revocation
/// endpoint.
async fn revoke(store: &LoginStore) -> anyhow::Result<bool> {
    let login = store.load()?;
    let client = http_client(TIMEOUT)?;
    let provider = &login.provider;
    let metadata = client.discover(&provider.issuer).await?;
    ensure!(
        metadata.issuer() == provider.issuer,
        "the provider now calls itself {}",
        printable(metadata.issuer())
    );
    let Some(url) = metadata.text("revocation_endpoint") else {
        return Ok(false);
    };
    let url = Endpoint::parse(url).context("the provider's revocation endpoint cannot be used")?;
    let token = login.refresh_token.as_ref().unwrap_or(&login.access_token);
    OAuthClient::new(&client, &provider.credentials(), ClientAuth::Form)
        .revoke(url.url(), token)
        .await
        .map_err(|error| ProviderError::new(&provider.issuer, error))?;
    Ok(true)
}
