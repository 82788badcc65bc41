//! Sockets, proxies, client certificates and the operator's headers.

use std::sync::Arc;

use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::AsyncWriteExt;

use super::*;

/// With `keys` for the route, and `files` beside it.
async fn start(keys: &str, files: &[(&str, &str)]) -> (Gateway, String) {
    let folder = Folder::with_config(&format!("[[route]]\npath = '/mcp'\n{keys}\n{SEATS}"));
    for (name, text) in files {
        folder.write(name, text);
    }
    let token = folder.mint("alice").await;
    (folder.serve().await, token)
}

#[tokio::test]
async fn over_a_socket_the_url_gives_host_and_path_and_the_operators_header_replaces_a_clients() {
    let header = "[[route.upstream_header]]\nname = 'X-Api-Key'\nvalue_file = 'key'";
    let keys =
        format!("upstream = 'http://backend.invalid/a'\nupstream_socket = 'mcp.sock'\n{header}");
    let (backend, (gateway, token)) = (
        Backend::default(),
        start(&keys, &[("key", "\u{feff}hush\r\n")]).await,
    );
    let listener = tokio::net::UnixListener::bind(gateway.folder.path("mcp.sock")).unwrap();
    tokio::spawn(axum::serve(listener, backend.router()).into_future());
    let request = post(&gateway.mcp(), work())
        .bearer_auth(token)
        .header("x-api-key", "own")
        .header("x_api_key", "own");
    assert_eq!(send(request).await.verdict(), SERVED);
    let seen = backend.last();
    assert_eq!(
        ["host", "x-api-key", "x_api_key"].map(|name| seen.header(name)),
        ["backend.invalid", "hush", ""]
    );
    assert_eq!(seen.uri, "/a");
}

#[tokio::test]
async fn a_proxy_gets_plain_requests_whole_and_tunnels_https_without_its_password_going_further() {
    let (proxy, credentials) = (
        Upstream::start().await,
        "upstream_proxy_credentials_file = 'proxy'",
    );
    let keys = format!(
        "upstream = 'http://backend.invalid/a'\nupstream_proxy = '{}'\n{credentials}",
        proxy.url().replace("/backend", "")
    );
    let (gateway, token) = start(&keys, &[("proxy", "a:b")]).await;
    assert_eq!(gateway.ping(&token).await.verdict(), SERVED);
    assert_eq!(
        [
            proxy.last().uri.to_string(),
            proxy.last().header("proxy-authorization")
        ],
        ["http://backend.invalid/a", "Basic YTpi"]
    );

    let backend = Backend::default();
    let certificate = Certificate::new();
    let served = certificate.serve(backend.router()).await;
    let address = served.url["https://".len()..].to_owned();
    let tunnel = serve_with("http", move |stream| {
        let address = address.clone();
        async move {
            let mut client = Raw(stream);
            let head = client.until("\r\n\r\n").await;
            assert!(
                head.starts_with("CONNECT localhost:1 ") && head.contains("Basic YTpi"),
                "{head}"
            );
            client
                .0
                .write_all(b"HTTP/1.1 200 OK\r\n\r\n")
                .await
                .unwrap();
            drop(
                tokio::io::copy_bidirectional(
                    &mut client.0,
                    &mut tokio::net::TcpStream::connect(address).await.unwrap(),
                )
                .await,
            );
        }
    });
    let tunnel = tunnel.await;
    let keys = format!(
        "upstream = 'https://localhost:1/a'\nupstream_ca_file = 'ca'\nupstream_proxy = '{}'\n{credentials}",
        tunnel.url
    );
    let (gateway, token) = start(&keys, &[("proxy", "a:b"), ("ca", &certificate.pem())]).await;
    assert_eq!(gateway.ping(&token).await.verdict(), SERVED);
    assert_eq!(
        [
            backend.last().uri.to_string(),
            backend.last().header("proxy-authorization")
        ],
        ["/a", ""]
    );
}

#[tokio::test]
async fn an_upstream_that_demands_a_client_certificate_gets_it() {
    let backend = Backend::default();
    let theirs = Certificate::new();
    let ours = Certificate::new();
    let der = |certificate: &Certificate| {
        CertificateDer::from_pem_slice(certificate.pem().as_bytes()).unwrap()
    };
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut roots = rustls::RootCertStore::empty();
    roots.add(der(&ours)).unwrap();
    let verifier = rustls::server::WebPkiClientVerifier::builder_with_provider(
        roots.into(),
        Arc::clone(&provider),
    )
    .build()
    .unwrap();
    let config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap();
    let key = PrivateKeyDer::from_pem_slice(theirs.key_pem().as_bytes()).unwrap();
    let config = config
        .with_client_cert_verifier(verifier)
        .with_single_cert(vec![der(&theirs)], key)
        .unwrap();
    let tls = tokio_rustls::TlsAcceptor::from(Arc::new(config));
    let app = backend.router();
    let served = serve_with("https", move |stream| {
        let handshake = tls.accept(stream);
        let app = TowerToHyperService::new(app.clone());
        async {
            let Ok(stream) = handshake.await else { return };
            drop(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(stream), app)
                    .await,
            );
        }
    });
    let served = served.await;
    for (keys, status, count) in [
        ("", 502, 0),
        (
            "upstream_cert_file = 'cert'\nupstream_key_file = 'key'",
            200,
            1,
        ),
    ] {
        let keys = format!(
            "upstream = '{}'\nupstream_ca_file = 'ca'\n{keys}",
            served.url
        );
        let (gateway, token) = start(
            &keys,
            &[
                ("ca", &theirs.pem()),
                ("cert", &ours.pem()),
                ("key", &ours.key_pem()),
            ],
        )
        .await;
        assert_eq!(
            (gateway.ping(&token).await.status, backend.count()),
            (status, count)
        );
    }
}
