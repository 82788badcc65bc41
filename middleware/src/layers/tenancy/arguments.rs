//! One call's arguments as the backend will read them, and what has to be added to them.

use std::borrow::Cow;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use serde_json::Value;

use crate::mcp::json::{self, CaseMismatch, Edits};
use crate::mcp::message::Message;
use crate::mcp::refusal::Refusal;

const SESSION: &str = "sessionId";
/// How many characters of an unknown argument's name a refusal repeats.
const LONGEST_SHOWN_KEY: usize = 64;
/// Leaves no `:`, so that no user's prefix begins with another's, and nothing that JSON escapes.
const IN_ID: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// A function that refuses a call, or adds the arguments that confine it to its caller's data.
pub(super) type Confinement = fn(&mut Arguments<'_>) -> Result<(), Refusal>;

pub(super) struct Arguments<'a> {
    object: &'a str,
    user: &'a str,
    /// The `Mcp-Session-Id` that the backend will get.
    transport_session: &'a [u8],
    params: &'a str,
    edits: Edits<'a>,
    /// The keys and JSON values of the arguments to add.
    added: Vec<(String, String)>,
}

impl<'a> Arguments<'a> {
    pub fn new(message: &'a Message, user: &'a str, transport_session: &'a [u8]) -> Self {
        let object = message.arguments().unwrap_or_default();
        Self {
            object,
            user,
            transport_session,
            // A call always has `params`, with at least its name in them.
            params: message.params().unwrap_or_default(),
            edits: Edits::new(message.text()),
            added: Vec::new(),
        }
    }

    pub fn user(&self) -> &str {
        self.user
    }

    /// Refuses the call if it has an argument that is not in `known`, in exactly that spelling.
    ///
    /// A later release of the backend may give any other name a meaning that crosses tenants.
    pub fn only(&self, known: &[&str]) -> Result<(), Refusal> {
        for (key, _) in json::members(self.object) {
            let key = key.decoded();
            if known.contains(&key.as_ref()) {
                continue;
            }
            if let Some(name) = known.iter().find(|name| name.eq_ignore_ascii_case(&key)) {
                return Err(miswritten(name));
            }
            let shown: String = key.escape_debug().take(LONGEST_SHOWN_KEY).collect();
            let cause = format!(
                "the argument `{shown}` is not known to keep this tool to its caller. Leave it out"
            );
            return Err(Refusal::CrossesTenants(cause.into()));
        }
        Ok(())
    }

    /// Returns whether the call has the argument `key` with any value but `false`.
    pub fn is_switched_on(&self, key: &'static str) -> Result<bool, Refusal> {
        Ok(self.written(key)?.is_some_and(|value| value != "false"))
    }

    /// Returns the argument `key`, and refuses the call if it is not a string.
    pub fn text(&self, key: &'static str) -> Result<Option<Cow<'a, str>>, Refusal> {
        Ok(self.find(key)?.map(|(_, text)| text))
    }

    /// Adds an argument that [`text`](Self::text) did not find.
    pub fn add(&mut self, key: &str, text: &str) {
        self.added
            .push((key.to_owned(), Value::from(text).to_string()));
    }

    /// Makes `sessionId` begin with `@user:`, so that it can name only a session of the caller's.
    /// That needs no record of who owns which session. With `defaults`, a call that names no
    /// session gets the transport's, as it would from the backend.
    pub fn own_session(&mut self, defaults: bool) -> Result<(), Refusal> {
        let prefix = format!("@{}:", percent_encode(self.user.as_bytes(), IN_ID));
        let current = || format!("{prefix}{}", percent_encode(self.transport_session, IN_ID));
        match self.find(SESSION)? {
            None if defaults => self.add(SESSION, &current()),
            // The backend takes an empty id for none.
            Some((value, id)) if id.is_empty() && defaults => {
                self.edits.prefix_string(value, &current())
            }
            Some((value, id)) if !id.is_empty() && !id.starts_with(&prefix) => {
                self.edits.prefix_string(value, &prefix)
            }
            _ => {}
        }
        Ok(())
    }

    /// Returns the message with all that was added, or `None` if nothing was.
    pub fn finish(mut self) -> Option<Vec<u8>> {
        self.edits
            .add_members(self.params, &["arguments"], &self.added);
        self.edits.apply().map(String::into_bytes)
    }

    /// Returns the string argument `key`, both as it is written and decoded.
    fn find(&self, key: &'static str) -> Result<Option<(&'a str, Cow<'a, str>)>, Refusal> {
        let Some(value) = self.written(key)? else {
            return Ok(None);
        };
        match json::string(value) {
            Some(text) => Ok(Some((value, text))),
            None => Err(ambiguous(&format!(
                "Give `{key}` as a string, or leave it out"
            ))),
        }
    }

    /// Returns the JSON text of the argument `key`.
    fn written(&self, key: &'static str) -> Result<Option<&'a str>, Refusal> {
        match json::pick(self.object, [key]) {
            Ok([value]) => Ok(value),
            Err(CaseMismatch(name)) => Err(miswritten(name)),
        }
    }
}

fn miswritten(key: &str) -> Refusal {
    ambiguous(&format!("Write the key exactly as `{key}`"))
}

fn ambiguous(fix: &str) -> Refusal {
    Refusal::CrossesTenants(format!("the arguments could be read in two ways. {fix}").into())
}
