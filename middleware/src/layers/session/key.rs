//! The MAC that seals a session id, or another handle on a server's state, to its owner.

use std::fmt;
use std::sync::Arc;

use aws_lc_rs::{constant_time, hmac};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::started::StartedTasks;
use crate::base::error::ConfigError;
use crate::identity::Identity;
use crate::policy::started_by::StartedBy;

const SHORTEST_SECRET: usize = 32;

/// The key that ties sessions, streams and tasks to their owner. Replicas must share it. Ids that
/// were sealed with one key are refused under another.
#[derive(Clone)]
pub struct SessionKey(Arc<Keys>);

struct Keys {
    /// The key that seals, and then the earlier ones that still open.
    all: Vec<hmac::Key>,
    /// The tasks whose ids were sealed with this key.
    started: StartedTasks,
}

impl SessionKey {
    /// Creates the key from `secret`, which must be random.
    ///
    /// # Errors
    ///
    /// Fails if `secret` is shorter than 32 bytes.
    pub fn new(secret: &[u8]) -> Result<Self, ConfigError> {
        if secret.len() < SHORTEST_SECRET {
            let message = format!(
                "the secret has {} bytes and needs {SHORTEST_SECRET}: make one with `openssl rand -base64 32`",
                secret.len()
            );
            return Err(ConfigError::new("secret_file", message));
        }
        Ok(Self::of(vec![hmac::Key::new(hmac::HMAC_SHA256, secret)]))
    }

    /// Returns a key that also accepts the ids which `previous` sealed, for use while rotating the
    /// secret.
    #[must_use]
    pub fn also_opening(self, previous: &Self) -> Self {
        Self::of([&self.0.all[..], &previous.0.all].concat())
    }

    /// Creates a random key. Its ids are not valid on another replica, or after a restart.
    ///
    /// # Errors
    ///
    /// Fails if the system gives no random bytes.
    pub fn random() -> Result<Self, ConfigError> {
        let mut secret = [0; SHORTEST_SECRET];
        getrandom::fill(&mut secret).map_err(|error| {
            let message = format!("the system gave no random bytes: {error}");
            ConfigError::unavailable("secret_file", message, error)
        })?;
        Self::new(&secret)
    }

    /// Keeps listing the tasks that were started under `earlier`, whose gate this key's gate
    /// replaces.
    pub(crate) fn take_over(&self, earlier: &Self) {
        self.0.started.take_over(&earlier.0.started);
    }

    fn of(all: Vec<hmac::Key>) -> Self {
        let started = StartedTasks::default();
        Self(Arc::new(Keys { all, started }))
    }
}

/// A kind of id that a server gives a client, by which the server later finds its state again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Handle {
    Session,
    Event,
    Task,
    RequestState,
}

/// One caller on one route, for whom ids are sealed and opened.
#[derive(Clone)]
pub(super) struct Owner {
    key: SessionKey,
    route: Arc<str>,
    caller: Identity,
}

impl Owner {
    pub fn new(key: &SessionKey, route: &Arc<str>, caller: &Identity) -> Self {
        Self {
            key: key.clone(),
            route: Arc::clone(route),
            caller: caller.clone(),
        }
    }

    /// Returns the table of started tasks that this owner's are noted in.
    pub fn started(&self) -> &StartedTasks {
        &self.key.0.started
    }

    /// Returns the text that seals the service's `own` id for this owner: a dot and the MAC.
    pub fn suffix(&self, handle: Handle, own: &[u8]) -> String {
        self.suffix_under(&self.key.0.all[0], handle, own)
    }

    fn suffix_under(&self, key: &hmac::Key, handle: Handle, own: &[u8]) -> String {
        let mut suffix = String::from(".");
        URL_SAFE_NO_PAD.encode_string(hmac::sign(key, &self.mac_input(handle, own)), &mut suffix);
        suffix
    }

