//! The layers in plain hyper: `cargo run -p seatgate-mounts --bin hyper-mount`.

use std::convert::Infallible;

use http::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use seatgate::seat::{Registry, SeatVerifier};
use seatgate::{Body, Gate, Identity, Message, Refusal, Source};
use serde_json::json;
use tokio::net::TcpListener;
use tower::{Layer, service_fn};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/mcp", listener.local_addr()?);

    let folder = tempfile::tempdir()?;
    let registry =
        Registry::file(folder.path().join("registry.json"), "demo")?.tokens_dir(folder.path());
    registry.mint(["ada"]).await?;

    let gate = Gate::builder(&url, Source::new("seats", SeatVerifier::new(&registry)?)).build()?;
    let service = TowerToHyperService::new(gate.layer(service_fn(mcp)));

    println!("{url}\n{}", folder.path().join("ada.token").display());
    loop {
        let stream = TokioIo::new(listener.accept().await?.0);
        let service = service.clone();
        tokio::spawn(async {
            auto::Builder::new(TokioExecutor::new())
                .serve_connection(stream, service)
                .await
        });
    }
}

/// Stands in for an MCP service. Only admitted requests get here, with the caller in their
/// extensions.
async fn mcp(request: Request<Body>) -> Result<Response<Body>, Infallible> {
    let (Some(caller), Some(message)) = (
        request.extensions().get::<Identity>(),
        request.extensions().get::<Message>(),
    ) else {
        return Ok(Refusal::MethodNotAllowed("POST").into_reply(None));
    };
    let result = json!({"content": [{"type": "text", "text": caller.user_id()}]});
    let reply = format!(
        r#"{{"jsonrpc":"2.0","id":{},"result":{result}}}"#,
        message.id().unwrap_or("null")
    );
    Ok(Response::new(reply.into()))
}
