//! Asking GitHub's command-line tool who is signed in.

use std::future::poll_fn;
use std::pin::Pin;
use std::process::Stdio;
use std::time::Duration;

use serde::Deserialize;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::process::Command;

/// Clients give a server little time to start.
const PATIENCE: Duration = Duration::from_millis(1500);
const LARGEST_ANSWER: usize = 64 << 10;

#[derive(Deserialize)]
pub(super) struct User {
    pub login: String,
    pub name: Option<String>,
}

/// Every failure is `None`: most machines have no `gh`, or one that is signed out.
pub(super) async fn user() -> Option<User> {
    let mut user = tokio::time::timeout(PATIENCE, ask()).await.ok()??;
    user.name = user.name.filter(|name| !name.trim().is_empty());
    (!user.login.is_empty() && user.login.bytes().all(|byte| byte.is_ascii_graphic()))
        .then_some(user)
}

async fn ask() -> Option<User> {
    let mut child = Command::new("gh")
        .args(["api", "user"])
        // Our own stdin carries the client's messages.
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .ok()?;
    let mut stdout = child.stdout.take()?;
    let mut room = vec![0; LARGEST_ANSWER];
    let mut answer = ReadBuf::new(&mut room);
    loop {
        let before = answer.remaining();
        poll_fn(|cx| Pin::new(&mut stdout).poll_read(cx, &mut answer))
            .await
            .ok()?;
        match answer.remaining() {
            0 => return None,
            after if after == before => break,
            _ => {}
        }
    }
    child.wait().await.ok().filter(|status| status.success())?;
    serde_json::from_slice(answer.filled()).ok()
}
