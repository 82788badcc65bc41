//! Asking GitHub's command-line tool who is signed in.

use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use serde::Deserialize;
use tokio::io::AsyncReadExt;
use tokio::process::Command;

/// MCP clients give a server only some seconds to start.
const TIMEOUT: Duration = Duration::from_secs(5);
const LARGEST_ANSWER: u64 = 64 << 10;
/// The exit status with which `gh` says that nobody is signed in. See `gh help exit-codes`.
const SIGNED_OUT: i32 = 4;

/// The members of GitHub's `/user` that name the caller.
#[derive(Deserialize)]
pub(super) struct User {
    pub login: String,
    pub name: Option<String>,
}

/// Why `gh` could not say who is signed in.
#[derive(Debug, thiserror::Error)]
pub(super) enum GhError {
    #[error("could not be run")]
    Io(#[from] io::Error),
    #[error("gave no answer within {TIMEOUT:?}")]
    TimedOut,
    #[error("ended with {0}")]
    Failed(ExitStatus),
    #[error("printed no login")]
    NoLogin,
}

/// Returns the account that `gh` is signed in to, or `None` if `gh` is signed out or not installed.
pub(super) async fn user() -> Result<Option<User>, GhError> {
    match tokio::time::timeout(TIMEOUT, ask()).await {
        Ok(outcome) => outcome,
        Err(_) => Err(GhError::TimedOut),
    }
}

async fn ask() -> Result<Option<User>, GhError> {
    let spawned = Command::new("gh")
        .args(["api", "user"])
        // Our own stdin carries the client's messages.
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn();
    let mut child = match spawned {
        Ok(child) => child,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(error.into()),
    };
    let mut answer = Vec::new();
    if let Some(stdout) = child.stdout.take() {
        stdout.take(LARGEST_ANSWER).read_to_end(&mut answer).await?;
    }
    let status = child.wait().await?;
    if status.code() == Some(SIGNED_OUT) {
        return Ok(None);
    }
    if !status.success() {
        return Err(GhError::Failed(status));
    }
    let Ok(mut user) = serde_json::from_slice::<User>(&answer) else {
        return Err(GhError::NoLogin);
    };
    if user.login.is_empty() || !user.login.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(GhError::NoLogin);
    }
    user.name = user.name.filter(|name| !name.trim().is_empty());
    Ok(Some(user))
}
