//! Where each request's token comes from.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use secrecy::{ExposeSecret, SecretString};

use crate::client::login::LoginStore;
use crate::client::renewal::Renewer;
use crate::error::UsageError;
use crate::secrets::read_secret;

#[derive(Clone)]
pub enum Credential {
    File(PathBuf),
    Login(Arc<Renewer>),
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
        store
            .load()
            .map_err(|error| UsageError::new(format!("{error:#}")))?;
        Ok(Self::Login(Renewer::new(store)))
    }

    /// The token as it is now. A login is renewed if it still has the one that was `refused`.
    pub async fn token(&self, refused: Option<SecretString>) -> Result<SecretString, String> {
        match self {
            Self::File(path) => read_token(path),
            Self::Login(login) => {
                login
                    .access_token(refused.as_ref().map(ExposeSecret::expose_secret))
                    .await
            }
        }
    }

    /// Waits until a renewal that is under way has been stored.
    pub async fn settle(&self) {
        if let Self::Login(login) = self {
            login.settle().await;
        }
    }
}

fn read_token(path: &Path) -> Result<SecretString, String> {
    let token = read_secret(path)?;
    if !token
        .expose_secret()
        .bytes()
        .all(|byte| byte.is_ascii_graphic())
    {
        return Err(format!(
            "{} holds a space or a character outside ASCII: keep only the token in it",
            path.display()
        ));
    }
    Ok(token)
}
