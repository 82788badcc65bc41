//! Signs in through a browser on this machine, by the authorization code flow with a redirect to
//! loopback.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use aws_lc_rs::constant_time::verify_slices_are_equal;
use axum::Router;
use axum::extract::Query;
use axum::routing::get;
use http::StatusCode;
use seatgate::oauth::{AuthorizationRequest, ProviderTokens, ServerMetadata, random_secret};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use url::Url;

use super::discovery::Server;
use crate::client::provider::{Provider, ProviderError, printable};

const PATIENCE: Duration = Duration::from_secs(10 * 60);
/// How long the listener stays open after the redirect, so that the last page reaches the browser.
const LAST_PAGE: Duration = Duration::from_secs(1);

/// The query of the redirect.
type Parameters = HashMap<String, String>;

/// The loopback listener that the provider redirects the browser to.
pub struct Redirect {
    listener: TcpListener,
    pub uri: String,
}

impl Redirect {
    /// Listens on 127.0.0.1. `host` is only the name that the redirect URI uses for it.
    ///
    /// # Errors
    ///
    /// Fails if the port is in use.
    pub async fn listen(host: &str, port: u16) -> anyhow::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
            .await
            .with_context(|| {
                format!("cannot listen on 127.0.0.1:{port}; free it, or choose another --port")
            })?;
        Ok(Self {
            uri: format!("http://{host}:{}/callback", listener.local_addr()?.port()),
            listener,
        })
    }
}

/// Shows the person the provider's login page, waits for the redirect, and redeems its code.
///
/// # Errors
///
/// Fails if nobody signs in within 10 minutes, the redirect is from another provider, or the
/// provider refuses.
pub async fn sign_in(
    provider: &Provider,
    server: &Server,
    scopes: &[String],
    redirect: Redirect,
    open_browser: bool,
) -> anyhow::Result<ProviderTokens> {
    let connection = provider.connect()?;
    let oauth = connection.oauth();
    let state = random_secret();
    let verifier = random_secret();
    let nonce = random_secret();
    let asks_for = |wanted: &str| scopes.iter().any(|scope| scope == wanted);
    let mut extra = Vec::new();
    // Some providers require a nonce with `openid`, and others refuse one without it.
    if asks_for("openid") {
        extra.push(("nonce", nonce.as_str()));
    }
    if asks_for("offline_access") && server.metadata.needs_consent_to_refresh() {
        extra.push(("prompt", "consent"));
    }
    let request = AuthorizationRequest {
        redirect_uri: &redirect.uri,
        scopes,
        state: &state,
        verifier: &verifier,
        extra: &extra,
    };
    let url = oauth.authorization_url(server.authorization_endpoint()?.url(), request);
    eprintln!("Open this address in a browser to sign in:\n\n  {url}\n");
    if open_browser {
        open(&url);
    }

    let parameters = wait_for_redirect(redirect.listener, state).await?;
    let code = code_in(parameters, &server.metadata)?;
    let outcome = oauth
        .redeem_code(
            provider.token_endpoint.url(),
            &code,
            &verifier,
            &redirect.uri,
        )
        .await;
    Ok(outcome.map_err(|error| ProviderError::new(&provider.issuer, error))?)
}

/// Tries to open `url` in a browser. The URL is on the screen too, so a missing browser is not an
/// error.
fn open(url: &Url) {
    let usual = if cfg!(target_os = "macos") {
        "open"
    } else {
        "xdg-open"
    };
    let mut browser =
        tokio::process::Command::new(std::env::var_os("BROWSER").unwrap_or_else(|| usual.into()));
    let _ = browser
        .arg(url.as_str())
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn();
}

/// Waits for the redirect that carries `state`. Any web page can send the browser here, so other
/// requests are ignored.
async fn wait_for_redirect(listener: TcpListener, state: String) -> anyhow::Result<Parameters> {
    let (sender, mut arrivals) = mpsc::channel(1);
    let callback = async move |Query(parameters): Query<Parameters>| {
        let sent = parameters.get("state").map_or("", String::as_str);
        if verify_slices_are_equal(sent.as_bytes(), state.as_bytes()).is_err() {
            return (
                StatusCode::BAD_REQUEST,
                "This is not the sign-in that seatgate is waiting for.\n",
            );
        }
        let _ = sender.try_send(parameters);
        (
            StatusCode::OK,
            "You can close this page. The terminal shows whether you are signed in.\n",
        )
    };
    let done = CancellationToken::new();
    let server = axum::serve(listener, Router::new().route("/callback", get(callback)));
    let server = tokio::spawn(
        server
            .with_graceful_shutdown(done.clone().cancelled_owned())
            .into_future(),
    );
    let parameters = timeout(PATIENCE, arrivals.recv()).await.ok().flatten();
    done.cancel();
    let _ = timeout(LAST_PAGE, server).await;
    parameters.context(
        "nobody signed in within 10 minutes: run this again, with --device if the browser is elsewhere",
    )
}

/// Returns the authorization code of a redirect, after checking that `server` sent it and did not
/// refuse.
fn code_in(mut parameters: Parameters, server: &ServerMetadata) -> anyhow::Result<String> {
    let issuer = printable(server.issuer());
    ensure!(
        server.could_have_sent(parameters.get("iss").map(String::as_str)),
        "the redirect did not come from {issuer}: run this again"
    );
    if let Some(error) = parameters.get("error") {
        let detail = parameters
            .get("error_description")
            .map_or("", String::as_str);
        bail!(
            "{issuer} refused: {}",
            printable(format!("{error} {detail}").trim())
        );
    }
    parameters
        .remove("code")
        .with_context(|| format!("{issuer} sent no code"))
}
