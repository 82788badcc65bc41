//! `seatgate login`: signs a person in at the gateway's provider, and stores the tokens for
//! `connect`.

mod browser;
mod discovery;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, bail};
use seatgate::oauth::{ClientCredentials, ProviderTokens};
use secrecy::{ExposeSecret, SecretString};

use self::browser::Redirect;
use self::discovery::Server;
use crate::client::endpoint::Endpoint;
use crate::client::login::{Login, LoginDir};
use crate::client::provider::{Provider, ProviderError, TIMEOUT, http_client, printable};
use crate::client::shared_login;
use crate::client::whoami::{self, Whoami};
use crate::error::UsageError;
use crate::secrets::read_secret;

#[derive(clap::Args)]
pub struct Args {
    /// The MCP endpoint, such as https://mcp.example.com/mcp. Several share a login where its token
    /// fits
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
    /// The resource indicator, if the provider knows the gateway by another name; '' sends none
    /// [default: URL]
    #[arg(long, value_name = "URI")]
    resource: Option<String>,
    #[command(flatten)]
    dir: LoginDir,
}

/// Signs in for each URL that cannot use another route's login.
///
/// # Errors
///
/// Stops at the first URL for which the sign-in fails, or whose gateway refuses the token.
pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    // A mistake in any URL is reported before the first sign-in.
    let mut routes = Vec::new();
    for url in &args.urls {
        routes.push(Endpoint::parse(url).map_err(UsageError::from)?);
    }
    for route in routes {
        if !args.separate
            && let Some(other) = shared_login::route_with_usable_login(&args.dir, &route).await
        {
            println!("{route} takes the login for {other}, so `connect` uses that.");
            continue;
        }
        sign_in(route, &args).await?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Signs in for one route, checks that the gateway accepts the token, and stores the login.
async fn sign_in(gateway: Endpoint, args: &Args) -> anyhow::Result<()> {
    let store = args.dir.store(&gateway)?;
    let mut secret = None;
    if let Some(path) = &args.client_secret_file {
        secret = Some(read_secret(path).map_err(UsageError::new)?);
    }
    // Before anyone types a password, find out whether the login can be stored.
    drop(store.lock().await?);

    let mut login = get_tokens(&gateway, secret, args).await?;
    login.arguments = std::env::args_os()
        .skip(1)
        .map(|word| word.to_string_lossy().into_owned())
        .collect();
    // The token is tried now, while a person is there to read why it fails.
    let user = match whoami::ask(&gateway, &login.access_token).await {
        Whoami::Accepted(answer) => answer["userId"].as_str().map(printable),
        Whoami::Refused(why) => bail!(
            "the provider signed you in, but {gateway} refuses its token, so nothing was stored: {}",
            printable(&why)
        ),
        Whoami::Unknown => None,
    };
    store.save(&login, &store.lock().await?)?;

    if login.refresh_token.is_none() {
        eprintln!(
            "The provider gave no refresh token, so this login ends when its token expires. \
             Allow the client refresh tokens, or add --scope offline_access."
        );
    }
    let as_user = user.map(|user| format!(" as {user}")).unwrap_or_default();
    println!(
        "Signed in to {gateway}{as_user}. The login is stored in {}",
        store.path().display()
    );
    Ok(())
}

/// Finds the gateway's provider, registers a client if none was given, and runs the browser or
/// device flow.
async fn get_tokens(
    gateway: &Endpoint,
    secret: Option<SecretString>,
    args: &Args,
) -> anyhow::Result<Login> {
    let found =
        discovery::discover(gateway, args.issuer.as_deref(), args.client_id.is_some()).await?;
    let server = &found.server;
    let scopes = if args.scope.is_empty() {
        found.usual_scopes()
    } else {
        args.scope.clone()
    };
    let redirect = if args.device {
        // A provider without the device flow is refused before a client is registered there.
        server.device_endpoint()?;
        None
    } else {
        Some(Redirect::listen(&args.redirect_host, args.port.unwrap_or(0)).await?)
    };
    let credentials = match args.client_id.clone() {
        Some(id) => ClientCredentials { id, secret },
        None => register(server, redirect.as_ref()).await?,
    };

    let mut provider = Provider {
        issuer: server.metadata.issuer().to_owned(),
        token_endpoint: server.token_endpoint()?,
        client_id: credentials.id,
        client_secret: credentials
            .secret
            .map(|secret| secret.expose_secret().to_owned()),
        resource: match &args.resource {
            Some(resource) => resource.clone(),
            None if server.metadata.is_entra() => String::new(),
            None => found.resource.clone(),
        },
        refresh_scopes: Vec::new(),
        sends_id_token: args.id_token,
    };
    let tokens = match redirect {
        Some(redirect) => {
            browser::sign_in(&provider, server, &scopes, redirect, !args.no_browser).await?
        }
        None => sign_in_on_another_device(&provider, server, &scopes).await?,
    };
    if server.metadata.is_entra() {
        // Entra ID refuses a resource indicator in a renewal, even if it accepted one just now.
        provider.resource.clear();
    }
    if server.metadata.refreshes_by_scope() {
        provider.refresh_scopes = scopes;
    }
    Login::new(gateway, provider, tokens)
}

/// Registers this program as a client: for the browser flow if there is a `redirect`, or else for
/// the device flow.
async fn register(
    server: &Server,
    redirect: Option<&Redirect>,
) -> anyhow::Result<ClientCredentials> {
    let issuer = printable(server.metadata.issuer());
    let Some(url) = server.metadata.text("registration_endpoint") else {
        bail!(UsageError::new(format!(
            "{issuer} registers no clients: pass --client-id"
        )));
    };
    let redirect_uri = redirect.map(|redirect| redirect.uri.as_str());
    http_client(TIMEOUT)?
        .register_native_client(url, "Seatgate on the command line", redirect_uri)
        .await
        .map_err(|error| ProviderError::new(&issuer, error))
        .context("the provider did not register this client, so pass --client-id")
}

/// Runs the device flow, for a machine without a browser.
async fn sign_in_on_another_device(
    provider: &Provider,
    server: &Server,
    scopes: &[String],
) -> anyhow::Result<ProviderTokens> {
    let connection = provider.connect()?;
    let oauth = connection.oauth();
    let flow = oauth
        .start_device_flow(server.device_endpoint()?.url(), scopes)
        .await
        .map_err(|error| ProviderError::new(&provider.issuer, error))?;
    eprintln!(
        "Open this address in a browser on any device:\n\n  {}\n\nand enter the code {}\n",
        flow.verification_url,
        printable(&flow.user_code)
    );
    let outcome = oauth
        .finish_device_flow(provider.token_endpoint.url(), flow)
        .await;
    Ok(outcome.map_err(|error| ProviderError::new(&provider.issuer, error))?)
}
