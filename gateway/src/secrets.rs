//! Reads secrets from files, which may have a byte-order mark, CRLF or spaces around the value.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use crate::error::UsageError;

/// No configuration, key set or certificate bundle is near this size.
pub const LARGEST_FILE: u64 = 4 << 20;

/// A secret that can be compared, so that it can be among the settings of a part that reloads keep.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub struct Secret(SecretString);

impl From<SecretString> for Secret {
    fn from(secret: SecretString) -> Self {
        Self(secret)
    }
}

impl ExposeSecret<str> for Secret {
    fn expose_secret(&self) -> &str {
        self.0.expose_secret()
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.expose_secret() == other.expose_secret()
    }
}

/// The reason why a file cannot be used. The text names the cause and the fix, and never quotes
/// the file's content.
#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("cannot read {}: {source}; check the path and its permissions", .path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("{} is larger than 4MiB: check that it is the right file", .0.display())]
    TooLarge(PathBuf),
    #[error("{} is not UTF-8 text: save it as UTF-8", .0.display())]
    NotUtf8(PathBuf),
    /// The text is not of the form that the secret must have. `problem` follows the path.
    #[error("{} {problem}", .path.display())]
    BadContent {
        path: PathBuf,
        problem: &'static str,
    },
}

/// Lets the error be the message of a [`UsageError`].
impl From<FileError> for String {
    fn from(error: FileError) -> Self {
        error.to_string()
    }
}

/// Reads the one-line secret in `path`.
///
/// # Errors
///
/// Fails if the file cannot be read, or does not hold exactly one line of UTF-8 text.
pub fn read_secret(path: &Path) -> Result<SecretString, FileError> {
    let text = text_of(path, read_file(path)?)?;
    one_line(&text).map_err(|problem| FileError::BadContent {
        path: path.to_owned(),
        problem,
    })
}

/// Returns 256 random bits as text.
///
/// # Errors
///
/// Fails if the system has no source of randomness.
pub fn random_secret() -> Result<String, UsageError> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|_| UsageError::new("the system gave no random bytes"))?;
    Ok(URL_SAFE_NO_PAD.encode(bytes))
}

/// Reads a file of at most 4 MiB.
pub(super) fn read_file(path: &Path) -> Result<Vec<u8>, FileError> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
        .map_err(|source| FileError::Unreadable {
            path: path.to_owned(),
            source,
        })?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(FileError::TooLarge(path.to_owned()));
    }
    Ok(bytes)
}

/// Decodes the `bytes` that were read from `path` as UTF-8, without a byte-order mark.
pub(super) fn text_of(path: &Path, bytes: Vec<u8>) -> Result<String, FileError> {
    // The decoder's error is not kept, because it holds the file's bytes.
    let text = String::from_utf8(bytes).map_err(|_| FileError::NotUtf8(path.to_owned()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Trims `text` to a secret of one line. The error completes a sentence that names its place.
pub(super) fn one_line(text: &str) -> Result<SecretString, &'static str> {
    match text.trim() {
        "" => Err("is empty: put the secret in it"),
        secret if secret.contains(char::is_control) => {
            Err("is not one line of UTF-8 text: keep only the secret in it")
        }
        secret => Ok(secret.into()),
    }
}
