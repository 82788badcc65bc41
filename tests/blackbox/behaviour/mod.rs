//! One suite for the three ways to run the layers: in axum, in plain hyper, and as the binary.

mod browsers;
mod credentials;
mod messages;
mod order;
mod sessions;

use std::any::Any;
use std::convert::Infallible;

use axum::Router;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use seatgate::seat::{Registry, SeatVerifier};
use seatgate::{AntiSpoofLayer, Gate, Limits, OidcVerifier, Profile, Source, Sources, Tenants};
use serde_json::{Value, json};
use tower::{Layer, service_fn};

use crate::support::*;

/// Behind an ingress that ends TLS and strips `/mc`.
const PUBLIC_MCP: &str = "https://mcp.example.com/mc/mcp";
const APP_ORIGIN: &str = "https://app.example.com";
const BODY_LIMIT: usize = 8192;

/// Runs each test against each mount.
macro_rules! everywhere {
    ($(async fn $name:ident($mount:ident: Mount) $body:block)*) => {$(
        mod $name {
            use super::*;

            async fn test($mount: Mount) $body

            #[tokio::test]
            async fn in_axum() {
                test(Mount::start($crate::behaviour::Way::Axum).await).await;
            }

            #[tokio::test]
            async fn in_hyper() {
                test(Mount::start($crate::behaviour::Way::Hyper).await).await;
            }

            #[tokio::test]
            async fn in_the_binary() {
                test(Mount::start($crate::behaviour::Way::Binary).await).await;
            }
        }
    )*};
}
use everywhere;

enum Way {
    Axum,
    Hyper,
    Binary,
}

struct Mount {
    url: String,
    issuer: Issuer,
    backend: Backend,
    /// Two seats' tokens.
    alice: String,
    bob: String,
    _running: (Folder, Box<dyn Any>),
}

impl Mount {
    async fn start(way: Way) -> Self {
        let issuer = Issuer::start().await;
        let upstream = Upstream::start().await;
        let folder = Folder::new();
        let registry = Registry::file(folder.path("registry.json"), "test").unwrap();
        let seats = registry.mint(["alice", "bob"]).await.unwrap();
        let backend = Backend::clone(&upstream);
        let (url, running): (String, Box<dyn Any>) = match way {
            Way::Axum => {
                let app: Router = backend.router().layer(gate(&issuer, &registry));
                let served = serve(|_| app).await;
                (served.url.clone(), Box::new(served))
            }
            Way::Hyper => {
                let backend = backend.clone();
                let service = gate(&issuer, &registry).layer(service_fn(
                    move |request: http::Request<seatgate::Body>| {
                        let backend = backend.clone();
                        async move {
                            Ok::<_, Infallible>(
                                backend.answer(request.map(axum::body::Body::new)).await,
                            )
                        }
                    },
                ));
                let served = serve_with("http", move |stream| {
                    let service = TowerToHyperService::new(service.clone());
                    async {
                        drop(
                            auto::Builder::new(TokioExecutor::new())
                                .serve_connection(TokioIo::new(stream), service)
                                .await,
                        )
                    }
                });
                let served = served.await;
                (served.url.clone(), Box::new(served))
            }
            Way::Binary => {
                folder.configure(&config(&issuer, &upstream));
                let gateway = folder.serve().await;
                (gateway.url.clone(), Box::new((gateway, upstream)))
            }
        };
        let [alice, bob] = [0, 1].map(|index| seats[index].expose_token().to_owned());
        Self {
            url,
            issuer,
            backend,
            alice,
            bob,
            _running: (folder, running),
        }
    }

    fn mcp(&self) -> String {
        format!("{}/mcp", self.url)
    }

    fn jwt(&self, subject: &str) -> String {
        self.jwt_with(subject, json!({}))
    }

    fn jwt_with(&self, subject: &str, mut changes: Value) -> String {
        changes
            .as_object_mut()
            .unwrap()
            .entry("scope")
            .or_insert("mcp:tools".into());
        self.issuer.token_with(subject, PUBLIC_MCP, changes)
    }

    fn post(&self, body: impl ToString) -> reqwest::RequestBuilder {
        post(&self.mcp(), body)
    }

    async fn call(&self, token: &str, body: impl ToString) -> Reply {
        send(self.post(body).bearer_auth(token)).await
    }

    async fn ping(&self, token: &str) -> Reply {
        self.call(token, rpc("ping", json!({}))).await
    }

    /// Sends a request that must not reach the service, and whose answer must name the reason.
    async fn refused(&self, request: reqwest::RequestBuilder) -> Reply {
        let before = self.backend.count();
        let reply = send(request).await;
        assert_eq!(
            self.backend.count(),
            before,
            "the service saw {:?}",
            self.backend.last()
        );
        assert!(
            !reply.verdict().1.is_empty() && reply.json().to_string().contains(reply.verdict().1),
            "{reply:?}"
        );
        reply
    }
}

fn gate(issuer: &Issuer, registry: &Registry) -> Gate {
    let sources = Sources::new([
        Source::new(
            "oidc",
            OidcVerifier::builder(issuer.url(), [PUBLIC_MCP])
                .build()
                .unwrap(),
        ),
        Source::new("seats", SeatVerifier::new(registry).unwrap()).user_prefix("seat."),
    ]);
    Gate::builder(PUBLIC_MCP, sources)
        .path("/mcp")
        .allowed_hosts(["seatgate.internal"])
        .allowed_origins([APP_ORIGIN])
        .required_scopes(["mcp:tools"])
        .profile(Profile::MemoryCore)
        .tenants(Tenants::Shared)
        .guard(
            AntiSpoofLayer::default()
                .allow("send_mail", ["from"])
                .unwrap(),
        )
        .limits(Limits::default().body(BODY_LIMIT).unwrap())
        .build()
        .unwrap()
}

/// The same settings as [`gate`].
fn config(issuer: &Issuer, upstream: &Upstream) -> String {
    format!(
        r#"
        public_url = "https://mcp.example.com/mc"
        user_pins = "off"
        allowed_hosts = ["seatgate.internal"]
        allowed_origins = ["{APP_ORIGIN}"]
        seats = {{ plane = "test", user_prefix = "seat." }}
        limits = {{ body = {BODY_LIMIT} }}
        {}
        {}
        required_scopes = ["mcp:tools"]
        profile = "memory-core"
        tenants = "shared"
        guard.allow = {{ send_mail = ["from"] }}
        "#,
        issuer.table(),
        upstream.route(),
    )
}
