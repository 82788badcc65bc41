//! The error that every constructor and builder returns.

use std::error::Error;
use std::fmt;
use std::sync::Arc;

/// A setting that cannot work. Its text names the cause and the fix, and holds no secret.
#[derive(Clone, Debug)]
pub struct ConfigError {
    kind: ConfigErrorKind,
    setting: &'static str,
    message: String,
    source: Option<Arc<dyn Error + Send + Sync>>,
}

/// Whether a [`ConfigError`] lies in the setting's value or in the system.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConfigErrorKind {
    /// The value is wrong, and would be wrong on any machine.
    InvalidValue,
    /// The system could not provide what the setting needs, such as a file, a thread or random
    /// bytes.
    Unavailable,
}

impl ConfigError {
    /// Returns whether the value or the system is at fault.
    pub fn kind(&self) -> ConfigErrorKind {
        self.kind
    }

    /// Returns the name that the setting has in the gateway's configuration, so that a caller can
    /// point at it.
    pub fn setting(&self) -> &'static str {
        self.setting
    }

    /// Creates the error for a wrong value.
    pub(crate) fn new(setting: &'static str, message: impl Into<String>) -> Self {
        Self {
            kind: ConfigErrorKind::InvalidValue,
            setting,
            message: message.into(),
            source: None,
        }
    }

    /// Creates the error for a failure of the system. `message` should include the text of
    /// `source`.
    pub(crate) fn unavailable(
        setting: &'static str,
        message: impl Into<String>,
        source: impl Into<Box<dyn Error + Send + Sync>>,
    ) -> Self {
        Self {
            kind: ConfigErrorKind::Unavailable,
            ..Self::new(setting, message).caused_by(source)
        }
    }

    /// Sets the error that [`Error::source`] returns. Its text must hold no secret.
    pub(crate) fn caused_by(self, source: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self {
            source: Some(source.into().into()),
            ..self
        }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl Error for ConfigError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}
