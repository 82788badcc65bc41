//! The transport of a server that is a process, with one message on each line of its stdin and stdout.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use rustix::process::Signal;
use secrecy::ExposeSecret;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::ending::{Ending, StopCause};
use super::intake::Intake;
use super::peer::{Outgoing, Peer};
use super::redact::redact;
use super::server_log::ServerLog;
use super::{Channel, Transport};
use crate::process::group::Group;
use crate::process::memory;
use crate::upstream::stdio::{Program, Started};

/// The wait from closing a process's stdin to SIGTERM, and from that to SIGKILL.
const GRACE: Duration = Duration::from_secs(1);
/// The wait from closing stdin to SIGTERM when another caller is waiting for the room.
const SHORT_GRACE: Duration = Duration::from_millis(250);
/// The wait for the exit status of a process that has closed a pipe, and for the last output of one that has exited.
const LAST_WORDS: Duration = Duration::from_millis(250);
/// The most bytes that are read of a line on stderr. It is well beyond any token, so none is cut before redaction.
const LONGEST_LOG_LINE: u64 = 64 << 10;

impl Transport for Program {
    fn name(&self) -> &str {
        &self.name
    }

    fn home(&self, user: &str) -> Option<PathBuf> {
        Some(self.home_of(user))
    }

    fn run(&self, channel: Channel) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let peer = Arc::clone(&channel.peer);
            if let Err(error) = serve(self, channel).await {
                let detail = format!("it cannot be started: {error}");
                peer.end(Ending::from(StopCause::StartFailed).because(detail));
            }
        })
    }
}

/// Starts a process, and carries its messages until it is gone. Fails only if it cannot be started.
async fn serve(program: &Program, channel: Channel) -> io::Result<()> {
    let Channel {
        route,
        first_caller: caller,
        caller: latest_caller,
        outgoing,
        peer,
        process_id,
    } = channel;
    let Started {
        mut child,
        group,
        home,
        secrets,
        guard: _guard,
    } = program.start(&caller).await?;
    process_id.get_or_init(|| group.leader());
    memory::prefer_for_oom_kill(group.leader());
    let user = caller.user();
    tracing::info!(route, upstream = program.name, user, pid = child.id(), home = %home.display(), "started a server");

    let stdin = child.stdin.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let stdout = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let stderr = child.stderr.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let mut secrets: Vec<&str> = secrets.iter().map(ExposeSecret::expose_secret).collect();
    if let Some(token) = &caller.upstream_token {
        secrets.push(token.expose());
    }
    let log = ServerLog::new(program, &route, user, &secrets);
    let stdout_closed = CancellationToken::new();
    let both_closed = CancellationToken::new();

    // Both pipes are read until the process is gone, so that neither can hold up its exit.
    let read_output = async {
        let read_stdout = async {
            if let Err(ending) =
                read_messages(stdout, &peer, Intake::new(latest_caller), &secrets, &log).await
            {
                peer.end(ending);
            }
            stdout_closed.cancel();
        };
        tokio::join!(read_stdout, read_log(stderr, &log));
        both_closed.cancel();
        std::future::pending().await
    };
    let supervise = async {
        // Leaving this drops `stdin`, which asks the process to exit.
        tokio::select! {
            () = peer.ended() => {}
            () = write_messages(stdin, outgoing) => {}
            () = stdout_closed.cancelled() => {}
            _ = child.wait() => {}
        }
        if peer.ending().is_none() {
            let (status, _) = tokio::join!(
                timeout(LAST_WORDS, child.wait()),
                timeout(LAST_WORDS, both_closed.cancelled())
            );
            let how = match status {
                Ok(Ok(status)) => format!("it ended with {status}"),
                _ => "it closed its stdin or stdout".to_owned(),
            };
            let ending = if peer.is_greeted() {
                Ending::from(StopCause::Crashed).because(how)
            } else {
                Ending::from(StopCause::StartFailed).because(format!("it did not start: {how}"))
            };
            peer.end(log.explain(ending));
        }
        stop(&mut child, group, peer.ending().map(|ending| ending.cause)).await;
        // A child that has left the process group may keep the pipes open.
        let _ = timeout(LAST_WORDS, both_closed.cancelled()).await;
    };
    tokio::select! {
        () = supervise => {}
        () = read_output => {}
    }
    Ok(())
}

/// Stops a process whose stdin has been closed, and everything in its process group.
async fn stop(child: &mut Child, group: Group, cause: Option<StopCause>) {
    let signals: &[(Duration, Signal)] = match cause {
        Some(StopCause::OutOfMemory) => &[(Duration::ZERO, Signal::KILL)],
        Some(StopCause::ProcessLimit | StopCause::MemoryLimit) => {
            &[(SHORT_GRACE, Signal::TERM), (GRACE, Signal::KILL)]
        }
        _ => &[(GRACE, Signal::TERM), (GRACE, Signal::KILL)],
    };
    for (wait, signal) in signals {
        if timeout(*wait, child.wait()).await.is_ok() {
            break;
        }
        group.signal(*signal);
    }
    // A process that is stuck in the kernel is left behind. It runs none of its own code again.
    let _ = timeout(GRACE, child.wait()).await;
    group.kill_and_wait().await;
}

async fn write_messages(mut stdin: ChildStdin, mut outgoing: mpsc::Receiver<Outgoing>) {
    while let Some(message) = outgoing.recv().await {
        if stdin.write_all(&message.line).await.is_err() {
            return;
        }
    }
}

/// Passes each line of `stdout` to `peer`, or to `log` if it is no message.
async fn read_messages(
    stdout: ChildStdout,
    peer: &Arc<Peer>,
    mut intake: Intake,
    secrets: &[&str],
    log: &ServerLog<'_>,
) -> Result<(), Ending> {
    let mut stdout = BufReader::new(stdout);
    loop {
        let line = read_line(&mut stdout, &mut intake).await?;
        if line.is_empty() {
            return Ok(());
        }
        let text = redact(String::from_utf8_lossy(&line), secrets.iter().copied()).into_owned();
        drop(line);
        if let Err(text) = peer.receive(text, &mut intake).await {
            log.write("stdout", &text);
        }
    }
}

/// Reads one line with its ending, as fast as `intake` finds room for it. Returns nothing at the end of the pipe.
async fn read_line(
    stdout: &mut BufReader<ChildStdout>,
    intake: &mut Intake,
) -> Result<Vec<u8>, Ending> {
    // Lines that are buffered already would never make this task yield.
    tokio::task::consume_budget().await;
    let mut line = Vec::new();
    loop {
        let available = intake.in_time(stdout.fill_buf()).await?.unwrap_or_default();
        let end = memchr::memchr(b'\n', available).map(|index| index + 1);
        let length = end.unwrap_or(available.len());
        line.extend_from_slice(&available[..length]);
        stdout.consume(length);
        if end.is_some() || length == 0 {
            return Ok(line);
        }
        intake.grow(line.len()).await?;
    }
}

/// Logs each line of `stderr`. Of a very long line it logs the start.
async fn read_log(stderr: ChildStderr, log: &ServerLog<'_>) {
    let mut stderr = BufReader::new(stderr);
    let mut is_start_of_line = true;
    loop {
        tokio::task::consume_budget().await;
        let mut part = Vec::new();
        let read = (&mut stderr)
            .take(LONGEST_LOG_LINE)
            .read_until(b'\n', &mut part)
            .await;
        if read.is_err() || part.is_empty() {
            return;
        }
        if is_start_of_line {
            log.write("stderr", &String::from_utf8_lossy(&part));
        }
        is_start_of_line = part.ends_with(b"\n");
    }
}
