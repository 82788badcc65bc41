//! The scheme, host and port that a client called.

use std::borrow::Cow;

use super::chain::{ForwardedHop, split_port};
use super::{X_HOST, X_PORT, X_PROTO};
use crate::base::resource::Resource;
use crate::layers::stamp::writer::Writer;

/// A scheme, host and port. They are kept as text, so that the usual request need not format them.
#[derive(Clone, Debug)]
pub(in crate::layers::stamp) struct RequestOrigin {
    is_https: bool,
    /// The host and port, without the port if it is the scheme's default.
    host: String,
    port: String,
    /// The `proto` and `host` parameters of the `Forwarded` header.
    pub parameters: String,
}

impl RequestOrigin {
    pub fn of(resource: &Resource) -> Option<Self> {
        let origin = resource.origin();
        let (scheme, authority) = origin.split_once("://")?;
        let (name, port) = split_port(authority)?;
        Self::new(scheme == "https", name, port)
    }

    /// Returns this origin with the parts that a trusted proxy has reported. A reported host counts
    /// only if it is this origin's, or among `hosts`.
    pub(super) fn amended(
        &self,
        report: Option<&ForwardedHop<'_>>,
        hosts: &[String],
    ) -> Cow<'_, Self> {
        if let Some(report) = report
            && (report.scheme.is_some() || report.host.is_some() || report.port.is_some())
            && let Some(amended) = self.with_report(report, hosts)
        {
            return Cow::Owned(amended);
        }
        Cow::Borrowed(self)
    }

    fn with_report(&self, report: &ForwardedHop<'_>, hosts: &[String]) -> Option<Self> {
        let (mut name, own_port) = split_port(&self.host)?;
        let mut port = report.port.or(own_port);
        let mut allowed = hosts.iter().map(String::as_str).chain([name]);
        if let Some((reported, reported_port)) = report.host.and_then(split_port)
            && let Some(known) = allowed.find(|known| known.eq_ignore_ascii_case(reported))
        {
            name = known;
            port = reported_port.or(report.port);
        }
        let is_https = match report.scheme {
            Some(scheme) if scheme.eq_ignore_ascii_case("https") => true,
            Some(scheme) if scheme.eq_ignore_ascii_case("http") => false,
            _ => self.is_https,
        };
        Self::new(is_https, name, port)
    }

    pub(super) fn write(&self, stamp: &mut Writer<'_>) {
        stamp.put_plain(X_PROTO, &[scheme(self.is_https)]);
        stamp.put_plain(X_HOST, &[&self.host]);
        stamp.put_plain(X_PORT, &[&self.port]);
    }

    fn new(is_https: bool, name: &str, port: Option<u16>) -> Option<Self> {
        let usual = if is_https { 443 } else { 80 };
        let port = port.filter(|port| *port != 0).unwrap_or(usual);
        let host = if port == usual {
            name.to_owned()
        } else {
            format!("{name}:{port}")
        };
        let parameters = format!("proto={};host=\"{host}\"", scheme(is_https));
        let is_plain = host.bytes().all(|byte| byte.is_ascii_graphic());
        is_plain.then(|| Self {
            is_https,
            host,
            port: port.to_string(),
            parameters,
        })
    }
}

fn scheme(is_https: bool) -> &'static str {
    if is_https { "https" } else { "http" }
}
