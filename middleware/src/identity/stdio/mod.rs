//! Who the caller is on stdio, where there are no headers.
//!
//! A stdio server has one caller for its whole life, so it asks once, at start:
//!
//! ```no_run
//! # async fn start() -> Result<(), seatgate::ConfigError> {
//! let caller = seatgate::stdio::Caller::resolve().await?;
//! match caller.user_id() {
//!     Some(user) => eprintln!("serving {user}, known by {}", caller.source()),
//!     None => eprintln!("single-tenant: nothing is tagged or filtered"),
//! }
//! # Ok(())
//! # }
//! ```
//!
//! To guard what the caller sends, pass each line to [`Message::parse`](crate::Message::parse) and
//! [`AntiSpoofLayer::check`](crate::AntiSpoofLayer::check).

mod gh;

use std::ffi::OsStr;

use crate::base::error::ConfigError;

/// The environment variable that names the caller.
pub const IDENTITY_VARIABLE: &str = "NEO_AGENT_IDENTITY";

/// The one caller of a stdio server. Whoever starts the process chooses it, so it is a label that the
/// model cannot change, and no proof.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller {
    user_id: Option<String>,
    display_name: Option<String>,
    source: &'static str,
}

impl Caller {
    /// Finds out who the caller is. It needs a Tokio runtime with I/O and time enabled.
    ///
    /// The caller is [`IDENTITY_VARIABLE`], trimmed and without one leading `@`. If that is blank, it
    /// is the login that `gh api user` prints. If `gh` is signed out or not installed, it is nobody.
    ///
    /// # Errors
    ///
    /// Fails if the variable is not one line of UTF-8, or if `gh` fails or takes over 5 seconds.
    /// Going on without a name would show the caller everyone's data, and everyone the caller's.
    pub async fn resolve() -> Result<Self, ConfigError> {
        if let Some(name) = named_by(&std::env::var_os(IDENTITY_VARIABLE).unwrap_or_default())? {
            return Ok(Self {
                user_id: Some(name.to_owned()),
                display_name: None,
                source: "env-var",
            });
        }
        let user = gh::user().await.map_err(|error| {
            let fix = format!("set {IDENTITY_VARIABLE} to your login, or repair `gh auth status`");
            let message = format!("cannot tell who you are, because `gh api user` {error}: {fix}");
            ConfigError::new(IDENTITY_VARIABLE, message)
        })?;
        Ok(match user {
            Some(user) => Self {
                user_id: Some(user.login),
                display_name: user.name,
                source: "gh-cli",
            },
            None => Self {
                user_id: None,
                display_name: None,
                source: "unresolved",
            },
        })
    }

    /// Returns the login to file data under, or `None` in single-tenant mode.
    pub fn user_id(&self) -> Option<&str> {
        self.user_id.as_deref()
    }

    /// Returns a name to show to people: the GitHub account's name, or else the login.
    pub fn display_name(&self) -> Option<&str> {
        self.display_name.as_deref().or(self.user_id())
    }

    /// Returns how the caller was found: `env-var`, `gh-cli` or `unresolved`.
    pub fn source(&self) -> &'static str {
        self.source
    }
}

/// Returns the login in the identity variable's `value`, or `None` if it is blank.
fn named_by(value: &OsStr) -> Result<Option<&str>, ConfigError> {
    let text = value
        .to_str()
        .map(|text| text.trim_start_matches('\u{feff}').trim());
    let text = text
        .filter(|text| !text.contains(char::is_control))
        .ok_or_else(|| {
            let message =
                format!("{IDENTITY_VARIABLE} is not one line of UTF-8 text: set it to a login");
            ConfigError::new(IDENTITY_VARIABLE, message)
        })?;
    Ok(Some(text.strip_prefix('@').unwrap_or(text)).filter(|name| !name.is_empty()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variable_is_trimmed_and_loses_one_at_sign() {
        for (value, name) in [
            ("alice", Some("alice")),
            (" @alice\r\n", Some("alice")),
            ("\u{feff}alice", Some("alice")),
            ("@@alice", Some("@alice")),
            (" ", None),
            ("@", None),
        ] {
            assert_eq!(named_by(OsStr::new(value)).unwrap(), name, "{value:?}");
        }
    }

    #[test]
    fn a_variable_of_two_lines_is_an_error_and_not_single_tenant_mode() {
        assert!(named_by(OsStr::new("alice\nbob")).is_err());
    }
}
