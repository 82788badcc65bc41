//! Where each request's token comes from.

use std::path::{Path, PathBuf};

use secrecy::{ExposeSecret, SecretString};
use tokio_util::task::TaskTracker;

use crate::client::login::LoginStore;
use crate::error::UsageError;
use crate::secrets::read_secret;

#[derive(Clone)]
pub enum Credential {
    File(PathBuf),
    Login { store: LoginStore, renewals: TaskTracker },
}

impl Credential {
    pub fn file(path: PathBuf) -> Result<Self, UsageError> {
        // The usual error quotes the path, and clients keep their servers' stderr in logs.
        if path.to_str().is_some_and(|text| text.starts_with("sgs_")) && !path.exists() {
            return Err(UsageError::new(
                "--token-file takes a file's path, and this looks like the token itself",
            ));
        }
        read_token(&path).map_err(UsageError::new)?;
        Ok(Self::File(path))
    }

    pub fn login(store: LoginStore) -> Result<Self, UsageError> {
        store.load().map_err(|error| UsageError::new(format!("{error:#}")))?;
        Ok(Self::Login { store, renewals: TaskTracker::new() })
    }

    /// The token as it is now. A login is renewed if it still has the one that was `refused`.
    pub async fn token(&self, refused: Option<SecretString>) -> Result<SecretString, String> {
        match self {
            Self::File(path) => read_token(path),
            Self::Login { store, renewals } => {
                let store = store.clone();
                // A task of its own, so that a cancelled request cannot cut a renewal short.
                let task = renewals.spawn(async move {
                    store.access_token(refused.as_ref().map(ExposeSecret::expose_secret)).await
                });
                task.await.map_err(|error| error.to_string())?.map_err(|error| format!("{error:#}"))
            }
        }
    }

    /// Waits until a renewal that is under way has been stored.
    pub async fn settle(&self) {
        if let Self::Login { renewals, .. } = self {
            renewals.close();
            renewals.wait().await;
        }
    }
}

fn read_token(path: &Path) -> Result<SecretString, String> {
    let token = read_secret(path)?;
    if !token.expose_secret().bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(format!(
            "{} holds a space or a character outside ASCII: keep only the token in it",
            path.display()
        ));
    }
    Ok(token)
}
