//! The ways in which a request to an upstream fails before there is a reply.

use std::error::Error;
use std::io;

use rustls::AlertDescription;

/// Why an upstream gave no usable reply.
#[derive(Debug, thiserror::Error)]
pub(super) enum SendError {
    #[error("its reply did not begin in time")]
    ResponseTimeout,
    #[error("no connection within limits.connect_timeout")]
    ConnectTimeout,
    #[error("cannot connect")]
    Connect(#[source] Box<dyn Error + Send + Sync>),
    #[error("cannot connect through the proxy")]
    Proxy(#[source] Box<dyn Error + Send + Sync>),
    #[error("the TLS handshake failed")]
    Tls(#[source] io::Error),
    #[error("the request failed")]
    Http(#[source] hyper::Error),
    #[error("its Transfer-Encoding is not chunked")]
    TransferCoding,
}

impl SendError {
    /// Returns what the operator should do about this error.
    pub fn fix(&self) -> &'static str {
        match (self, self.tls_error()) {
            (_, Some(rustls::Error::InvalidCertificate(_))) => {
                "set upstream_ca_file; the certificate must be of version 3, with the host in subjectAltName"
            }
            (_, Some(rustls::Error::AlertReceived(AlertDescription::CertificateRequired))) => {
                "set upstream_cert_file and upstream_key_file"
            }
            (Self::Proxy(_), _) => "check upstream_proxy and upstream_proxy_credentials_file",
            _ => "start the MCP server, or correct the route's `upstream`",
        }
    }

    /// Returns this error and all of its causes on one line.
    pub fn with_causes(&self) -> String {
        let causes: Vec<String> = anyhow::Chain::new(self).map(ToString::to_string).collect();
        causes.join(": ")
    }

    /// Finds the TLS error among the causes. rustls reports it inside an `io::Error`.
    fn tls_error(&self) -> Option<&rustls::Error> {
        anyhow::Chain::new(self)
            .find_map(|cause| cause.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref())
    }
}
