//! A server that is a process, with one message on each line of its stdin and stdout.

use std::io;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rustix::process::Signal;
use seatgate::Refusal;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::Child;
use tokio::time::{Instant, sleep, timeout};

use super::{Caller, Channel, LARGEST_MESSAGE, Peer, Transport};
use crate::process::group::Group;
use crate::upstream::stdio::{Program, Started};

/// From the end of its input to SIGTERM, and from that to SIGKILL.
const GRACE: Duration = Duration::from_secs(1);
/// For what it wrote just before it exited.
const LAST_WORDS: Duration = Duration::from_millis(100);
const LONGEST_LOG_LINE: usize = 2048;
/// Well beyond any token, so that none is cut in two before it is redacted.
const LONGEST_READ_LINE: usize = 64 << 10;
const LOG_LINES: u32 = 200;
const LOG_PERIOD: Duration = Duration::from_secs(10);

/// What a process writes beside its messages.
struct Log<'a> {
    program: &'a str,
    caller: &'a Caller,
    /// When this period began, and its lines.
    written: Mutex<(Instant, u32)>,
}

impl Transport for Program {
    fn name(&self) -> &str {
        &self.name
    }

    fn is_process(&self) -> bool {
        true
    }

    fn run(&self, channel: Channel) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let caller = channel.caller.borrow().clone();
            let peer = channel.peer.clone();
            if let Err(error) = self.serve(&caller, channel).await {
                let fix = "check `command`, PATH and `home`, with `seatgate doctor`";
                tracing::warn!(upstream = self.name, %error, fix, "a server cannot be started");
                peer.end(
                    Refusal::UpstreamUnavailable,
                    format!("it cannot be started: {error}"),
                );
            }
        })
    }
}

impl Program {
    async fn serve(&self, caller: &Caller, channel: Channel) -> io::Result<()> {
        let Channel {
            mut outgoing, peer, ..
        } = channel;
        let Started {
            mut child,
            group,
            home,
            guard: _guard,
            ..
        } = self.start(caller).await?;
        tracing::info!(
            upstream = self.name,
            user = caller.user(),
            pid = child.id(),
            home = %home.display(),
            "started a server"
        );
        let pipes = child
            .stdin
            .take()
            .zip(child.stdout.take())
            .zip(child.stderr.take());
        let ((mut stdin, stdout), stderr) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;

        let log = Log {
            program: &self.name,
            caller,
            written: Mutex::new((Instant::now(), 0)),
        };
        let write = async move {
            while let Some(line) = outgoing.recv().await
                && stdin.write_all(&line).await.is_ok()
            {}
        };
        let read = read_messages(stdout, &peer, &log).shared();
        let life = async {
            let write = async {
                tokio::select! { () = write => sleep(LAST_WORDS).await, () = read.clone() => {} }
            };
            tokio::select! { () = peer.ended() => {}, () = write => {}, _ = child.wait() => {} }
            if peer.ending().is_none() {
                let (status, _) = tokio::join!(
                    timeout(LAST_WORDS, child.wait()),
                    timeout(LAST_WORDS, read.clone())
                );
                let cause = status
                    .ok()
                    .and_then(Result::ok)
                    .map_or("it closed its stdin or stdout".into(), |status| {
                        status.to_string()
                    });
                tracing::warn!(
                    upstream = self.name,
                    user = caller.user(),
                    cause,
                    "a server ended by itself"
                );
                peer.end(Refusal::UpstreamUnavailable, cause);
            }
            stop(&mut child, group).await;
        };
        // Both pipes are read to the last, so that neither holds up its exit.
        let drain = async { tokio::join!(read.clone(), read_log(stderr, &log)) }.fuse();
        let mut drain = std::pin::pin!(drain);
        tokio::select! { () = life => {}, () = (&mut drain).then(|_| std::future::pending()) => {} }
        if !futures_util::future::FusedFuture::is_terminated(&*drain) {
            drop(timeout(LAST_WORDS, drain).await);
        }
        Ok(())
    }
}

/// Its stdin is closed by now. Dropping the group ends whatever it leaves behind.
async fn stop(child: &mut Child, group: Group) {
    for signal in [Signal::TERM, Signal::KILL] {
        if timeout(GRACE, child.wait()).await.is_ok() {
            return;
        }
        group.signal(signal);
    }
    drop(timeout(GRACE, child.wait()).await);
}

async fn read_messages(stdout: impl AsyncRead + Unpin, peer: &Peer, log: &Log<'_>) {
    let mut stdout = BufReader::new(stdout);
    while let Some(line) = read_line(&mut stdout, LARGEST_MESSAGE).await {
        if line.len() > LARGEST_MESSAGE {
            // Nothing tells which call it answers.
            return peer.end(Refusal::UpstreamInvalid, "it sent a message of over 16 MiB");
        }
        let text = log.caller.redact(&line);
        // A banner may lack its line ending.
        let after_banner = text
            .find("{\"")
            .filter(|start| *start > 0)
            .map(|start| &text[start..]);
        if !peer.receive(&text).await && !peer.receive(after_banner.unwrap_or_default()).await {
            log.write("stdout", &text);
        }
    }
}

async fn read_log(stderr: impl AsyncRead + Unpin, log: &Log<'_>) {
    let mut stderr = BufReader::new(stderr);
    let mut is_new_line = true;
    while let Some(line) = read_line(&mut stderr, LONGEST_READ_LINE).await {
        if std::mem::replace(&mut is_new_line, line.ends_with(b"\n")) {
            log.write("stderr", &log.caller.redact(&line));
        }
    }
}

/// With its ending, or else one byte more than `limit`.
async fn read_line(input: &mut (impl AsyncBufRead + Unpin), limit: usize) -> Option<Vec<u8>> {
    // Lines that are buffered already would never make this task give way.
    tokio::task::consume_budget().await;
    let mut line = Vec::new();
    input
        .take(limit as u64 + 1)
        .read_until(b'\n', &mut line)
        .await
        .ok()
        .filter(|length| *length > 0)
        .map(|_| line)
}

impl Log<'_> {
    fn write(&self, stream: &str, line: &str) {
        let line = line.trim_end();
        let mut written = self.written.lock();
        if line.is_empty() {
            return;
        }
        if written.0.elapsed() >= LOG_PERIOD {
            *written = (Instant::now(), 0);
        }
        written.1 = written.1.saturating_add(1);
        let upstream = self.program;
        let user = self.caller.user();
        if written.1 <= LOG_LINES {
            tracing::info!(
                upstream,
                user,
                stream,
                line = &line[..line.floor_char_boundary(LONGEST_LOG_LINE)],
                "a server wrote"
            );
        } else if written.1 == LOG_LINES + 1 {
            tracing::warn!(
                upstream,
                user,
                "a server writes too much, so its lines are left out for up to 10 s"
            );
        }
    }
}
