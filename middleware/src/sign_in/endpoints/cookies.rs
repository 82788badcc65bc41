//! Reads a browser's cookies, and collects the changes that its response makes to them.
//!
//! `__Host-` cookies need `Path=/`, so all gateways under one host see each other's. Names
//! therefore never repeat between gateways, and the bounds apply to the host as a whole.

use http::header::{COOKIE, SET_COOKIE};
use http::{HeaderMap, HeaderValue};

use crate::base::headers::COOKIE_PREFIX;

/// The sign-in cookies of one request. Names are given without their common prefix.
pub(super) struct Jar {
    is_https: bool,
    /// Sorted by name.
    cookies: Vec<(String, String)>,
    changes: Vec<HeaderValue>,
}

impl Jar {
    pub fn read(headers: &HeaderMap, is_https: bool) -> Self {
        let mut jar = Self {
            is_https,
            cookies: Vec::new(),
            changes: Vec::new(),
        };
        let prefix = jar.full_name("");
        for line in headers.get_all(COOKIE) {
            // Another application's cookie on the same line need not be UTF-8.
            for cookie in String::from_utf8_lossy(line.as_bytes()).split(';') {
                if let Some(rest) = cookie.trim().strip_prefix(&prefix)
                    && let Some((name, value)) = rest.split_once('=')
                    && !value.is_empty()
                {
                    jar.cookies.push((name.to_owned(), value.to_owned()));
                }
            }
        }
        jar.cookies.sort();
        jar
    }

    /// Returns the names and values of the cookies whose name begins with `start`, sorted by name.
    pub fn all<'a>(&'a self, start: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.cookies
            .iter()
            .filter(move |(name, _)| name.starts_with(start))
            .map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// Sets a cookie for `max_age` seconds, or without one until the browser closes.
    pub fn set(&mut self, name: &str, value: &str, max_age: Option<u64>) {
        self.cookies.retain(|(known, _)| known != name);
        self.cookies.push((name.to_owned(), value.to_owned()));
        self.cookies.sort();
        self.change(name, value, max_age);
    }

    /// Deletes a cookie, if the browser has it.
    pub fn remove(&mut self, name: &str) {
        let before = self.cookies.len();
        self.cookies.retain(|(known, _)| known != name);
        if self.cookies.len() < before {
            self.change(name, "", Some(0));
        }
    }

    /// Deletes cookies whose name begins with `start`, from the first name on, until the others
    /// take at most `bytes` of a request. The cookie `keep` always stays.
    pub fn trim(&mut self, start: &str, bytes: usize, keep: &str) {
        let mut sizes = Vec::new();
        for (name, value) in self.all(start) {
            let size = self.full_name(name).len() + value.len() + "=; ".len();
            sizes.push((name.to_owned(), size));
        }
        let mut total: usize = sizes.iter().map(|(_, size)| size).sum();
        for (name, size) in sizes {
            if total > bytes && name != keep {
                self.remove(&name);
                total -= size;
            }
        }
    }

    /// Adds the changes to a response's headers.
    pub fn write(self, headers: &mut HeaderMap) {
        for line in self.changes {
            headers.append(SET_COOKIE, line);
        }
    }

    fn change(&mut self, name: &str, value: &str, max_age: Option<u64>) {
        let mut line = format!("{}={value}", self.full_name(name));
        if let Some(seconds) = max_age {
            line += &format!("; Max-Age={seconds}");
        }
        line += "; Path=/; HttpOnly; SameSite=Lax";
        if self.is_https {
            line += "; Secure";
        }
        if let Ok(line) = HeaderValue::try_from(line) {
            self.changes.push(line);
        }
    }

    /// Over https a name begins with `__Host-`, so that no other host of the domain can set it.
    fn full_name(&self, name: &str) -> String {
        let host_only = if self.is_https { "__Host-" } else { "" };
        format!("{host_only}{COOKIE_PREFIX}{name}")
    }
}
