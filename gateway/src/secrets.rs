//! Secrets in files and variables, as people really save them.

use std::io::Read;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use secrecy::SecretString;

use crate::error::UsageError;

/// No configuration, key set or certificate bundle is near this size.
const LARGEST_FILE: u64 = 4 << 20;

/// The one-line secret in `path`. The error names the cause and the fix, and never the content.
pub fn read_secret(path: &Path) -> Result<SecretString, String> {
    one_line(&text_of(path, read_file(path)?)?)
        .map_err(|cause| format!("{} {cause}", path.display()))
}

/// 256 random bits as text.
pub fn random_secret() -> Result<String, UsageError> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|_| UsageError::new("the system gave no random bytes"))?;
    Ok(URL_SAFE_NO_PAD.encode(bytes))
}

pub(super) fn read_file(path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
        .map_err(|error| {
            format!(
                "cannot read {}: {error}; check the path and its permissions",
                path.display()
            )
        })?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(format!(
            "{} is larger than 4MiB: check that it is the right file",
            path.display()
        ));
    }
    Ok(bytes)
}

pub(super) fn text_of(path: &Path, bytes: Vec<u8>) -> Result<String, String> {
    let text = String::from_utf8(bytes)
        .map_err(|_| format!("{} is not UTF-8 text: save it as UTF-8", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub(super) fn one_line(text: &str) -> Result<SecretString, &'static str> {
    match text.trim() {
        "" => Err("is empty: put the secret in it"),
        secret if secret.contains(char::is_control) => {
            Err("is not one line of UTF-8 text: keep only the secret in it")
        }
        secret => Ok(secret.into()),
    }
}
