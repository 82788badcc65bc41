//! The one place where an HTTP client is set up, for providers and for the command-line tools.

use std::error::Error;
use std::time::Duration;

use reqwest::ClientBuilder;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use rustls::ClientConfig;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use url::Url;

use super::tls::tls_trusting;
use crate::base::address::is_public;
use crate::base::body::BoxError;
use crate::base::error::ConfigError;
use crate::base::resource::is_loopback;

/// Node closes an idle connection after 5 s, and a request that is sent just then fails.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

/// Resolves one host to its public addresses alone. The check is on the addresses that are then
/// used, so a second answer from DNS cannot get past it. A proxy's name resolves as usual.
pub(super) struct PublicResolver(pub String);

impl Resolve for PublicResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let must_be_public = name.as_str().eq_ignore_ascii_case(&self.0);
        let name = name.as_str().to_owned();
        Box::pin(async move {
            let mut addresses = Vec::from_iter(tokio::net::lookup_host((name, 0)).await?);
            if must_be_public {
                addresses.retain(|address| is_public(address.ip()));
            }
            if addresses.is_empty() {
                return Err(BoxError::from("the host has no public address"));
            }
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

/// Starts an HTTP client that may carry credentials to `url`. Add the timeouts that the caller
/// needs.
///
/// The client follows no redirect. It uses `HTTPS_PROXY` only for https to a host that is not
/// loopback, because a proxy can read plain http. It trusts only the certificates in `ca_pem` if
/// that is given, and otherwise the system's.
///
/// # Errors
///
/// Fails if `url` is https and `ca_pem` holds no certificate.
pub fn http_client_builder(url: &Url, ca_pem: Option<&str>) -> Result<ClientBuilder, ConfigError> {
    let mut builder = reqwest::Client::builder()
        .user_agent(concat!("seatgate/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        .pool_idle_timeout(IDLE_TIMEOUT);
    if url.scheme() != "https" {
        // Loading the system's certificates is slow, and fails on a machine that has none.
        return Ok(builder.no_proxy().tls_certs_only([]));
    }
    if is_loopback(url) {
        builder = builder.no_proxy();
    }
    if let Some(pem) = ca_pem {
        builder = builder.tls_backend_preconfigured(tls_from_pem(pem)?);
    }
    Ok(builder)
}

/// Returns the TLS settings of a client that trusts only the certificates in `pem`.
pub(super) fn tls_from_pem(pem: &str) -> Result<ClientConfig, ConfigError> {
    const MESSAGE: &str = "no CA certificate was found: point ca_file at one in PEM form";
    let certificates = CertificateDer::pem_slice_iter(pem.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|error| ConfigError::new("ca_file", MESSAGE).caused_by(error))?;
    let builder = tls_trusting(certificates).ok_or_else(|| ConfigError::new("ca_file", MESSAGE))?;
    let mut tls = builder.with_no_client_auth();
    tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(tls)
}

/// Returns the innermost cause of `error`, such as "Connection refused".
pub fn root_cause<'a>(mut error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    while let Some(source) = error.source() {
        error = source;
    }
    error
}

/// Returns what was wrong with the server's certificate, if that is what caused `error`.
pub fn certificate_error<'a>(
    mut error: &'a (dyn Error + 'static),
) -> Option<&'a rustls::CertificateError> {
    loop {
        if let Some(rustls::Error::InvalidCertificate(cause)) = error.downcast_ref() {
            return Some(cause);
        }
        // The `source()` of an I/O error skips the error that it wraps.
        error = match error.downcast_ref::<std::io::Error>() {
            Some(io_error) => io_error.get_ref()?,
            None => error.source()?,
        };
    }
}
