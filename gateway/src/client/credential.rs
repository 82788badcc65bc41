//! Supplies the token for each request, from a token file or a stored login.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use secrecy::{ExposeSecret, SecretString};

use crate::client::login::LoginStore;
use crate::client::renewal::{LoginError, Renewer};
use crate::error::UsageError;
use crate::secrets::{FileError, read_secret};

/// The source of a command's tokens.
#[derive(Clone)]
pub enum Credential {
    File(PathBuf),
    Login(Arc<Renewer>),
}

/// The reason why a [`Credential`] has no token.
#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    #[error(transparent)]
    File(FileError),
    #[error(transparent)]
    Login(LoginError),
}

impl Credential {
    /// Uses the token file at `path`, after checking that it can be read now.
    ///
    /// # Errors
    ///
    /// Fails unless the file holds one token of visible ASCII characters.
    pub fn file(path: PathBuf) -> Result<Self, UsageError> {
        // The usual error quotes the path, and clients keep their servers' stderr in logs.
        let is_token = |text: &str| {
            ["sgs_", "sga_", "sgx_"]
                .iter()
                .any(|it| text.starts_with(it))
        };
        if path.to_str().is_some_and(is_token) && !path.exists() {
            return Err(UsageError::new(
                "--token-file takes a file's path, and this looks like the token itself",
            ));
        }
        read_token(&path).map_err(UsageError::new)?;
        Ok(Self::File(path))
    }

    /// Uses the login in `store`, after checking that it can be read now.
    ///
    /// # Errors
    ///
    /// Fails if no login is stored, or it cannot be read.
    pub fn login(store: LoginStore) -> Result<Self, UsageError> {
        store
            .load()
            .map_err(|error| UsageError::new(format!("{error:#}")))?;
        Ok(Self::Login(Renewer::new(store)))
    }

    /// Returns the current token. A login is renewed first if it still holds the token that was
    /// `refused`.
    ///
    /// # Errors
    ///
    /// Fails if the file or the login cannot be read, or the login cannot be renewed.
    pub async fn token(&self, refused: Option<SecretString>) -> Result<SecretString, TokenError> {
        match self {
            Self::File(path) => read_token(path).map_err(TokenError::File),
            Self::Login(login) => {
                let refused = refused.as_ref().map(ExposeSecret::expose_secret);
                login.access_token(refused).await.map_err(TokenError::Login)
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

/// Reads a token file, and checks that its content can be sent in a header.
fn read_token(path: &Path) -> Result<SecretString, FileError> {
    let token = read_secret(path)?;
    let text = token.expose_secret();
    if !text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(FileError::BadContent {
            path: path.to_owned(),
            problem: "holds a space or a character outside ASCII: keep only the token in it",
        });
    }
    Ok(token)
}
