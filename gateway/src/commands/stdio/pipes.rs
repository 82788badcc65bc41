//! The two directions between the client and the server.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use seatgate::{AntiSpoofLayer, Limits, Refusal};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Stdout, stdout};
use tokio::process::{ChildStdin, ChildStdout};
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::process::lines::{self, Line};

/// Whatever the server left running may hold its stdout open, so the end of output is not waited for
/// beyond this silence, nor beyond what a pipe can hold.
const LAST_WORDS: Duration = Duration::from_millis(500);
const LARGEST_PIPE: usize = 1 << 20;

/// Forwards the lines that pass, as they were written. Returning closes the server's input.
pub async fn to_server(
    mut server: ChildStdin,
    guard: AntiSpoofLayer,
    limits: Limits,
    refuse: mpsc::Sender<String>,
) {
    let mut input = lines::from_stdin(&limits);
    while let Some(line) = input.recv().await {
        let open = match judge(&line, &guard, &limits) {
            Ok(()) => server.write_all(line.as_bytes()).await.is_ok(),
            Err(reply) => refuse.send(reply).await.is_ok(),
        };
        if !open {
            return;
        }
    }
}

/// Copies the server's output without holding a line in memory, and puts refusals between its lines.
pub async fn to_client(
    mut server: ChildStdout,
    mut refusals: mpsc::Receiver<String>,
    exited: CancellationToken,
) -> io::Result<()> {
    let mut client = stdout();
    let mut chunk = vec![0; 64 << 10];
    let mut between_lines = true;
    let mut open = true;
    let mut since_exit = 0;
    while since_exit <= LARGEST_PIPE && (open || !exited.is_cancelled()) {
        tokio::select! {
            biased;
            Some(reply) = refusals.recv(), if between_lines || !open => {
                reply_with(&mut client, &reply, &mut between_lines).await?;
            }
            read = server.read(&mut chunk), if open => {
                let bytes = &chunk[..read?];
                open = !bytes.is_empty();
                since_exit += if exited.is_cancelled() { bytes.len() } else { 0 };
                // A busy server's chunks may never end where a line does.
                let (whole, rest) = bytes.split_at(bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1));
                client.write_all(whole).await?;
                between_lines |= !whole.is_empty();
                while between_lines && let Ok(reply) = refusals.try_recv() {
                    reply_with(&mut client, &reply, &mut between_lines).await?;
                }
                client.write_all(rest).await?;
                between_lines &= rest.is_empty();
            }
            () = async { exited.cancelled().await; if open { sleep(LAST_WORDS).await } } => break,
        }
        client.flush().await?;
    }
    while let Ok(reply) = refusals.try_recv() {
        reply_with(&mut client, &reply, &mut between_lines).await?;
    }
    client.flush().await
}

/// Resolves when the other end of `pipe` is closed, whatever is still in it.
pub async fn hang_up(pipe: impl AsFd + Send + 'static) {
    let wait = move || {
        let mut watched = [PollFd::new(&pipe, PollFlags::empty())];
        let polled = rustix::io::retry_on_intr(|| poll(&mut watched, None));
        polled.is_ok()
            && watched[0]
                .revents()
                .intersects(PollFlags::HUP | PollFlags::ERR)
    };
    if !tokio::task::spawn_blocking(wait).await.unwrap_or(false) {
        std::future::pending().await
    }
}

async fn reply_with(client: &mut Stdout, reply: &str, between_lines: &mut bool) -> io::Result<()> {
    let start = if std::mem::replace(between_lines, true) {
        ""
    } else {
        "\n"
    };
    client
        .write_all(format!("{start}{reply}\n").as_bytes())
        .await
}

/// The error is the reply.
fn judge(line: &Line, guard: &AntiSpoofLayer, limits: &Limits) -> Result<(), String> {
    if line.is_blank() {
        return Ok(());
    }
    let message = line
        .parse(limits)
        .map_err(|refusal| line.refuse(&refusal))?;
    // JSON takes it for a space and Python for a line break, so one message could hide another.
    if message.as_bytes().trim_ascii().contains(&b'\r') {
        let cause = "a carriage return is inside the line, so leave it out";
        return Err(line.refuse(&Refusal::MalformedMessage(cause.into())));
    }
    guard.check(&message).map_err(|refusal| {
        tracing::warn!(reason = refusal.reason(), "refused a call: {refusal}");
        refusal.to_json(Some(&message))
    })
}
