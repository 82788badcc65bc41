//! Addresses that a credential may be sent to, and an HTTP client that sends it nowhere else.

use std::error::Error;
use std::fmt;
use std::time::Duration;

use anyhow::{Context, ensure};
use reqwest::{Client, Response, redirect};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use seatgate::util::{is_loopback, tls_trusting};
use serde::{Deserialize, Serialize};
use url::Url;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Shorter than servers keep an idle connection, since a call that meets a closing one cannot be repeated.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

/// An `https` URL, or an `http` one that is on loopback or was allowed.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "String")]
pub struct Endpoint(Url);

impl Endpoint {
    /// The error does not quote what may be a secret.
    pub fn parse(text: &str) -> Result<Self, String> {
        let endpoint = Self::of_any_scheme(text)?;
        if endpoint.is_exposed() {
            let origin = endpoint.0.origin().ascii_serialization();
            return Err(format!(
                "{origin} is plain http off loopback, where a token could be read: use https"
            ));
        }
        Ok(endpoint)
    }

    /// The same for a command that has the flag `--allow-http`.
    pub fn parse_allowing(text: &str, allow_http: bool) -> Result<Self, String> {
        let endpoint = Self::of_any_scheme(text)?;
        if allow_http {
            return Ok(endpoint);
        }
        Self::parse(text).map_err(|cause| {
            format!("{cause}, or pass --allow-http if the network between is trusted")
        })
    }

    /// Whether it is plain http off loopback.
    pub fn is_exposed(&self) -> bool {
        self.0.scheme() == "http" && !is_loopback(&self.0)
    }

    fn of_any_scheme(text: &str) -> Result<Self, String> {
        let url = Url::parse(text.trim())
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url =
            url.ok_or("that is not a web address: write one such as https://mcp.example.com/mcp")?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err("the URL holds a user name or password: leave that out".to_owned());
        }
        url.set_fragment(None);
        Ok(Self(url))
    }

    pub fn url(&self) -> &Url {
        &self.0
    }

    /// The URL without its query or final slash, which is what tokens are issued for.
    pub fn resource(&self) -> String {
        self.0.origin().ascii_serialization() + self.0.path().trim_end_matches('/')
    }

    /// Follows no redirect, and uses no proxy for loopback or plain http.
    pub fn client(&self) -> anyhow::Result<Client> {
        let mut builder = Client::builder()
            .user_agent(concat!("seatgate/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .retry(reqwest::retry::never())
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT);
        if is_loopback(&self.0) || self.is_exposed() {
            builder = builder.no_proxy();
        }
        if self.0.scheme() == "http" {
            // The machine may have no certificates, and needs none for this.
            builder = builder.tls_certs_only([]);
        } else if let Some(pem) = ca_file()
            && let Some(tls) = tls_trusting(
                CertificateDer::pem_slice_iter(pem.as_bytes())
                    .flatten()
                    .collect(),
            )
        {
            let mut tls = tls.with_no_client_auth();
            tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
            builder = builder.tls_backend_preconfigured(tls);
        }
        builder
            .build()
            .context("cannot set up TLS: install CA certificates, or set SSL_CERT_FILE")
    }
}

impl TryFrom<String> for Endpoint {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.resource())
    }
}

/// What `SSL_CERT_FILE` holds, where it names all that is trusted. That may be a server's own certificate.
pub fn ca_file() -> Option<String> {
    let path =
        std::env::var_os("SSL_CERT_FILE").filter(|_| std::env::var_os("SSL_CERT_DIR").is_none())?;
    std::fs::read_to_string(path).ok()
}

/// The whole body, if it has at most `limit` bytes.
pub async fn body_of(mut response: Response, limit: usize) -> anyhow::Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response
        .chunk()
        .await
        .map_err(|error| anyhow::anyhow!(cause(&error)))?
    {
        ensure!(
            body.len() + chunk.len() <= limit,
            "the answer is over the limit of {limit} bytes"
        );
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

/// The innermost error, such as "Connection refused". The outer ones add only the URL.
pub fn cause(error: &(dyn Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_is_taken_only_on_loopback() {
        for url in [
            "http://127.0.0.1:1/mcp",
            "http://[::1]/",
            "http://LOCALHOST/",
            "https://mcp.example/",
        ] {
            assert!(Endpoint::parse(url).is_ok(), "{url}");
        }
        for url in [
            "http://mcp.example/",
            "http://localhost.example/",
            "http://127.0.0.1.example/",
            "http://0.0.0.0/",
        ] {
            assert!(
                Endpoint::parse(url).unwrap_err().contains("use https"),
                "{url}"
            );
        }
    }

    #[test]
    fn a_secret_in_place_of_the_url_or_inside_it_is_not_quoted() {
        for url in [
            "hunter2",
            "https://me:hunter2@mcp.example/",
            "http://mcp.example/?key=hunter2",
        ] {
            assert!(!Endpoint::parse(url).unwrap_err().contains("hunter2"));
        }
    }

    #[test]
    fn spellings_of_one_url_name_one_resource() {
        let resource = Endpoint::parse(" HTTPS://Mcp.Example:443/a/mcp/#x")
            .unwrap()
            .resource();
        assert_eq!(resource, "https://mcp.example/a/mcp");
    }
}
