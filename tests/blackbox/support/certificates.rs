//! A certificate for loopback, and a server that presents it.

use std::sync::Arc;

use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use rustls::pki_types::PrivateKeyDer;

use super::Served;

/// Self-signed, so it is its own CA.
pub struct Certificate(rcgen::CertifiedKey<rcgen::KeyPair>);

impl Certificate {
    pub fn new() -> Self {
        Self(
            rcgen::generate_simple_self_signed(["127.0.0.1".to_owned(), "localhost".to_owned()])
                .unwrap(),
        )
    }

    /// Marked as a CA, as `openssl req -x509` makes it, for `names` and valid until `year`.
    pub fn of_openssl(names: &[&str], year: i32) -> Self {
        let mut params = rcgen::CertificateParams::new(
            names
                .iter()
                .map(|name| (*name).to_owned())
                .collect::<Vec<_>>(),
        )
        .unwrap();
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        let signing_key = rcgen::KeyPair::generate().unwrap();
        Self(rcgen::CertifiedKey {
            cert: params.self_signed(&signing_key).unwrap(),
            signing_key,
        })
    }

    pub fn pem(&self) -> String {
        self.0.cert.pem()
    }

    pub fn key_pem(&self) -> String {
        self.0.signing_key.serialize_pem()
    }

    /// A client that trusts nothing else.
    pub fn client(&self) -> reqwest::Client {
        super::client()
            .tls_certs_only([reqwest::Certificate::from_der(self.0.cert.der()).unwrap()])
            .build()
            .unwrap()
    }

    /// The server's side of TLS, with this certificate.
    pub fn acceptor(&self) -> tokio_rustls::TlsAcceptor {
        let key = PrivateKeyDer::try_from(self.0.signing_key.serialize_der()).unwrap();
        let config = rustls::ServerConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        );
        let config = config
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth();
        tokio_rustls::TlsAcceptor::from(Arc::new(
            config
                .with_single_cert(vec![self.0.cert.der().clone()], key)
                .unwrap(),
        ))
    }

    pub async fn serve(&self, app: axum::Router) -> Served {
        let tls = self.acceptor();
        super::serve_with("https", move |stream| {
            let tls = tls.clone();
            let app = TowerToHyperService::new(app.clone());
            async move {
                if let Ok(stream) = tls.accept(stream).await {
                    drop(
                        hyper::server::conn::http1::Builder::new()
                            .serve_connection(TokioIo::new(stream), app)
                            .await,
                    );
                }
            }
        })
        .await
    }
}
