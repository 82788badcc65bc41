//! The scheme, host and port that a client called.

use http::{HeaderMap, HeaderValue};

use super::chain::{ForwardedHop, split_port};
use super::{X_HOST, X_PORT, X_PROTO};
use crate::base::resource::Resource;

/// Kept as header values, so that the usual request formats none of them.
#[derive(Clone, Debug)]
pub(in crate::layers::stamp) struct RequestOrigin {
    is_https: bool,
    /// With the port, unless that is the scheme's own.
    host: HeaderValue,
    port: HeaderValue,
}

impl RequestOrigin {
    pub fn of(resource: &Resource) -> Option<Self> {
        let origin = resource.origin();
        let (scheme, authority) = origin.split_once("://")?;
        let (name, port) = split_port(authority)?;
        Self::new(scheme == "https", name, port)
    }

    /// With what a trusted proxy has reported. Its host must be this one, or among `hosts`.
    pub(super) fn amended(&self, report: Option<&ForwardedHop<'_>>, hosts: &[String]) -> Self {
        let amend = |report: &ForwardedHop<'_>| {
            let own = split_port(self.host.to_str().ok()?)?;
            let known = |(name, port): (&str, Option<u16>)| {
                let mut names = hosts.iter().map(String::as_str).chain([own.0]);
                Some((names.find(|known| known.eq_ignore_ascii_case(name))?, port.or(report.port)))
            };
            let (name, port) =
                report.host.and_then(split_port).and_then(known).unwrap_or((own.0, report.port.or(own.1)));
            let says = |scheme: &str| report.scheme.is_some_and(|said| said.eq_ignore_ascii_case(scheme));
            Self::new(says("https") || (self.is_https && !says("http")), name, port)
        };
        report
            .filter(|report| report.scheme.is_some() || report.host.is_some() || report.port.is_some())
            .and_then(amend)
            .unwrap_or_else(|| self.clone())
    }

    /// Adds its parameters to the `Forwarded` line, and its own headers to the rest.
    pub(super) fn write(self, line: &mut String, headers: &mut HeaderMap) {
        let scheme = if self.is_https { "https" } else { "http" };
        line.extend(["proto=", scheme, ";host=\"", self.host.to_str().unwrap_or_default(), "\""]);
        headers.insert(X_PROTO, HeaderValue::from_static(scheme));
        headers.insert(X_HOST, self.host);
        headers.insert(X_PORT, self.port);
    }

    fn new(is_https: bool, name: &str, port: Option<u16>) -> Option<Self> {
        let usual = if is_https { 443 } else { 80 };
        let port = port.filter(|port| *port != 0).unwrap_or(usual);
        let host = if port == usual { name.to_owned() } else { format!("{name}:{port}") };
        Some(Self { is_https, host: host.try_into().ok()?, port: port.into() })
    }
}
