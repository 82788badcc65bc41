//! Reads and sets the cookies that tie a sign-in to one browser. Their values are encrypted, and
//! carry their own expiry.

use http::header::{COOKIE, SET_COOKIE};
use http::{HeaderValue, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Endpoints;
use super::request::Incoming;
use crate::base::body::Body;
use crate::base::clock;
use crate::base::headers::COOKIE_PREFIX;

/// How long a person has to read a page or to log in, in seconds.
pub(super) const LIFETIME: u64 = 15 * 60;

impl Endpoints {
    /// Encrypts `value` for a browser to carry. It expires after [`LIFETIME`].
    pub(super) fn seal(&self, purpose: &str, value: &impl Serialize) -> String {
        self.server
            .keys
            .seal(purpose, &(clock::unix() + LIFETIME, value))
    }

    /// Decrypts what [`seal`](Self::seal) encrypted, unless it has expired.
    pub(super) fn open<T: DeserializeOwned>(&self, purpose: &str, sealed: &str) -> Option<T> {
        let (end, value): (u64, T) = self.server.keys.open(purpose, sealed)?;
        (clock::unix() < end).then_some(value)
    }

    /// Returns the decrypted value of the request's cookie `name`.
    pub(super) fn cookie<T: DeserializeOwned>(&self, request: &Incoming, name: &str) -> Option<T> {
        let start = format!("{}=", self.cookie_name(name));
        let lines = request
            .headers
            .get_all(COOKIE)
            .iter()
            .filter_map(|line| str::from_utf8(line.as_bytes()).ok());
        self.open(
            name,
            lines
                .flat_map(|line| line.split(';'))
                .find_map(|cookie| cookie.trim().strip_prefix(&start))?,
        )
    }

    /// Sets the cookie `name` to `value`, or deletes it if `value` is `None`.
    pub(super) fn set_cookie(
        &self,
        response: &mut Response<Body>,
        name: &str,
        value: Option<&impl Serialize>,
    ) {
        let age = if value.is_some() { LIFETIME } else { 0 };
        let value = match value {
            Some(value) => self.seal(name, value),
            None => String::new(),
        };
        let secure = if self.is_https() { "; Secure" } else { "" };
        let line = format!(
            "{}={value}; Max-Age={age}; Path=/; HttpOnly; SameSite=Lax{secure}",
            self.cookie_name(name)
        );
        if let Ok(line) = HeaderValue::try_from(line) {
            response.headers_mut().append(SET_COOKIE, line);
        }
    }

    /// Returns a cookie's full name. Over https it begins with `__Host-`, so that no other host of
    /// the domain can set it.
    fn cookie_name(&self, name: &str) -> String {
        [
            if self.is_https() { "__Host-" } else { "" },
            COOKIE_PREFIX,
            name,
        ]
        .concat()
    }

    fn is_https(&self) -> bool {
        self.server.url.url().starts_with("https:")
    }
}
