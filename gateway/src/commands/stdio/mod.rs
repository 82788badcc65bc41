//! `seatgate stdio`: a stdio MCP server behind the identity chain and the anti-spoof guard.

mod pipes;
mod settings;

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::pin::pin;
use std::process::{ExitCode, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::Context;
use futures_util::stream::{self, StreamExt};
use rustix::process::Signal;
use seatgate::stdio::{Caller, IDENTITY_VARIABLE};
use tokio::process::{Child, Command};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::error::UsageError;
use crate::process::group::Group;
use crate::process::signals::signals;

const SOURCE_VARIABLE: &str = "SEATGATE_IDENTITY_SOURCE";
/// The signals that are forwarded to the server.
const PASSED_ON: [Signal; 6] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
];
/// How long the server has to exit after SIGTERM, before it gets SIGKILL.
const TERM_TO_KILL: Duration = Duration::from_secs(5);
const QUEUED_REFUSALS: usize = 16;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: settings::Flags,
    /// How long the server may go on after the end of input
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = humantime::parse_duration)]
    grace: Duration,
    /// The server and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// Runs the server as the local user, relays its input and output, and returns its exit status.
///
/// # Errors
///
/// Fails if a setting is invalid, the user cannot be determined, or the server cannot be started.
pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (guard, limits) = args.settings.load()?;
    let caller = Caller::resolve()
        .await
        .map_err(|error| UsageError::new(error.to_string()))?;
    // Signals are caught before the server starts, so that none can leave it running alone.
    let mut signals = pin!(signals(&PASSED_ON)?);
    let (mut child, group) = start(&args.command, &caller).await?;
    tracing::info!(
        user = caller.user_id().map(tracing::field::debug),
        source = caller.source(),
        "started the server"
    );

    let to_server = child.stdin.take().context("the server has no pipes")?;
    let from_server = child.stdout.take().context("the server has no pipes")?;
    let (refuse, refusals) = mpsc::channel(QUEUED_REFUSALS);
    let exited = CancellationToken::new();
    let output = tokio::spawn(pipes::to_client(from_server, refusals, exited.clone()));
    let input = tokio::spawn(pipes::to_server(to_server, guard, limits, refuse));

    let terminate = stream::once(async {
        wait_until_abandoned(input, args.grace).await;
        tracing::warn!(
            "the server has outlived its client, or its input by more than --grace, \
             so it is being stopped"
        );
        Signal::TERM
    });
    let kill = stream::once(async {
        sleep(TERM_TO_KILL).await;
        Signal::KILL
    });
    let mut stops = pin!(terminate.chain(kill));
    let status = loop {
        let signal = tokio::select! {
            status = child.wait() => break status?,
            Some(signal) = signals.next() => signal,
            Some(signal) = stops.next() => signal,
        };
        group.signal(signal);
    };
    group.signal(Signal::TERM);
    exited.cancel();
    tokio::select! {
        _ = output => {}
        _ = signals.next() => {}
        () = sleep(args.grace.max(TERM_TO_KILL)) => {
            tracing::warn!("the client left the last output unread");
        }
    }
    Ok(exit_code(status))
}

/// Resolves `grace` after the client's input has ended, or sooner if the client stops reading.
/// `input` is the task that forwards the input.
async fn wait_until_abandoned(input: JoinHandle<()>, grace: Duration) {
    let input_ended = async {
        // If the server is stuck, the task blocks in a write and never sees the input's end.
        tokio::select! {
            _ = input => {}
            () = pipes::hang_up(std::io::stdin()) => {}
        }
        sleep(grace).await;
    };
    let client_left = async {
        pipes::hang_up(std::io::stdout()).await;
        sleep(grace.min(TERM_TO_KILL)).await;
    };
    tokio::select! {
        () = input_ended => {}
        () = client_left => {}
    }
}

/// Starts the server in a process group of its own, with `caller` in its environment.
async fn start(words: &[OsString], caller: &Caller) -> anyhow::Result<(Child, Group)> {
    let (program, args) = words.split_first().context("name the server after `--`")?;
    let mut command = Command::new(program);
    match caller.user_id() {
        Some(user) => command.env(IDENTITY_VARIABLE, user),
        None => command.env_remove(IDENTITY_VARIABLE),
    };
    command
        .args(args)
        .env(SOURCE_VARIABLE, caller.source())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    Group::spawn(command).await.map_err(|error| {
        let program = program.display();
        let message = format!("cannot start {program}: {error}; check its name and PATH");
        anyhow::Error::new(error).context(message)
    })
}

/// Returns the server's exit code, or 128 plus the signal that killed it, as a shell does.
fn exit_code(status: ExitStatus) -> ExitCode {
    let code = status
        .code()
        .or_else(|| status.signal().map(|signal| 128 + signal));
    code.and_then(|code| u8::try_from(code).ok())
        .map_or(ExitCode::FAILURE, ExitCode::from)
}
