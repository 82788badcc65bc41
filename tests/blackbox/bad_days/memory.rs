//! Whatever clients leave in connection buffers stays within one bound, and whoever holds most pays for it.

use std::sync::Arc;

use axum::response::IntoResponse;
use bytes::Bytes;
use futures_util::future::join_all;
use http_body_util::Full;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::shares::memory;
use super::*;
use crate::gateway::route_to;

const CLOSED_FOR_MEMORY: &str = "closed connections: their buffers reached the memory limit";

/// Returns a socket with small buffers, so that thousands of full ones take little of the kernel's memory.
fn small_socket() -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(16 << 10).unwrap();
    socket.set_send_buffer_size(128 << 10).unwrap();
    socket
}

/// A gateway over TLS, before an upstream that answers `resources/read` with more than any buffers take.
struct Scene {
    gateway: Gateway,
    upstream: Backend,
    certificate: Certificate,
    tls: TlsConnector,
    noisy: Vec<String>,
    quiet: String,
}

impl Scene {
    async fn start(limits: &str) -> Self {
        let upstream = Backend::default();
        let socket = small_socket();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let route = route_to(&format!("http://{}/", socket.local_addr().unwrap()));
        tokio::spawn(axum::serve(socket.listen(1024).unwrap(), upstream.router()).into_future());
        let result = Bytes::from(vec![b' '; 16 << 20]);
        upstream.script(move |seen| {
            (seen.json()["method"] == "resources/read").then(|| result.clone().into_response())
        });
        let tls = "[tls]\ncert_file = 'cert'\nkey_file = 'key'";
        let folder = Folder::with_config(&format!("{route}{tls}\n{limits}\n{SEATS}"));
        let certificate = Certificate::new();
        folder.write("cert", certificate.pem());
        folder.write("key", certificate.key_pem());
        let noisy = join_all(["a", "b", "c", "d"].map(|name| folder.mint(name))).await;
        let quiet = folder.mint("quiet").await;

        let mut roots = rustls::RootCertStore::empty();
        let root = CertificateDer::from_pem_slice(certificate.pem().as_bytes());
        roots.add(root.unwrap()).unwrap();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let config = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        Self {
            gateway: folder.serve().await,
            upstream,
            certificate,
            tls: Arc::new(config).into(),
            noisy,
            quiet,
        }
    }

    async fn connect(&self) -> TlsStream<TcpStream> {
        let address = self.gateway.url.trim_start_matches("http://");
        let stream = small_socket()
            .connect(address.parse().unwrap())
            .await
            .unwrap();
        let name = "localhost".try_into().unwrap();
        self.tls.connect(name, stream).await.unwrap()
    }

    /// Asks for a large result over HTTP/1.1, and reads only its status.
    async fn leave_unread(&self, token: &str) -> TlsStream<TcpStream> {
        let mut stream = self.connect().await;
        let request = super::shares::read_request(token);
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut status = [0; 12];
        // The gateway may close it at once.
        if stream.read_exact(&mut status).await.is_ok() {
            assert_eq!(&status, b"HTTP/1.1 200");
        }
        stream
    }

    fn post_as_quiet(&self, message: &serde_json::Value) -> reqwest::RequestBuilder {
        let url = self.gateway.mcp().replace("http://", "https://");
        let request = self.certificate.client().post(url);
        request.bearer_auth(&self.quiet).json(message)
    }

    /// Opens a stream for the quiet caller, which has to outlast the noise.
    async fn quiet_stream(&self) -> (reqwest::Response, tokio::sync::mpsc::Sender<String>) {
        let request = self.post_as_quiet(&tool_call("stream", json!({})));
        let request = request.timeout(10 * PATIENCE);
        let mut stream = request.send().await.unwrap();
        assert_eq!(stream.chunk().await.unwrap().unwrap(), "data: open\n\n");
        (stream, self.upstream.stream())
    }

    /// Asserts that the quiet caller's stream still works, and that they get a large result whole.
    async fn assert_quiet_is_served(
        &self,
        (mut stream, feed): (reqwest::Response, tokio::sync::mpsc::Sender<String>),
    ) {
        feed.send("data: later\n\n".to_owned()).await.unwrap();
        while stream.chunk().await.unwrap().unwrap() != "data: later\n\n" {}
        let request = self.post_as_quiet(&rpc("resources/read", json!({"uri": "a:b"})));
        let reply = send(request).await;
        assert_eq!((reply.verdict(), reply.text.len()), (SERVED, 16 << 20));
    }
}

#[tokio::test]
async fn four_callers_who_each_leave_510_replies_unread_over_tls_stay_within_the_bound() {
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let all_files = rustix::process::Rlimit {
        current: files.maximum,
        ..files
    };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, all_files).unwrap();

    let scene = Scene::start("").await;
    let quiet = scene.quiet_stream().await;
    let before = memory(&scene.gateway, "VmHWM:");
    let mut unread = Vec::new();
    for _ in 0..510 {
        let calls = scene.noisy.iter().map(|token| scene.leave_unread(token));
        unread.extend(join_all(calls).await);
    }
    scene.assert_quiet_is_served(quiet).await;
    let growth = memory(&scene.gateway, "VmHWM:") - before;
    assert!(growth < 160, "{growth} MiB");
    assert!(!scene.gateway.events(CLOSED_FOR_MEMORY).is_empty());
}

#[tokio::test]
async fn replies_that_http2_flow_control_holds_back_count_too() {
    let scene = Scene::start("[limits]\nconnections = 512").await;
    let quiet = scene.quiet_stream().await;
    let (mut sender, connection) = http2::Builder::new(TokioExecutor::new())
        .initial_stream_window_size(1)
        .handshake(TokioIo::new(scene.connect().await))
        .await
        .unwrap();
    let connection = tokio::spawn(connection);
    let mut unread = Vec::new();
    for _ in 0..150 {
        let call = rpc("resources/read", json!({"uri": "a:b"})).to_string();
        let request = http::Request::post("https://localhost/mcp")
            .header("content-type", "application/json")
            .header("authorization", format!("Bearer {}", scene.noisy[0]))
            .body(Full::<Bytes>::from(call));
        unread.extend(sender.send_request(request.unwrap()).await);
    }
    eventually("the connection was closed", async || {
        connection.is_finished()
    })
    .await;
    scene.gateway.event(CLOSED_FOR_MEMORY).await;
    scene.assert_quiet_is_served(quiet).await;
}

#[tokio::test]
async fn unfinished_heads_of_strangers_count_too() {
    let scene = Scene::start("[limits]\nconnections = 512\nheader_timeout = '10m'").await;
    let quiet = scene.quiet_stream().await;
    let head = format!("POST /mcp HTTP/1.1\r\nx-padding: {}", "x".repeat(60 << 10));
    let mut unfinished = Vec::new();
    for _ in 0..300 {
        let mut stream = scene.connect().await;
        drop(stream.write_all(head.as_bytes()).await);
        drop(stream.flush().await);
        unfinished.push(stream);
    }
    scene.gateway.event(CLOSED_FOR_MEMORY).await;
    scene.assert_quiet_is_served(quiet).await;
}
