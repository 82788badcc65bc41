//! Copies messages from the client to the server, and from the server to the client.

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

/// After the server has exited, its output counts as ended once it is silent for this long. A
/// process that the server left behind may keep the pipe open.
const LAST_WORDS: Duration = Duration::from_millis(500);
/// The most output that is copied after the server has exited, which is what a pipe can hold.
const LARGEST_PIPE: usize = 1 << 20;

/// Forwards unchanged each line of stdin that the guard allows, and sends the refusals of the
/// others to `refuse`. The server's input is closed when this returns.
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

/// Copies the server's output to stdout without buffering a line, and inserts `refusals` between
/// its lines. `exited` is cancelled when the server has exited.
///
/// # Errors
///
/// Fails if the server's output cannot be read, or the client has closed stdout.
pub async fn to_client(
    mut server: ChildStdout,
    mut refusals: mpsc::Receiver<String>,
    exited: CancellationToken,
) -> io::Result<()> {
    let mut output = Output {
        stdout: stdout(),
        is_between_lines: true,
    };
    let mut chunk = vec![0; 64 << 10];
    let mut is_open = true;
    let mut since_exit = 0;
    while since_exit <= LARGEST_PIPE && (is_open || !exited.is_cancelled()) {
        tokio::select! {
            biased;
            Some(refusal) = refusals.recv(), if output.is_between_lines || !is_open => {
                output.write_refusal(&refusal).await?;
            }
            read = server.read(&mut chunk), if is_open => {
                let bytes = &chunk[..read?];
                is_open = !bytes.is_empty();
                if exited.is_cancelled() {
                    since_exit += bytes.len();
                }
                output.write_chunk(bytes, &mut refusals).await?;
            }
            () = end_of_output(&exited, is_open) => break,
        }
        output.stdout.flush().await?;
    }
    while let Ok(refusal) = refusals.try_recv() {
        output.write_refusal(&refusal).await?;
    }
    output.stdout.flush().await
}

/// Resolves when the server has exited, and [`LAST_WORDS`] later if its output is still open.
async fn end_of_output(exited: &CancellationToken, is_open: bool) {
    exited.cancelled().await;
    if is_open {
        sleep(LAST_WORDS).await;
    }
}

/// The stream that the client reads.
struct Output {
    stdout: Stdout,
    /// Whether everything written so far consists of whole lines.
    is_between_lines: bool,
}

impl Output {
    /// Writes a chunk of the server's output, with the waiting `refusals` after its last whole
    /// line. They cannot wait for the chunk's end, since a busy server's may never be a line's end.
    async fn write_chunk(
        &mut self,
        chunk: &[u8],
        refusals: &mut mpsc::Receiver<String>,
    ) -> io::Result<()> {
        let end_of_lines = memchr::memrchr(b'\n', chunk).map_or(0, |last| last + 1);
        let (lines, rest) = chunk.split_at(end_of_lines);
        if !lines.is_empty() {
            self.stdout.write_all(lines).await?;
            self.is_between_lines = true;
        }
        while self.is_between_lines
            && let Ok(refusal) = refusals.try_recv()
        {
            self.write_refusal(&refusal).await?;
        }
        if !rest.is_empty() {
            self.stdout.write_all(rest).await?;
            self.is_between_lines = false;
        }
        Ok(())
    }

    /// Writes `refusal` on a line of its own, after ending any line that the server left
    /// unfinished.
    async fn write_refusal(&mut self, refusal: &str) -> io::Result<()> {
        let start = if self.is_between_lines { "" } else { "\n" };
        self.is_between_lines = true;
        let line = format!("{start}{refusal}\n");
        self.stdout.write_all(line.as_bytes()).await
    }
}

/// Resolves when the other end of `pipe` is closed, even if unread bytes are still in it.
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

/// Checks one line from the client. The error is the JSON-RPC response that refuses it.
fn judge(line: &Line, guard: &AntiSpoofLayer, limits: &Limits) -> Result<(), String> {
    if line.is_blank() {
        return Ok(());
    }
    let message = line
        .parse(limits)
        .map_err(|refusal| line.refuse(&refusal))?;
    // A CR is white space in JSON, but a line break for Python, so it could hide a second message.
    if message.as_bytes().trim_ascii().contains(&b'\r') {
        let cause = "a carriage return is inside the line, so leave it out";
        return Err(line.refuse(&Refusal::MalformedMessage(cause.into())));
    }
    guard.check(&message).map_err(|refusal| {
        tracing::warn!(reason = refusal.reason(), "refused a call: {refusal}");
        refusal.to_json(Some(&message))
    })
}
