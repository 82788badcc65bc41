//! The scheme, host and port that a client called.

use crate::layers::stamp::writer::Writer;
use std::borrow::Cow;

use super::chain::{ForwardedHop, split_port};
use super::{X_HOST, X_PORT, X_PROTO};
use crate::base::resource::Resource;

/// Kept as text, so that the usual request formats none of them.
#[derive(Clone, Debug)]
pub(in crate::layers::stamp) struct RequestOrigin {
    is_https: bool,
    /// With the port, unless that is the scheme's own.
    host: String,
    port: String,
    /// Its part of the `Forwarded` line.
    pub parameters: String,
}

impl RequestOrigin {
    pub fn of(resource: &Resource) -> Option<Self> {
        let origin = resource.origin();
        let (scheme, authority) = origin.split_once("://")?;
        let (name, port) = split_port(authority)?;
        Self::new(scheme == "https", name, port)
    }

    /// With what a trusted proxy has reported. Its host must be this one, or among `hosts`.
    pub(super) fn amended(
        &self,
        report: Option<&ForwardedHop<'_>>,
        hosts: &[String],
    ) -> Cow<'_, Self> {
        let amend = |report: &ForwardedHop<'_>| {
            let own = split_port(&self.host)?;
            let known = |(name, port): (&str, Option<u16>)| {
                let mut names = hosts.iter().map(String::as_str).chain([own.0]);
                Some((
                    names.find(|known| known.eq_ignore_ascii_case(name))?,
                    port.or(report.port),
                ))
            };
            let (name, port) = report
                .host
                .and_then(split_port)
                .and_then(known)
                .unwrap_or((own.0, report.port.or(own.1)));
            let says = |scheme: &str| {
                report
                    .scheme
                    .is_some_and(|said| said.eq_ignore_ascii_case(scheme))
            };
            Self::new(
                says("https") || (self.is_https && !says("http")),
                name,
                port,
            )
        };
        report
            .filter(|report| {
                report.scheme.is_some() || report.host.is_some() || report.port.is_some()
            })
            .and_then(amend)
            .map_or(Cow::Borrowed(self), Cow::Owned)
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
