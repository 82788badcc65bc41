//! The program under test, and stand-ins for what surrounds it.

mod certificates;
mod client;
mod gateway;
mod issuer;
mod raw;
mod upstream;

use std::time::Duration;

pub use certificates::*;
pub use client::*;
pub use gateway::*;
pub use issuer::*;
pub use raw::*;
pub use upstream::*;

/// Long enough for a busy machine. Only a failing test waits it out.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Polls until `condition` holds.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(PATIENCE, wait)
        .await
        .unwrap_or_else(|_| panic!("never saw that {what}"));
}

/// A server on a free loopback port, which stops accepting when it is dropped.
pub struct Served {
    pub url: String,
    task: tokio::task::JoinHandle<()>,
}

pub async fn serve(app: impl FnOnce(&str) -> axum::Router) -> Served {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let app = app(&url);
    Served {
        url,
        task: tokio::spawn(async { axum::serve(listener, app).await.unwrap() }),
    }
}

/// The same for a test that handles each connection itself.
pub async fn serve_with<F>(
    scheme: &str,
    handle: impl Fn(tokio::net::TcpStream) -> F + Send + 'static,
) -> Served
where
    F: Future<Output = ()> + Send + 'static,
{
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("{scheme}://{}", listener.local_addr().unwrap());
    let accept = async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(handle(stream));
        }
    };
    Served {
        url,
        task: tokio::spawn(accept),
    }
}

/// A loopback address that refuses connections for as long as this is kept.
pub fn dead_port() -> (String, tokio::net::TcpSocket) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    (socket.local_addr().unwrap().to_string(), socket)
}

impl Drop for Served {
    fn drop(&mut self) {
        self.task.abort();
    }
}
