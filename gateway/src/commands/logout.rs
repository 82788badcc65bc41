//! `seatgate logout`: revokes a stored login where the server can, and deletes it.

use crate::client::shared_login;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use http::Request;
use http::header::CONTENT_TYPE;

use crate::client::endpoint::Endpoint;
use crate::client::login::{Login, LoginDir};
use crate::client::provider::{TIMEOUT, http_client, printable};
use crate::error::UsageError;

#[derive(clap::Args)]
pub struct Args {
    /// The MCP endpoint, as it was given to `login`
    url: String,
    #[command(flatten)]
    dir: LoginDir,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let gateway = Endpoint::parse(&args.url).map_err(UsageError::new)?;
    let store = shared_login::store_for(&args.dir, &gateway).await?;
    if !store.path().exists() {
        println!("No login is stored for {gateway}.");
        return Ok(ExitCode::SUCCESS);
    }
    // No `connect` renews it meanwhile.
    let _lock = store.lock().await?;
    let revoked = async { revoke(&store.load()?).await }.await;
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

/// RFC 7009. False if the server has no endpoint for it.
async fn revoke(login: &Login) -> anyhow::Result<bool> {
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
    let form = url::form_urlencoded::Serializer::new(String::new())
        .append_pair(
            "token",
            login.refresh_token.as_ref().unwrap_or(&login.access_token),
        )
        .append_pair("client_id", &provider.client_id)
        .extend_pairs(
            provider
                .client_secret
                .iter()
                .map(|secret| ("client_secret", secret)),
        )
        .finish();
    let request = Request::post(url)
        .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
        .body(form.into_bytes())?;
    let status = client.send(request).await?.status();
    ensure!(status.is_success(), "the provider answered {status}");
    Ok(true)
}
