//! The cookies that tie a flow to one browser. Their values are sealed, and say when they end.

use http::header::{COOKIE, SET_COOKIE};
use http::{HeaderValue, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Endpoints;
use super::request::Incoming;
use crate::base::body::Body;
use crate::base::clock;
use crate::base::headers::COOKIE_PREFIX;

/// In seconds, for a person to read a page or to sign in.
pub(super) const LIFETIME: u64 = 15 * 60;

impl Endpoints {
    /// `value` for a browser to carry, for [`LIFETIME`].
    pub(super) fn seal(&self, purpose: &str, value: &impl Serialize) -> String {
        self.server
            .keys
            .seal(purpose, &(clock::unix() + LIFETIME, value))
    }

    pub(super) fn open<T: DeserializeOwned>(&self, purpose: &str, sealed: &str) -> Option<T> {
        let (end, value): (u64, T) = self.server.keys.open(purpose, sealed)?;
        (clock::unix() < end).then_some(value)
    }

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

    /// `None` deletes it.
    pub(super) fn set_cookie(
        &self,
        response: &mut Response<Body>,
        name: &str,
        value: Option<&impl Serialize>,
    ) {
        let (value, age) = value.map_or((String::new(), 0), |value| {
            (self.seal(name, value), LIFETIME)
        });
        let secure = if self.is_https() { "; Secure" } else { "" };
        let line = format!(
            "{}={value}; Max-Age={age}; Path=/; HttpOnly; SameSite=Lax{secure}",
            self.cookie_name(name)
        );
        response.headers_mut().extend(
            HeaderValue::try_from(line)
                .ok()
                .map(|line| (SET_COOKIE, line)),
        );
    }

    /// With `__Host-`, no other host of the domain can set it.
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
