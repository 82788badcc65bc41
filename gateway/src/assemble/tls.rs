//! Builds the TLS settings of the listener, and of connections to upstreams.

use std::path::Path;
use std::sync::Arc;

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

use crate::config::{Context, Route, Tls};
use crate::error::UsageError;

/// Builds the listener's TLS acceptor from `[tls]`.
///
/// # Errors
///
/// Fails if the certificate or the key cannot be read, or they do not belong together.
pub fn acceptor(table: &Tls, cx: &mut Context) -> Result<TlsAcceptor, UsageError> {
    let chain = certificates(cx, "tls.cert_file", &table.cert_file)?;
    let pem = match (&table.key_file, &table.key_env) {
        (Some(file), None) => cx.secret_bytes("tls.key_file", file)?,
        (None, Some(name)) => std::env::var(name).unwrap_or_default().into_bytes(),
        _ => return Err(cx.error("tls", "give exactly one of key_file and key_env")),
    };
    let key = private_key(&pem, "tls.key_file", cx)?;
    let mut config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|error| {
            cx.error(
                "tls.key_file",
                format!("{error}: give the key of the first certificate"),
            )
        })?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

/// How connections to one upstream are secured.
#[derive(PartialEq)]
pub enum ClientTls {
    /// Plain HTTP, which trusts no certificate.
    Off,
    On {
        /// The certificates to trust, or `None` for the system's.
        trusted: Option<Vec<CertificateDer<'static>>>,
        /// The gateway's own certificate chain and its key.
        identity: Option<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)>,
    },
}

/// Why an upstream's TLS settings cannot be used.
pub struct TlsError {
    /// The route's key that is at fault.
    pub key: &'static str,
    pub message: String,
}

impl ClientTls {
    /// Reads the certificates that the route at `place` names.
    ///
    /// # Errors
    ///
    /// Fails if a file holds no certificate or key, or if the route names one and its URL is not `https`.
    pub fn read(
        route: &Route,
        place: &str,
        is_https: bool,
        cx: &mut Context,
    ) -> Result<Self, UsageError> {
        let ca_place = format!("{place}.upstream_ca_file");
        let cert_place = format!("{place}.upstream_cert_file");
        let key_place = format!("{place}.upstream_key_file");
        if !is_https {
            let message = "a certificate is of no use with http: make the URL https";
            if route.upstream_ca_file.is_some() {
                return Err(cx.error(&ca_place, message));
            }
            if route.upstream_cert_file.is_some() {
                return Err(cx.error(&cert_place, message));
            }
            return Ok(Self::Off);
        }
        let mut trusted = None;
        if let Some(file) = &route.upstream_ca_file {
            trusted = Some(certificates(cx, &ca_place, file)?);
        }
        let mut identity = None;
        if let Some(cert_file) = &route.upstream_cert_file
            && let Some(key_file) = &route.upstream_key_file
        {
            let chain = certificates(cx, &cert_place, cert_file)?;
            let pem = cx.secret_bytes(&key_place, key_file)?;
            identity = Some((chain, private_key(&pem, &key_place, cx)?));
        }
        Ok(Self::On { trusted, identity })
    }

    /// Builds the configuration of a TLS client.
    ///
    /// # Errors
    ///
    /// Fails if there is no certificate to trust, or if the key does not belong to the certificate.
    pub fn build(&self) -> Result<ClientConfig, TlsError> {
        let Self::On { trusted, identity } = self else {
            let builder = ClientConfig::builder_with_provider(default_provider().into())
                .with_safe_default_protocol_versions()
                .map_err(|error| TlsError {
                    key: "upstream",
                    message: error.to_string(),
                })?;
            return Ok(builder
                .with_root_certificates(RootCertStore::empty())
                .with_no_client_auth());
        };
        let trusted = trusted
            .clone()
            .unwrap_or_else(|| rustls_native_certs::load_native_certs().certs);
        let builder = seatgate::util::tls_trusting(trusted).ok_or_else(|| TlsError {
            key: "upstream_ca_file",
            message: "there is no CA to trust: set upstream_ca_file, or install the system's"
                .into(),
        })?;
        let Some((chain, key)) = identity else {
            return Ok(builder.with_no_client_auth());
        };
        builder
            .with_client_auth_cert(chain.clone(), key.clone_key())
            .map_err(|error| TlsError {
                key: "upstream_key_file",
                message: format!("{error}: give the key of the first certificate"),
            })
    }
}

/// Parses a PEM key. The parser's own error is dropped, because it may quote the file.
fn private_key(
    pem: &[u8],
    place: &str,
    cx: &Context,
) -> Result<PrivateKeyDer<'static>, UsageError> {
    PrivateKeyDer::from_pem_slice(pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)).map_err(
        |_| {
            cx.error(
                place,
                "no private key was found: give an unencrypted one in PEM form",
            )
        },
    )
}

fn certificates(
    cx: &mut Context,
    place: &str,
    path: &Path,
) -> Result<Vec<CertificateDer<'static>>, UsageError> {
    let pem = cx.text(place, path)?;
    let found = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>();
    found.ok().filter(|found| !found.is_empty()).ok_or_else(|| {
        cx.error(
            place,
            format!(
                "{} holds no certificate: give one in PEM form",
                cx.path(path).display()
            ),
        )
    })
}
