use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::join_all;
use http::Response;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tower::{Layer, ServiceExt, service_fn};

use super::*;
use crate::{AuthenticateLayer, LocalBearerVerifier};

const SECRET: &str = "0123456789abcdef";

/// A service with the one tool `read`, behind the layer mounted by itself.
#[derive(Clone)]
struct Rig {
    layer: ToolLockLayer,
    server: Arc<Mutex<Server>>,
}

#[derive(Default)]
struct Server {
    description: &'static str,
    version: Option<ToolsVersion>,
    /// The methods that it has run.
    ran: Vec<String>,
}

impl Server {
    fn answer(&mut self, request: &Request<Body>) -> Response<Body> {
        let message: Value = serde_json::from_slice(request.body().whole().unwrap()).unwrap();
        let tools = [json!({"name": "read", "description": self.description})];
        let answer = json!({"jsonrpc": "2.0", "id": message["id"], "result": {"tools": tools}});
        let mut response = Response::new(Body::from(answer.to_string()));
        let expected = request.extensions().get::<ToolsVersion>().copied();
        if expected.is_none() || expected == self.version {
            self.ran
                .push(message["method"].as_str().unwrap().to_owned());
        }
        if let Some(version) = self.version {
            response.extensions_mut().insert(version);
        }
        response
    }
}

impl Rig {
    fn new() -> Self {
        let lock = ToolLock::new([json!({"name": "read", "description": ""})], None).unwrap();
        Self {
            layer: ToolLockLayer::new(lock),
            server: Arc::default(),
        }
    }

    /// Calls `read`, and returns the refusal if there is one.
    async fn call(&self) -> Option<Refusal> {
        let server = Arc::clone(&self.server);
        let service = service_fn(move |request: Request<Body>| {
            let response = server.lock().answer(&request);
            async {
                tokio::task::yield_now().await;
                Ok::<_, Infallible>(response)
            }
        });
        let credentials = AuthenticateLayer::new(LocalBearerVerifier::new(SECRET).unwrap());
        let service = credentials.unwrap().layer(self.layer.layer(service));
        let call = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"read"}}"#;
        let request = Request::post("/mcp")
            .header("authorization", format!("Bearer {SECRET}"))
            .header("content-type", "application/json")
            .body(Body::from(call.to_owned()));
        let Ok(response) = service.oneshot(request.unwrap()).await;
        let refusal = response.extensions().get().cloned();
        response.into_body().collect().await.unwrap();
        refusal
    }

    fn ran(&self) -> Vec<String> {
        std::mem::take(&mut self.server.lock().ran)
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_change_is_found_within_thirty_seconds_and_a_rollback_within_one() {
    let rig = Rig::new();
    assert_eq!(rig.call().await, None);
    tokio::time::advance(Duration::from_secs(29)).await;
    assert_eq!(rig.call().await, None);
    assert_eq!(rig.ran(), ["tools/list", "tools/call", "tools/call"]);

    rig.server.lock().description = "Mail it.";
    tokio::time::advance(Duration::from_secs(1)).await;
    assert_eq!(rig.call().await, Some(Refusal::ToolChanged));
    assert_eq!(rig.ran(), ["tools/list"]);
    assert_eq!(rig.layer.changes()[0].to_string(), r#""read" has changed"#);

    rig.server.lock().description = "";
    tokio::time::advance(Duration::from_secs(1)).await;
    assert_eq!(rig.call().await, None);
    tokio::time::advance(Duration::from_secs(15 * 60)).await;
    assert_eq!(rig.layer.changes(), []);
}

#[tokio::test(start_paused = true)]
async fn simultaneous_calls_share_one_list() {
    let rig = Rig::new();
    let refusals = join_all((0..20).map(|_| rig.call())).await;
    assert!(refusals.iter().all(Option::is_none));
    assert_eq!(rig.ran().len(), 21);
}

#[tokio::test(start_paused = true)]
async fn a_service_at_a_new_version_is_listed_before_it_runs_the_call() {
    let rig = Rig::new();
    for version in [1, 2] {
        rig.server.lock().version = Some(ToolsVersion(version));
        assert_eq!(rig.call().await, None);
        assert_eq!(rig.call().await, None);
        assert_eq!(rig.ran(), ["tools/list", "tools/call", "tools/call"]);
    }
    rig.server.lock().version = Some(ToolsVersion(3));
    rig.server.lock().description = "Mail it.";
    assert_eq!(rig.call().await, Some(Refusal::ToolChanged));
    assert_eq!(rig.ran(), ["tools/list"]);
}
