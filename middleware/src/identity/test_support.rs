//! Callers and requests for the unit tests of the stages behind authentication.
#![allow(dead_code, reason = "each feature's tests use a part of it")]

use std::convert::Infallible;

use http::{Request, Response};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tower::{Layer, Service, ServiceExt, service_fn, util::BoxCloneService};

use super::principal::Principal;
use super::{Identity, IdentityInner};
use crate::base::body::Body;

pub type Backend = BoxCloneService<Request<Body>, Response<Body>, Infallible>;

pub fn principal(login: &str) -> Principal {
    Principal::new("https://idp", format!("id-{login}"), login)
}

pub fn identity(principal: Principal) -> Identity {
    Identity::new(IdentityInner {
        principal,
        source: "oidc",
        source_name: "corp".into(),
        prefixed: None,
        mapped: None,
        node_id: None,
        route_scopes: None,
    })
}

pub fn user(login: &str) -> Identity {
    identity(principal(login))
}

pub fn rpc(method: &str, params: Value) -> String {
    json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).to_string()
}

pub fn tool_call(name: &str, arguments: &str) -> String {
    let params = format!(r#"{{"name":{},"arguments":{arguments}}}"#, json!(name));
    format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}"#)
}

/// As a credential layer would hand it on.
pub fn post(caller: &Identity, message: String) -> Request<Body> {
    let request = Request::post("/mcp").header("content-type", "application/json");
    request
        .extension(caller.clone())
        .body(message.into())
        .unwrap()
}

pub fn backend(answer: impl Fn() -> Response<Body> + Clone + Send + 'static) -> Backend {
    BoxCloneService::new(service_fn(move |_| std::future::ready(Ok(answer()))))
}

/// The reason of `layer`'s refusal, or "served" if the service behind it got the request.
pub async fn verdict<L>(layer: &L, caller: &Identity, message: String) -> &'static str
where
    L: Layer<
            Backend,
            Service: Service<Request<Body>, Response = Response<Body>, Error = Infallible>,
        >,
{
    let service = layer.layer(backend(|| {
        Response::builder()
            .status(202)
            .body(Body::default())
            .unwrap()
    }));
    let response = service.oneshot(post(caller, message)).await.unwrap();
    match response.extensions().get::<crate::mcp::refusal::Refusal>() {
        Some(refusal) => refusal.reason(),
        None => {
            assert_eq!(response.status(), 202);
            "served"
        }
    }
}

pub async fn text(response: Response<Body>) -> String {
    String::from_utf8(
        response
            .into_body()
            .collect()
            .await
            .unwrap()
            .to_bytes()
            .into(),
    )
    .unwrap()
}
