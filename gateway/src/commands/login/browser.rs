//! The authorization code flow, with PKCE and a redirect to loopback.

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
use openidconnect::core::{CoreAuthPrompt, CoreAuthenticationFlow, CoreTokenResponse};
use openidconnect::{
    AuthUrl, AuthorizationCode, CsrfToken, Nonce, PkceCodeChallenge, RedirectUrl, Scope,
};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use url::Url;

use super::discovery::Server;
use crate::client::provider::{Provider, printable};

const PATIENCE: Duration = Duration::from_secs(10 * 60);
/// Lets the page reach the browser before the listener goes.
const LAST_PAGE: Duration = Duration::from_secs(1);

type Parameters = HashMap<String, String>;

/// Where the browser comes back to.
pub struct Redirect {
    listener: TcpListener,
    pub uri: String,
}

impl Redirect {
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

pub async fn sign_in(
    provider: &Provider,
    server: &Server,
    scopes: &[String],
    Redirect { listener, uri }: Redirect,
    open_browser: bool,
) -> anyhow::Result<CoreTokenResponse> {
    let client = provider
        .client()?
        .set_auth_uri(AuthUrl::from_url(
            server.authorization_endpoint()?.url().clone(),
        ))
        .set_redirect_uri(RedirectUrl::new(uri)?);

    let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
    let request = client
        .authorize_url(
            CoreAuthenticationFlow::AuthorizationCode,
            CsrfToken::new_random,
            Nonce::new_random,
        )
        .set_pkce_challenge(challenge)
        .add_scopes(scopes.iter().cloned().map(Scope::new));
    let mut request = provider.with_resource(request, |request, name, value| {
        request.add_extra_param(name, value)
    });
    if scopes.iter().any(|scope| scope == "offline_access") && server.0.needs_consent_to_refresh() {
        request = request.add_prompt(CoreAuthPrompt::Consent);
    }
    let (url, state, _) = request.url();
    let url = tidied(&url, scopes.iter().any(|scope| scope == "openid"));
    eprintln!("Open this address in a browser to sign in:\n\n  {url}\n");
    if open_browser {
        open(&url);
    }

    let code = code_in(redirect(listener, state).await?, server)?;
    let exchange = client.exchange_code(code).set_pkce_verifier(verifier);
    let exchange = provider.with_resource(exchange, |request, name, value| {
        request.add_extra_param(name, value)
    });
    exchange
        .request_async(provider)
        .await
        .map_err(|error| provider.failure(error))
}

/// `openidconnect` always adds `scope` and `nonce`, and providers refuse an empty scope or a nonce outside OpenID.
fn tidied(url: &Url, openid: bool) -> Url {
    let kept = url
        .query_pairs()
        .filter(|(name, value)| !value.is_empty() && (openid || name != "nonce"));
    let mut url = url.clone();
    url.query_pairs_mut().clear().extend_pairs(kept);
    url
}

/// The address is on the screen, so a missing browser is no error.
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

/// Waits for the redirect that carries `state`. Any page can send the browser here, so others end nothing.
async fn redirect(listener: TcpListener, state: CsrfToken) -> anyhow::Result<Parameters> {
    let (sender, mut arrivals) = mpsc::channel(1);
    let callback = async move |Query(parameters): Query<Parameters>| {
        let sent = parameters.get("state").map_or("", String::as_str);
        if verify_slices_are_equal(sent.as_bytes(), state.secret().as_bytes()).is_err() {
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

fn code_in(mut parameters: Parameters, server: &Server) -> anyhow::Result<AuthorizationCode> {
    let issuer = printable(server.0.issuer());
    let names_itself = server
        .0
        .flag("authorization_response_iss_parameter_supported");
    // RFC 9207: a code from another provider must not be sent to this one.
    ensure!(
        parameters
            .get("iss")
            .map_or(!names_itself, |named| named == server.0.issuer()),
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
        .map(AuthorizationCode::new)
        .with_context(|| format!("{issuer} sent no code"))
}
