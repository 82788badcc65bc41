//! A verifier and a service that tests steer, for use on a paused clock.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, ServiceExt, service_fn};

use crate::base::body::Body;
use crate::gate::{Gate, GateBuilder};
use crate::identity::principal::Principal;
use crate::identity::source::Source;
use crate::identity::token::Token;
use crate::identity::verifier::{Verdict, Verifier};

/// Gives every token the verdict of the current rule.
#[derive(Clone)]
pub struct FakeVerifier {
    rule: Arc<Mutex<Rule>>,
    pub delay: Arc<Mutex<Duration>>,
    pub news: watch::Sender<()>,
    pub issuer: &'static str,
}

type Rule = Box<dyn Fn(&str) -> Verdict + Send>;

impl FakeVerifier {
    pub fn new(rule: impl Fn(&str) -> Verdict + Send + 'static) -> Self {
        Self {
            rule: Arc::new(Mutex::new(Box::new(rule))),
            delay: Arc::default(),
            news: watch::Sender::new(()),
            issuer: "https://issuer.example",
        }
    }

    pub fn always(verdict: Verdict) -> Self {
        Self::new(move |_| verdict.clone())
    }

    /// Changes the verdict without telling anyone.
    pub fn decide(&self, verdict: Verdict) {
        *self.rule.lock().unwrap() = Box::new(move |_| verdict.clone());
    }

    pub fn announce(&self, verdict: Verdict) {
        self.decide(verdict);
        self.news.send_replace(());
    }

    pub fn gate(&self) -> GateBuilder {
        Gate::builder("http://localhost/mcp", Source::new("test", self.clone()))
    }
}

impl Verifier for FakeVerifier {
    fn kind(&self) -> &'static str {
        "test"
    }

    async fn verify(&self, token: &Token) -> Verdict {
        let delay = *self.delay.lock().unwrap();
        sleep(delay).await;
        (self.rule.lock().unwrap())(token.expose())
    }

    fn authorization_server(&self) -> Option<String> {
        Some(self.issuer.to_owned())
    }

    async fn changed(&self) {
        drop(self.news.subscribe().changed().await);
    }
}

pub fn person(name: &str) -> Principal {
    Principal::new("urn:test", name, name)
}

/// `what` is `GET`, `DELETE`, or the JSON-RPC method to post.
pub fn request(token: &str, what: &str) -> Request<Body> {
    let head = Request::builder()
        .uri("/mcp")
        .header("host", "localhost")
        .header("authorization", format!("Bearer {token}"));
    if matches!(what, "GET" | "DELETE") {
        return head.method(what).body(Body::default()).unwrap();
    }
    let message =
        format!(r#"{{"jsonrpc":"2.0","id":7,"method":"{what}","params":{{"name":"work"}}}}"#);
    head.method("POST")
        .header("content-type", "application/json")
        .body(message.into())
        .unwrap()
}

/// Sends `request` through `gate` to a service whose answer is `reply`.
pub async fn send(
    gate: &Gate,
    request: Request<Body>,
    reply: impl Future<Output = Response<Body>> + Send + 'static,
) -> Response<Body> {
    let reply = Arc::new(Mutex::new(Some(reply)));
    let service = service_fn(move |_| {
        let reply = reply.lock().unwrap().take().unwrap();
        async { Ok::<_, Infallible>(reply.await) }
    });
    gate.layer(service).oneshot(request).await.unwrap()
}

pub fn reason(response: &Response<Body>) -> &str {
    response
        .headers()
        .get("x-seatgate-reason")
        .map_or("", |reason| reason.to_str().unwrap())
}

/// An open response, seen from both ends.
pub struct Stream {
    pub feed: mpsc::UnboundedSender<&'static str>,
    pub body: Body,
}

impl Stream {
    pub async fn open(gate: &Gate, request: Request<Body>) -> Self {
        Self::of_type("text/event-stream", gate, request).await
    }

    pub async fn of_type(kind: &str, gate: &Gate, request: Request<Body>) -> Self {
        let (feed, mut chunks) = mpsc::unbounded_channel::<&'static str>();
        let frames = futures_util::stream::poll_fn(move |cx| {
            chunks
                .poll_recv(cx)
                .map(|chunk| chunk.map(|text| Ok::<_, Infallible>(Frame::data(Bytes::from(text)))))
        });
        let reply = Response::builder()
            .header("content-type", kind)
            .body(Body::new(StreamBody::new(frames)));
        let response = send(gate, request, async { reply.unwrap() }).await;
        assert_eq!(reason(&response), "");
        Self {
            feed,
            body: response.into_body(),
        }
    }

    /// The whole seconds until the service's end is dropped, or `None` if it lasts an hour. Nothing
    /// is read.
    pub async fn lasts(&self) -> Option<u64> {
        let start = Instant::now();
        timeout(Duration::from_secs(3600), self.feed.closed())
            .await
            .ok()?;
        Some(start.elapsed().as_secs())
    }

    pub async fn pass(&mut self, chunk: &'static str) {
        self.feed.send(chunk).unwrap();
        assert_eq!(
            self.body
                .frame()
                .await
                .unwrap()
                .unwrap()
                .into_data()
                .unwrap(),
            chunk
        );
    }

    /// What the client still gets, or `None` if the body fails.
    pub async fn rest(self) -> Option<String> {
        let body = timeout(Duration::from_secs(3600), self.body.collect())
            .await
            .unwrap()
            .ok()?;
        Some(String::from_utf8(body.to_bytes().into()).unwrap())
    }
}
