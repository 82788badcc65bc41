//! The listener's certificate, and the roots that clients of ours trust.

use std::path::Path;
use std::sync::Arc;

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

use crate::config::{Context, Tls};
use crate::error::UsageError;

pub fn acceptor(table: &Tls, cx: &mut Context) -> Result<TlsAcceptor, UsageError> {
    let chain = certificates(cx, "tls.cert_file", &table.cert_file)?;
    let pem = match (&table.key_file, &table.key_env) {
        (Some(file), None) => cx.secret_bytes("tls.key_file", file)?,
        (None, Some(name)) => std::env::var(name).unwrap_or_default().into_bytes(),
        _ => return Err(cx.error("tls", "give exactly one of key_file and key_env")),
    };
    // The parser's error may quote the file.
    let key = PrivateKeyDer::from_pem_slice(pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem))
        .map_err(|_| {
            cx.error("tls.key_file", "no private key was found: give an unencrypted one in PEM form")
        })?;
    let mut config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|error| {
            cx.error("tls.key_file", format!("{error}: give the key of the first certificate"))
        })?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

/// Trusts the CAs in the file that `place` names, or else the system's. Plain http needs neither.
pub fn client(
    cx: &mut Context,
    place: &str,
    ca_file: Option<&Path>,
    https: bool,
) -> Result<ClientConfig, UsageError> {
    let no_ca = |cx: &Context| {
        cx.error(place, "there is no CA to trust: set upstream_ca_file, or install the system's")
    };
    let trusted = match (ca_file, https) {
        (Some(_), false) => {
            return Err(cx.error(place, "a CA is of no use with http: make the URL https"));
        }
        (Some(path), true) => certificates(cx, place, path)?,
        (None, true) => rustls_native_certs::load_native_certs().certs,
        (None, false) => {
            let builder = ClientConfig::builder_with_provider(default_provider().into());
            let builder =
                builder.with_safe_default_protocol_versions().map_err(|error| cx.error(place, error))?;
            return Ok(builder.with_root_certificates(RootCertStore::empty()).with_no_client_auth());
        }
    };
    Ok(seatgate::util::tls_trusting(trusted).ok_or_else(|| no_ca(cx))?.with_no_client_auth())
}

fn certificates(
    cx: &mut Context,
    place: &str,
    path: &Path,
) -> Result<Vec<CertificateDer<'static>>, UsageError> {
    let pem = cx.text(place, path)?;
    let found = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>();
    found.ok().filter(|found| !found.is_empty()).ok_or_else(|| {
        cx.error(place, format!("{} holds no certificate: give one in PEM form", cx.path(path).display()))
    })
}
