//! `seatgate connect`: a stdio MCP server that relays to a gateway.
//!
//! ```text
//! stdin → relay → session (rmcp's transport) → transport → gateway (token, retries) → HTTP
//! stdout ← pending ←─────────────────────────────┘
//! ```
//!
//! rmcp keeps the session, sets the `Mcp-*` headers and resumes streams. Its types drop the fields
//! that they do not know, so each message's original text is kept beside rmcp's copy. The client
//! and the server both get that original text.

mod gateway_client;
mod pending;
mod relay;
mod session;
mod transport;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use futures_util::StreamExt;
use rustix::process::Signal;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio::time::timeout;

use self::gateway_client::GatewayClient;
use self::relay::Relay;
use crate::client::credential::Credential;
use crate::client::endpoint::Endpoint;
use crate::client::login::LoginDir;
use crate::client::shared_login;
use crate::error::UsageError;
use crate::process::lines;
use crate::process::signals::signals;

/// The size limit for a message from the client or from the server.
const LARGEST_MESSAGE: usize = 32 << 20;
const QUEUED_LINES: usize = 4;
/// How long the client has to read the remaining output after its input has ended.
const LAST_OUTPUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// The MCP endpoint, such as https://mcp.example.com/mcp
    url: String,
    /// A file with the token, read again for every request [default: the login stored for URL]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Permit plain http off loopback, as inside a cluster
    #[arg(long)]
    allow_http: bool,
    #[command(flatten)]
    logins: LoginDir,
}

/// Relays messages until the input ends or a signal arrives, and then ends the session.
///
/// # Errors
///
/// Fails before relaying anything if the URL, the token file or the stored login cannot be used.
pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let endpoint =
        Endpoint::parse_allowing(&args.url, args.allow_http).map_err(UsageError::from)?;
    let credential = match args.token_file {
        Some(path) => Credential::file(path)?,
        None => Credential::login(shared_login::store_for(&args.logins, &endpoint).await?)?,
    };
    let mut signals = signals(&[Signal::HUP, Signal::INT, Signal::TERM])?;
    let limits = seatgate::Limits::default().body(LARGEST_MESSAGE)?;
    let (client, output) = mpsc::channel(QUEUED_LINES);
    let output = tokio::spawn(write_lines(output));
    let mut relay = Relay::new(GatewayClient::new(endpoint, credential.clone())?, client);

    let interrupted = tokio::select! {
        () = relay.run(lines::from_stdin(&limits), &limits) => false,
        _ = signals.next() => true,
    };
    // A seat may be limited to one session, so the next client needs this one to be ended.
    relay.close().await;
    credential.settle().await;
    if !interrupted {
        tokio::select! {
            _ = timeout(LAST_OUTPUT, output) => {}
            _ = signals.next() => {}
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Writes each message to stdout as one line.
async fn write_lines(mut lines: mpsc::Receiver<String>) -> std::io::Result<()> {
    let mut stdout = tokio::io::stdout();
    while let Some(json) = lines.recv().await {
        // A line break in JSON can only be white space, so it can become a space.
        stdout
            .write_all((json.trim().replace(['\r', '\n'], " ") + "\n").as_bytes())
            .await?;
        stdout.flush().await?;
    }
    Ok(())
}
