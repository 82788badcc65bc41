//! What a reload replaces, and what it lets go of.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;
use tokio::io::AsyncReadExt;

use crate::gateway::SEATS;
use crate::support::*;

#[tokio::test]
async fn a_reload_changes_the_response_timeout_of_an_sse_route() {
    // The server takes the request for its event stream and never answers it.
    let closed = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&closed);
    let server = serve_with("http", move |mut stream| {
        let closed = Arc::clone(&counter);
        async move {
            _ = stream.read_to_end(&mut Vec::new()).await;
            closed.fetch_add(1, Ordering::SeqCst);
        }
    })
    .await;
    let config = |timeout: &str| {
        format!(
            "[[route]]\npath = '/mcp'\nupstream = '{}/sse'\ntransport = 'sse'\n{SEATS}\n\
             [limits]\nresponse_timeout = '{timeout}'\n",
            server.url
        )
    };
    let folder = Folder::with_config(&config("50ms"));
    let token = folder.mint("alice").await;
    let gateway = folder.serve().await;
    assert_eq!(gateway.ping(&token).await.verdict().1, "upstream-timeout");

    folder.configure(&config("2s"));
    gateway.event("reloaded").await;
    let start = std::time::Instant::now();
    assert_eq!(gateway.ping(&token).await.verdict().1, "upstream-timeout");
    assert!(start.elapsed() >= std::time::Duration::from_secs(2));
    eventually("both connections have closed", async || {
        closed.load(Ordering::SeqCst) >= 2
    })
    .await;
}

#[cfg(target_os = "linux")]
mod leftovers {
    use super::*;

    /// A TCP relay that counts its open connections.
    struct Relay {
        served: Served,
        open: Arc<AtomicUsize>,
    }

    impl Relay {
        async fn to(url: &str) -> Self {
            let address = url.split('/').nth(2).unwrap().to_owned();
            let open = Arc::new(AtomicUsize::new(0));
            let counter = Arc::clone(&open);
            let served = serve_with("http", move |mut stream| {
                let open = Arc::clone(&counter);
                let address = address.clone();
                async move {
                    open.fetch_add(1, Ordering::SeqCst);
                    let mut target = tokio::net::TcpStream::connect(address).await.unwrap();
                    _ = tokio::io::copy_bidirectional(&mut stream, &mut target).await;
                    open.fetch_sub(1, Ordering::SeqCst);
                }
            });
            Self {
                served: served.await,
                open,
            }
        }

        fn open(&self) -> usize {
            self.open.load(Ordering::SeqCst)
        }
    }

    /// The gateway's open files whose names begin with `old.`.
    fn old_files(gateway: &Gateway) -> Vec<String> {
        let descriptors = format!("/proc/{}/fd", gateway.child.id().unwrap());
        let mut names = Vec::new();
        for entry in std::fs::read_dir(descriptors).unwrap().flatten() {
            if let Ok(path) = std::fs::read_link(entry.path())
                && let Some(name) = path.file_name().and_then(|name| name.to_str())
                && name.starts_with("old.")
            {
                names.push(name.to_owned());
            }
        }
        names
    }

    /// A configuration whose files begin with `stem`, and whose keys are fetched through `keys`.
    fn config(stem: &str, issuer: &Issuer, keys: &Relay, route: &str) -> String {
        format!(
            "user_pins = '{stem}.sqlite'\n[audit]\npath = '{stem}.jsonl'\n{}jwks_url = '{}/jwks'\n\
             [[route]]\npath = '/mcp'\naudiences = ['api']\n{route}",
            issuer.table(),
            keys.served.url
        )
    }

    #[tokio::test]
    async fn an_idle_client_connection_keeps_nothing_of_the_old_configuration() {
        let issuer = Issuer::start().await;
        let upstream = Upstream::start().await;
        let old_keys = Relay::to(issuer.url()).await;
        let new_keys = Relay::to(issuer.url()).await;
        let old_upstream = Relay::to(&upstream.url()).await;
        let route = format!("upstream = '{}'", old_upstream.served.url);
        let gateway = Gateway::start(&config("old", &issuer, &old_keys, &route)).await;

        let body = rpc("ping", json!({})).to_string();
        let head = Raw::head(&issuer.token("ada", "api"));
        let request = format!("{head}content-length: {}\r\n\r\n{body}", body.len());
        let mut idle = Raw::send(&gateway.url, request).await;
        assert!(idle.until("result").await.starts_with("HTTP/1.1 200"));
        assert!(old_keys.open() > 0 && old_upstream.open() > 0);
        assert!(old_files(&gateway).contains(&"old.sqlite".to_owned()));

        let route = format!("upstream = '{}'", upstream.url());
        gateway
            .folder
            .configure(&config("new", &issuer, &new_keys, &route));
        gateway.event("reloaded").await;
        eventually("the old upstream's connections have closed", async || {
            old_upstream.open() == 0
        })
        .await;
        eventually("the old provider's connections have closed", async || {
            old_keys.open() == 0
        })
        .await;
        eventually("the old files are closed", async || {
            old_files(&gateway).is_empty()
        })
        .await;
        drop(idle);
    }
}
