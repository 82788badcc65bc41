//! One call's arguments as the backend will read them, and what has to be added to them.

use std::borrow::Cow;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use super::splice::Splice;
use crate::mcp::json::{self, CaseMismatch};
use crate::mcp::message::Message;
use crate::mcp::refusal::Refusal;

const SESSION: &str = "sessionId";
/// Leaves no `:`, so that no user's prefix begins with another's, and nothing that JSON escapes.
const IN_ID: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Refuses a call, or notes what to add so that it keeps to its caller.
pub(super) type Confinement = fn(&mut Arguments<'_>) -> Result<(), Refusal>;

pub(super) struct Arguments<'a> {
    object: &'a str,
    user: &'a str,
    /// The `Mcp-Session-Id` that the backend will get.
    transport_session: &'a [u8],
    splice: Splice<'a>,
}

impl<'a> Arguments<'a> {
    pub fn new(message: &'a Message, user: &'a str, transport_session: &'a [u8]) -> Self {
        let object = message.arguments().unwrap_or_default();
        Self {
            object,
            user,
            transport_session,
            splice: Splice::new(message),
        }
    }

    pub fn user(&self) -> &str {
        self.user
    }

    /// The argument `key`, which must be text if it is there.
    pub fn text(&self, key: &'static str) -> Result<Option<Cow<'a, str>>, Refusal> {
        Ok(self.find(key)?.map(|(_, text)| text))
    }

    /// Adds an argument that [`text`](Self::text) did not find.
    pub fn add(&mut self, key: &str, text: &str) {
        self.splice.add(key, text);
    }

    /// Has `sessionId` begin with `@user:`, so that it can only name a session of the caller's, with no
    /// record of who owns which. With `defaults`, a call that names none gets the transport's session, as it
    /// would from the backend.
    pub fn own_session(&mut self, defaults: bool) -> Result<(), Refusal> {
        let prefix = format!("@{}:", percent_encode(self.user.as_bytes(), IN_ID));
        let current = || format!("{prefix}{}", percent_encode(self.transport_session, IN_ID));
        match self.find(SESSION)? {
            None if defaults => self.splice.add(SESSION, &current()),
            // The backend takes an empty id for none.
            Some((value, id)) if id.is_empty() && defaults => self.splice.prefix(value, &current()),
            Some((value, id)) if !id.is_empty() && !id.starts_with(&prefix) => {
                self.splice.prefix(value, &prefix)
            }
            _ => {}
        }
        Ok(())
    }

    /// The message with all that was added, or `None` if nothing was.
    pub fn finish(self) -> Option<Vec<u8>> {
        self.splice.finish()
    }

    /// The argument `key`, as it is written and decoded.
    fn find(&self, key: &'static str) -> Result<Option<(&'a str, Cow<'a, str>)>, Refusal> {
        let unclear = |fix| {
            Refusal::CrossesTenants(
                format!("the arguments could be read in two ways. {fix}").into(),
            )
        };
        match json::pick(self.object, [key, "__proto__"]) {
            Ok([None, None]) => Ok(None),
            Ok([Some(value), None]) => json::string(value)
                .map(|text| Some((value, text)))
                .ok_or_else(|| unclear(format!("Give `{key}` as a string, or leave it out"))),
            Err(CaseMismatch(name)) if name == key => {
                Err(unclear(format!("Write the key exactly as `{key}`")))
            }
            // In JavaScript its members can become those of the object around it.
            Ok([_, Some(_)]) | Err(_) => Err(unclear("Leave out `__proto__`".to_owned())),
        }
    }
}
