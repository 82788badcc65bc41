//! `seatgate login`: signs a person in at the gateway's provider, and stores the tokens for `connect`.

mod browser;
mod device;
mod discovery;
mod register;

use crate::client::shared_login;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::bail;
use http::StatusCode;
use secrecy::ExposeSecret;
use serde_json::Value;

use crate::client::endpoint::{Endpoint, body_of};
use crate::client::login::{Login, LoginDir};
use crate::client::provider::{LARGEST_ANSWER, Provider, TIMEOUT, printable};
use crate::error::UsageError;
use crate::secrets::read_secret;

#[derive(clap::Args)]
pub struct Args {
    /// The MCP endpoint, such as https://mcp.example.com/mcp. Several share a login where its token fits
    #[arg(required = true, value_name = "URL")]
    urls: Vec<String>,
    /// Sign in even if the login for another route fits, as for a second account
    #[arg(long)]
    separate: bool,
    /// A public client that is registered at the provider [default: register one]
    #[arg(long, value_name = "ID")]
    client_id: Option<String>,
    /// A file with that client's secret, for a provider that gives every client one
    #[arg(long, value_name = "FILE", requires = "client_id")]
    client_secret_file: Option<PathBuf>,
    /// Send the gateway the ID token, for a provider whose access tokens cannot be checked
    #[arg(long)]
    id_token: bool,
    /// Show a code to enter on any device, in place of a redirect to this one
    #[arg(long)]
    device: bool,
    /// Only print the address to open
    #[arg(long, conflicts_with = "device")]
    no_browser: bool,
    /// The port of the redirect URI http://127.0.0.1:PORT/callback [default: a free one]
    #[arg(long, conflicts_with = "device")]
    port: Option<u16>,
    /// The host of the redirect URI
    #[arg(long, value_name = "HOST", default_value = "127.0.0.1", value_parser = ["127.0.0.1", "localhost"])]
    redirect_host: String,
    /// Ask for this scope; repeatable [default: the gateway's, with openid and offline_access]
    #[arg(long)]
    scope: Vec<String>,
    /// The provider to use, if the gateway names several
    #[arg(long, value_name = "URL")]
    issuer: Option<String>,
    /// The resource indicator, if the provider knows the gateway by another name; '' sends none [default: URL]
    #[arg(long, value_name = "URI")]
    resource: Option<String>,
    #[command(flatten)]
    dir: LoginDir,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let routes = args
        .urls
        .iter()
        .map(|url| Endpoint::parse(url).map_err(UsageError::new));
    for route in routes.collect::<Result<Vec<_>, _>>()? {
        match if args.separate {
            None
        } else {
            shared_login::lender(&args.dir, &route).await
        } {
            Some(other) => println!("{route} takes the login for {other}, so `connect` uses that."),
            None => sign_in(route, &args).await?,
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn sign_in(gateway: Endpoint, args: &Args) -> anyhow::Result<()> {
    let store = args.dir.store(&gateway)?;
    let secret = args
        .client_secret_file
        .as_deref()
        .map(read_secret)
        .transpose()
        .map_err(UsageError::new)?;
    // Before anyone types a password, find out whether the result can be kept.
    drop(store.lock().await?);

    let found =
        discovery::discover(&gateway, args.issuer.as_deref(), args.client_id.is_some()).await?;
    let scopes = if args.scope.is_empty() {
        found.usual_scopes()
    } else {
        args.scope.clone()
    };
    let redirect = if args.device {
        found.server.device_endpoint()?;
        None
    } else {
        Some(browser::Redirect::listen(&args.redirect_host, args.port.unwrap_or(0)).await?)
    };
    let (client_id, client_secret) = match args.client_id.clone() {
        Some(id) => (id, secret.map(|secret| secret.expose_secret().to_owned())),
        None => {
            register::register(
                &found.server,
                redirect.as_ref().map(|redirect| redirect.uri.as_str()),
            )
            .await?
        }
    };
    let is_entra = found.server.0.is_entra();
    let mut provider = Provider {
        token_endpoint: found.server.token_endpoint()?,
        issuer: found.server.0.issuer().to_owned(),
        client_id,
        client_secret,
        resource: args
            .resource
            .clone()
            .or((!is_entra).then_some(found.resource))
            .unwrap_or_default(),
        refresh_scopes: if found.server.0.refreshes_by_scope() {
            scopes.clone()
        } else {
            Vec::new()
        },
        sends_id_token: args.id_token,
    };
    let tokens = match redirect {
        Some(redirect) => {
            browser::sign_in(
                &provider,
                &found.server,
                &scopes,
                redirect,
                !args.no_browser,
            )
            .await?
        }
        None => device::sign_in(&provider, &found.server, &scopes).await?,
    };
    if is_entra {
        // It refuses one at a renewal, even if it took it just now.
        provider.resource.clear();
    }
    let mut login = Login::new(&gateway, provider, &tokens);
    login.arguments = std::env::args_os()
        .skip(1)
        .map(|word| word.to_string_lossy().into_owned())
        .collect();
    let user = known_as(&gateway, &login.access_token).await?;
    store.save(&login, &store.lock().await?)?;

    if login.refresh_token.is_none() {
        eprintln!(
            "The provider gave no refresh token, so this login ends when its token expires. \
             Allow the client refresh tokens, or add --scope offline_access."
        );
    }
    let user = user
        .map(|user| format!(" as {}", printable(&user)))
        .unwrap_or_default();
    println!(
        "Signed in to {gateway}{user}. The login is stored in {}",
        store.path().display()
    );
    Ok(())
}

/// Tries the token now, while a person is there to read why it fails. Only a refusal is an error: the
/// server may be no Seatgate.
async fn known_as(gateway: &Endpoint, token: &str) -> anyhow::Result<Option<String>> {
    let request = gateway
        .client()?
        .get(format!("{gateway}/whoami"))
        .bearer_auth(token)
        .timeout(TIMEOUT);
    let Ok(response) = request.send().await else {
        return Ok(None);
    };
    let refused = matches!(
        response.status(),
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN
    ) && response.headers().contains_key("x-seatgate-reason");
    let body = body_of(response, LARGEST_ANSWER).await.unwrap_or_default();
    let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
    if refused {
        let why = printable(answer["error"]["message"].as_str().unwrap_or_default());
        bail!(
            "the provider signed you in, but {gateway} refuses its token, so nothing was stored: {why}"
        );
    }
    Ok(answer["userId"].as_str().map(str::to_owned))
}
