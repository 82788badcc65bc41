//! The listener's certificate, and the roots that clients of ours trust.

use std::path::Path;
use std::sync::Arc;

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

use crate::config::{Context, Route, Tls};
use crate::error::UsageError;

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

/// Trusts the route's CAs, or else the system's, and shows its certificate. Plain http needs none of that.
pub fn client(
    route: &Route,
    place: &str,
    is_https: bool,
    cx: &mut Context,
) -> Result<ClientConfig, UsageError> {
    let [ca, cert, key] = ["ca", "cert", "key"].map(|part| format!("{place}.upstream_{part}_file"));
    if !is_https {
        if let Some(place) = route
            .upstream_ca_file
            .as_ref()
            .map(|_| &ca)
            .or(route.upstream_cert_file.as_ref().map(|_| &cert))
        {
            return Err(cx.error(
                place,
                "a certificate is of no use with http: make the URL https",
            ));
        }
        let builder = ClientConfig::builder_with_provider(default_provider().into());
        let builder = builder
            .with_safe_default_protocol_versions()
            .map_err(|error| cx.error(place, error))?;
        return Ok(builder
            .with_root_certificates(RootCertStore::empty())
            .with_no_client_auth());
    }
    let trusted = match &route.upstream_ca_file {
        Some(path) => certificates(cx, &ca, path)?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let builder = seatgate::util::tls_trusting(trusted).ok_or_else(|| {
        cx.error(
            &ca,
            "there is no CA to trust: set upstream_ca_file, or install the system's",
        )
    })?;
    let Some((cert_file, key_file)) = route
        .upstream_cert_file
        .as_ref()
        .zip(route.upstream_key_file.as_ref())
    else {
        return Ok(builder.with_no_client_auth());
    };
    let chain = certificates(cx, &cert, cert_file)?;
    let pem = cx.secret_bytes(&key, key_file)?;
    let config = builder.with_client_auth_cert(chain, private_key(&pem, &key, cx)?);
    config.map_err(|error| {
        cx.error(
            &key,
            format!("{error}: give the key of the first certificate"),
        )
    })
}

/// The parser's own error may quote the file.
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
