//! `seatgate delegate`: asks a gateway for a narrower token for a sub-agent, and prints it.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use http::header::CONTENT_TYPE;
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;
use url::form_urlencoded::Serializer;

use crate::client::credential::Credential;
use crate::client::endpoint::{Endpoint, body_of};
use crate::client::login::LoginDir;
use crate::client::provider::TIMEOUT;
use crate::client::shared_login;
use crate::client::whoami::{self, Whoami};
use crate::error::UsageError;

const LARGEST_ANSWER: usize = 64 << 10;

#[derive(clap::Args)]
pub struct Args {
    /// The MCP endpoint, such as https://mcp.example.com/mcp
    url: String,
    /// The sub-agent's name, which the backend, the rules and the audit trail see
    #[arg(long)]
    name: String,
    /// A tool that the sub-agent may use, or a glob of them; repeat it for more [default: all that the parent may use]
    #[arg(long = "tool", value_name = "GLOB", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    tools: Vec<String>,
    /// How long the token lasts: at most a day, and never longer than its parent [default: 15m]
    #[arg(long, value_name = "TIME", value_parser = parse_ttl)]
    ttl: Option<Duration>,
    /// A file with the parent token [default: the login stored for URL]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Permit plain http off loopback, as inside a cluster
    #[arg(long)]
    allow_http: bool,
    #[command(flatten)]
    logins: LoginDir,
}

/// Prints the new token, and nothing else, to stdout.
///
/// # Errors
///
/// Fails if the arguments or the parent token cannot be used, or the gateway refuses.
pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let route = Endpoint::parse_allowing(&args.url, args.allow_http).map_err(UsageError::from)?;
    seatgate::Actor::new(&args.name, None)
        .map_err(|error| UsageError::new(format!("--name cannot be used: {error}")))?;
    let credential = match &args.token_file {
        Some(path) => Credential::file(path.clone())?,
        None => Credential::login(shared_login::store_for(&args.logins, &route).await?)?,
    };
    let outcome = exchange(&route, &credential, &args).await;
    credential.settle().await;
    let answer = outcome?;

    let token = answer["access_token"].as_str().unwrap_or_default();
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        bail!("{} answered without a token: check the URL", route.origin());
    }
    let lifetime = Duration::from_secs(answer["expires_in"].as_u64().unwrap_or_default());
    if args
        .ttl
        .is_some_and(|asked| lifetime.as_secs() < asked.as_secs())
    {
        let lifetime = humantime::format_duration(lifetime);
        tracing::warn!("the token lasts {lifetime}: none lasts over a day, or outlasts its parent");
    }
    writeln!(std::io::stdout(), "{token}")?;
    Ok(ExitCode::SUCCESS)
}

/// Runs the token exchange (RFC 8693), and returns the gateway's answer.
async fn exchange(route: &Endpoint, credential: &Credential, args: &Args) -> anyhow::Result<Value> {
    let (parent, caller) = accepted_token(route, credential).await?;
    let place = &caller["delegation"];
    let (Some(resource), Some(path)) = (place["resource"].as_str(), place["path"].as_str()) else {
        bail!("{route} does not let callers delegate: add [agents] to the gateway's configuration");
    };
    // The URL may have a proxy's prefix, or another host than the gateway's public one.
    let url = route.resource();
    let base = url.strip_suffix(path.trim_end_matches('/'));
    let endpoint = match base {
        Some(base) if base.starts_with(&route.origin()) => format!("{base}/oauth/token"),
        _ => format!("{}/oauth/token", route.origin()),
    };

    let response = route
        .client()?
        .post(&endpoint)
        .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
        .body(form(&parent, resource, args))
        .timeout(TIMEOUT)
        .send()
        .await
        .with_context(|| format!("cannot reach {endpoint}"))?;
    let status = response.status();
    let answer = body_of(response, LARGEST_ANSWER).await?;
    let answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
    match answer["error_description"].as_str() {
        _ if status.is_success() => Ok(answer),
        Some(why) => bail!("the gateway refused: {}", printable(why)),
        None => bail!(
            "{endpoint} answered {status}: have the proxy before the gateway pass that path on"
        ),
    }
}

/// Returns a token that `route` accepts, and what the route says of its holder. A login is renewed
/// once if it has to be.
async fn accepted_token(
    route: &Endpoint,
    credential: &Credential,
) -> anyhow::Result<(SecretString, Value)> {
    let mut refused = None;
    loop {
        let is_last_try = refused.is_some() || matches!(credential, Credential::File(_));
        let token = credential.token(refused).await?;
        match whoami::ask(route, token.expose_secret()).await {
            Whoami::Accepted(caller) => return Ok((token, caller)),
            Whoami::Refused(why) if is_last_try => {
                bail!("{route} refuses the parent token: {}", printable(&why))
            }
            Whoami::Refused(_) => refused = Some(token),
            Whoami::Unknown => {
                bail!(
                    "{route} does not answer as a Seatgate route: check the URL, and that the gateway is ready"
                )
            }
        }
    }
}

fn form(parent: &SecretString, resource: &str, args: &Args) -> String {
    let mut form = Serializer::new(String::new());
    form.extend_pairs([
        (
            "grant_type",
            "urn:ietf:params:oauth:grant-type:token-exchange",
        ),
        ("subject_token", parent.expose_secret()),
        (
            "subject_token_type",
            "urn:ietf:params:oauth:token-type:access_token",
        ),
        ("resource", resource),
        ("name", args.name.as_str()),
    ]);
    for tool in &args.tools {
        form.append_pair("tool", tool);
    }
    if let Some(ttl) = args.ttl {
        form.append_pair("expires_in", &ttl.as_secs().to_string());
    }
    form.finish()
}

/// Returns a server's `text` without the characters that a terminal would act on.
fn printable(text: &str) -> String {
    text.chars()
        .filter(|it| !it.is_control())
        .take(500)
        .collect()
}

fn parse_ttl(text: &str) -> Result<Duration, &'static str> {
    match humantime::parse_duration(text.trim()) {
        Ok(ttl) if ttl.as_secs() > 0 => Ok(ttl),
        _ => Err("write a time of at least a second with its unit, such as 90s, 15m or 2h"),
    }
}