    /// Returns the service's own id, if `sealed` was sealed for this owner.
    pub fn open<'a>(&self, handle: Handle, sealed: &'a [u8]) -> Option<&'a [u8]> {
        let dot = sealed.iter().rposition(|&byte| byte == b'.')?;
        let (own, suffix) = sealed.split_at(dot);
        for key in &self.key.0.all {
            let expected = self.suffix_under(key, handle, own);
            if constant_time::verify_slices_are_equal(suffix, expected.as_bytes()).is_ok() {
                return Some(own);
            }
        }
        None
    }

    /// Returns the text that seals the service's `own` id for this owner, together with the call
    /// that started its stream or task.
    pub fn suffix_with(&self, handle: Handle, own: &[u8], started_by: &StartedBy) -> String {
        let call = format!(".{}", URL_SAFE_NO_PAD.encode(&*started_by.0));
        let mac = self.suffix(handle, &[own, call.as_bytes()].concat());
        call + &mac
    }

    /// Returns the service's own id and the call that started it, if `sealed` was made for this
    /// owner by [`suffix_with`](Self::suffix_with).
    pub fn open_with<'a>(&self, handle: Handle, sealed: &'a [u8]) -> Option<(&'a [u8], StartedBy)> {
        let both = self.open(handle, sealed)?;
        let dot = both.iter().rposition(|&byte| byte == b'.')?;
        let call = String::from_utf8(URL_SAFE_NO_PAD.decode(&both[dot + 1..]).ok()?).ok()?;
        Some((&both[..dot], StartedBy(call.into())))
    }

    /// Returns the input of the MAC. Sealed ids must outlive an upgrade, so this format must not
    /// change.
    pub fn mac_input(&self, handle: Handle, own: &[u8]) -> Vec<u8> {
        let mut input = self.mac_input_of_user(handle, own);
        // An agent's ids belong to its token, and to no other agent of the same user.
        if let Some(actor) = self.caller.actor() {
            input.extend((actor.id().len() as u64).to_be_bytes());
            input.extend(actor.id().as_bytes());
        }
        input
    }

    /// Returns the part of the MAC's input that a user has in common with their agents.
    pub fn mac_input_of_user(&self, handle: Handle, own: &[u8]) -> Vec<u8> {
        let label = match handle {
            Handle::Session => "seatgate session 1",
            Handle::Event => "seatgate event 1",
            Handle::Task => "seatgate task 1",
            Handle::RequestState => "seatgate request state 1",
        };
        let [route, issuer, subject] =
            [&self.route, self.caller.issuer(), self.caller.subject()].map(str::as_bytes);
        let mut input = Vec::with_capacity(256);
        // Lengths keep one owner's fields from being read as another's.
        for field in [label.as_bytes(), own, route, issuer, subject] {
            input.extend((field.len() as u64).to_be_bytes());
            input.extend(field);
        }
        input
    }
}

impl fmt::Debug for SessionKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionKey").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    use crate::identity::principal::Principal;
    use crate::identity::test_support::identity;

    const ALICE: [&str; 3] = ["/mcp", "https://idp", "alice"];

    fn owner(key: &SessionKey, [route, issuer, subject]: [&str; 3]) -> Owner {
        Owner::new(
            key,
            &route.into(),
            &identity(Principal::new(issuer, subject, "any")),
        )
    }

    #[test]
    fn the_sealed_form_is_frozen() {
        let alice = owner(&SessionKey::new(&[7; 32]).unwrap(), ALICE);
        let sealed = format!("a.b{}", alice.suffix(Handle::Session, b"a.b"));
        assert_eq!(sealed, "a.b.ohaE0p7F6hwa1LDeG5el-GY0Wj6BEGficS0nkAx-1Oo");
        assert_eq!(
            alice.open(Handle::Session, sealed.as_bytes()).unwrap(),
            b"a.b"
        );
    }

    #[test]
    fn no_other_route_issuer_subject_or_key_opens_a_session() {
        let key = SessionKey::random().unwrap();
        let sealed =
            format!("id{}", owner(&key, ALICE).suffix(Handle::Session, b"id")).into_bytes();
        for other in [
            ["/kb", "https://idp", "alice"],
            ["/mcp", "https://other", "alice"],
            ["/mcp", "https://idp", "bob"],
            ["/mcp", "https://idpa", "lice"],
        ] {
            assert_eq!(owner(&key, other).open(Handle::Session, &sealed), None);
        }
        assert_eq!(
            owner(&SessionKey::random().unwrap(), ALICE).open(Handle::Session, &sealed),
            None
        );
        for other in [Handle::Event, Handle::Task, Handle::RequestState] {
            assert_eq!(owner(&key, ALICE).open(other, &sealed), None);
        }
        for forged in ["", ".", "id", "id."] {
            assert_eq!(
                owner(&key, ALICE).open(Handle::Session, forged.as_bytes()),
                None
            );
        }
    }
}
